"""PCD, the format of the Point Cloud Library: ascii, binary and binary_compressed."""

import dataclasses
import re
import struct
from pathlib import Path

import numpy as np

from ocnn._atomic import replacing
from ocnn._extras import require
from ocnn.io._files import check_rows, check_size, damaged
from ocnn.io._lines import Lines, parse_count, read_unmarked, shown
from ocnn.io._names import NORMALS, RGB
from ocnn.io._table import (
    Labelling,
    Request,
    Table,
    from_text,
    holds,
    label_column,
    named_fields,
    storable,
    to_records,
)

_TYPES = {"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
_COLOUR_SHIFTS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}
_PADDING = "_"
# LZF's longest back-reference gives 264 bytes for 3.
_LZF_RATIO = 88
# PCL's widest descriptor has 1,980 values a point.
_MOST_VALUES = 1 << 16


@dataclasses.dataclass(frozen=True)
class _Column:
    name: str
    dtype: np.dtype
    width: int = 1


@dataclasses.dataclass(frozen=True)
class _Header:
    lines: list[bytes]
    size: int
    columns: list[_Column]
    count: int
    encoding: bytes


def read(path: Path, request: Request) -> Table:
    data = read_unmarked(path)
    header = _parse_header(data)
    found: list[tuple[str, np.ndarray]] = []
    for column, values in zip(header.columns, _values(data, header), strict=True):
        name = column.name.lower()
        if name in ("rgb", "rgba") and column.width == 1 and column.dtype.itemsize == 4:
            packed = _packed_colours(values[:, 0], header.encoding == b"ascii")
            channels = list(_COLOUR_SHIFTS.items())[: len(name)]
            found += [(channel, (packed >> shift).astype("u1")) for channel, shift in channels]
        elif name != _PADDING:
            is_text = header.encoding == b"ascii"
            found.append((name, from_text(values, column.dtype, name) if is_text else values))
    return Table(named_fields(found))


def write(path: Path, table: Table) -> None:
    """Names normals and packs colours as PCL expects them."""
    renamed = {name: f"normal_{name[1]}" for name in NORMALS}
    fields = {renamed.get(name, name): storable(name, v) for name, v in table.fields.items()}
    channels = [name for name in _COLOUR_SHIFTS if name in fields and fields[name].dtype == "u1"]
    if tuple(channels[:3]) == RGB:
        shifted = [fields.pop(name).astype("<u4") << _COLOUR_SHIFTS[name] for name in channels]
        fields["rgba"[: len(channels)]] = np.bitwise_or.reduce(shifted)
    count = len(fields["x"])
    columns = [_Column(name, values.dtype) for name, values in fields.items()]
    shape = b"WIDTH %d\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS %d\n" % (count, count)
    with replacing(path) as stream:
        stream.write(b"VERSION 0.7\n" + _declarations(columns) + shape + b"DATA binary\n")
        stream.write(to_records(fields).tobytes())


def relabel(source: Path, destination: Path, labelling: Labelling) -> None:
    data = read_unmarked(source)
    header = _parse_header(data)
    labelling.check_count(header.count)
    columns, arrays = list(header.columns), _values(data, header)
    position = labelling.position([column.name for column in columns])
    old = (
        columns[position] if position < len(columns) else _Column(labelling.field, np.dtype("<u4"))
    )
    if old.width != 1:
        raise ValueError(f"{old.name!r} has {old.width} values a point. Name another field.")
    labels = label_column(labelling.labels, old.dtype)
    columns[position : position + 1] = [_Column(old.name, labels.dtype)]
    arrays[position : position + 1] = [labels]

    if header.encoding == b"ascii":
        word = sum(column.width for column in columns[:position])
        body = _body_lines(data, header).with_column(word, labelling.labels, b"\n")
    elif header.encoding == b"binary":
        body = to_records({str(i): array for i, array in enumerate(arrays)}).tobytes()
    else:
        body = _compress(b"".join(array.tobytes() for array in arrays))
    with replacing(destination) as stream:
        for line in header.lines:
            keyword = b"".join(line.upper().split()[:1])
            if keyword in (b"FIELDS", b"COLUMNS"):
                stream.write(_declarations(columns))
            elif keyword not in (b"SIZE", b"TYPE", b"COUNT"):
                stream.write(line + b"\n")
        stream.write(body)


def _declarations(columns: list[_Column]) -> bytes:
    rows = {
        "FIELDS": [column.name for column in columns],
        "SIZE": [str(column.dtype.itemsize) for column in columns],
        "TYPE": [column.dtype.kind.upper() for column in columns],
        "COUNT": [str(column.width) for column in columns],
    }
    text = "".join(f"{keyword} {' '.join(words)}\n" for keyword, words in rows.items())
    return text.encode(errors="surrogateescape")


def _parse_header(data: bytes) -> _Header:
    end = re.search(rb"(?i)[\r\n][ \t]*DATA[ \t]+(\w+)[ \t]*(?:\r\n|\n|\r|\Z)", data)
    if end is None:
        raise ValueError("not a whole PCD file: it has no line 'DATA'. Check its suffix and size.")
    encoding = end[1].lower()
    if encoding not in (b"ascii", b"binary", b"binary_compressed"):
        raise damaged(f"its header gives the unknown encoding {shown(encoding)}")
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
    return _Header(lines, end.end(), _parse_columns(entries), count, encoding)


def _parse_columns(entries: dict[bytes, list[bytes]]) -> list[_Column]:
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
            raise damaged(f"the field {shown(name)} has the unknown type {shown(kind + size)}")
        text = name.decode(errors="surrogateescape")
        columns.append(_Column(text, np.dtype(f"<{code}"), parse_count(width, "a COUNT")))
    if not all(c.width for c in columns) or sum(c.width for c in columns) > _MOST_VALUES:
        raise damaged(f"its header gives the COUNT {shown(b' '.join(rows[2]))}")
    return columns


def _body_lines(data: bytes, header: _Header) -> Lines:
    lines = Lines.split(data[header.size :], len(header.lines) + 1)
    check_rows(header.count, "points", len(lines))
    return lines


def _values(data: bytes, header: _Header) -> list[np.ndarray]:
    """An (N, width) array for each column; float64 if the body is text."""
    columns, count = header.columns, header.count
    if header.encoding == b"ascii":
        ends = np.cumsum([column.width for column in columns])
        return np.split(_body_lines(data, header).matrix(int(ends[-1])), ends[:-1], axis=1)

    ends = np.cumsum([column.width * column.dtype.itemsize for column in columns])
    needed = count * int(ends[-1])
    if header.encoding == b"binary":
        check_size(count, "points", needed, len(data) - header.size)
        # PCL pads the file with zeros to a whole page.
        if surplus := data[header.size + needed :].rstrip(b"\0\r\n "):
            raise damaged(f"{len(surplus):,} bytes follow the {count:,} points of its header")
        rows = np.frombuffer(data, "u1", needed, header.size).reshape(count, ends[-1])
        blocks = np.split(rows, ends[:-1], axis=1)
    else:  # Compressed data lies field after field.
        raw = _decompress(data[header.size :], count, needed)
        blocks = np.split(np.frombuffer(raw, "u1"), ends[:-1] * count)
    return [
        block.flatten().view(column.dtype).reshape(count, column.width)
        for column, block in zip(columns, blocks, strict=True)
    ]


def _decompress(body: bytes, count: int, needed: int) -> bytes:
    if not count:
        return b""
    check_size(count, "points", 8, len(body))
    stored, expanded = struct.unpack_from("<II", body)
    check_size(count, "points", stored, len(body) - 8)
    if expanded != needed or needed > stored * _LZF_RATIO:
        raise damaged(f"its {stored:,} compressed bytes are not the header's {count:,} points")
    try:
        raw = require("lzf", "io").decompress(body[8 : 8 + stored], needed)
    except ValueError:
        raw = None
    if raw is None or len(raw) != needed:
        raise damaged("its points cannot be decompressed")
    return raw


def _compress(raw: bytes) -> bytes:
    # Data that does not compress grows by a byte in 32.
    stored = require("lzf", "io").compress(raw, len(raw) * 17 // 16 + 16) if raw else b""
    return struct.pack("<II", len(stored), len(raw)) + stored


def _packed_colours(values: np.ndarray, is_text: bool) -> np.ndarray:
    """Four bytes in a uint32. Text has them printed as that integer, or as a float of its bits."""
    if not is_text:
        return values.view("<u4")
    for dtype in ("<u4", "<i4"):
        if holds(np.dtype(dtype), values):
            return values.astype(dtype).view("<u4")
    with np.errstate(over="ignore"):
        return values.astype("<f4").view("<u4")
