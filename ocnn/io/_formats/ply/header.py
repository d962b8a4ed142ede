"""The header of a PLY file: its encoding, its elements and their properties."""

import codecs
import dataclasses
import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np

from ocnn._conventions import XYZ, canonical
from ocnn.io._errors import damaged, excerpt
from ocnn.io._formats.lines import ascii_compatible, parse_count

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
# The sized names, such as "float32", are NumPy's. Programs write more types than the standard has.
_TYPES = (
    {name: code for code, name in _TYPE_NAMES.items()}
    | {np.dtype(code).name: code for code in (*_TYPE_NAMES, "i8", "u8", "f2")}
    | {"bool": "u1", "half": "f2"}
)
_BYTE_ORDERS = {b"ascii": "=", b"binary_little_endian": "<", b"binary_big_endian": ">"}
# How far into a file its encoding is looked for.
_HEADER_BYTES = 1 << 16
# PLY has no place for a coordinate system. Its WKT is cut into comments, since the parser that
# CloudCompare and Open3D use refuses a line of over 1,024 bytes.
_SYSTEM_COMMENT, _SYSTEM_CHARACTERS = b"comment crs_wkt ", 200


@dataclasses.dataclass(frozen=True)
class Property:
    """One value, or one list of values, in each row of an element."""

    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None
    """The type of a list's length; None for a scalar."""
    header_line: int

    @property
    def is_list(self) -> bool:
        return self.length_dtype is not None


@dataclasses.dataclass(frozen=True)
class Element:
    """A table in the file, such as the vertices or the faces."""

    name: str
    count: int
    properties: list[Property]

    @property
    def has_lists(self) -> bool:
        return any(item.is_list for item in self.properties)

    @property
    def corners(self) -> int | None:
        """If the rows are faces, the position of the property that lists their vertices."""
        for position, item in enumerate(self.properties):
            if item.is_list and item.name.lower() in ("vertex_indices", "vertex_index"):
                return position if self.name in ("face", "faces") else None
        return None


@dataclasses.dataclass(frozen=True)
class Header:
    lines: list[bytes]
    size: int
    newline: bytes
    byte_order: str
    elements: list[Element]
    """Those that have properties. Any other takes no room in the body."""

    @property
    def is_ascii(self) -> bool:
        return self.byte_order == "="

    def vertices(self) -> Element:
        """The element with the points: "vertex", or else the only one that has x, y and z."""
        found = [e for e in self.elements if e.name in ("vertex", "vertices")] or [
            e for e in self.elements if {canonical(item.name) for item in e.properties} >= {*XYZ}
        ]
        if len(found) != 1:
            names = ", ".join(repr(element.name) for element in found or self.elements)
            raise ValueError(
                f"{'several' if found else 'none'} of its elements ({names}) could be the points. "
                "Export one element 'vertex' with the properties x, y and z."
            )
        return found[0]


def load(path: Path) -> tuple[bytes, Header]:
    """The bytes of a file, and its parsed header. A binary file is only mapped into memory."""
    with path.open("rb") as file:
        data: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if not re.search(rb"(?i)[\r\n][ \t]*format[ \t]+binary", data[:_HEADER_BYTES]):
        data = ascii_compatible(data[:])
    return data, parse_header(data)


def declaration(name: str, dtype: np.dtype) -> bytes:
    """The header line of a scalar property."""
    return f"property {_TYPE_NAMES[dtype.str[1:]]} {name}".encode(errors="surrogateescape")


def system_comments(wkt: str) -> list[bytes]:
    text = " ".join(wkt.split())
    pieces = (text[i : i + _SYSTEM_CHARACTERS] for i in range(0, len(text), _SYSTEM_CHARACTERS))
    return [_SYSTEM_COMMENT + piece.encode() for piece in pieces]


def stated_system(path: Path) -> str:
    """The WKT that `system_comments` has put into the header, or an empty string."""
    with path.open("rb") as file:
        lines = file.read(_HEADER_BYTES).partition(b"end_header")[0].splitlines()
    pieces = (line[len(_SYSTEM_COMMENT) :] for line in lines if line.startswith(_SYSTEM_COMMENT))
    return b"".join(pieces).decode(errors="replace")


def parse_header(data: bytes) -> Header:
    start = re.match(rb"(?i)(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\n|\r)", data)
    if start is None:
        raise ValueError("not a PLY file: it does not start with 'ply'. Check its suffix.")
    # A binary body may start with a line feed, so the first line decides how the header ends.
    ending = rb"\r" if start[1] == b"\r" else rb"\r?\n"
    end = re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(?:" + ending + rb"|\Z)", data)
    if end is None:
        raise damaged("its header has no line 'end_header'")
    lines = data[: end.end()].removeprefix(codecs.BOM_UTF8).splitlines()
    byte_order = None
    elements: list[Element] = []
    for index, line in enumerate(lines):
        match line.lower().split():
            case [b"format", encoding, *_] if encoding in _BYTE_ORDERS:
                byte_order = _BYTE_ORDERS[encoding]
            case [b"element", name, word]:
                count = parse_count(word, f"the number of {excerpt(name)}")
                elements.append(Element(name.decode(errors="replace"), count, []))
            case [b"property", _, _, *_] if elements and byte_order:
                elements[-1].properties.append(_parse_property(line, index, byte_order))
            case [b"format" | b"element" | b"property", *_]:
                raise damaged(f"line {index + 1} of its header is {excerpt(line)}")
    if byte_order is None:
        raise damaged("its header has no line 'format'")
    for element in elements:
        names = [item.name for item in element.properties]
        if any(names.count(axis) > 1 for axis in XYZ):
            raise damaged(f"its header gives {element.name!r} the same coordinate twice")
    return Header(lines, end.end(), start[1], byte_order, [e for e in elements if e.properties])


def _parse_property(line: bytes, index: int, byte_order: str) -> Property:
    words = line.decode(errors="surrogateescape").split()[1:]
    types, name = (words[1:3], words[3:]) if words[0].lower() == "list" else (words[:1], words[1:])
    codes = [_TYPES.get(word.lower(), "") for word in types]
    if not name or (len(codes) == 2 and codes[0].startswith("f")):
        raise damaged(f"line {index + 1} of its header is {excerpt(line)}")
    if not all(codes):
        raise ValueError(
            f"line {index + 1} of its header, {excerpt(line)}, has a type that PLY does not "
            "define. Export the file without that property, or with one of the types "
            f"{', '.join(_TYPE_NAMES.values())}."
        )
    *length, dtype = (np.dtype(byte_order + code) for code in codes)
    return Property(" ".join(name), dtype, length[0] if length else None, index)
