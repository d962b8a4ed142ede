"""The records around the points of a LAS file: VLRs, EVLRs and waveform packets.

They are located here and copied as bytes. laspy refuses names that are not ASCII, rewrites the
records that it knows with losses, and would hold all waveforms in memory.
"""

import dataclasses
import io
import struct
from typing import BinaryIO

from ocnn.io._core import check_size
from ocnn.io._formats.las.checks import unpack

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
