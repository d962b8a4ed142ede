"""Reads a table: its columns, their names, and the labels in a file beside it."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from ocnn.io._core import (
    NAME_THE_COLUMNS,
    NORMALS,
    RGB,
    XYZ,
    Header,
    Request,
    Table,
    canonical_names,
    column_names,
    damaged,
    excerpt,
)
from ocnn.io._formats.text import label_file
from ocnn.io._formats.text.cells import comment_text, split, to_number, trimmed
from ocnn.io._formats.text.layout import Layout, coordinate_columns, detect_layout, layout_at_start
from ocnn.io._formats.text.rows import Body, read_body

CONVENTIONS = {
    (".pts", 4): ("intensity",),
    (".pts", 7): ("intensity", *RGB),
    (".xyzrgb", 6): RGB,
    (".xyzn", 6): NORMALS,
}
"""The columns after x, y and z that a suffix implies, given the number of all columns."""


def read(path: Path, request: Request) -> Table:
    names, body = read_columns(path, detect_layout(path), request.columns)
    names = canonical_names(names)
    fields = dict(zip(names, body.columns, strict=True))
    table = Table(fields, first_text={names[i]: place for i, place in body.text.items()})
    if "label" not in fields and (side_file := label_file.find(path)):
        table.deferred["label"] = cache(partial(label_file.read, side_file, len(body.columns[0])))
    return table


def header(path: Path) -> Header:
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
    if convention := CONVENTIONS.get((path.suffix.lower(), len(numbers))):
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
