"""Reads a table: its columns, their names and units, and whether it holds points at all."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from ocnn._conventions import NORMALS, RGB, XYZ, canonical, named_length
from ocnn.io._errors import NAME_THE_COLUMNS, damaged, excerpt
from ocnn.io._fields import canonical_names
from ocnn.io._formats import label_files
from ocnn.io._formats.columns import column_names
from ocnn.io._formats.text.cells import BLANKS, comment_text, is_missing, split, to_number, trimmed
from ocnn.io._formats.text.layout import (
    UNIT,
    Layout,
    NoRowsError,
    coordinate_columns,
    detect_layout,
    header_cells,
    layout_at_start,
)
from ocnn.io._formats.text.rows import Body, read_body
from ocnn.io._metadata import IN_DEGREES, Metadata
from ocnn.io._tables import Header, Request, Table

IMPLIED_COLUMNS = {
    (".pts", 4): ("intensity",),
    (".pts", 7): ("intensity", *RGB),
    (".xyzrgb", 6): RGB,
    (".xyzn", 6): NORMALS,
}
"""The columns after x, y and z that a suffix implies, given the number of all columns."""

# The other suffixes of tables, such as .xyz, are used for nothing but points.
_GENERAL_SUFFIXES = (".txt", ".csv", ".tsv")
_DOCUMENT = re.compile(
    r"(?i)(?:.*[\W_])?(?:read_?me|licen[cs]es?|copying|copyright|changelog|citation)(?:[\W_].*)?"
)
_KITTI_TABLES = ("calib.txt", "poses.txt", "times.txt")
# A larger file is taken for points unseen, so that listing a data set does not read all of it.
_LARGEST_NOTE = 1 << 20


def read(path: Path, request: Request) -> Table:
    names, body = read_columns(path, detect_layout(path), request.columns)
    names = canonical_names(names)
    fields = dict(zip(names, body.columns, strict=True))
    table = Table(fields, first_text={names[i]: place for i, place in body.text.items()})
    if "label" not in fields and (side_file := label_files.find(path)):
        table.deferred["label"] = cache(partial(label_files.read, side_file, len(body.columns[0])))
    return table


def read_header(path: Path) -> Header:
    layout = layout_at_start(path)
    return Header(layout.width, canonical_names(layout.header.names) if layout.header else None)


def read_columns(path: Path, layout: Layout, given: Sequence[str] | None) -> tuple[list[str], Body]:
    """The columns and their names."""
    body = read_body(path, layout, coordinate_columns(layout, given))
    _check_count(path, layout, body)
    if given is not None:
        return column_names(body.columns, given), body
    if layout.header is not None:
        return list(layout.header.names), body
    return _guess_names(path, layout, body), body


def _check_count(path: Path, layout: Layout, body: Body) -> None:
    if layout.count is None:
        return
    promised, found = layout.count + sum(body.counts), len(body.columns[0])
    if promised != found:
        cause = f"its count line promises {promised:,} points, not {found:,}"
        if path.suffix.lower() == ".pts":
            raise damaged(cause)
        raise ValueError(
            f"{cause}. If the lone number above the points is no count, delete it; "
            "otherwise rows were lost or added, so export the file again."
        )


def _guess_names(path: Path, layout: Layout, body: Body) -> list[str]:
    """Names for a table without a header. An empty name later becomes "column_" and a number."""
    if layout.numeric[2] - layout.numeric[0] > 2:
        places = ", ".join(str(i + 1) for i in layout.numeric[:3])
        raise ValueError(
            f"its first columns of numbers, {places}, are not next to each other, and may not be "
            f"x, y and z. Add a header, or {NAME_THE_COLUMNS}."
        )
    for column in body.columns[: layout.numeric[0]]:
        # If x is taken for text, the next three columns move up into x, y and z.
        if re.fullmatch(r"\W*\d+[.,]\d+\D*", cell := str(column[0])):
            raise ValueError(
                f"its first point has {excerpt(cell)}, which may be x or a name. "
                f"Save it as a plain number, or {NAME_THE_COLUMNS}."
            )
    numbers = [_as_numbers(body.columns[i], layout) for i in layout.numeric]
    if convention := IMPLIED_COLUMNS.get((path.suffix.lower(), len(numbers))):
        if path.suffix.lower() == ".pts":
            # Surveyors give their lists of numbered points this suffix too, which this refuses.
            column_names(numbers[:4], None)
        guessed = [*XYZ, *convention]
    else:
        guessed = column_names(numbers, None)
        if "column_" in "".join(guessed):
            _refuse_unknown_header(layout)
    known = {i: n for i, n in zip(layout.numeric, guessed, strict=True) if "column_" not in n}
    return [known.get(i, "") for i in range(layout.width)]


def _as_numbers(column: np.ndarray, layout: Layout) -> np.ndarray:
    """A column with NaN for its text, so that one bad cell does not change what it is called."""
    if column.dtype != object:
        return column
    return np.array([to_number(cell, layout.decimal, layout.grouped) for cell in column], float)


def _refuse_unknown_header(layout: Layout) -> None:
    """Refuses a table whose last title may be a header that puts x, y and z in other columns."""
    for number, line in layout.above[-1:]:
        words = trimmed(split(line, layout.separator))
        could_be_names = len(words) == layout.width and not any(re.match(r"\d", w) for w in words)
        if could_be_names and comment_text(line) is None:
            raise ValueError(
                f"line {number}, {excerpt(line)}, may be a header, but does not name x, y and z. "
                f"Correct it, delete it if it is a title, or {NAME_THE_COLUMNS}."
            )


def read_metadata(path: Path, request: Request) -> Metadata:
    words = [word or "" for word in stated_units(path, request.columns)]
    x, y, z = map(named_length, words)
    if any(word.startswith(("deg", "°")) for word in words[:2]):
        return Metadata(vertical_unit=z, fault=IN_DEGREES)
    fault = "its header gives x and y different units" if x and y and x != y else None
    return Metadata(unit=x or y, vertical_unit=z, fault=fault)


def stated_units(path: Path, columns: Sequence[str] | None = None) -> list[str | None]:
    """The units of x, y and z in a table's header or in a row below it, in lower case.

    Only the start of the file is read. `columns` is what the table is read with. A table that
    cannot be understood states none, since reading it will give the cause.
    """
    try:
        layout = layout_at_start(path)
        header = layout.header.names if layout.header else []
        names = canonical_names(columns or header)
    except ValueError:
        return [None] * 3
    positions = [i for i, name in enumerate(names[: len(header)]) if name in XYZ]
    below = _row_of_units(layout, positions)
    units = {names[i]: _unit(header[i], below.get(i, "")) for i in positions}
    return [units.get(axis) for axis in XYZ]


def _row_of_units(layout: Layout, positions: list[int]) -> dict[int, str]:
    """The cells of the first line below the header that has a unit, by their columns."""
    for number, line in layout.above:
        cells = header_cells(comment_text(line) or line, layout.separator)
        units = [cell for cell in cells if UNIT.fullmatch(cell)]
        if layout.header and number > layout.header.number and units:
            # Between blanks, a column without a unit leaves no cell.
            if layout.separator == BLANKS and len(units) == len(positions):
                return dict(zip(positions, units, strict=True))
            if layout.separator != BLANKS or len(cells) == layout.width:
                return dict(enumerate(cells))
    return {}


def _unit(name: str, below: str) -> str | None:
    """What a column's name or the cell below it states. A known unit goes before other words."""
    brackets = re.findall(r"[(\[]([^(\[]*)[)\]]", name)
    endings = re.findall(r"[\W_]([a-zA-Z]+)$", name)
    stated = [" ".join(re.sub(r"[][()]", " ", text).lower().split()) for text in (*brackets, below)]
    known = [word.lower() for word in (*stated, *endings) if UNIT.fullmatch(word)]
    return next((word for word in known + stated if not is_missing(word)), None)


def is_note(path: Path) -> bool:
    """Whether a file is documentation or a list. A faulty table is neither, so it gets an error."""
    if path.suffix.lower() not in _GENERAL_SUFFIXES:
        return False
    if path.name in _KITTI_TABLES and path.with_name("velodyne").is_dir():
        return True
    is_named_so = _DOCUMENT.fullmatch(path.stem) is not None
    try:
        if path.stat().st_size > _LARGEST_NOTE:
            return False
        layout = detect_layout(path) if path.stat().st_size else None
    except NoRowsError as error:
        return is_named_so or not error.names_coordinates
    except (ValueError, OSError):
        return is_named_so  # Reading any other file will give the cause.
    if layout is None or not is_named_so:
        return is_named_so
    # A README may hold a table of numbers, but "licence_area.csv" starts with its points.
    names = layout.header.names if layout.header else []
    if {*map(canonical, names)} >= {*XYZ}:
        return layout.first_row > 2
    return layout.first_row > 1 or 0 not in layout.numeric
