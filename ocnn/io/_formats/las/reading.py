"""Opens a LAS or LAZ file, and reads its points a million at a time."""

import contextlib
import dataclasses
import io
import multiprocessing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ocnn._support import require
from ocnn.io._core import (
    NORMALS,
    XYZ,
    Request,
    Table,
    canonical_names,
    damaged,
    exceeds_float64,
    find_field,
)
from ocnn.io._formats.las.checks import check_header, check_points, decoding
from ocnn.io._formats.las.chunks import check_chunks
from ocnn.io._formats.las.codec import check_version_4, for_lazrs
from ocnn.io._formats.las.extra_bytes import Descriptor, describe
from ocnn.io._formats.las.records import (
    COUNTS,
    LASZIP,
    LEGACY_COUNTS,
    ORIGIN,
    POINT_FORMAT,
    Records,
    find_records,
)

BATCH_POINTS = 1_000_000
_COMPRESSED = 0x80


@dataclasses.dataclass(frozen=True)
class Field:
    """Where laspy has one value for each point."""

    dimension: str
    element: int | None
    """The position in the dimension, if that is an array."""
    descriptor: int | None
    """The position among the file's descriptors, if it is declared as extra bytes."""


@dataclasses.dataclass(frozen=True)
class Source:
    """An open file that has passed the checks."""

    stream: BinaryIO
    records: Records
    reader: Any
    descriptors: list[Descriptor]
    fields: dict[str, Field]

    def batches(self) -> Iterator[Any]:
        """At least one batch, so that a file without points still shows its fields' types."""
        for _ in range(0, max(self.reader.header.point_count, 1), BATCH_POINTS):
            with decoding():
                batch = self.reader.read_points(BATCH_POINTS)
            yield batch

    def is_no_data(self, batch: Any, field: Field) -> np.ndarray:
        """Which points have the value that the file declares to be no measurement."""
        if field.descriptor is not None:
            stored = _element(batch.array[field.dimension], field)
            value = self.descriptors[field.descriptor].no_data(field.element or 0)
            if value is not None:
                return stored == value
        return np.zeros(len(batch), bool)


def read(path: Path, request: Request) -> Table:
    with opened(path) as source:
        wanted = list(source.fields)
        asked = [find_field(name, source.fields) for name in request.fields or ()]
        if request.fields is not None:
            wanted = [name for name in wanted if name in {*XYZ, *NORMALS, *asked}]
        labels = request.label_field and find_field(request.label_field, source.fields)
        # Grown a batch at a time: only decompressing them proves that the points are there.
        parts: dict[str, list[np.ndarray]] = {name: [] for name in wanted}
        too_long = set()
        for batch in source.batches():
            for name in wanted:
                field = source.fields[name]
                with decoding():
                    values = _element(np.array(batch[field.dimension]), field)
                missing = source.is_no_data(batch, field)
                if values.dtype in (np.int64, np.uint64) and exceeds_float64(values[~missing]):
                    too_long.add(name)
                is_only_labels = name == labels and asked.count(name) == 1
                if not is_only_labels and missing.any():
                    values = np.where(missing, np.nan, values)
                parts[name].append(values)
    fields = {name: np.concatenate(parts.pop(name)) for name in wanted}
    # Features become float32, so only a read of all promises every digit.
    if request.fields is None and (rounded := [n for n in too_long if fields[n].dtype.kind == "f"]):
        raise ValueError(
            f"its field {min(rounded)!r} has no-data values, which are read as NaN, and integers "
            "that floats would round. Read it with labels=, or write the copy as LAS or LAZ."
        )
    return Table(fields)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Source]:
    laspy = require("laspy", "io")
    with path.open("rb") as stream:
        check_header(stream)
        records = find_records(stream)
        with io.BufferedReader(_Overlaid(path, _plain_head(records))) as plain:
            with decoding():
                reader = laspy.LasReader(plain, closefd=False, read_evlrs=False)
            header = reader.header
            reader.laz_backend = backend(header.point_count)
            if header.are_points_compressed:
                _check_compressed(stream, records, header)
            else:
                check_points(stream, header, records.points_end)
            described = [record.read(stream) for record in records.extra_bytes]
            descriptors = describe(described, header.point_format.num_extra_bytes)
            set_extra_bytes(header, descriptors)
            yield Source(stream, records, reader, descriptors, _fields(header, descriptors))


def set_extra_bytes(header: Any, descriptors: list[Descriptor]) -> None:
    """Gives laspy's point format these extra bytes, under names that cannot clash with its own."""
    params = require("laspy", "io").ExtraBytesParams
    point_format = header.point_format
    point_format.dimensions = list(point_format.standard_dimensions)
    for position, item in enumerate(descriptors):
        if item.dtype.itemsize:
            scales, offsets = item.grid
            point_format.add_extra_dimension(
                params(dimension_of(position), item.dtype, scales=scales, offsets=offsets)
            )


def dimension_of(descriptor: int) -> str:
    """laspy's name for the field at this position among the descriptors."""
    return f"extra {descriptor}"


def backend(count: int) -> Any:
    """The LAZ codec for a file of `count` points."""
    backends = require("laspy", "io").LazBackend
    # lazrs's thread pool does not survive a fork, so a data loader's worker would hang on it.
    in_worker = multiprocessing.parent_process() is not None
    return backends.Lazrs if in_worker or count < BATCH_POINTS else backends.LazrsParallel


class _Overlaid(io.FileIO):
    """A file whose first bytes read as `head`."""

    def __init__(self, path: Path, head: bytes) -> None:
        super().__init__(path)
        self._head = head

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer)
        overlay = self._head[start : start + count]
        buffer[: len(overlay)] = overlay
        return count


def _check_compressed(stream: BinaryIO, records: Records, header: Any) -> None:
    start = header.offset_to_point_data
    # Without points, some writers leave out the table of chunks.
    if not header.point_count and records.points_end - start < header.point_format.size:
        return
    description = next((r.read(stream) for r in records.vlrs if r.kind == LASZIP), None)
    if description is None:
        raise damaged("its points are compressed, but it has no LASzip record")
    counts = check_chunks(stream, header, for_lazrs(description))
    check_version_4(stream, start, description, counts)


def _plain_head(records: Records) -> bytes:
    """The header and VLRs as laspy gets them: it recognises no record but that of LASzip."""
    head = bytearray(records.head)
    head[ORIGIN] = bytes(len(head[ORIGIN]))  # laspy fails on some dates.
    for record in records.vlrs:
        if record.kind != LASZIP:
            head[record.start + 2 : record.start + 18] = bytes(16)
        elif head[POINT_FORMAT] & _COMPRESSED:
            head[record.body : record.end] = for_lazrs(records.head[record.body : record.end])
    # Some programs write the header of LAS 1.4, and fill in only the count of older versions.
    if len(head) >= COUNTS + 8 and head[25] >= 4 and not any(head[COUNTS : COUNTS + 8]):
        head[COUNTS : COUNTS + 4] = head[LEGACY_COUNTS : LEGACY_COUNTS + 4]
    return bytes(head)


def _fields(header: Any, descriptors: list[Descriptor]) -> dict[str, Field]:
    """The fields under their canonical names."""
    positions = {dimension_of(i): i for i in range(len(descriptors))}
    names: list[str] = []
    fields: list[Field] = []
    for dimension in header.point_format.dimensions:
        # laspy's X, Y and Z are the stored integers; x, y and z are scaled and offset.
        key = dimension.name.lower() if dimension.is_standard else dimension.name
        position = positions.get(key)
        name = key if position is None else descriptors[position].name
        elements = range(dimension.num_elements) if dimension.num_elements > 1 else [None]
        names += [name if element is None else f"{name}_{element}" for element in elements]
        fields += [Field(key, element, position) for element in elements]
    return dict(zip(canonical_names(names), fields, strict=True))


def _element(values: np.ndarray, field: Field) -> np.ndarray:
    return values if field.element is None else values[:, field.element]
