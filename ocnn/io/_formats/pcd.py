"""PCD, the format of the Point Cloud Library: ascii, binary and binary_compressed."""

import codecs
import dataclasses
import re
import struct
from pathlib import Path

import numpy as np

from ocnn._conventions import NORMALS, RGB, XYZ
from ocnn._support import replacing, require
from ocnn.io._errors import check_rows, check_size, damaged, excerpt, warn
from ocnn.io._fields import fits, label_column, named_fields, storable, to_records
from ocnn.io._formats.lines import Lines, ascii_compatible, parse_count
from ocnn.io._tables import LabelStream, Request, Table

_PCL_NAMES = {name: f"normal_{name[1]}" for name in NORMALS}
_PCL_TYPES = dict.fromkeys((*NORMALS, "intensity", "curvature"), np.dtype("<f4")) | {
    "label": np.dtype("<u4")
}

_PADDING = "_"
_TYPES = {"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
# PCL's widest descriptor has 1,980 values a point.
_MOST_VALUES = 1 << 16
# How far into a file its encoding is looked for.
_HEADER_BYTES = 1 << 16

_COLOUR_SHIFTS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}
# LZF's longest back-reference gives 264 bytes for 3.
_LZF_RATIO = 88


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


def read(path: Path, request: Request) -> Table:
    data, header = _load(path)
    found: list[tuple[str, np.ndarray]] = []
    for column, values in zip(header.columns, _decode(data, header), strict=True):
        name = column.name.lower()
        if column.is_colour:
            found += _unpack_colours(values[:, 0], len(name), header.encoding == b"ascii")
        elif name != _PADDING and column.width:
            found.append((name, values))
    return Table(named_fields(found))


def write(path: Path, table: Table) -> None:
    """Gives the fields the names and types of PCL's points, and packs colours as it does."""
    fields = {_PCL_NAMES.get(name, name): _as_in_pcl(name, v) for name, v in table.fields.items()}
    channels = [name for name in _COLOUR_SHIFTS if name in fields and fields[name].dtype == "u1"]
    if tuple(channels[:3]) == RGB:
        shifted = [fields.pop(name).astype("<u4") << _COLOUR_SHIFTS[name] for name in channels]
        packed = np.bitwise_or.reduce(shifted)
        # PCL declares the bytes of "rgb" as a float, and those of "rgba" as an integer.
        fields |= {"rgba": packed} if "alpha" in channels else {"rgb": packed.view("<f4")}
    is_narrow = all(fits(np.dtype("<f4"), fields[axis]) for axis in XYZ)
    fields |= {axis: fields[axis].astype("<f4" if is_narrow else "<f8") for axis in XYZ}
    count = len(fields["x"])
    columns = [Column(name, values.dtype) for name, values in fields.items()]
    shape = b"WIDTH %d\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS %d\n" % (count, count)
    with replacing(path) as stream:
        stream.write(b"VERSION 0.7\n" + _declarations(columns) + shape + b"DATA binary\n")
        stream.write(to_records(fields).tobytes())
    if not is_narrow:
        warn(
            path,
            "its coordinates take 8 bytes, since float32 would round them, but PCL and Open3D "
            "expect 4. For those programs, write PLY, or float32 points near the origin.",
        )


def _as_in_pcl(name: str, values: np.ndarray) -> np.ndarray:
    """`values` in the one type in which PCL finds the field, unless that would change them."""
    values = storable(name, values)
    if (dtype := _PCL_TYPES.get(name)) is None:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = values.astype(dtype)
        # Fractions that were read from text are float64 without having its precision.
        is_fraction = dtype.kind == "f" and not (abs(narrow - values) > 1e-6).any()
    return narrow if is_fraction or fits(dtype, values) else values


def relabel(source: Path, destination: Path, labels: LabelStream) -> None:
    data, header = _load(source)
    new = labels.whole(header.count)
    columns, arrays = list(header.columns), _decode(data, header)
    words = []
    for one in new.each():
        position = one.position([column.name for column in columns])
        old = columns[position] if position < len(columns) else Column(one.field, np.dtype("<u4"))
        if old.width != 1:
            raise ValueError(f"{old.name!r} has {old.width} values a point. Name another field.")
        values = label_column(one.labels, old.dtype)
        columns[position : position + 1] = [Column(old.name, values.dtype)]
        arrays[position : position + 1] = [values]
        words.append(sum(column.width for column in columns[:position]))

    if header.encoding == b"ascii":
        body = _body_lines(data, header).with_column(words[0], new.labels, b"\n")
        for word, values in zip(words[1:], new.floats.values(), strict=True):
            body = Lines.split(body).with_column(word, values, b"\n")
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


def _load(path: Path) -> tuple[bytes, Header]:
    """The bytes of a file, and its parsed header."""
    data = path.read_bytes()
    is_binary = re.search(rb"(?i)[\r\n][ \t]*DATA[ \t]+binary", data[:_HEADER_BYTES])
    data = data.removeprefix(codecs.BOM_UTF8) if is_binary else ascii_compatible(data)
    return data, _parse_header(data)


def _declarations(columns: list[Column]) -> bytes:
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
        unpadded = [column for column in columns if column.name != _PADDING]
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


def _body_lines(data: bytes, header: Header) -> Lines:
    lines = Lines.split(data[header.size :], len(header.lines) + 1)
    check_rows(header.count, "points", len(lines))
    return lines


def _decode(data: bytes, header: Header) -> list[np.ndarray]:
    """An (N, width) array for each column."""
    columns, count = header.columns, header.count
    if header.encoding == b"ascii":
        return _text_values(_body_lines(data, header), columns)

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


def _text_values(lines: Lines, columns: list[Column]) -> list[np.ndarray]:
    matrix = lines.matrix(sum(column.width for column in columns))
    arrays, word = [], 0
    for column in columns:
        values = matrix[:, word : word + column.width]
        if column.width and not column.is_colour:
            typed = [
                lines.declared(values[:, i], word + i, column.dtype, column.name)
                for i in range(column.width)
            ]
            values = np.stack(typed, axis=1)
        arrays.append(values)
        word += column.width
    return arrays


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


def _unpack_colours(values: np.ndarray, count: int, is_text: bool) -> list[tuple[str, np.ndarray]]:
    """The first `count` channels. A colour that was printed as "nan" is lost, and stays NaN."""
    lost = np.isnan(values) & is_text
    packed = _printed_colours(np.where(lost, 0, values)) if is_text else values.view("<u4")
    channels = {name: (packed >> shift).astype("u1") for name, shift in _COLOUR_SHIFTS.items()}
    if lost.any():
        channels = {name: np.where(lost, np.nan, levels) for name, levels in channels.items()}
    return list(channels.items())[:count]


def _printed_colours(values: np.ndarray) -> np.ndarray:
    """The four bytes of colours that were printed as one integer, or as the float of its bits."""
    for dtype in ("<u4", "<i4"):
        if fits(np.dtype(dtype), values):
            return values.astype(dtype).view("<u4")
    with np.errstate(over="ignore"):
        return values.astype("<f4").view("<u4")
