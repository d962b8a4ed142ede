"""The header of a PCD file: its fields, its number of points and its encoding."""

import codecs
import dataclasses
import re
from pathlib import Path

import numpy as np

from ocnn.io._core import (
    ascii_compatible,
    damaged,
    excerpt,
    parse_count,
)

PADDING = "_"
_TYPES = {"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
# PCL's widest descriptor has 1,980 values a point.
_MOST_VALUES = 1 << 16
# How far into a file its encoding is looked for.
_HEADER_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    dtype: np.dtype
    width: int = 1

    @property
    def is_colour(self) -> bool:
        """Whether it is the channels of a colour, packed into four bytes."""
        return self.name.lower() in ("rgb", "rgba") and (self.width, self.dtype.itemsize) == (1, 4)


@dataclasses.dataclass(frozen=True)
class Header:
    lines: list[bytes]
    size: int
    columns: list[Column]
    count: int
    encoding: bytes


def load(path: Path) -> tuple[bytes, Header]:
    """The bytes of a file, and its parsed header."""
    data = path.read_bytes()
    is_binary = re.search(rb"(?i)[\r\n][ \t]*DATA[ \t]+binary", data[:_HEADER_BYTES])
    data = data.removeprefix(codecs.BOM_UTF8) if is_binary else ascii_compatible(data)
    return data, _parse_header(data)


def declarations(columns: list[Column]) -> bytes:
    rows = {
        "FIELDS": [column.name for column in columns],
        "SIZE": [str(column.dtype.itemsize) for column in columns],
        "TYPE": [column.dtype.kind.upper() for column in columns],
        "COUNT": [str(column.width) for column in columns],
    }
    text = "".join(f"{keyword} {' '.join(words)}\n" for keyword, words in rows.items())
    return text.encode(errors="surrogateescape")


def _parse_header(data: bytes) -> Header:
    end = re.search(rb"(?i)[\r\n][ \t]*DATA[ \t]+(\w+)[ \t]*(?:\r\n|\n|\r|\Z)", data)
    if end is None:
        raise ValueError("not a whole PCD file: it has no line 'DATA'. Check its suffix and size.")
    encoding = end[1].lower()
    if encoding not in (b"ascii", b"binary", b"binary_compressed"):
        raise damaged(f"its header gives the unknown encoding {excerpt(encoding)}")
    lines = data[: end.end()].splitlines()
    entries = {words[0].upper(): words[1:] for words in map(bytes.split, lines) if words}

    def number(keyword: bytes, default: int) -> int:
        words = entries.get(keyword, [b"%d" % default])
        return parse_count(b" ".join(words), keyword.decode())

    if b"POINTS" not in entries and b"WIDTH" not in entries:
        raise damaged("its header has neither POINTS nor WIDTH")
    grid = number(b"WIDTH", 0) * number(b"HEIGHT", 1)
    count = number(b"POINTS", grid)
    if grid not in (0, count):
        raise damaged(f"its header gives {count:,} POINTS, but WIDTH times HEIGHT is {grid:,}")
    columns = _parse_columns(entries)
    if encoding == b"binary_compressed":
        # PCL leaves padding out of compressed data, whether or not the header declares it.
        unpadded = [column for column in columns if column.name != PADDING]
        expanded = int.from_bytes(data[end.end() + 4 : end.end() + 8], "little")
        if unpadded and expanded == count * sum(c.width * c.dtype.itemsize for c in unpadded):
            columns = unpadded
    return Header(lines, end.end(), columns, count, encoding)


def _parse_columns(entries: dict[bytes, list[bytes]]) -> list[Column]:
    names = entries.get(b"FIELDS") or entries.get(b"COLUMNS", [])
    # The first versions of the format had only floats, and did not say so.
    defaults = {b"TYPE": b"F", b"SIZE": b"4", b"COUNT": b"1"}
    rows = [entries.get(keyword, [word] * len(names)) for keyword, word in defaults.items()]
    if not names or any(len(row) != len(names) for row in rows):
        raise damaged("FIELDS, SIZE, TYPE and COUNT in its header do not list the same fields")
    columns = []
    for name, kind, size, width in zip(names, *rows, strict=True):
        code = (kind + size).lower().decode(errors="replace")
        if code not in _TYPES:
            raise damaged(f"the field {excerpt(name)} has the unknown type {excerpt(kind + size)}")
        text = name.decode(errors="surrogateescape")
        columns.append(Column(text, np.dtype(f"<{code}"), parse_count(width, "a COUNT")))
    # A COUNT of 0 is no fault: ROS declares padding between all fields, even where there is none.
    if not 0 < sum(column.width for column in columns) <= _MOST_VALUES:
        raise damaged(f"its header gives the COUNT {excerpt(b' '.join(rows[2]))}")
    return columns
