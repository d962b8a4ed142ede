"""Checks that the chunks of a LAZ file hold the points of its header, no fewer and no more."""

import io
import struct
from typing import Any, BinaryIO, NamedTuple

from ocnn._support import require
from ocnn.io._core import check_rows, check_size, damaged
from ocnn.io._formats.las.checks import decoding, unpack
from ocnn.io._formats.las.codec import decoded, items_of

_LAYERED_COMPRESSOR = 3
# By LASzip item type: the core fields, RGB, RGB with NIR, wave packets. Extra bytes have one each.
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}
# A hundred times the usual chunk. lazrs allocates a whole chunk, however few points it has.
_LARGEST_SPARE_CHUNK = 5_000_000
# Two encoders may end each layer of the same points with a byte more or less.
_ENCODERS_DIFFER_BY = 16


class Chunk(NamedTuple):
    """Points that are compressed together, and the bytes of the file that they take."""

    points: int
    offset: int
    size: int | None
    """None in the files of the first LASzip, which are one stream."""


def check_chunks(stream: BinaryIO, header: Any, description: bytes) -> list[Chunk]:
    """Returns the chunks. `description` is the LASzip record's data."""
    lazrs = require("lazrs", "io")
    start, count = header.offset_to_point_data, header.point_count
    with decoding():
        vlr = lazrs.LazVlr(description)
    if vlr.item_size() != header.point_format.size:
        raise damaged("the header and the LASzip record disagree on the size of a point")
    (compressor,) = struct.unpack_from("<H", description)
    if compressor < 2:  # The first LASzip wrote one stream, without chunks.
        if not count:
            raise damaged("the header promises 0 points, but compressed points follow")
        return [Chunk(count, start, None)]

    chunks = _read_table(stream, start, vlr)
    capacities = [points for points, _ in chunks]
    if max(capacities, default=0) > max(count, _LARGEST_SPARE_CHUNK):
        raise damaged(f"it has {count:,} points, and a chunk of {max(capacities):,}")
    # A chunk opens with one raw point. Some writers end with a chunk that has none.
    filled, offset = [], start + 8
    for capacity, size in chunks:
        if capacity and size >= vlr.item_size():
            filled.append((offset, size, capacity))
        offset += size

    if compressor == _LAYERED_COMPRESSOR:
        layout = f"<{vlr.item_size()}xI{layer_count(description)}I"
        counts = [_count_layered(stream, offset, size, layout) for offset, size, _ in filled]
    else:
        counts = [capacity for *_, capacity in filled]
    if counts and compressor != _LAYERED_COMPRESSOR and not vlr.uses_variable_size_chunks():
        # Without layers the last chunk does not state its count, but all others are full.
        counts[-1] = count - sum(counts[:-1])
        offset, size, capacity = filled[-1]
        stream.seek(offset)
        if not (0 < counts[-1] <= capacity and _holds(stream.read(size), counts[-1], description)):
            raise damaged(
                f"the header promises {count:,} points, which is not what its chunks hold"
            )
    check_rows(count, "points", sum(counts))
    return [Chunk(n, at, size) for n, (at, size, _) in zip(counts, filled, strict=True)]


def layer_count(description: bytes) -> int:
    """The layers of a chunk, in the point formats from 6 on."""
    return sum(_LAYERS.get(item.kind, item.size) for item in items_of(description))


def is_intact(stream: BinaryIO, chunk: Chunk, description: bytes) -> bool:
    """Whether a chunk's points take as many bytes when they are compressed again.

    LAZ has no checksum, and damage may decode without an error, to points that never were there.
    """
    lazrs = require("lazrs", "io")
    vlr = lazrs.LazVlr(description)
    if chunk.size is None:
        return True
    stream.seek(chunk.offset)
    rows, again = bytearray(chunk.points * vlr.item_size()), io.BytesIO()
    with decoding():
        table = [(chunk.points, chunk.size)]
        lazrs.decompress_points_with_chunk_table(stream.read(chunk.size), description, rows, table)
        encoder = lazrs.LasZipCompressor(again, vlr)
        encoder.compress_many(rows)
        encoder.done()
    (end,) = unpack(again, 0, "<q")
    return abs(end - 8 - chunk.size) <= _ENCODERS_DIFFER_BY


def _read_table(stream: BinaryIO, start: int, vlr: Any) -> list[tuple[int, int]]:
    """For each chunk, the points that it has room for and its size in bytes."""
    (table,) = unpack(stream, start, "<q")
    if table == -1:  # A writer that cannot seek puts the table's offset last.
        (table,) = unpack(stream, stream.seek(0, io.SEEK_END) - 8, "<q")
    (count,) = unpack(stream, table, "<4xI")
    check_size(count, "chunks", (count - 1) * vlr.item_size(), table - start)
    stream.seek(start)
    with decoding():
        chunks = require("lazrs", "io").read_chunk_table(stream, vlr)
    check_size(count, "chunks", sum(size for _, size in chunks), table - start)
    return chunks


def _count_layered(stream: BinaryIO, offset: int, size: int, layout: str) -> int:
    """The points in a chunk that opens with one raw point, their count and its layers' sizes."""
    points, *layer_bytes = unpack(stream, offset, layout)
    if struct.calcsize(layout) + sum(layer_bytes) != size:
        raise damaged(f"the layers of the chunk at byte {offset:,} do not fill it")
    return points


def _holds(chunk: bytes, count: int, description: bytes) -> bool:
    """Whether decoding `count` points uses up a chunk without layers, to its last byte."""
    lazrs = require("lazrs", "io")
    # An empty table of chunks, and a mark that shows where the decoder has stopped.
    tail = bytes(8) + b"end"
    alone = io.BytesIO(struct.pack("<q", 8 + len(chunk)) + chunk + tail)
    rest = bytearray(len(tail))
    try:
        with decoding():
            decoder = lazrs.LasZipDecompressor(alone, description)
            for _ in decoded(decoder, count):
                pass
            decoder.read_raw_bytes_into(rest)
    except ValueError:
        return False
    return rest == tail
