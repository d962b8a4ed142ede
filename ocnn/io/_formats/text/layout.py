"""Works out from a table's first lines where its header and its points are."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from ocnn._conventions import XYZ, canonical
from ocnn.io._errors import excerpt
from ocnn.io._fields import canonical_names
from ocnn.io._formats.lines import encoding_of
from ocnn.io._formats.text.cells import (
    BLANKS,
    comment_text,
    is_blank,
    is_missing,
    numbered_lines,
    split,
    to_number,
    trimmed,
)

_START_BYTES = 1 << 16
_SAMPLE_LINES = 300
_SAMPLE_COMMENTS = 10_000
# In order of preference. Blanks come last, since they also occur within cells.
_SEPARATORS = ("\t", ";", "|", ",", BLANKS)
_COORDINATE_WORDS = {*XYZ, "lat", "latitude", "lon", "long", "longitude"}
# Surveyors head their columns E, N and one of these.
_HEIGHT_WORDS = ("z", "h", "height", "el", "rl", "u", "up")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
UNIT = re.compile(
    r"(?i)[(\[]?(?:[mck]?m|\w*met(?:er|re)s?|in(?:ch(?:es)?)?|y(?:ar)?ds?|deg\w*|°"
    r"|(?:u\.?s\.?|int\w*)?[ _-]?(?:survey[ _-]?|s)?f(?:ee|oo)?t(?:[ _(-]*us)?)[)\]]?"
)
"""A unit of coordinates, perhaps in brackets."""


class NoRowsError(ValueError):
    """The start of a file has no rows of three numbers."""

    def __init__(self, message: str, names_coordinates: bool) -> None:
        super().__init__(message)
        self.names_coordinates = names_coordinates
        """Whether its first line is a header with x and y, so that it is meant to hold points."""


@dataclasses.dataclass(frozen=True)
class HeaderLine:
    """The line that names the columns."""

    number: int
    """The number of its line."""
    line: str
    names: list[str]
    separator: str


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one table is written."""

    encoding: str
    separator: str
    decimal: str
    grouped: bool
    """Whether digits are grouped by the other of "." and ","."""
    width: int
    numeric: list[int]
    """The columns that mostly hold numbers."""
    first_row: int
    """The number of the first line with a point."""
    header: HeaderLine | None
    count: int | None
    """The number of points, if a line above them holds a lone whole number."""
    above: list[tuple[int, str]]
    """The numbered lines above the first point, apart from blank ones and counts."""
    stems: frozenset[str] = frozenset()
    """The first cells of the first points, without their digits."""


def detect_layout(path: Path) -> Layout:
    return layout_in(path, encoding_of(path.read_bytes()))


def layout_at_start(path: Path) -> Layout:
    """The layout as far as the first bytes show it. Later ones may be of another encoding."""
    with path.open("rb") as stream:
        start = stream.read(_START_BYTES)
    # This cuts between two characters of UTF-8, UTF-16 and UTF-32 alike.
    while not start[-1:].isascii():
        start = start[:-4]
    return layout_in(path, encoding_of(start))


def layout_in(path: Path, encoding: str) -> Layout:
    """The layout of a table in a known encoding, which takes only its first lines."""
    with path.open(encoding=encoding, errors="replace") as stream:
        start = stream.read(1024)
    if start.rstrip("\0").count("\0") > len(start) / 50:
        raise ValueError(
            "it is not text, or is UTF-16 without a byte-order mark. "
            "Check its suffix, or save it as CSV in UTF-8."
        )
    sample, comments = _sample(path, encoding)
    separator, rows = _best_separator(sample, _SEPARATORS)
    if not rows:  # Every row may start with a name such as "#1", and look like a comment.
        separator, rows = _best_separator(comments, _SEPARATORS[:-1])
    if not rows:
        return _empty_table(encoding, sample, comments)
    width = max(map(len, rows))
    numeric = [i for i in range(width) if _is_numeric([row[i] for row in rows if i < len(row)])]

    stems = frozenset(_stem(row[0]) for row in rows if row[0])
    named = [c for c in comments if is_named_point(c[1], separator, numeric, width, stems)]
    lines = sorted(sample + named)
    cells = [(number, line, trimmed(split(line, separator))) for number, line in lines]
    first = next((i for i, (*_, row) in enumerate(cells) if _is_point(row, numeric, width)), None)
    if first is None:
        return _empty_table(encoding, sample, comments)
    first_row = lines[first][0]
    above = sorted({line for line in sample + comments if line[0] < first_row})
    header = _find_header(above, separator, width)
    if header is None:
        _refuse_numbered_header(first_row, [row for *_, row in cells[first:]])
    counts = {number: int(row[0]) for number, _, row in cells[:first] if is_count(row)}
    decimal, grouped = _decimal_mark([value for row in rows for value in row])
    layout = Layout(
        encoding=encoding,
        separator=separator,
        decimal=decimal,
        grouped=grouped,
        width=max(width, len(header.names)) if header else width,
        numeric=numeric,
        first_row=first_row,
        header=header,
        count=counts[max(counts)] if counts else None,
        above=[line for line in above if line[0] not in counts],
        stems=stems,
    )
    _refuse_doubtful_titles(layout)
    _refuse_doubtful_mark(layout, rows)
    return layout


def _empty_table(
    encoding: str, sample: list[tuple[int, str]], comments: list[tuple[int, str]]
) -> Layout:
    """The layout of a file that ends with its header. Any other without points is refused."""
    lines = sorted(sample + comments)
    for (number, line), separator in itertools.product(lines[-1:], _SEPARATORS):
        names = _names(comment_text(line) or line, separator)
        if {*map(canonical, names)} >= {*XYZ} and len(sample) < _SAMPLE_LINES:
            header = HeaderLine(number, line, _distinct(number, names), separator)
            return Layout(
                encoding=encoding,
                separator=separator,
                decimal=".",
                grouped=False,
                width=len(names),
                numeric=list(range(len(names))),
                first_row=number + 1,
                header=header,
                count=None,
                above=lines,
            )
    last = f"; line {sample[-1][0]} is {excerpt(sample[-1][1])}" if sample else ""
    words = {canonical(word) for _, line in lines[:1] for word in re.findall(r"\w+", line)}
    raise NoRowsError(
        f"it has no rows of three or more numbers{last}. "
        "Save x, y and z on each line, between commas, semicolons, tabs or spaces.",
        names_coordinates=words >= {"x", "y"},
    )


def is_named_point(
    line: str, separator: str, numeric: list[int], width: int, stems: frozenset[str]
) -> bool:
    """Whether a line that starts like a comment is a whole row with a name such as "#2"."""
    if 0 in numeric or not re.match(r"[#%]\w", line):
        return False
    row = trimmed(split(line, separator))
    is_whole = len(row) == width if separator == BLANKS else len(row) <= width
    if not is_whole or sum(_is_number(row[i]) for i in numeric if i < len(row)) < 3:
        return False
    if _stem(row[0][1:]) in stems:  # "#P2" between "P1" and "P3" is commented out.
        return False
    if row[0][1:].isdigit() or any(stem[:1] == line[0] for stem in stems):
        return True
    raise ValueError(
        f"the line {excerpt(line)} may be a point or a comment. If it is a point, put its name "
        f"in quotes; if it is a comment, put a space after the {line[0]}."
    )


def _stem(name: str) -> str:
    return re.sub(r"\d", "", name)


def _refuse_doubtful_titles(layout: Layout) -> None:
    """Refuses a line above the first point that is no comment, and could be a faulty point."""
    header_line = layout.header.number if layout.header else 0
    for number, line in layout.above:
        if number <= header_line or comment_text(line) is not None:
            continue
        # It may have another separator than the rows, or a unit after each number.
        parts = re.findall(r'[^\s,;|"]+', line)
        numbers = sum(_is_number(re.sub(r"[^\W\d]{1,2}$", "", part)) for part in parts)
        words = sum(not re.search(r"\d", part) for part in parts)
        is_doubtful = numbers >= 3 and words <= layout.width - len(layout.numeric)
        if layout.header and len(row := trimmed(split(line, layout.separator))) >= 3:
            cells = [row[i] for i in coordinate_columns(layout, None) if i < len(row)]
            is_doubtful |= any(re.match(r"[-+.]*[\d#?*]", cell) for cell in cells)
        if is_doubtful:
            raise ValueError(
                f"line {number}, {excerpt(line)}, may be a point, but is not written like the "
                "others. Correct it, or start it with # if it is a title."
            )


def _refuse_doubtful_mark(layout: Layout, rows: list[list[str]]) -> None:
    """Refuses a column such as 950, 1,234, 12,500, unless other numbers explain its mark."""
    # Commas are decimal marks where semicolons are separators, and points are elsewhere.
    mark = "." if layout.separator == ";" else ","
    marked = [value for row in rows for value in row if mark in value and _is_number(value)]
    if layout.decimal != mark or not all(_THOUSANDS.fullmatch(value) for value in marked):
        return
    for column in itertools.zip_longest(*rows, fillvalue=""):
        large = next(filter(_THOUSANDS.fullmatch, column), None)
        if large and any(re.fullmatch(r"-?[1-9]\d{0,2}", value) for value in column):
            raise ValueError(
                f"in {large!r}, the {mark!r} may be a decimal mark or group the thousands. "
                "Save the numbers without grouping, or all with the same number of decimals."
            )


def is_count(values: list[str]) -> bool:
    return len(values) == 1 and re.fullmatch("[0-9]{1,18}", values[0]) is not None


def _sample(path: Path, encoding: str) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
    """The first lines that have values, and the comments among them."""
    sample: list[tuple[int, str]] = []
    comments = []
    for number, line in numbered_lines(path, encoding):
        if comment_text(line) is not None:
            comments.append((number, line))
            if len(comments) == _SAMPLE_COMMENTS:
                break
        elif not is_blank(line):
            sample.append((number, line))
            if len(sample) == _SAMPLE_LINES:
                break
    return sample, comments


def _is_number(value: str) -> bool:
    return to_number(value, ".") is not None or to_number(value, ",") is not None


def _is_numeric(cells: list[str]) -> bool:
    """Whether a column has numbers, and no more text than numbers. Missing values are neither."""
    numbers = sum(map(_is_number, cells))
    return numbers > 0 and 2 * numbers >= sum(not is_missing(cell) for cell in cells)


def _best_separator(
    lines: list[tuple[int, str]], separators: Sequence[str]
) -> tuple[str, list[list[str]]]:
    """The separator that makes the most lines into rows of numbers, and those rows."""
    candidates = ((separator, _typical_rows(lines, separator)) for separator in separators)
    return max(candidates, key=lambda candidate: len(candidate[1]))


def _typical_rows(sample: list[tuple[int, str]], separator: str) -> list[list[str]]:
    """The rows with three or more numbers that have the commonest number of cells."""
    by_width = collections.defaultdict(list)
    for _, line in sample:
        cells = split(line, separator)
        row = trimmed(cells)
        # Split at its commas, "1,5 200,5 300,5" would pass for numbers with spaces in them.
        numbers = [v for v in row if _is_number(v) and not (separator == "," and " " in v)]
        if len(numbers) >= 3:
            by_width[len(cells)].append(row)
    # On a tie the width that appears later wins, because titles come before the points.
    return max(reversed(by_width.values()), key=len, default=[])


def _is_point(row: list[str], numeric: list[int], width: int) -> bool:
    """Whether a row is meant as a point, even a faulty one that must not pass for a title."""
    cells = [row[i] for i in numeric if i < len(row)]
    if len(cells) >= 3 and all(is_missing(cell) or _is_number(cell) for cell in cells):
        return True
    hits = [i for i in numeric if i < len(row) and _is_number(row[i])]
    if len(hits) >= 2:
        return hits[0] == numeric[0] or len(row) == width
    return bool(hits) and all(_is_number(value) for value in row if value) and not is_count(row)


def _find_header(above: list[tuple[int, str]], separator: str, width: int) -> HeaderLine | None:
    """The nearest line that names x, y and z, or else one that has a name for each column."""
    unknown = None
    for (number, line), mark in itertools.product(reversed(above), (separator, *_SEPARATORS)):
        comment = comment_text(line)
        names = _names(line if comment is None else re.sub(r"^\s*\w+:", "", comment), mark)
        words = {canonical(name) for name in names}
        if words >= {*XYZ}:
            if len(names) == width or (len(names) > width and mark == separator != BLANKS):
                return HeaderLine(number, line, _distinct(number, names), mark)
            if comment is None and (number == above[-1][0] or len(words - {""}) == 3):
                raise ValueError(
                    f"line {number} names {len(names)} columns, but the rows have {width} values. "
                    "Name every column; with decimal commas, separate the values by semicolons."
                )
        elif len(names) == width and mark == separator and unknown is None:
            is_delimited = comment is None and separator != BLANKS and all(names[1:])
            if is_delimited or len(words & _COORDINATE_WORDS) >= 2:
                unknown = HeaderLine(number, line, names, mark)
    return unknown


def header_cells(text: str, separator: str) -> list[str]:
    """The cells of a header or of a row of units, where "X (US ft)" and "US ft" are one each."""
    if separator != BLANKS:
        return trimmed(split(text, separator))
    brackets = r"[(\[][^(\[]*[)\]]"
    word = rf"(?:{brackets}|\S)+"
    return trimmed(
        re.findall(
            rf'(?i)"[^"]*"|{brackets}|(?:us\s+(?:survey\s+)?)?{word}(?:\s+{brackets})?', text
        )
    )


def _names(text: str, separator: str) -> list[str]:
    """The column names in a header line."""
    names = header_cells(text, separator)
    words = [canonical(name) for name in names]
    height = next((word for word in _HEIGHT_WORDS if word in words), None)
    if height and {"e", "n"} <= {*words} and not {"x", "y"} & {*words}:
        for word, axis in zip(("e", "n", height), XYZ, strict=True):
            i = words.index(word)
            names[i] = re.sub(word, axis, names[i].lower(), count=1)
    return names


def _distinct(number: int, names: list[str]) -> list[str]:
    spelled = collections.Counter(name.lower() for name in names if name)
    if repeated := [name for name, count in spelled.items() if count > 1]:
        raise ValueError(f"line {number} names two columns {repeated[0]!r}. Rename one.")
    return names


def _refuse_numbered_header(number: int, rows: list[list[str]]) -> None:
    """Refuses the header "0,1,2" that pandas gives unnamed columns, which looks like a point."""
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
    """The positions of those of x, y and z that the table has."""
    names = columns or (layout.header and layout.header.names)
    if not names:
        return layout.numeric[:3]
    return [i for i, name in enumerate(canonical_names(names)) if name in XYZ]
