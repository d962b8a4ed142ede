"""The compressed points of a LAZ file: checking their chunks, and making up for lazrs.

The chunks must hold the points of the header, no fewer and no more. A point is compressed as a row
of items, such as its core fields and its colour, and the LASzip record gives the version of each.
In some of these lazrs differs from LASzip, which defines LAZ and which most other programs use.
"""

import contextlib
import functools
import io
import operator
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ocnn._support import require
from ocnn.io._errors import check_rows, check_size, damaged
from ocnn.io._formats.las.structure import LASZIP, decoding, find_records, unpack

_LAYERED_COMPRESSOR = 3
# By LASzip item type: the core fields, RGB, RGB with NIR, wave packets. Extra bytes have one each.
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}
# A hundred times the usual chunk. lazrs allocates a whole chunk, however few points it has.
_LARGEST_SPARE_CHUNK = 5_000_000
# Two encoders may end each layer of the same points with a byte more or less.
_ENCODERS_DIFFER_BY = 16

_ITEM_COUNT, _ITEMS = 32, 34
_OLD_WAVE_PACKET, _WAVE_PACKET = 9, 13
_WAVE_PACKET_BYTES = 29
_CHANNEL_BYTE, _CHANNEL_BITS = 15, 0b110000
_STEP_POINTS = 50_000
# Those that a model usually reads. The point formats from 6 on compress each layer by itself.
_LAYER_OF = {
    **dict.fromkeys(("x", "y", "return_number", "number_of_returns"), "XY_RETURNS_CHANNEL"),
    **dict.fromkeys(("red", "green", "blue"), "RGB"),
    **{name: name.upper() for name in ("z", "intensity", "classification")},
    "withheld": "FLAGS",
}


class Chunk(NamedTuple):
    """Points that are compressed together, and the bytes of the file that they take."""

    points: int
    offset: int
    size: int | None
    """None in the files of the first LASzip, which are one stream."""


class Item(NamedTuple):
    kind: int
    size: int
    version: int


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
    return sum(_LAYERS.get(item.kind, item.size) for item in _items_of(description))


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
            for _ in _decoded(decoder, count):
                pass
            decoder.read_raw_bytes_into(rest)
    except ValueError:
        return False
    return rest == tail


def _items_of(description: bytes) -> list[Item]:
    """The items in the data of a LASzip record."""
    with decoding():
        (count,) = struct.unpack_from("<H", description, _ITEM_COUNT)
        return [Item(*struct.unpack_from("<3H", description, _ITEMS + 6 * i)) for i in range(count)]


def _decoded(decoder: Any, count: int) -> Iterator[np.ndarray]:
    """The next `count` points of a lazrs decoder, some at a time, as rows of bytes."""
    size = decoder.vlr().item_size()
    for start in range(0, count, _STEP_POINTS):
        rows = np.zeros((min(_STEP_POINTS, count - start), size), np.uint8)
        decoder.decompress_many(rows.reshape(-1))
        yield rows


def for_lazrs(description: bytes) -> bytes:
    """The record with version 3 in place of 4, which lazrs lacks. See `check_version_4`."""
    versions = [item.version for item in _items_of(description)]
    if max(versions, default=0) > 4:
        raise _unsupported(f"LASzip items of version {max(versions)}")
    return _with_versions(description, [min(version, 3) for version in versions])


def check_version_4(stream: BinaryIO, start: int, description: bytes, counts: list[int]) -> None:
    """Refuses the files in which the versions 3 and 4 differ, given the points in each chunk.

    They differ only in the items after the core fields, once the scanner channel has changed
    within a chunk.
    """
    items = _items_of(description)
    if len(items) == 1 or all(item.version != 4 for item in items):
        return
    stream.seek(start)
    with decoding():
        decoder = _decoder(stream, for_lazrs(description), "XY_RETURNS_CHANNEL")
        is_mixed = any(len(_channels(decoder, count)) > 1 for count in counts)
    if is_mixed:
        raise _unsupported("LASzip items of version 4 for several scanner channels")


def wave_checksum(rows: np.ndarray, point_format: Any, previous: int) -> int:
    """Adds points, as rows of bytes, to a checksum of their wave packets."""
    if not point_format.has_waveform_packet:
        return previous
    end = point_format.num_standard_bytes
    return zlib.crc32(rows[:, end - _WAVE_PACKET_BYTES : end].tobytes(), previous)


def finish_wave_packets(stream: BinaryIO, header: Any, checksum: int) -> None:
    """Makes sure that LASzip reads the wave packets, with this checksum, that lazrs has written."""
    found = find_records(stream)
    record = next(record for record in found.vlrs if record.kind == LASZIP)
    description = record.read(stream)
    items = _items_of(description)
    # In point formats 4 and 5 lazrs writes version 1 but calls it 2, which LASzip refuses.
    versions = [1 if item.kind == _OLD_WAVE_PACKET else item.version for item in items]
    stream.seek(record.body)
    stream.write(_with_versions(description, versions))
    if not header.point_count or all(item.kind != _WAVE_PACKET for item in items):
        return
    # In point formats 9 and 10 it changes most packets that follow a change of scanner channel.
    stream.seek(len(found.head))
    written = 0
    with contextlib.suppress(ValueError), decoding():  # The result may not even be decodable.
        for rows in _decoded(_decoder(stream, description, "WAVEPACKET"), header.point_count):
            written = wave_checksum(rows, header.point_format, written)
    if written != checksum:
        raise ValueError(
            "a LAZ copy would corrupt its waveform fields, since the library lazrs cannot compress "
            "those of several scanner channels. Write the copy as .las."
        )


def has_own_layer(dimension: str) -> bool:
    """Whether `layers_of` knows the layer, and does not answer with all."""
    return dimension in _LAYER_OF


def layers_of(dimensions: Iterable[str] | None) -> int:
    """lazrs's flags for the layers that hold these of laspy's dimensions, or with None for all."""
    names = {_LAYER_OF.get(name, "ALL") for name in (["all"] if dimensions is None else dimensions)}
    flags = (getattr(require("lazrs", "io"), f"SELECTIVE_DECOMPRESS_{name}") for name in names)
    return functools.reduce(operator.or_, flags, 0)


def _with_versions(description: bytes, versions: list[int]) -> bytes:
    data = bytearray(description)
    for position, version in enumerate(versions):
        struct.pack_into("<H", data, _ITEMS + 6 * position + 4, version)
    return bytes(data)


def _decoder(stream: BinaryIO, description: bytes, layer: str) -> Any:
    """A decoder that skips all but one layer of each chunk."""
    lazrs = require("lazrs", "io")
    selection = lazrs.DecompressionSelection(getattr(lazrs, f"SELECTIVE_DECOMPRESS_{layer}"))
    return lazrs.LasZipDecompressor(stream, description, selection)


def _channels(decoder: Any, count: int) -> set[int]:
    columns = (rows[:, _CHANNEL_BYTE] & _CHANNEL_BITS for rows in _decoded(decoder, count))
    return {channel for column in columns for channel in np.unique(column).tolist()}


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"it is compressed with {what}, which the library lazrs cannot decode. "
        "Convert it to .las with LASzip first: laszip -i tile.laz -o tile.las."
    )
