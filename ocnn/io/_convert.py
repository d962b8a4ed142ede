"""A labelled copy in another format than its source, with colours and intensities in its ranges."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ocnn._conventions import (
    LAS_INTENSITY,
    RGB,
    XYZ,
    FileType,
    Limits,
    are_one_scale,
    file_type,
    intensity_scale,
)
from ocnn.io._errors import is_same_file, warn
from ocnn.io._fields import Fields, named_fields
from ocnn.io._file import PointFile
from ocnn.io._formats import Format
from ocnn.io._tables import BATCH_POINTS, LabelStream, NewLabels, Table, joined

_GRID_DIGITS = range(2, 10)


def convert(
    file: PointFile, destination: Path, labels: LabelStream, target: Format, drop_nonfinite: bool
) -> None:
    """Writes the source's fields, faces and coordinate system, and the new labels."""
    assert target.write is not None
    if is_same_file(file.path, destination.parent):
        raise ValueError(f"{destination} would become part of the input. Write somewhere else.")
    is_las = file_type(destination).format == "las"
    converted = functools.partial(
        _converted, file_type(destination), file.metadata.intensity_limits
    )

    def points_of(batch: Fields) -> np.ndarray:
        is_dropping = is_las and drop_nonfinite
        return file._has_position(batch) if is_dropping else np.ones(len(batch["x"]), bool)

    batches = None
    if file._stream.table or not target.writes_batches or file.stated_count <= BATCH_POINTS:
        fields = file._whole()
        rows, is_point = len(fields["x"]), points_of(fields)
        count, new = int(is_point.sum()), labels.whole(rows)
    else:
        # Types, ranges and the grid of LAS depend on all rows, so a first pass finds those that
        # decide them. With these beside it, each batch is converted as the whole file would be.
        fields, rows, count = _deciding_rows(file, points_of, is_las)
        fields, new = _with_every_label(fields, labels.sample)
        is_point = points_of(fields)
        batches = count, _batches(file, rows, labels, fields, new, converted, points_of)
    fields, name = converted(fields, new)
    if count < rows:
        left_out = f"{rows - count:,} rows without coordinates are left out, as LAS has to."
        warn(destination, left_out)
    faces = file._stream.table.triangles if file._stream.table else None
    table = Table(_rows(fields, is_point), faces, new_labels=name, wkt=file.metadata.wkt)
    target.write(destination, dataclasses.replace(table, batches=batches))


def _converted(
    target: FileType, stated: Sequence[Limits], fields: Fields, new: NewLabels
) -> tuple[Fields, str]:
    """The fields of the copy, and the name of that with the labels."""
    if target.colour_range and (old_range := colour_range(fields)):
        fields = _rescale_colours(fields, old_range, target.colour_range)
    position = new.position(list(fields))
    fields = named_fields(new.set_in(fields).items())
    name = list(fields)[position]
    if target.format == "las" and name != "intensity" and "source_intensity" not in fields:
        fields |= _intensity_for_las(fields, stated)
    return fields, name


def _batches(
    file: PointFile,
    rows: int,
    labels: LabelStream,
    deciding: Fields,
    sample: NewLabels,
    converted: Callable[[Fields, NewLabels], tuple[Fields, str]],
    points_of: Callable[[Fields], np.ndarray],
) -> Iterator[Fields]:
    for batch in file.batches(size=BATCH_POINTS):
        both = NewLabels.joined([sample, labels.take(len(batch["x"]), rows)])
        is_point = np.concatenate([np.zeros(len(sample.labels), bool), points_of(batch)])
        yield _rows(converted(joined([deciding, batch]), both)[0], is_point)
    labels.finish()


def _rows(fields: Fields, mask: np.ndarray) -> Fields:
    return fields if mask.all() else {name: values[mask] for name, values in fields.items()}


def _deciding_rows(
    file: PointFile, points_of: Callable[[Fields], np.ndarray], needs_grid: bool
) -> tuple[Fields, int, int]:
    """A few rows of each batch, the number of all rows, and the number of those that are kept."""
    found, rows, count = [], 0, 0
    for batch in file.batches(size=BATCH_POINTS):
        is_point = points_of(batch)
        rows, count = rows + len(is_point), count + int(is_point.sum())
        for part in (_rows(batch, mask) for mask in (is_point, ~is_point) if mask.any()):
            chosen = {
                int(row)
                for name, values in part.items()
                for row in _unusual(values, needs_grid and name in XYZ)
            }
            found.append({name: values[sorted(chosen)] for name, values in part.items()})
    return joined(found or [batch]), rows, count


def _unusual(values: np.ndarray, is_on_a_grid: bool) -> list[np.intp]:
    """The rows of the extremes, and of one value that each narrower type or grid would change."""
    with np.errstate(invalid="ignore", over="ignore"):
        if values.dtype.kind != "f":
            is_rounded = values.astype(np.float64).astype(values.dtype) != values
            return [values.argmin(), values.argmax(), is_rounded.argmax()]
        is_finite = np.isfinite(values)
        finite = np.where(is_finite, values, values[is_finite.argmax()])
        rows = [finite.argmin(), finite.argmax(), is_finite.argmin(), is_finite.argmax()]
        rows += [np.isinf(values).argmax(), (finite.astype(np.float32) != finite).argmax()]
        finite = finite.astype(np.float64)
        grids = (0, *_GRID_DIGITS) if is_on_a_grid else (0,)
        return rows + [abs(finite - finite.round(digits)).argmax() for digits in grids]


def _with_every_label(fields: Fields, sample: NewLabels) -> tuple[Fields, NewLabels]:
    """The rows, repeated until each has been there with the least and the greatest label."""
    count = len(fields["x"])
    labels = np.repeat([sample.labels.min(), sample.labels.max()], count)
    floats = dict.fromkeys(sample.floats, np.zeros(2 * count, np.float32))
    return joined([fields] * 2), dataclasses.replace(sample, labels=labels, floats=floats)


def _intensity_for_las(fields: Fields, stated: Sequence[Limits]) -> Fields:
    """The intensity in the 16 bits that viewers show, and its own values if those differ."""
    values = fields.get("intensity")
    if values is None or values.dtype.kind not in "fiu":
        return {}
    parts: list[tuple[np.ndarray | slice, Sequence[Limits]]] = [(slice(None), stated)]
    if not are_one_scale(stated):
        scans = np.unique(fields["scan"][np.isfinite(values)])
        known = stated if len(scans) == len(stated) else [None] * len(scans)
        parts = [(fields["scan"] == i, [x] if x else []) for i, x in zip(scans, known, strict=True)]
    scaled = np.zeros(len(values), np.uint16)
    for rows, limits in parts:
        low, high = intensity_scale(values[rows], limits)
        share = np.nan_to_num((values[rows].astype(np.float64) - low) / (high - low)).clip(0, 1)
        scaled[rows] = (share * LAS_INTENSITY[1]).round()
    return {} if (scaled == values).all() else {"intensity": scaled, "source_intensity": values}


def colour_range(fields: Fields) -> int | None:
    """The value that stands for full brightness, judged from the colours themselves.

    The format cannot tell, since many LAS files hold 8-bit colours and PLY allows any type. The
    result is None if there are no colours, if all are black, or if they are in no usual range.
    """
    if not all(name in fields and fields[name].dtype.kind in "fiu" for name in RGB):
        return None
    values = np.concatenate([fields[name] for name in RGB])
    values = values[np.isfinite(values)]
    if not values.any() or values.min() < 0:
        return None
    ranges = (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535)
    return next((top for top in ranges if values.max() <= top), None)


def _rescale_colours(fields: Fields, old_range: int, new_range: int) -> Fields:
    """`fields` with the colours in `new_range`: fractions if that is 1, else whole numbers."""
    if old_range == new_range == 1:
        return fields
    scaled = {}
    for name in (*RGB, "alpha"):
        values = fields.get(name)
        # Alpha is often stored in another range than the colours, and then stays as it is.
        if values is None or values.dtype.kind not in "fiu" or (values > old_range).any():
            continue
        if name == "alpha" and old_range > 255 and not (values > 255).any():
            continue
        values = values.astype(np.float64) * new_range / old_range
        scaled[name] = values if new_range == 1 else values.round()
    return fields | scaled
