"""Makes a damaged LAS or LAZ file a `ValueError`.

Its counts are checked against its size first: laspy and lazrs loop over and allocate for whatever
they say, and a failed allocation in lazrs ends the process instead of raising.
"""

import contextlib
import io
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ocnn._support import require
from ocnn.io._core import check_rows, check_size, damaged, warn

# How many bytes after the last point must be zero to count as padding.
_PADDING_BYTES = 1 << 16
_LAYERED_COMPRESSOR = 3
# By LASzip item type: the core fields, RGB, RGB with NIR, wave packets. Extra bytes have one each.
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}
# A hundred times the usual chunk. lazrs allocates a whole chunk, however few points it has.
_LARGEST_SPARE_CHUNK = 5_000_000


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Turns the many exceptions that laspy and lazrs raise on a bad file into one."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (KeyboardInterrupt, SystemExit, MemoryError, ModuleNotFoundError, OSError):
        raise
    except BaseException as error:  # A panic in lazrs is not an Exception.
        raise damaged(f"it cannot be decoded ({type(error).__name__}: {error})") from error


def unpack(stream: BinaryIO, offset: int, layout: str) -> tuple[Any, ...]:
    """The values at `offset`, in the `layout` of the `struct` module."""
    size = struct.calcsize(layout)
    if not 0 <= offset <= stream.seek(0, io.SEEK_END) - size:
        raise damaged(f"it refers to byte {offset:,}, and has only {stream.tell():,}")
    stream.seek(offset)
    return struct.unpack(layout, stream.read(size))


def check_header(stream: BinaryIO) -> None:
    """Checks the signature, the version and the grid of the coordinates."""
    if stream.read(4) != b"LASF":
        raise ValueError("not a LAS or LAZ file: it does not start with 'LASF'. Check its suffix.")
    major, minor = unpack(stream, 24, "<BB")
    if major != 1 or minor > 5:
        raise ValueError(f"LAS {major}.{minor} is not a known version. Export it as LAS 1.4.")
    grid = unpack(stream, 131, "<6d")
    if not all(grid[:3]) or not all(math.isfinite(value * 2**32) for value in grid):
        raise damaged(f"its scales {grid[:3]} and offsets {grid[3:]} give no coordinates")


def check_points(path: Path, stream: BinaryIO, header: Any, end: int) -> None:
    """Checks that an uncompressed file has the header's number of points before byte `end`."""
    start, count, size = header.offset_to_point_data, header.point_count, header.point_format.size
    check_size(count, "points", count * size, end - start)
    surplus = end - start - count * size
    stream.seek(end - surplus)
    if surplus >= size and any(stream.read(min(surplus, _PADDING_BYTES))):
        if surplus % size == 0:
            check_rows(count, "points", count + surplus // size)
        warn(
            path,
            f"{surplus:,} bytes after its {count:,} points are ignored. "
            "If it should have more points, export it again.",
        )
    stream.seek(start)


def check_chunks(stream: BinaryIO, header: Any) -> None:
    """Checks a LAZ file's chunks, and leaves `stream` at the first point."""
    lazrs = require("lazrs", "io")
    start, end = header.offset_to_point_data, stream.seek(0, io.SEEK_END)
    with decoding():
        description = header.vlrs.get("LasZipVlr")[0].record_data
        vlr = lazrs.LazVlr(description)
        compressor, item_count = struct.unpack_from("<H30xH", description)
        items = list(struct.iter_unpack("<HHH", description[34 : 34 + 6 * item_count]))
    if vlr.item_size() != header.point_format.size:
        raise damaged("the header and the LASzip record disagree on the size of a point")
    if compressor < 2:  # The first LASzip wrote one stream, without chunks.
        stream.seek(start)
        return

    (table,) = unpack(stream, start, "<q")
    if table == -1:  # A writer that cannot seek puts the table's offset last.
        (table,) = unpack(stream, end - 8, "<q")
    (chunk_count,) = unpack(stream, table, "<4xI")
    check_size(chunk_count, "chunks", (chunk_count - 1) * vlr.item_size(), table - start)
    stream.seek(start)
    with decoding():
        chunks = lazrs.read_chunk_table(stream, vlr)
    check_size(chunk_count, "chunks", sum(size for _, size in chunks), table - start)
    capacities = [points for points, _ in chunks]
    if max(capacities, default=0) > max(header.point_count, _LARGEST_SPARE_CHUNK):
        raise damaged(f"it has {header.point_count:,} points, and a chunk of {max(capacities):,}")

    held = sum(capacities)
    if compressor == _LAYERED_COMPRESSOR:
        layers = sum(_LAYERS.get(kind, size) for kind, size, _ in items)
        held = _count_layered(stream, start + 8, chunks, f"<{vlr.item_size()}xI{layers}I")
        check_rows(header.point_count, "points", held)
    # Without layers the last chunk does not state its count, but all others are full.
    elif not sum(capacities[:-1]) <= header.point_count <= held:
        raise damaged(f"the header promises {header.point_count:,} points, the chunks {held:,}")
    stream.seek(start)


def _count_layered(
    stream: BinaryIO, offset: int, chunks: list[tuple[int, int]], layout: str
) -> int:
    """The points in chunks that open with one raw point, their count and their layers' sizes."""
    total = 0
    for capacity, size in chunks:
        if capacity and size:
            points, *layer_bytes = unpack(stream, offset, layout)
            if struct.calcsize(layout) + sum(layer_bytes) != size:
                raise damaged(f"the layers of the chunk at byte {offset:,} do not fill it")
            total += points
        offset += size
    return total
