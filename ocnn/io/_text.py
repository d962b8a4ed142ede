"""Tables of text: XYZ, PTS, CSV and their like."""

import codecs
import contextlib
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ocnn._atomic import replacing
from ocnn.io._files import damaged
from ocnn.io._lines import shown
from ocnn.io._names import NORMALS, RGB, XYZ, canonical_names
from ocnn.io._table import Labelling, Request, Table, column_names, named_fields, storable
from ocnn.io._text_cells import (
    BLANKS,
    comment_text,
    encoding_of,
    is_blank,
    is_missing,
    numbered_lines,
    split,
    to_number,
    trimmed,
    unquote,
)
from ocnn.io._text_layout import Layout, coordinate_columns, detect_layout, is_count

_BATCH_LINES = 20_000
_SUMMARIES = {"total", "totals", "subtotal", "grand total", "sum", "average"}
_WRITTEN_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# What a suffix says of the columns after x, y and z, by their number.
_CONVENTIONS = {
    (".pts", 4): ("intensity",),
    (".pts", 7): ("intensity", *RGB),
    (".xyzrgb", 6): RGB,
    (".xyzn", 6): NORMALS,
}


def read(path: Path, request: Request) -> Table:
    layout = detect_layout(path)
    values = _read_columns(path, layout, request.columns)
    names = _column_names(path, layout, values, request.columns)
    return Table(named_fields(zip(names, values, strict=True)))


def write(path: Path, table: Table) -> None:
    """Prints the shortest digits that read back as the same number."""
    separator = _WRITTEN_SEPARATORS.get(path.suffix.lower(), BLANKS)
    columns = [storable(name, values) for name, values in table.fields.items()]
    with replacing(path) as stream:
        if separator != BLANKS or tuple(table.fields) != XYZ:
            stream.write(f"{_header_line(list(table.fields), separator)}\n".encode())
        for start in range(0, len(columns[0]), _BATCH_LINES):
            texts = [column[start : start + _BATCH_LINES].astype(str) for column in columns]
            rows = zip(*(text.tolist() for text in texts), strict=True)
            stream.write("".join(f"{separator.join(row)}\n" for row in rows).encode())


def relabel(source: Path, destination: Path, labelling: Labelling) -> None:
    """Keeps every other cell and line as it is written. A table without a header gets one."""
    layout = detect_layout(source)
    values = _read_columns(source, layout, labelling.columns)
    labelling.check_count(len(values[0]))
    names = _column_names(source, layout, values, labelling.columns)
    position = labelling.position(names)
    if position == len(names):
        names.append(labelling.field)

    header, labels = layout.header, iter(labelling.labels.tolist())
    encoding, errors = encoding_of(source)
    with (
        replacing(destination) as stream,
        contextlib.closing(numbered_lines(source)) as lines,
    ):
        text = codecs.getwriter(encoding)(stream, errors)
        for number, line in lines:
            if header is None and number == layout.first_row:
                text.write(_header_line(names, layout.separator) + (_ending(line) or "\n"))
            if header and position == layout.width and _is_header(line, layout):
                line = _with_name(line, header.separator, len(header.names), labelling.field)
            elif number >= layout.first_row and _point_cells(line, layout) is not None:
                line = _with_cell(line, layout.separator, position, str(next(labels)))
            text.write(line)


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _with_cell(line: str, separator: str, position: int, value: str) -> str:
    cells = split(line, separator)
    cells += [""] * (position - len(cells))
    cells[position : position + 1] = [value]
    return separator.join(cells) + _ending(line)


def _with_name(line: str, separator: str, position: int, name: str) -> str:
    """A header line with one more name, in place of an empty cell if one is there."""
    if separator == BLANKS:
        return f"{line.rstrip()} {name}{_ending(line)}"
    return _with_cell(line, separator, position, name)


def _header_line(names: Sequence[str], separator: str) -> str:
    """Between blanks it is a comment, which the programs that expect bare numbers skip."""
    return ("# " if separator == BLANKS else "") + separator.join(canonical_names(names))


def _column_names(
    path: Path, layout: Layout, values: list[np.ndarray], given: Sequence[str] | None
) -> list[str]:
    if given is not None:
        return column_names(values, given)
    if layout.header is not None:
        return list(layout.header.names)
    numbers = [values[i] for i in layout.numeric]
    convention = _CONVENTIONS.get((path.suffix.lower(), len(numbers)))
    guessed = [*XYZ, *convention] if convention else column_names(numbers, None)
    if len(numbers) > 3 and len(numbers[0]) >= 10 and (np.diff(numbers[0]) == 1).all():
        warnings.warn(
            f"{path}: its first column is read as x, but counts up like a point number. "
            "If it is one, add a header or name the columns with columns=[...].",
            stacklevel=5,
        )
    # An empty name becomes "column_" and its position.
    known = {i: n for i, n in zip(layout.numeric, guessed, strict=True) if "column_" not in n}
    return [known.get(i, "") for i in range(layout.width)]


class _TextFoundError(Exception):
    """A column other than a coordinate turned out to hold text."""

    def __init__(self, column: int) -> None:
        self.column = column


def _read_columns(path: Path, layout: Layout, given: Sequence[str] | None) -> list[np.ndarray]:
    """Each column as float64, or as `str` objects if any of its cells is not a number."""
    coordinates = coordinate_columns(layout, given)
    textual: set[int] = set()
    while True:
        try:
            return _read_as(path, layout, coordinates, textual)
        except _TextFoundError as found:
            textual.add(found.column)


def _read_as(
    path: Path, layout: Layout, coordinates: list[int], textual: set[int]
) -> list[np.ndarray]:
    batches = []
    counts = [] if layout.count is None else [layout.count]
    with contextlib.closing(numbered_lines(path)) as lines:
        body = itertools.dropwhile(lambda item: item[0] < layout.first_row, lines)
        while batch := list(itertools.islice(body, _BATCH_LINES)):
            columns = None if textual else _parse_plain(batch, layout)
            if columns is None:
                rows = _rows(batch, layout, counts)
                columns = _parse_cells(rows, layout, coordinates, textual)
            batches.append(columns)
    values = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    if counts and sum(counts) != len(values[0]):
        raise damaged(f"its count line promises {sum(counts):,} points, not {len(values[0]):,}")
    return values


def _parse_plain(batch: list[tuple[int, str]], layout: Layout) -> list[np.ndarray] | None:
    """Lines that are nothing but numbers, at NumPy's speed; None if there is more to them."""
    lines = [line for _, line in batch]
    if is_blank(lines[0]):
        return None
    if layout.decimal == ",":
        if any("." in line for line in lines) or layout.separator == ",":
            return None
        lines = [line.replace(",", ".") for line in lines]
    delimiter = None if layout.separator == BLANKS else layout.separator
    try:
        matrix = np.loadtxt(lines, comments=None, delimiter=delimiter, ndmin=2)
    except ValueError:
        return None
    return list(matrix.T) if matrix.shape[1] == layout.width else None


def _is_header(line: str, layout: Layout) -> bool:
    """The header comes again where files were joined."""
    noise = " \t\r\n\N{BYTE ORDER MARK}"
    return layout.header is not None and line.strip(noise) == layout.header.line.strip(noise)


def _point_cells(line: str, layout: Layout) -> list[str] | None:
    """The cells of a line below the header, or None if it is not meant as a point."""
    if is_blank(line) or comment_text(line) is not None or _is_header(line, layout):
        return None
    cells = split(line, layout.separator)
    return None if layout.count is not None and is_count(trimmed(cells)) else cells


def _rows(
    batch: list[tuple[int, str]], layout: Layout, counts: list[int]
) -> Iterator[tuple[int, list[str]]]:
    """The points' line numbers and values. Appends the count lines of further scans to `counts`."""
    for number, line in batch:
        cells = _point_cells(line, layout)
        if cells is None:
            if counts and is_count(values := trimmed(split(line, layout.separator))):
                counts.append(int(values[0]))
            continue
        values = [unquote(cell) for cell in cells]
        if len(values) < layout.width or any(values[layout.width :]):
            raise ValueError(
                f"line {number}, {shown(line)}, has {len(trimmed(cells))} value(s) where "
                f"{layout.width} are expected. Correct or delete it; the file may be truncated."
            )
        if values[0].lower().rstrip(":") in _SUMMARIES:
            raise ValueError(f"line {number}, {shown(line)}, is a summary, not a point. Delete it.")
        yield number, values


def _parse_cells(
    rows: Iterable[tuple[int, list[str]]], layout: Layout, coordinates: list[int], textual: set[int]
) -> list[np.ndarray]:
    columns: list[list[float | str]] = [[] for _ in range(layout.width)]
    for number, values in rows:
        for i, (column, value) in enumerate(zip(columns, values, strict=False)):
            parsed = value if i in textual else to_number(value, layout.decimal, layout.grouped)
            if parsed is not None:
                column.append(parsed)
            elif i in coordinates:
                raise ValueError(
                    f"line {number} has {shown(value)} in column {i + 1}, where a coordinate such "
                    f"as -12{layout.decimal}5 belongs. Correct the value, or delete the line."
                )
            elif is_missing(value):
                column.append(math.nan)
            else:
                raise _TextFoundError(i)
    return [np.array(c, object if i in textual else np.float64) for i, c in enumerate(columns)]
