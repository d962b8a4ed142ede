"""Writes a new table, or a copy of one with labels."""

import codecs
import contextlib
import csv
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ocnn._conventions import NORMALS, XYZ, canonical, file_type
from ocnn._support import replacing
from ocnn.io._errors import is_same_file
from ocnn.io._fields import Fields, canonical_names, fits, storable
from ocnn.io._formats import label_files
from ocnn.io._formats.text.cells import BLANKS, byte_order_mark, numbered_lines, split
from ocnn.io._formats.text.layout import Layout, detect_layout
from ocnn.io._formats.text.reading import IMPLIED_COLUMNS, read_columns
from ocnn.io._formats.text.rows import is_header, point_cells
from ocnn.io._tables import LabelStream, NewLabels, Table

_BATCH_ROWS = 20_000
# The separators that each suffix allows. New files get the first.
_SEPARATORS = {
    ".csv": (",", ";"),
    ".tsv": ("\t",),
    **dict.fromkeys((".xyz", ".xyzn", ".xyzrgb"), (BLANKS, "\t")),
}
_ANY_SEPARATOR = (BLANKS, "\t", ",", ";", "|")


def write(path: Path, table: Table) -> None:
    """Prints enough digits for each value to be read back unchanged."""
    fields = _in_suffix_order(path, table.fields)
    if "label" not in fields:
        label_files.check_none_beside(path)
    separator = _separators(path)[0]
    columns = [_printable(name, values, separator) for name, values in fields.items()]
    with replacing(path) as stream:
        text = codecs.getwriter("utf-8")(stream)
        if separator != BLANKS or tuple(fields) != XYZ or not len(columns[0]):
            text.write(f"{_header_line(list(fields), separator)}\n")
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        for start in range(0, len(columns[0]), _BATCH_ROWS):
            cells = [column[start : start + _BATCH_ROWS].astype(str).tolist() for column in columns]
            writer.writerows(zip(*cells, strict=True))


def can_relabel(source: Path, destination: Path) -> bool:
    """Whether the source's lines, kept as they are, suit the destination's suffix."""
    suffix = destination.suffix.lower()
    return suffix == source.suffix.lower() or (
        file_type(source) == file_type(destination)
        and (suffix, 6) not in IMPLIED_COLUMNS
        and detect_layout(source).separator in _separators(destination)
    )


def relabel(source: Path, destination: Path, labels: LabelStream) -> None:
    """Keeps every other cell and line as it is written, and labels where the source has them."""
    layout = detect_layout(source)
    names, body = read_columns(source, layout, labels.sample.columns)
    new = labels.whole(len(body.columns[0]))
    side_labels = None
    if "label" not in canonical_names(names):
        side_file = label_files.find(source)
        is_label = canonical(new.field) == "label"
        if side_file is None and not is_label:
            label_files.check_none_beside(destination)
        elif side_file and not is_same_file(side_file, label_files.path_for(destination)):
            side_labels = new.labels if is_label else label_files.read(side_file, len(new.labels))
    in_table = [one for one in new.each() if one.labels is not side_labels]
    with replacing(destination) as stream:
        if in_table:
            _copy_with_columns(source, stream, layout, names, in_table)
        else:
            with source.open("rb") as original:
                shutil.copyfileobj(original, stream)
        if side_labels is not None:
            stream.flush()  # A full disk then stops the copy before either file is replaced.
            label_files.write(label_files.path_for(destination), side_labels)


def _copy_with_columns(
    source: Path, stream: BinaryIO, layout: Layout, names: list[str], columns: list[NewLabels]
) -> None:
    """Adds or replaces the `columns`. A table without a header gets one."""
    header, cells = layout.header, {}
    for new in columns:
        position = new.position(names)
        names = [*names, new.field] if position == len(names) else names
        cells[position] = map(str, new.labels)
    text = codecs.getwriter(layout.encoding)(stream, "backslashreplace")
    text.write(byte_order_mark(source, layout.encoding))
    with contextlib.closing(numbered_lines(source, layout.encoding)) as lines:
        for number, line in lines:
            if header is None and number == layout.first_row:
                text.write(_header_line(names, layout.separator) + (_ending(line) or "\n"))
            if header and names[layout.width :] and is_header(line, layout):
                for position, name in enumerate(names[layout.width :], len(header.names)):
                    line = _with_name(line, header.separator, position, name)
            elif number >= layout.first_row and point_cells(line, layout) is not None:
                for position, values in cells.items():
                    line = _with_cell(line, layout.separator, position, next(values))
            text.write(line)


def _separators(path: Path) -> tuple[str, ...]:
    return _SEPARATORS.get(path.suffix.lower(), _ANY_SEPARATOR)


def _in_suffix_order(path: Path, fields: Fields) -> Fields:
    """Puts x, y and z first, and then the columns that .xyzn and .xyzrgb promise."""
    promised = IMPLIED_COLUMNS.get((path.suffix.lower(), 6), ())
    if missing := [name for name in promised if name not in fields]:
        raise ValueError(
            f"the suffix {path.suffix} promises {', '.join(missing)}, which the points lack. "
            "Write .xyz."
        )
    return {name: fields[name] for name in (*XYZ, *promised)} | fields


def _printable(name: str, values: np.ndarray, separator: str) -> np.ndarray:
    """`values` in the type whose shortest digits are the right ones to print."""
    if values.dtype.kind in "OUS":
        values = values.astype(str)
        # Between blanks an empty cell would vanish, and a tab or a line break would split one.
        if separator == BLANKS:
            values = np.array([" ".join(cell.split()) or "NA" for cell in values.tolist()], str)
        return values
    if values.dtype.kind in "iu":
        return values
    values = storable(name, values)
    if name not in (*XYZ, *NORMALS) and fits(np.dtype(np.int32), values):
        return values.astype(np.int32)
    # Text is read as float64, where the shortest digits of a float32 are another number:
    # 512700.0625 would move to 512700.06.
    return values.astype(np.float64) if name in XYZ or (abs(values) >= 1024).any() else values


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _with_cell(line: str, separator: str, position: int, value: str) -> str:
    cells = split(line, separator)
    cells += [""] * (position - len(cells))
    cells[position : position + 1] = [value]
    return separator.join(cells) + _ending(line)


def _with_name(line: str, separator: str, position: int, name: str) -> str:
    """A header line with one more name, in place of an empty cell if one is there."""
    # PDAL ignores a name without quotes in a header that starts with a quoted one.
    if line.lstrip().startswith('"'):
        name = f'"{name}"'
    if separator == BLANKS:
        return f"{line.rstrip()} {name}{_ending(line)}"
    return _with_cell(line, separator, position, name)


def _header_line(names: Sequence[str], separator: str) -> str:
    """The header. Between blanks it is a comment, so that programs that want numbers skip it."""
    return ("# " if separator == BLANKS else "") + separator.join(canonical_names(names))
