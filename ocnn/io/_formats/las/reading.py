"""Opens a LAS or LAZ file: its fields, its coordinate system, and its points a batch at a time."""

import contextlib
import dataclasses
import functools
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ocnn._support import read_ahead, require
from ocnn.io._errors import damaged
from ocnn.io._fields import Fields, canonical_names, exceeds_float64
from ocnn.io._formats.las import parallel
from ocnn.io._formats.las.extra_bytes import Descriptor, describe
from ocnn.io._formats.las.laz import (
    Chunk,
    check_chunks,
    check_version_4,
    for_lazrs,
    is_intact,
    layers_of,
)
from ocnn.io._formats.las.structure import (
    COUNTS,
    GLOBAL_ENCODING,
    LASZIP,
    LEGACY_COUNTS,
    ORIGIN,
    POINT_FORMAT,
    Records,
    check_header,
    check_points,
    decoding,
    find_records,
    undecodable,
)
from ocnn.io._metadata import GEOCENTRIC, IN_DEGREES, Metadata, of_system
from ocnn.io._tables import Request, Selection, Stream

_COMPRESSED = 0x80
_CHECKED_STEP = 16

_PROJECTION = b"LASF_Projection"
_WKT, _KEYS, _DOUBLES = 2112, 34735, 34736
_PREFERS_WKT = 0b10000

# The keys of GeoTIFF, and the values of the first.
_MODEL, _GEOGRAPHIC_SYSTEM = 1024, 2048
_MAP_SYSTEM, _MAP_UNIT, _MAP_UNIT_SIZE = 3072, 3076, 3077
_VERTICAL_SYSTEM, _VERTICAL_UNIT = 4096, 4099
_PROJECTED_MODEL, _MODEL_FAULTS = 1, {2: IN_DEGREES, 3: GEOCENTRIC}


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
    """A file that has passed the checks."""

    path: Path
    records: Records
    header: Any
    descriptors: list[Descriptor]
    fields: dict[str, Field]
    description: bytes
    """The data of its LASzip record, as lazrs takes it."""
    chunks: list[Chunk]
    """Empty unless it has compressed points."""

    @property
    def bounds(self) -> np.ndarray | None:
        """Those of the header, unless the program that wrote it has left them unset."""
        ends = np.array([self.header.mins, self.header.maxs])
        are_set = np.isfinite(ends).all() and ends.any() and (ends[0] <= ends[1]).all()
        return ends if are_set else None

    def batches(self, size: int, dimensions: list[str] | None = None) -> Iterator[Any]:
        """laspy's records, at least one. Only the `dimensions` that are named need be right."""
        laspy, header = require("laspy", "io"), self.header
        dtype, trusts_bounds = header.point_format.dtype(), bool(self.chunks)
        with self._decoder(dimensions and ["z", *dimensions]) as decode:
            for start in range(0, max(header.point_count, 1), size):
                points = np.empty(min(size, header.point_count - start), dtype)
                if len(points):
                    decode(points.view(np.uint8), start, start + len(points))
                if trusts_bounds and (row := self._first_beyond_bounds(points)) is not None:
                    self._check_chunk_of(start + row)
                    trusts_bounds = False
                yield laspy.ScaleAwarePointRecord(
                    points, header.point_format, header.scales, header.offsets
                )

    def is_no_data(self, batch: Any, field: Field) -> np.ndarray | None:
        """Which points have the value that the file declares to be no measurement, if it does."""
        if field.descriptor is None:
            return None
        value = self.descriptors[field.descriptor].no_data(field.element or 0)
        return None if value is None else _element(batch.array[field.dimension], field) == value

    @contextlib.contextmanager
    def _decoder(self, dimensions: list[str] | None) -> Iterator[Any]:
        """Yields a function that fills its bytes with the points from `start` to `end`."""
        count, is_chunked = self.header.point_count, self.chunks and self.chunks[0].size
        with self.path.open("rb") as file:
            file.seek(self.header.offset_to_point_data)
            if is_chunked and parallel.pays_for(count):
                points = {"count": count, "layers": layers_of(dimensions)}
                with parallel.running(
                    "decode", file, self.path, self.description, **points
                ) as other:
                    yield lambda rows, start, end: other.decompress_many(rows)
                return
            with decoding():
                lazrs = require("lazrs", "io") if self.chunks else None
                decoder = lazrs and lazrs.LasZipDecompressor(file, self.description)

            def decode(rows: np.ndarray, start: int, end: int) -> None:
                with decoding(start, end):
                    if decoder:
                        decoder.decompress_many(rows)
                    elif file.readinto(rows.data) != len(rows):
                        raise EOFError("the file ends")

            yield decode

    def _first_beyond_bounds(self, points: np.ndarray) -> int | None:
        if (bounds := self.bounds) is None:
            return None
        with np.errstate(all="ignore"):
            stored = np.sort((bounds - self.header.offsets) / self.header.scales, 0)
        for axis, low, high in zip("XYZ", stored[0] - 1, stored[1] + 1, strict=True):
            # Damage spoils the rest of its chunk, so it shows in a few of the points.
            values = points[axis][::_CHECKED_STEP].copy()
            if values.min() < low or values.max() > high:
                return _CHECKED_STEP * int(((values < low) | (values > high)).argmax())
        return None

    def _check_chunk_of(self, row: int) -> None:
        """Tells damage from a header whose bounds are merely stale."""
        ends = itertools.accumulate(chunk.points for chunk in self.chunks)
        chunk, end = next(pair for pair in zip(self.chunks, ends, strict=True) if row < pair[1])
        with self.path.open("rb") as file:
            if not is_intact(file, chunk, self.description):
                raise undecodable("they leave the bounds of the header", end - chunk.points, end)


def open_stream(path: Path, request: Request) -> Stream:
    source = examine(path)
    count, batches = source.header.point_count, functools.partial(_batches, source)
    return Stream(list(source.fields), count, batches, bounds=source.bounds if count else None)


def _batches(source: Source, selection: Selection) -> Iterator[Fields]:
    too_long, with_gaps = set[str](), set[str]()
    dimensions = [source.fields[name].dimension for name in selection.names]
    for batch in read_ahead(source.batches(selection.size, dimensions)):
        fields = {}
        for name in selection.names:
            field = source.fields[name]
            with decoding():
                values = _element(np.array(batch[field.dimension]), field)
            if (
                name != selection.label_field
                and (gaps := source.is_no_data(batch, field)) is not None
            ):
                if values.dtype in (np.int64, np.uint64) and exceeds_float64(values[~gaps]):
                    too_long.add(name)
                if gaps.any():
                    with_gaps.add(name)
                    values = np.where(gaps, np.nan, values)
            fields[name] = values
        # Features become float32, so only a read of all promises every digit.
        if selection.is_everything and (rounded := too_long & with_gaps):
            raise ValueError(
                f"its field {min(rounded)!r} has no-data values, which are read as NaN, and "
                "integers that floats would round. Read it with labels=, or write the copy as LAS "
                "or LAZ."
            )
        yield fields


def examine(path: Path) -> Source:
    laspy = require("laspy", "io")
    with path.open("rb") as file:
        check_header(file)
        records = find_records(file)
        with decoding():
            header = laspy.LasHeader.read_from(io.BytesIO(_plain_head(records)), read_evlrs=False)
        description, chunks = b"", list[Chunk]()
        if header.are_points_compressed:
            description, chunks = _check_compressed(file, records, header)
        else:
            check_points(file, header, records.points_end)
        described = [record.read(file) for record in records.extra_bytes]
    descriptors = describe(described, header.point_format.num_extra_bytes)
    set_extra_bytes(header, descriptors)
    fields = _fields(header, descriptors)
    return Source(path, records, header, descriptors, fields, description, chunks)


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


def _check_compressed(stream: BinaryIO, records: Records, header: Any) -> tuple[bytes, list[Chunk]]:
    start = header.offset_to_point_data
    # Without points, some writers leave out the table of chunks.
    if not header.point_count and records.points_end - start < header.point_format.size:
        return b"", []
    description = next((r.read(stream) for r in records.vlrs if r.kind == LASZIP), None)
    if description is None:
        raise damaged("its points are compressed, but it has no LASzip record")
    chunks = check_chunks(stream, header, for_lazrs(description))
    check_version_4(stream, start, description, [chunk.points for chunk in chunks])
    return for_lazrs(description), chunks if header.point_count else []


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


def read_metadata(path: Path, request: Request) -> Metadata:
    found: dict[int, bytes] = {}
    with path.open("rb") as stream:
        check_header(stream)
        records = find_records(stream)
        for record in (*records.vlrs, *records.evlrs):
            if record.user == _PROJECTION or record.kind == (b"liblas", _WKT):
                found.setdefault(record.record_id, record.read(stream))
    text = found.get(_WKT, b"").partition(b"\0")[0].decode(errors="replace").strip(" \r\n'\"")
    by_text = of_system(text) if text else Metadata()
    keys = _keys(found.get(_KEYS, b""), found.get(_DOUBLES, b""))
    first, second = _of_keys(keys), by_text
    if records.head[GLOBAL_ENCODING] & _PREFERS_WKT:
        first, second = second, first
    # A file may have both, and the header says which counts. The other fills in what that lacks.
    is_silent = first.unit is None and first.fault not in _MODEL_FAULTS.values()
    chosen = second if is_silent and (second.unit or second.fault) else first
    vertical = first.vertical_unit or second.vertical_unit
    return dataclasses.replace(
        chosen, vertical_unit=vertical, geotiff_keys=(*sorted(keys.items()),)
    )


def _keys(directory: bytes, doubles: bytes) -> dict[int, float]:
    """The keys whose value is a number. Each row is a key, a place, a count and a value."""
    rows = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:].tolist()
    numbers = np.frombuffer(doubles, "<f8", len(doubles) // 8).tolist()
    return {
        key: numbers[value] if place else value
        for key, place, _, value in rows
        if not place or (place == _DOUBLES and value < len(numbers))
    }


def _of_keys(keys: dict[int, float]) -> Metadata:
    if not keys:
        return Metadata()
    is_map = keys.get(_MODEL) == _PROJECTED_MODEL or _MAP_SYSTEM in keys
    codes = [keys.get(_MAP_SYSTEM if is_map else _GEOGRAPHIC_SYSTEM), keys.get(_VERTICAL_SYSTEM)]
    # A code that is not EPSG's stands for a system of the file's own, which other keys describe.
    plan, heights = (of_system(f"EPSG:{code}") if code else Metadata() for code in codes)
    units = require("pyproj", "io").database.get_units_map("EPSG", "linear", True).values()
    metres = {float(unit.code): unit.conv_factor for unit in units}
    # A key for a unit overrules the system's own: "NAVD88 height" in feet is common.
    size = keys.get(_MAP_UNIT_SIZE, 0)
    unit = metres.get(keys.get(_MAP_UNIT, 0)) or (size if 0 < size < np.inf else plan.unit)
    vertical = metres.get(keys.get(_VERTICAL_UNIT, 0)) or heights.vertical_unit
    if plan.unit is None:
        fault = plan.fault if plan.fault in _MODEL_FAULTS.values() else None
        if fault := fault or _MODEL_FAULTS.get(int(keys.get(_MODEL, 0))):
            return Metadata(plan.wkt, None, vertical, fault)
    wkt = None
    if plan.wkt and (unit, vertical) == (plan.unit, heights.vertical_unit):
        wkt = of_system(f"EPSG:{codes[0]}+{codes[1]}").wkt if vertical else plan.wkt
    return Metadata(wkt, unit, vertical, None, plan.is_web_mercator)
