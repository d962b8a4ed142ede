"""The parts of a LAS or LAZ file, and the checks that make a damaged one a `ValueError`.

Its counts are checked against its size first: laspy and lazrs loop over and allocate for whatever
they say, and a failed allocation in lazrs ends the process instead of raising.

VLRs, EVLRs and waveform packets are located here and copied as bytes. laspy refuses names that are
not ASCII, rewrites the records that it knows with losses, and would hold all waveforms in memory.
"""

import contextlib
import dataclasses
import io
import math
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from ocnn.io._errors import check_rows, check_size, damaged

# Byte offsets in the header of the file.
GLOBAL_ENCODING = 6
ORIGIN = slice(26, 94)  # The system, the software and the date.
HEADER_SIZE = 94
POINT_FORMAT = 104
LEGACY_COUNTS = 107
WAVEFORM_START = 227
EVLR_START = 235
COUNTS = 247

EXTRA_BYTES = (b"LASF_Spec", 4)
LASZIP = (b"laszip encoded", 22204)
_WAVEFORM_ID = 65535

VLR_HEADER = struct.Struct("<2x16sHH32x")
_EVLR_HEADER = struct.Struct("<2x16sHQ32x")

_BLOCK_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Record:
    """Where a VLR or an EVLR lies in its file."""

    user: bytes
    record_id: int
    start: int
    body: int
    """Where its header ends and its data starts."""
    end: int

    @property
    def kind(self) -> tuple[bytes, int]:
        return self.user, self.record_id

    @property
    def is_waveforms(self) -> bool:
        return self.record_id == _WAVEFORM_ID and self.user.startswith(b"LAS")

    def read(self, stream: BinaryIO) -> bytes:
        """Its data, without the header."""
        stream.seek(self.body)
        return stream.read(self.end - self.body)


@dataclasses.dataclass(frozen=True)
class Records:
    """Everything in a file but its points."""

    head: bytes
    """All bytes before the points."""
    vlrs: list[Record]
    evlrs: list[Record]
    """In the file's order. Waveform packets are among them, even if the header counts no EVLR."""
    points_end: int

    @property
    def extra_bytes(self) -> list[Record]:
        """The records that describe extra bytes, of which there should be one at most."""
        return [record for record in (*self.vlrs, *self.evlrs) if record.kind == EXTRA_BYTES]


def find_records(stream: BinaryIO) -> Records:
    end = stream.seek(0, io.SEEK_END)
    (minor,) = unpack(stream, 25, "<B")
    header_size, start, count = unpack(stream, HEADER_SIZE, "<HII")
    check_size(count, "VLRs", max(start, header_size), end)
    vlrs = _chain(stream, VLR_HEADER, "VLRs", count, header_size, start)
    evlrs = []
    if minor >= 4:
        first, count = unpack(stream, EVLR_START, "<QI")
        evlrs = _chain(stream, _EVLR_HEADER, "EVLRs", count, first, end)
    if minor >= 3:
        evlrs = sorted(evlrs + _waveforms(stream, start, end, evlrs), key=lambda r: r.start)
    stream.seek(0)
    return Records(stream.read(start), vlrs, evlrs, evlrs[0].start if evlrs else end)


def _chain(
    stream: BinaryIO, header: struct.Struct, what: str, count: int, start: int, end: int
) -> list[Record]:
    """`count` records that follow one another from `start`, and must not pass `end`."""
    if count:
        check_size(count, what, count * header.size, end - start)
    records, at = [], start
    for _ in range(count):
        user, record_id, size = unpack(stream, at, header.format)
        body = at + header.size
        records.append(Record(user.partition(b"\0")[0], record_id, at, body, body + size))
        at = body + size
        check_size(count, what, at - start, end - start)
    return records


def _waveforms(stream: BinaryIO, points_start: int, end: int, evlrs: list[Record]) -> list[Record]:
    """Packets that are none of the `evlrs`. Programs that drop them often leave their offset."""
    (start,) = unpack(stream, WAVEFORM_START, "<Q")
    if any(record.start <= start < record.end for record in evlrs):
        return []
    # Their stated size is often wrong, so they reach as far as they can.
    end = min((record.start for record in evlrs if record.start > start), default=end)
    if not points_start <= start <= end - _EVLR_HEADER.size:
        return []
    user, record_id, _ = unpack(stream, start, _EVLR_HEADER.format)
    record = Record(user.partition(b"\0")[0], record_id, start, start + _EVLR_HEADER.size, end)
    return [record] if record.is_waveforms else []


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
