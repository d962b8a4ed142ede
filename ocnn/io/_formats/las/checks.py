"""Makes a damaged LAS or LAZ file a `ValueError`.

Its counts are checked against its size first: laspy and lazrs loop over and allocate for whatever
they say, and a failed allocation in lazrs ends the process instead of raising.
"""

import contextlib
import io
import math
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from ocnn.io._core import check_rows, check_size, damaged

_BLOCK_BYTES = 1 << 20


@contextlib.contextmanager
def decoding(*span: int) -> Iterator[None]:
    """Turns the many exceptions that laspy and lazrs raise on a bad file into one."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (KeyboardInterrupt, SystemExit, MemoryError, ModuleNotFoundError, OSError):
        raise
    except BaseException as error:  # A panic in lazrs is not an Exception.
        raise undecodable(f"{type(error).__name__}: {error}", *span) from error


def undecodable(cause: str, *span: int) -> ValueError:
    """The error for a file, or for a `span` of its points, which counts from 0 as a slice does."""
    what = f"its points {span[0] + 1:,} to {span[1]:,}" if span else "it"
    return damaged(f"{what} cannot be decoded ({cause})")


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


def check_points(stream: BinaryIO, header: Any, end: int) -> None:
    """Checks that an uncompressed file has just the header's number of points before byte `end`."""
    start, count, size = header.offset_to_point_data, header.point_count, header.point_format.size
    check_size(count, "points", count * size, end - start)
    surplus = end - start - count * size
    # Zeros are padding, and fewer bytes than a point has cannot hide one.
    if surplus < size or not any(
        block.strip(b"\0") for block in blocks(stream, end - surplus, end)
    ):
        return
    if surplus % size == 0:
        check_rows(count, "points", count + surplus // size)
    raise damaged(
        f"{surplus:,} bytes after its {count:,} points belong to no record, and may be more points"
    )


def blocks(stream: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    """The bytes from `start` to `end`, which may be too many to hold at once."""
    stream.seek(start)
    for at in range(start, end, _BLOCK_BYTES):
        yield stream.read(min(_BLOCK_BYTES, end - at))
