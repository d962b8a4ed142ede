"""Parses the lines below a table's header into columns, a batch of lines at a time."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ocnn.io._errors import NAME_THE_COLUMNS, excerpt
from ocnn.io._fields import exact_integers, exceeds_float64, from_records
from ocnn.io._formats.text.cells import (
    BLANKS,
    comment_text,
    is_blank,
    is_missing,
    numbered_lines,
    split,
    to_number,
    trimmed,
    unquote,
)
from ocnn.io._formats.text.layout import Layout, is_count, is_named_point

_BATCH_LINES = 20_000
_SUMMARIES = {"total", "totals", "subtotal", "grand total", "sum", "average"}
_SWAP_MARKS = str.maketrans(",.", ".,")
# In cells joined by NUL, the start of one that is still quoted.
_QUOTED_CELL = re.compile("\0[\"'\N{BYTE ORDER MARK}]")


@dataclasses.dataclass
class Body:
    """What was found below the header."""

    columns: list[np.ndarray] = dataclasses.field(default_factory=list)
    """Each column as float64, or as `str` objects if it is among `text`."""
    text: dict[int, str] = dataclasses.field(default_factory=dict)
    """For each column of text, its first cell that is not a number and that cell's line."""
    counts: list[int] = dataclasses.field(default_factory=list)
    """The counts of points that head further scans."""


class _TextFoundError(Exception):
    """A column other than a coordinate has turned out to hold text."""

    def __init__(self, column: int, place: str) -> None:
        self.column, self.place = column, place


def read_body(path: Path, layout: Layout, coordinates: list[int]) -> Body:
    """Reads every row. Each column that turns out to be text makes it start again."""
    text: dict[int, str] = {}
    while True:
        try:
            body = _read_once(path, layout, coordinates, text)
            break
        except _TextFoundError as found:
            text[found.column] = found.place
    others = set(range(layout.width)) - {*coordinates, *text}
    if large := [i for i in others if exceeds_float64(body.columns[i])]:
        # Ids and times in nanoseconds have more digits than float64 keeps.
        cells = _read_once(path, layout, coordinates, text | dict.fromkeys(large, "")).columns
        for i in large:
            body.columns[i] = exact_integers(cells[i], body.columns[i])
    return body


def is_header(line: str, layout: Layout) -> bool:
    """Whether a line is the header, which comes again where files were joined."""
    noise = " \t\r\n\N{BYTE ORDER MARK}"
    return layout.header is not None and line.strip(noise) == layout.header.line.strip(noise)


def point_cells(line: str, layout: Layout) -> list[str] | None:
    """The cells of a line below the header, or None if it is not meant as a point."""
    if is_blank(line) or is_header(line, layout):
        return None
    if comment_text(line) is not None and not is_named_point(
        line, layout.separator, layout.numeric, layout.width, layout.stems
    ):
        return None
    cells = split(line, layout.separator)
    return None if layout.count is not None and is_count(trimmed(cells)) else cells


def _read_once(path: Path, layout: Layout, coordinates: list[int], text: dict[int, str]) -> Body:
    body = Body(text=text)
    batches = [_parse_cells([], layout, coordinates, text)]
    with contextlib.closing(numbered_lines(path, layout.encoding)) as lines:
        below = itertools.dropwhile(lambda item: item[0] < layout.first_row, lines)
        while batch := list(itertools.islice(below, _BATCH_LINES)):
            columns = _parse_with_numpy([line for _, line in batch], layout, text)
            if columns is None:
                columns = _parse_cells(_rows(batch, layout, body), layout, coordinates, text)
            batches.append(columns)
    body.columns = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    return body


def _parse_with_numpy(
    lines: list[str], layout: Layout, text: dict[int, str]
) -> list[np.ndarray] | None:
    """The columns of lines that are all regular rows, or None if any line needs a closer look."""
    if is_blank(lines[0]) or layout.decimal == layout.separator:
        return None
    # NumPy would take the start of a comment for a first cell of text.
    if 0 in text and any(line.lstrip()[:1] in ("#", "%", "/") for line in lines):
        return None
    try:
        if layout.decimal == ".":
            columns = _load(lines, layout, text)
        else:
            # Swapping the marks makes a stray decimal point fail to parse, as it should.
            swapped = "\0".join(lines).translate(_SWAP_MARKS).split("\0")
            if len(swapped) != len(lines):
                return None
            columns = _load(swapped, layout, text)
    except ValueError:
        return None
    if len(columns[0]) != len(lines) and len(columns[0]) != sum(not s.isspace() for s in lines):
        return None  # A stray quote has joined two lines.
    for i in text:
        cells = list(map(str.strip, columns[i].tolist()))
        if layout.decimal == ",":
            cells = "\0".join(cells).translate(_SWAP_MARKS).split("\0")
        joined = "\0" + "\0".join(cells)
        if _QUOTED_CELL.search(joined):
            return None
        if i == 0 and not _SUMMARIES.isdisjoint(joined.lower().replace(":", "").split("\0")):
            return None
        columns[i] = np.array(cells, object)
    return columns


def _load(lines: list[str], layout: Layout, text: dict[int, str]) -> list[np.ndarray]:
    row = np.dtype([(str(i), object if i in text else np.float64) for i in range(layout.width)])
    delimiter = None if layout.separator == BLANKS else layout.separator
    records = np.loadtxt(lines, row, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
    return list(from_records(records).values())


def _rows(
    batch: list[tuple[int, str]], layout: Layout, body: Body
) -> Iterator[tuple[int, list[str]]]:
    """The line number and the unquoted cells of each point. Counts are noted in `body`."""
    for number, line in batch:
        cells = point_cells(line, layout)
        if cells is None:
            if is_count(row := trimmed(split(line, layout.separator))):
                body.counts.append(int(row[0]))
            continue
        values = [unquote(cell) for cell in cells]
        if len(values) < layout.width or any(values[layout.width :]):
            raise ValueError(
                f"line {number}, {excerpt(line)}, has {len(trimmed(cells))} value(s) where "
                f"{layout.width} are expected. Correct or delete it; the file may be truncated."
            )
        if values[0].lower().rstrip(":") in _SUMMARIES:
            raise ValueError(
                f"line {number}, {excerpt(line)}, is a summary, not a point. Delete it."
            )
        yield number, values


def _parse_cells(
    rows: Iterable[tuple[int, list[str]]],
    layout: Layout,
    coordinates: list[int],
    text: dict[int, str],
) -> list[np.ndarray]:
    columns: list[list[float | str]] = [[] for _ in range(layout.width)]
    for number, values in rows:
        for i, (column, value) in enumerate(zip(columns, values, strict=False)):
            parsed = value if i in text else to_number(value, layout.decimal, layout.grouped)
            if parsed is not None:
                column.append(parsed)
            elif i in coordinates:
                may_be_id = layout.header is None and layout.width > 3 and i == coordinates[0]
                advice = f" If that column holds point numbers, {NAME_THE_COLUMNS}."
                raise ValueError(
                    f"line {number} has {excerpt(value)} in column {i + 1}, where a coordinate "
                    f"such as -12{layout.decimal}5 belongs. Correct it, or delete the line."
                    + (advice if may_be_id else "")
                )
            elif is_missing(value):
                column.append(math.nan)
            else:
                raise _TextFoundError(i, f"{excerpt(value)} in line {number}")
    return [np.array(c, object if i in text else np.float64) for i, c in enumerate(columns)]
