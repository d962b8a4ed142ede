"""Where lazrs differs from LASzip, which defines LAZ and which most other programs use.

A point is compressed as a row of items, such as its core fields and its colour, and the LASzip
record gives the version of each.
"""

import contextlib
import functools
import operator
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ocnn._support import require
from ocnn.io._formats.las.checks import decoding
from ocnn.io._formats.las.records import LASZIP, find_records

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


class Item(NamedTuple):
    kind: int
    size: int
    version: int


def items_of(description: bytes) -> list[Item]:
    """The items in the data of a LASzip record."""
    with decoding():
        (count,) = struct.unpack_from("<H", description, _ITEM_COUNT)
        return [Item(*struct.unpack_from("<3H", description, _ITEMS + 6 * i)) for i in range(count)]


def decoded(decoder: Any, count: int) -> Iterator[np.ndarray]:
    """The next `count` points of a lazrs decoder, some at a time, as rows of bytes."""
    size = decoder.vlr().item_size()
    for start in range(0, count, _STEP_POINTS):
        rows = np.zeros((min(_STEP_POINTS, count - start), size), np.uint8)
        decoder.decompress_many(rows.reshape(-1))
        yield rows


def for_lazrs(description: bytes) -> bytes:
    """The record with version 3 in place of 4, which lazrs lacks. See `check_version_4`."""
    versions = [item.version for item in items_of(description)]
    if max(versions, default=0) > 4:
        raise _unsupported(f"LASzip items of version {max(versions)}")
    return _with_versions(description, [min(version, 3) for version in versions])


def check_version_4(stream: BinaryIO, start: int, description: bytes, counts: list[int]) -> None:
    """Refuses the files in which the versions 3 and 4 differ, given the points in each chunk.

    They differ only in the items after the core fields, once the scanner channel has changed
    within a chunk.
    """
    items = items_of(description)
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
    items = items_of(description)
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
        for rows in decoded(_decoder(stream, description, "WAVEPACKET"), header.point_count):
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
    columns = (rows[:, _CHANNEL_BYTE] & _CHANNEL_BITS for rows in decoded(decoder, count))
    return {channel for column in columns for channel in np.unique(column).tolist()}


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"it is compressed with {what}, which the library lazrs cannot decode. "
        "Convert it to .las with LASzip first: laszip -i tile.laz -o tile.las."
    )
