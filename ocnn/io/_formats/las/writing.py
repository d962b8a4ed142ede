"""Writes a new LAS or LAZ file, a million points at a time."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ocnn._conventions import XYZ
from ocnn._support import replacing, require
from ocnn.io._errors import warn
from ocnn.io._fields import Fields, fits, storable
from ocnn.io._formats.las import parallel
from ocnn.io._formats.las.extra_bytes import Descriptor, join_descriptors
from ocnn.io._formats.las.structure import EXTRA_BYTES
from ocnn.io._tables import BATCH_POINTS, Table

_NAME_BYTES = 32
_MOST_EXTRA_FIELDS = 341  # Their descriptors have to fit one VLR.


def write(path: Path, table: Table) -> None:
    laspy = require("laspy", "io")
    point_format = 8 if "nir" in table.fields else 7 if "red" in table.fields else 6
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.generating_software = "ocnn"
    header.global_encoding.wkt = True  # Required of these point formats.
    fields = _declare(path, header, table)
    if table.wkt:
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(table.wkt))
    header.scales, header.offsets = _grid(fields)

    count, batches = table.rows()
    with replacing(path) as stream, open_writer(stream, header, path, count) as writer:
        for rows in batches:
            for start in range(0, len(rows["x"]), BATCH_POINTS):
                columns = (values[start : start + BATCH_POINTS] for values in rows.values())
                writer.write_points(_points(dict(zip(fields, columns, strict=True)), header))


def _points(fields: Fields, header: Any) -> Any:
    count = len(fields["x"])
    batch = require("laspy", "io").ScaleAwarePointRecord.zeros(count, header=header)
    batch["return_number"] = batch["number_of_returns"] = np.ones(count, np.uint8)
    for name, values in fields.items():
        if name in header.point_format.standard_dimension_names:
            check_fit(header.point_format, name, values, name)
        # laspy would take some names of extra bytes, such as pt_src_id, for its own fields.
        target = batch.array if name in batch.array.dtype.names else batch
        target[name] = values.astype(np.float64 if name in XYZ else np.asarray(target[name]).dtype)
    return batch


def _declare(path: Path, header: Any, table: Table) -> Fields:
    """Adds extra bytes to `header` where needed, and gives the fields under their names in it."""
    laspy = require("laspy", "io")
    standard = set(header.point_format.dimension_names)
    fields = {}
    for name, stored in table.fields.items():
        values, key = storable(name, stored), name
        # In a conversion the caller did not name the field, and has no way to rename it.
        is_from_source = table.new_labels not in (None, name)
        if name in standard and is_from_source and not _fits(header.point_format, name, values):
            key = f"source_{name}"
        key = key.encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")
        if key != name:
            if key in fields or key in table.fields:
                raise ValueError(f"LAS has no place for the field {name!r}. Write PLY or PCD.")
            warn(path, f"LAS cannot hold {name!r} under that name, so it is stored as {key!r}.")
        if key not in (*standard, *XYZ):
            header.add_extra_dim(laspy.ExtraBytesParams(key, values.dtype))
        fields[key] = values
    # laspy's own descriptors would declare a range, which it takes from a single point.
    extra = list(header.point_format.extra_dimensions)
    if len(extra) > _MOST_EXTRA_FIELDS:
        raise ValueError(f"LAS holds {_MOST_EXTRA_FIELDS} extra fields at most. Write PLY or PCD.")
    if data := join_descriptors([Descriptor.of(item.name, item.dtype) for item in extra]):
        user, record_id = EXTRA_BYTES
        header.vlrs[:] = [laspy.VLR(user.decode(), record_id, "Extra Bytes Record", data)]
    return fields


@contextlib.contextmanager
def open_writer(
    stream: BinaryIO,
    header: Any,
    path: Path,
    count: int,
    /,
    action: str = "encode",
    **arguments: Any,
) -> Iterator[Any]:
    """A laspy writer of `count` points, which compresses if the suffix of `path` says so.

    For a large file, its compressor is the `action` of `laz_filter.py`.
    """
    compress = path.suffix.lower() == ".laz"
    if compress:
        require("lazrs", "io")
    laspy = require("laspy", "io")
    writer = laspy.LasWriter(stream, header, compress, laspy.LazBackend.Lazrs, closefd=False)
    with contextlib.ExitStack() as stack:
        if compress and parallel.pays_for(count):
            stream.flush()
            record = writer.point_writer.vlr.record_data()
            writer.point_writer.compressor = stack.enter_context(
                parallel.running(action, stream, path, record, **arguments)
            )
        yield writer
        if compress:
            writer.point_writer.done()
            writer.done = True
            # The other process has moved the file's position behind the stream's back.
            stream.seek(0, io.SEEK_END)
        writer.close()


def check_fit(point_format: Any, dimension: str, values: np.ndarray, name: str) -> None:
    """Refuses `values` that laspy's `dimension`, which the user calls `name`, would change."""
    if _fits(point_format, dimension, values):
        return
    info = point_format.dimension_by_name(dimension)
    held = f"whole numbers from {info.min} to {info.max}"
    if not info.is_standard:
        held = f"{info.num_elements} {info.dtype.base} a point{', scaled' * info.is_scaled}"
    raise ValueError(
        f"in LAS point format {point_format.id}, {name!r} holds {held}, and these values run from "
        f"{values.min()} to {values.max()}. Give the field a name of its own, and it is stored as "
        "extra bytes."
    )


def _fits(point_format: Any, dimension: str, values: np.ndarray) -> bool:
    info = point_format.dimension_by_name(dimension)
    if info.num_elements != 1:
        return False
    with np.errstate(all="ignore"):
        if values.dtype.kind in "iu" and not info.is_scaled and info.kind.name != "FloatingPoint":
            return not len(values) or info.min <= int(values.min()) <= int(values.max()) <= info.max
        if info.is_scaled:
            values = ((values - info.offsets[0]) / info.scales[0]).round(6)
        if info.kind.name == "FloatingPoint":
            return fits(info.dtype, values)
        return bool(
            ((values == values.round()) & (values >= info.min) & (values <= info.max)).all()
        )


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
