"""Works out from its first lines how a table is laid out."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from ocnn.io._lines import shown
from ocnn.io._names import XYZ, canonical, canonical_names
from ocnn.io._text_cells import (
    BLANKS,
    comment_text,
    is_blank,
    numbered_lines,
    split,
    to_number,
    trimmed,
)

_SAMPLE_LINES = 300
# In order of preference. Blanks come last, as they also part the words within a cell.
_SEPARATORS = ("\t", ";", "|", ",", BLANKS)
_COORDINATE_WORDS = {*XYZ, "lat", "latitude", "lon", "long", "longitude"}


@dataclasses.dataclass(frozen=True)
class Header:
    number: int
    """The number of its line."""
    line: str
    names: list[str]
    separator: str


@dataclasses.dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    grouped: bool
    """Whether digits are grouped by the other of "." and ","."""
    width: int
    numeric: list[int]
    """The columns that mostly hold numbers."""
    first_row: int
    """The number of the first line with a point."""
    header: Header | None
    count: int | None
    """What a line with a lone whole number above the points says."""


def detect_layout(path: Path) -> Layout:
    sample, comments = _sample(path)
    separator, rows = max(
        ((separator, _typical_rows(sample, separator)) for separator in _SEPARATORS),
        key=lambda candidate: len(candidate[1]),
    )
    if not rows:
        last = f"; line {sample[-1][0]} is {shown(sample[-1][1])}" if sample else ""
        raise ValueError(
            f"it has no rows of three or more numbers{last}. "
            "Save x, y and z on each line, between commas, semicolons, tabs or spaces."
        )
    width = max(map(len, rows))
    counts = collections.Counter(i for row in rows for i, v in enumerate(row) if _is_number(v))
    numeric = sorted(i for i, count in counts.items() if 2 * count >= len(rows))

    cells = [(number, line, trimmed(split(line, separator))) for number, line in sample]
    first = next((i for i, (*_, row) in enumerate(cells) if _is_point(row, numeric, width)), 0)
    first_row = sample[first][0]
    above = sorted(sample[:first] + [comment for comment in comments if comment[0] < first_row])
    header = _find_header(above, separator, width)
    if header is None:
        _refuse_numbered_header(first_row, [row for *_, row in cells[first:]])
    lone = [row[0] for *_, row in cells[:first] if is_count(row)]
    decimal, grouped = _decimal_mark([value for row in rows for value in row])
    return Layout(
        separator=separator,
        decimal=decimal,
        grouped=grouped,
        width=max(width, len(header.names)) if header else width,
        numeric=numeric,
        first_row=first_row,
        header=header,
        count=int(lone[-1]) if lone else None,
    )


def is_count(values: list[str]) -> bool:
    return len(values) == 1 and re.fullmatch("[0-9]{1,18}", values[0]) is not None


def _sample(path: Path) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
    """The first lines that have values, and the comments among them."""
    sample: list[tuple[int, str]] = []
    comments = []
    for number, line in numbered_lines(path):
        if comment_text(line) is not None:
            comments.append((number, line))
        elif not is_blank(line):
            sample.append((number, line))
            if len(sample) == _SAMPLE_LINES:
                break
    return sample, comments


def _is_number(value: str) -> bool:
    return to_number(value, ".") is not None or to_number(value, ",") is not None


def _typical_rows(sample: list[tuple[int, str]], separator: str) -> list[list[str]]:
    """The lines that `separator` parts into three or more numbers and the usual count of cells."""
    by_width = collections.defaultdict(list)
    for _, line in sample:
        cells = split(line, separator)
        row = trimmed(cells)
        # Cut at its commas, "1,5 200,5 300,5" would pass for numbers with spaces in them.
        numbers = [v for v in row if _is_number(v) and not (separator == "," and " " in v)]
        if len(numbers) >= 3:
            by_width[len(cells)].append(row)
    # On a tie the later width wins: titles come first.
    return max(reversed(by_width.values()), key=len, default=[])


def _is_point(row: list[str], numeric: list[int], width: int) -> bool:
    """True of a damaged point too, which must be reported and not skipped as a title."""
    hits = [i for i in numeric if i < len(row) and _is_number(row[i])]
    if len(hits) >= 2:
        return hits[0] == numeric[0] or len(row) == width
    return bool(hits) and all(_is_number(value) for value in row if value) and not is_count(row)


def _find_header(above: list[tuple[int, str]], separator: str, width: int) -> Header | None:
    """The nearest line that names x, y and z, or else one that can be nothing but a header."""
    unknown = None
    for (number, line), mark in itertools.product(reversed(above), (separator, *_SEPARATORS)):
        comment = comment_text(line)
        names = _names(line if comment is None else re.sub(r"^\s*\w+:", "", comment), mark)
        words = {canonical(name) for name in names}
        if words >= {*XYZ}:
            if len(names) == width or (len(names) > width and mark == separator != BLANKS):
                return Header(number, line, _checked(number, names), mark)
            if comment is None and (number == above[-1][0] or len(words - {""}) == 3):
                raise ValueError(
                    f"line {number} names {len(names)} columns, but the rows have {width} values. "
                    "Name every column; with decimal commas, part the values by semicolons."
                )
        elif len(names) == width and mark == separator and unknown is None:
            is_parted = comment is None and separator != BLANKS and all(names[1:])
            if is_parted or len(words & _COORDINATE_WORDS) >= 2:
                unknown = Header(number, line, names, mark)
    return unknown


def _names(text: str, separator: str) -> list[str]:
    try:
        text.encode()
    except UnicodeEncodeError:
        text = text.encode(errors="surrogateescape").decode("cp1252", "replace")
    if separator == BLANKS:  # The unit in "X (m)" is not a column.
        text = re.sub(r"\s(?=[(\[][^(\[]*[)\]])", "", text)
    return trimmed(split(text, separator))


def _checked(number: int, names: list[str]) -> list[str]:
    spelled = collections.Counter(name.lower() for name in names if name)
    if repeated := [name for name, count in spelled.items() if count > 1]:
        raise ValueError(f"line {number} names two columns {repeated[0]!r}. Rename one.")
    return names


def _refuse_numbered_header(number: int, rows: list[list[str]]) -> None:
    """pandas heads unnamed columns with 0, 1, 2, which would be read as a point."""
    first = [value for value in rows[0] if value]
    has_fractions = [any("." in value for value in row) for row in rows[1:]]
    if first == [str(i) for i in range(len(first))] and len(rows) > 3 and all(has_fractions):
        raise ValueError(
            f"line {number}, {' '.join(first)}, may be a point or the numbers of the columns. "
            "Delete it if it is a header; if it is a point, write its first value as 0.0."
        )


def _decimal_mark(values: Sequence[str]) -> tuple[str, bool]:
    """The mark with which most values are numbers, and whether the other one groups digits."""
    numbers = {mark: [v for v in values if to_number(v, mark) is not None] for mark in ".,"}
    decimal, group = ".," if len(numbers["."]) >= len(numbers[","]) else ",."
    return decimal, any(group in value for value in numbers[decimal])


def coordinate_columns(layout: Layout, columns: Sequence[str] | None) -> list[int]:
    """Where x, y and z stand, as far as they are there."""
    names = columns or (layout.header and layout.header.names)
    if not names:
        return layout.numeric[:3]
    return [i for i, name in enumerate(canonical_names(names)) if name in XYZ]
