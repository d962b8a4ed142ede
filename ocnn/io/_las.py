"""LAS and LAZ, through laspy, a million points at a time."""

import bisect
import contextlib
import copy
import multiprocessing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ocnn._atomic import replacing
from ocnn._extras import require
from ocnn.io._las_checks import check_chunks, check_layout, decoding
from ocnn.io._names import NORMALS, XYZ, canonical_names, find
from ocnn.io._table import Fields, Labelling, Request, Table, label_column, storable

_BATCH_POINTS = 1_000_000


def read(path: Path, request: Request) -> Table:
    with _opened(path) as reader:
        dimensions = _dimensions(reader.header.point_format)
        wanted = list(dimensions)
        if request.fields is not None:
            asked = {find(name, dimensions) for name in request.fields}
            wanted = [name for name in dimensions if name in {*XYZ, *NORMALS, *asked}]
        # Grown a batch at a time: only decompressing them proves that the points are there.
        parts: dict[str, list[np.ndarray]] = {name: [] for name in wanted}
        with decoding():
            for batch in _batches(reader):
                for name in wanted:
                    dimension, element = dimensions[name]
                    values = np.array(batch[dimension])
                    parts[name].append(values if element is None else values[:, element])
    return Table({name: np.concatenate(parts.pop(name)) for name in wanted})


def relabel(source: Path, destination: Path, labelling: Labelling) -> None:
    laspy = require("laspy", "io")
    labels = labelling.labels
    with replacing(destination) as stream, _opened(source) as reader:
        labelling.check_count(reader.header.point_count)
        dimensions = _dimensions(reader.header.point_format)
        position = labelling.position(list(dimensions))
        is_new = position == len(dimensions)
        dimension = labelling.field if is_new else list(dimensions.values())[position][0]
        if not is_new:
            _check_fit(reader.header.point_format, dimension, labels)

        with decoding():
            header, evlrs = _header_for_copy(reader.header)
            if is_new:
                header.add_extra_dim(laspy.ExtraBytesParams(dimension, label_column(labels).dtype))
            with _writer(stream, header, destination, len(labels)) as writer:
                for index, batch in enumerate(_batches(reader)):
                    batch = _widened(batch, header) if is_new else batch
                    batch[dimension] = labels[index * _BATCH_POINTS :][: len(batch)]
                    writer.write_points(batch)
                if evlrs:
                    writer.write_evlrs(laspy.vlrs.vlrlist.VLRList(evlrs))


def _header_for_copy(source: Any) -> tuple[Any, list[Any]]:
    """The header and the EVLRs, changed only where they could not be written as they are."""
    header = copy.deepcopy(source)
    # laspy reads, but does not write, version 1.0 and a format newer than its file's version.
    first_minor = 1 + bisect.bisect([2, 4, 6], header.point_format.id)
    header.version = type(header.version)(1, max(header.version.minor, first_minor))
    # A COPC index gives byte offsets into the source, which would be wrong in the copy.
    header.vlrs[:] = [record for record in header.vlrs if record.user_id != "copc"]
    return header, [_in_ascii(record) for record in header.evlrs or () if record.user_id != "copc"]


def write(path: Path, table: Table) -> None:
    laspy = require("laspy", "io")
    fields = {name: storable(name, values) for name, values in table.fields.items()}
    point_format = 8 if "nir" in fields else 7 if "red" in fields else 6
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.generating_software = "ocnn"
    header.global_encoding.wkt = True  # Required of these point formats.
    header.scales, header.offsets = _grid(fields)
    standard = set(header.point_format.dimension_names)
    for name, values in fields.items():
        if name in standard:
            _check_fit(header.point_format, name, values)
        elif name not in XYZ:
            header.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype))

    count = len(fields["x"])
    with replacing(path) as stream, _writer(stream, header, path, count) as writer:
        for start in range(0, count, _BATCH_POINTS):
            size = min(_BATCH_POINTS, count - start)
            batch = laspy.ScaleAwarePointRecord.zeros(size, header=header)
            batch["return_number"] = batch["number_of_returns"] = np.ones(size, np.uint8)
            for name, values in fields.items():
                dtype = np.float64 if name in XYZ else np.asarray(batch[name]).dtype
                batch[name] = values[start : start + size].astype(dtype)
            writer.write_points(batch)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    laspy = require("laspy", "io")
    with path.open("rb") as stream:
        check_layout(stream)
        with decoding():
            reader = laspy.LasReader(stream, closefd=False)
        reader.laz_backend = _backend(reader.header.point_count)
        if reader.header.are_points_compressed and reader.header.point_count:
            check_chunks(stream, reader.header)
        yield reader


def _backend(count: int) -> Any:
    backends = require("laspy", "io").LazBackend
    # lazrs's thread pool does not survive a fork, so a data loader's worker would hang on it.
    in_worker = multiprocessing.parent_process() is not None
    return backends.Lazrs if in_worker or count < _BATCH_POINTS else backends.LazrsParallel


def _writer(stream: BinaryIO, header: Any, path: Path, count: int) -> Any:
    compress = path.suffix.lower() == ".laz"
    if compress:
        require("lazrs", "io")
    return require("laspy", "io").LasWriter(
        stream, header, compress, _backend(count), closefd=False, encoding_errors="ignore"
    )


def _batches(reader: Any) -> Iterator[Any]:
    """At least one batch, so that a file without points still shows its fields' types."""
    for _ in range(0, max(reader.header.point_count, 1), _BATCH_POINTS):
        yield reader.read_points(_BATCH_POINTS)


def _dimensions(point_format: Any) -> dict[str, tuple[str, int | None]]:
    """For each canonical name, laspy's dimension and, if that is an array, the element."""
    names: list[str] = []
    places: list[tuple[str, int | None]] = []
    for dimension in point_format.dimensions:
        if not dimension.name:
            continue
        # laspy's X, Y and Z are the stored integers; x, y and z are scaled and offset.
        name = dimension.name.lower() if dimension.is_standard else dimension.name
        elements = range(dimension.num_elements) if dimension.num_elements > 1 else [None]
        names += [name if element is None else f"{name}_{element}" for element in elements]
        places += [(name, element) for element in elements]
    return dict(zip(canonical_names(names), places, strict=True))


def _check_fit(point_format: Any, name: str, values: np.ndarray) -> None:
    dimension = point_format.dimension_by_name(name)
    whole = dimension.kind.name == "FloatingPoint" or (values == values.round()).all()
    inside = not ((values < dimension.min) | (values > dimension.max)).any()
    if not (whole and inside and dimension.num_elements == 1):
        raise ValueError(
            f"in LAS point format {point_format.id}, {name!r} holds whole numbers from "
            f"{dimension.min} to {dimension.max}, and these values run from {values.min()} to "
            f"{values.max()}. Give the field a name of its own, and it is stored as extra bytes."
        )


def _in_ascii(evlr: Any) -> Any:
    """laspy gives a description that is not ASCII as bytes, and refuses to write that back."""
    if isinstance(evlr.description, str):
        return evlr
    description = evlr.description.decode("ascii", "ignore")
    vlr_class = require("laspy", "io").VLR
    return vlr_class(evlr.user_id, evlr.record_id, description, evlr.record_data_bytes())


def _widened(batch: Any, header: Any) -> Any:
    """`batch` in the point format of `header`, which has one more field."""
    wider = require("laspy", "io").ScaleAwarePointRecord.zeros(len(batch), header=header)
    for name in batch.array.dtype.names:
        wider.array[name] = batch.array[name]
    return wider


def _grid(fields: Fields) -> tuple[np.ndarray, np.ndarray]:
    """Scales and offsets: the coarsest decimal grid that the points lie on, else the finest."""
    xyz = np.stack([fields[axis] for axis in XYZ], axis=1).astype(np.float64)
    if not np.isfinite(xyz).all():
        raise ValueError("LAS cannot hold non-finite coordinates. Drop them, or write PLY or PCD.")
    offsets = np.round(xyz.min(0) / 2 + xyz.max(0) / 2) if len(xyz) else np.zeros(3)
    noise = 2 * float(np.spacing(abs(xyz).max(initial=1.0)))
    xyz -= offsets
    finest = int(np.floor(np.log10((2**31 - 2) / abs(xyz).max(initial=1.0))))
    for digits in range(2, finest):
        if abs(xyz - xyz.round(digits)).max(initial=0.0) <= noise:
            return np.full(3, 10.0**-digits), offsets
    return np.full(3, 10.0**-finest), offsets
