"""PLY: ASCII, and binary in either byte order."""

import dataclasses
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from ocnn._atomic import replacing
from ocnn.io._files import check_rows, check_size, damaged
from ocnn.io._lines import Lines, parse_count, read_unmarked, shown
from ocnn.io._surface import triangulate
from ocnn.io._table import (
    Labelling,
    Request,
    Table,
    from_records,
    from_text,
    named_fields,
    storable,
    to_records,
)

_TYPE_NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
# The sized names, such as "float32", are NumPy's. The 64-bit integers are not in the standard.
_TYPES = {name: code for code, name in _TYPE_NAMES.items()} | {
    np.dtype(code).name: code for code in (*_TYPE_NAMES, "i8", "u8")
}
_BYTE_ORDERS = {b"ascii": "=", b"binary_little_endian": "<", b"binary_big_endian": ">"}

# Scalars as (N,) arrays; lists as an (N, K) array if they are equally long, else one by one.
_Values = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Property:
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None
    """The type of a list's length; None for a scalar."""
    header_line: int


@dataclasses.dataclass(frozen=True)
class _Element:
    name: str
    count: int
    properties: list[_Property]

    @property
    def has_lists(self) -> bool:
        return any(item.length_dtype is not None for item in self.properties)


@dataclasses.dataclass(frozen=True)
class _Header:
    lines: list[bytes]
    size: int
    newline: bytes
    byte_order: str
    elements: list[_Element]

    @property
    def is_ascii(self) -> bool:
        return self.byte_order == "="

    def vertices(self) -> _Element:
        for element in self.elements:
            if element.name in ("vertex", "vertices") and element.properties:
                return element
        raise ValueError("its header declares no element 'vertex'. Export the points again.")


def read(path: Path, request: Request) -> Table:
    data = read_unmarked(path)
    header = _parse_header(data)
    vertices = header.vertices()
    if header.is_ascii:
        wanted = (vertices.name, "face") if request.triangles else (vertices.name,)
        parts = _split_ascii(data, header)
        values = {e.name: _ascii_values(lines, e) for e, lines in parts if e.name in wanted}
    else:
        values = {element.name: found for element, found, _ in _split_binary(data, header)}
    scalars = [item.name for item in vertices.properties if item.length_dtype is None]
    table = Table(named_fields((name, values[vertices.name][name]) for name in scalars))
    if request.triangles:
        for name, polygons in values.get("face", {}).items():
            is_list = not isinstance(polygons, np.ndarray) or polygons.ndim == 2
            if is_list and name.lower() in ("vertex_indices", "vertex_index"):
                table.triangles = triangulate(polygons, vertices.count)
    return table


def write(path: Path, table: Table) -> None:
    fields = {name: storable(name, values) for name, values in table.fields.items()}
    header = [b"ply", b"format binary_little_endian 1.0", b"element vertex %d" % len(fields["x"])]
    header += [_declaration(name, values.dtype) for name, values in fields.items()]
    bodies = [to_records(fields)]
    if table.triangles is not None:
        count = len(table.triangles)
        header += [b"element face %d" % count, b"property list uchar int vertex_indices"]
        corners = table.triangles.astype("<i4")
        bodies.append(to_records({"length": np.full(count, 3, "u1"), "corners": corners}))
    with replacing(path) as stream:
        stream.write(b"\n".join([*header, b"end_header", b""]))
        stream.writelines(body.tobytes() for body in bodies)


def relabel(source: Path, destination: Path, labelling: Labelling) -> None:
    data = read_unmarked(source)
    header = _parse_header(data)
    vertices = header.vertices()
    if vertices.has_lists:
        raise ValueError(
            "its vertices have list properties, which cannot be copied. "
            "Give the copy another suffix, such as .pcd, to go without them."
        )
    position = labelling.position([item.name for item in vertices.properties])
    bodies = []
    if header.is_ascii:
        for element, lines in _split_ascii(data, header):
            if element is vertices:
                values = labelling.set_in(_ascii_values(lines, element))
                bodies.append(lines.with_column(position, labelling.labels, header.newline))
            else:
                bodies += [text + header.newline for text in lines.texts]
    else:
        for element, found, span in _split_binary(data, header):
            if element is vertices:
                values = labelling.set_in(found)
                name = list(values)[position]
                labels = storable(name, values[name])
                values[name] = labels.astype(header.byte_order + labels.dtype.str[1:])
                bodies.append(to_records(values).tobytes())
            else:
                bodies.append(data[span])

    name = list(values)[position]
    declaration = _declaration(name, storable(name, values[name]).dtype)
    head = list(header.lines)
    if position < len(vertices.properties):
        head[vertices.properties[position].header_line] = declaration
    else:
        head.insert(vertices.properties[-1].header_line + 1, declaration)
    with replacing(destination) as stream:
        stream.writelines([*(line + header.newline for line in head), *bodies])


def _declaration(name: str, dtype: np.dtype) -> bytes:
    return f"property {_TYPE_NAMES[dtype.str[1:]]} {name}".encode(errors="surrogateescape")


def _parse_header(data: bytes) -> _Header:
    start = re.match(rb"(?i)\s*ply[ \t]*(\r\n|\n|\r)", data)
    if start is None:
        raise ValueError("not a PLY file: it does not start with 'ply'. Check its suffix.")
    # A binary body may start with a line feed, so the first line decides how the header ends.
    ending = rb"\r" if start[1] == b"\r" else rb"\r?\n"
    end = re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(?:" + ending + rb"|\Z)", data)
    if end is None:
        raise damaged("its header has no line 'end_header'")
    lines = data[: end.end()].splitlines()
    byte_order = None
    elements: list[_Element] = []
    for index, line in enumerate(lines):
        match line.lower().split():
            case [b"format", encoding, *_] if encoding in _BYTE_ORDERS:
                byte_order = _BYTE_ORDERS[encoding]
            case [b"element", name, word]:
                count = parse_count(word, f"the number of {shown(name)}")
                elements.append(_Element(name.decode(errors="replace"), count, []))
            case [b"property", _, _, *_] if elements and byte_order:
                elements[-1].properties.append(_parse_property(line, index, byte_order))
            case [b"format" | b"element" | b"property", *_]:
                raise damaged(f"line {index + 1} of its header is {shown(line)}")
    if byte_order is None:
        raise damaged("its header has no line 'format'")
    names = [(element.name, "") for element in elements]
    names += [(element.name, item.name) for element in elements for item in element.properties]
    if len(set(names)) < len(names):
        raise damaged("its header declares an element or a property twice")
    return _Header(lines, end.end(), start[1], byte_order, elements)


def _parse_property(line: bytes, index: int, byte_order: str) -> _Property:
    words = line.decode(errors="surrogateescape").split()[1:]
    types, name = (words[1:3], words[3:]) if words[0].lower() == "list" else (words[:1], words[1:])
    codes = [_TYPES.get(word.lower(), "") for word in types]
    if not name or not all(codes) or (len(codes) == 2 and codes[0][0] == "f"):
        raise damaged(f"line {index + 1} of its header, {shown(line)}, has no known type")
    *length, dtype = (np.dtype(byte_order + code) for code in codes)
    return _Property(" ".join(name), dtype, length[0] if length else None, index)


def _split_ascii(data: bytes, header: _Header) -> list[tuple[_Element, Lines]]:
    lines = Lines.split(data[header.size :], len(header.lines) + 1)
    elements = [element for element in header.elements if element.properties]
    check_rows(sum(element.count for element in elements), "lines of data", len(lines))
    parts, start = [], 0
    for element in elements:
        parts.append((element, lines[start : start + element.count]))
        start += element.count
    return parts


def _ascii_values(lines: Lines, element: _Element) -> _Values:
    items = element.properties
    if element.has_lists:
        rows = [_ascii_row(lines, row, items) for row in range(len(lines))]
        values = _by_property(rows, items)
    else:
        values = dict(zip((item.name for item in items), lines.matrix(len(items)).T, strict=True))
    for item in items:
        if item.length_dtype is None:
            values[item.name] = from_text(values[item.name], item.dtype, item.name)
    return values


def _ascii_row(lines: Lines, row: int, items: list[_Property]) -> list[Any]:
    numbers, values = lines.row(row), []
    for item in items:
        if not numbers:
            raise lines.error(row, "all that the header declares")
        value: Any = numbers.pop(0)
        if item.length_dtype is not None:
            if not (value.is_integer() and 0 <= value <= len(numbers)):
                raise lines.error(row, "the list that the header declares")
            value, numbers = numbers[: int(value)], numbers[int(value) :]
        values.append(value)
    return values


def _by_property(rows: list[list[Any]], items: list[_Property]) -> _Values:
    columns = ([row[i] for row in rows] for i in range(len(items)))
    return {
        item.name: column if item.length_dtype is not None else np.array(column, np.float64)
        for item, column in zip(items, columns, strict=True)
    }


def _split_binary(data: bytes, header: _Header) -> list[tuple[_Element, _Values, slice]]:
    """Each element with its values and its bytes. All are walked, to find a truncated file."""
    parts, start = [], header.size
    for element in header.elements:
        if element.properties:
            values, end = _binary_values(data, start, element, header.byte_order)
            parts.append((element, values, slice(start, end)))
            start = end
    if surplus := data[start:].rstrip(b"\0\r\n \x1a"):
        raise damaged(f"{len(surplus):,} bytes follow what its header declares")
    return parts


def _binary_values(data: bytes, start: int, element: _Element, order: str) -> tuple[_Values, int]:
    items, count = element.properties, element.count
    least = sum((i.dtype if i.length_dtype is None else i.length_dtype).itemsize for i in items)
    check_size(count, f"rows of {element.name!r}", count * least, len(data) - start)

    # Nearly always each row's lists are as long as the first row's, and NumPy can read them all.
    first = _binary_row(data, start, items, order)[0] if count else [()] * len(items)
    layout: list[Any] = []
    lengths = {}
    for item, value in zip(items, first, strict=True):
        if item.length_dtype is None:
            layout.append((item.name, item.dtype))
        else:
            # A property's name never starts with a space.
            lengths[f" {item.name}"] = len(value)
            layout += [(f" {item.name}", item.length_dtype), (item.name, item.dtype, (len(value),))]
    end = start + count * np.dtype(layout).itemsize
    if end <= len(data):
        values = from_records(np.frombuffer(data, layout, count, start))
        if all((values.pop(key) == length).all() for key, length in lengths.items()):
            return values, end

    rows = []
    for _ in range(count):
        row, start = _binary_row(data, start, items, order)
        rows.append(row)
    return _by_property(rows, items), start


def _binary_row(data: bytes, at: int, items: list[_Property], order: str) -> tuple[list[Any], int]:
    """One row's values, and the offset of the next row."""

    def take(dtype: np.dtype, count: int) -> tuple[Any, ...]:
        nonlocal at
        start, at = at, at + count * dtype.itemsize
        if not start <= at <= len(data):
            raise damaged(f"a list at byte {start:,} runs past the end of the file")
        # The letter that NumPy has for a 64-bit integer means 32 bits to struct.
        letter = {"i8": "q", "u8": "Q"}.get(dtype.str[1:], dtype.char)
        return struct.unpack_from(f"{order}{count}{letter}", data, start)

    values = [
        take(item.dtype, 1)[0]
        if item.length_dtype is None
        else take(item.dtype, take(item.length_dtype, 1)[0])
        for item in items
    ]
    return values, at
