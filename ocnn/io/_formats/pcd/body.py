"""The points of a PCD file in each of its encodings, and their packed colours."""

import struct

import numpy as np

from ocnn._support import require
from ocnn.io._core import (
    Lines,
    check_rows,
    check_size,
    damaged,
    fits,
)
from ocnn.io._formats.pcd.header import Column, Header

COLOUR_SHIFTS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}
# LZF's longest back-reference gives 264 bytes for 3.
_LZF_RATIO = 88


def body_lines(data: bytes, header: Header) -> Lines:
    lines = Lines.split(data[header.size :], len(header.lines) + 1)
    check_rows(header.count, "points", len(lines))
    return lines


def decode(data: bytes, header: Header) -> list[np.ndarray]:
    """An (N, width) array for each column."""
    columns, count = header.columns, header.count
    if header.encoding == b"ascii":
        return _text_values(body_lines(data, header), columns)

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


def compress(raw: bytes) -> bytes:
    # Data that does not compress grows by a byte in 32.
    stored = require("lzf", "io").compress(raw, len(raw) * 17 // 16 + 16) if raw else b""
    return struct.pack("<II", len(stored), len(raw)) + stored


def unpack_colours(values: np.ndarray, count: int, is_text: bool) -> list[tuple[str, np.ndarray]]:
    """The first `count` channels. A colour that was printed as "nan" is lost, and stays NaN."""
    lost = np.isnan(values) & is_text
    packed = _printed_colours(np.where(lost, 0, values)) if is_text else values.view("<u4")
    channels = {name: (packed >> shift).astype("u1") for name, shift in COLOUR_SHIFTS.items()}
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
