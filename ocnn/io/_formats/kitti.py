"""The `.bin` scans of KITTI and nuScenes: rows of float32, with labels in a `.label` file.

A scan has no header, so its type of number and its row width are checked against its values.
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from ocnn._conventions import XYZ, canonical, label_places
from ocnn._support import replacing
from ocnn.io._errors import NAME_THE_COLUMNS, check_distinct
from ocnn.io._fields import Fields, fits, named_fields, row_count
from ocnn.io._formats import label_files
from ocnn.io._tables import LabelStream, Request, Table

_KITTI = (*XYZ, "intensity")
_NUSCENES = (*_KITTI, "ring")
# The low and the high half of each 32-bit word in a .label file.
_LABEL_FIELDS = ("label", "instance")
# From here on float32 has steps of more than a centimetre, in metres.
_FLOAT32_REACH = 2.0**17

_SAMPLE_SIZE = 4096
_WIDTHS = range(3, 17)
# The share of the variance by which another width must explain the values better. A multiple of
# the width needs more, as it also picks up the alternating beams and returns of a real scanner.
_MARGIN = 0.03
_MARGIN_OF_A_MULTIPLE = 0.2


def read(path: Path, request: Request) -> Table:
    fields = _read_scan(path, request.columns)
    names = [name for name in _LABEL_FIELDS if name not in fields]
    if (label_file := label_files.find(path)) is None:
        missing = (
            f"it has no labels: {' and '.join(map(str, label_places(path)[::2]))} not found. "
            f"Its fields are: {', '.join(fields)}."
        )
        return Table(fields, absent=dict.fromkeys(names, missing))
    halves = cache(partial(_read_halves, label_file, row_count(fields)))
    return Table(fields, deferred={n: partial(lambda name: halves()[name], n) for n in names})


def write(path: Path, table: Table) -> None:
    fields, names = table.fields, _usual_columns(path)
    if lost := [name for name in fields if name not in (*names, *_LABEL_FIELDS)]:
        raise ValueError(
            f"such a scan holds only {', '.join(names)} and labels, and would lose "
            f"{', '.join(lost)}. Write PLY or PCD."
        )
    zeros = np.zeros(len(fields["x"]))
    rows = np.stack([fields.get(name, zeros) for name in names], axis=1)
    far = rows[:, :3][abs(rows[:, :3]) >= _FLOAT32_REACH]
    if not fits(np.dtype("<f4"), far):
        raise ValueError("its float32 would round these map coordinates. Write LAZ, PLY or PCD.")
    _write_files(path, rows.astype("<f4").tobytes(), fields)


def relabel(source: Path, destination: Path, labels: LabelStream) -> None:
    """Sets a column of the scan if it has the field, and otherwise a half of its `.label` file."""
    if _usual_columns(source) != _usual_columns(destination):
        raise ValueError("the suffixes .bin and .pcd.bin mean different columns. Keep the suffix.")
    if names := ", ".join(labels.sample.floats):
        raise ValueError(f"such a scan has no place for a {names}. Write PLY, PCD or LAZ.")
    columns = _read_scan(source, labels.sample.columns)
    new = labels.whole(row_count(columns))
    halves = {}
    if (label_file := label_files.find(source)) is not None:
        check_distinct(label_file, destination.with_suffix(".label"))
        halves = _read_halves(label_file, len(new.labels))
    if new.position(list(columns)) < len(columns):
        if not fits(np.dtype("<f4"), new.labels):
            raise ValueError("its float32 would round these labels. Give the copy the suffix .ply.")
        columns = new.set_in(columns)
    elif canonical(new.field) in _LABEL_FIELDS:
        halves[canonical(new.field)] = new.labels
    else:
        raise ValueError(
            f"a .label file holds 'label' and 'instance', not {new.field!r}. "
            "Name one of those, or give the copy the suffix .ply."
        )
    _write_files(destination, np.stack(list(columns.values()), axis=1).tobytes(), halves)


def _usual_columns(path: Path) -> tuple[str, ...]:
    return _NUSCENES if path.name.lower().endswith(".pcd.bin") else _KITTI


def _read_scan(path: Path, columns: Sequence[str] | None) -> Fields:
    names = columns or _usual_columns(path)
    data = path.read_bytes()
    if data.startswith(b"CCB"):
        raise ValueError("this is CloudCompare's own .bin format. Export it as PLY or LAZ.")
    if len(data) % (4 * len(names)):
        raise ValueError(
            f"its {len(data):,} bytes are not whole rows of float32 {', '.join(names)}. "
            f"If it is not truncated, {NAME_THE_COLUMNS}."
        )
    rows = np.frombuffer(data, "<f4").reshape(-1, len(names))
    fields = named_fields(zip(names, rows.T, strict=True))
    _check_float32([fields[axis] for axis in XYZ if axis in fields])
    if not columns:
        _check_width(rows)
    return fields


def _read_halves(label_file: Path, count: int) -> Fields:
    label_files.check_count(label_file, label_file.stat().st_size / 4, count)
    return dict(zip(_LABEL_FIELDS, np.fromfile(label_file, "<u2").reshape(-1, 2).T, strict=True))


def _write_files(path: Path, scan: bytes, fields: Fields) -> None:
    halves = {name: fields[name] for name in _LABEL_FIELDS if name in fields}
    if not all(fits(np.dtype("<u2"), values) for values in halves.values()):
        raise ValueError("a .label file holds labels from 0 to 65535. Map them, or write PLY.")
    if not halves:
        label_files.check_none_beside(path)
    with replacing(path) as stream:
        stream.write(scan)
        if halves:
            stream.flush()  # A full disk then stops the write before either file is replaced.
            zeros = np.zeros_like(next(iter(halves.values())))
            words = np.stack([halves.get(name, zeros) for name in _LABEL_FIELDS], axis=1)
            with replacing(path.with_suffix(".label")) as label_stream:
                label_stream.write(words.astype("<u2").tobytes())


def _check_float32(coordinates: Sequence[np.ndarray]) -> None:
    """Refuses coordinates that are pieces of other numbers, such as the halves of float64."""
    if not coordinates:
        return
    sizes = abs(np.stack([axis[:: 1 + len(axis) // _SAMPLE_SIZE] for axis in coordinates]))
    with np.errstate(invalid="ignore"):
        # The largest float32 is a common no-data value, and cos(90°) leaves about 1e-17.
        absurd = ((sizes > 1e12) & (sizes < 3e38)) | ((sizes > 0) & (sizes < 1e-30))
        # The low half of a float64 with few digits is zero.
        has_empty_halves = sizes.shape[1] >= 10 and not sizes[::2].any() and sizes.any()
    if absurd.mean() > 0.02 or has_empty_halves:
        raise ValueError(
            "its values are no coordinates when read as little-endian float32. If they are "
            "float64 or integers, save them with .astype('<f4').tofile(...), or as NPY."
        )


def _check_width(rows: np.ndarray) -> None:
    """Refuses rows whose width was taken from the suffix, if their values suggest another."""
    values, width = rows.ravel(), rows.shape[1]
    if width == 4 and _has_ring_column(values):
        raise ValueError(
            "every fifth value is a small whole number, as in a nuScenes scan. "
            f"Give it the suffix .pcd.bin, or {NAME_THE_COLUMNS}."
        )
    scores = _scores(values)
    noise = {other: 3 * other / min(len(values), _SAMPLE_SIZE) for other in scores}
    likelier = [
        other
        for other, score in scores.items()
        if score - scores[width] - noise[other]
        > (_MARGIN if other % width else _MARGIN_OF_A_MULTIPLE)
    ]
    if likelier:
        # A multiple of the true width scores at least as well as that width does.
        best = max(likelier, key=lambda other: scores[other] - noise[other])
        candidates = " or ".join(str(other) for other in likelier if best % other == 0)
        raise ValueError(
            f"its suffix stands for {width} values a point, but they seem to come in rows of "
            f"{candidates}. To read it, {NAME_THE_COLUMNS}."
        )
    looks_alike = len(rows) >= 25 and scores[width] < _MARGIN + noise[width]
    if looks_alike and 3 in scores and not _is_intensity(rows[:, 3]):
        raise ValueError(
            "its fourth column looks like a coordinate and not like an intensity, so it may have "
            f"3 values a point instead of {width}. To read it, {NAME_THE_COLUMNS}."
        )


def _scores(values: np.ndarray) -> dict[int, float]:
    """For each width that gives whole rows, how much a value's column says about the value.

    That is the share of the variance of ranks that lies between the columns, for the values and
    for their magnitudes. A wrong width mixes quantities in each column, which lowers the share.
    """
    places = np.arange(len(values)) if len(values) <= _SAMPLE_SIZE else _sample(len(values))
    ranks = [_standard_ranks(part) for part in (values[places], abs(values[places]))]
    scores = {}
    for width in _WIDTHS:
        if len(values) % width == 0:
            columns = places % width
            counts = np.bincount(columns).clip(1)
            between = max((np.bincount(columns, part) ** 2 / counts).sum() for part in ranks)
            scores[width] = float(between) / len(places)
    return scores


def _sample(count: int) -> np.ndarray:
    # A regular stride could fall on one column only.
    return np.random.default_rng(0).integers(count, size=_SAMPLE_SIZE)


def _standard_ranks(values: np.ndarray) -> np.ndarray:
    """Ranks with mean 0 and variance 1. Equal values share their rank."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[groups]
    return (ranks - ranks.mean()) / (ranks.std() or 1)


def _is_intensity(values: np.ndarray) -> bool:
    """Whether `values` are fractions of one, as in KITTI, or the counts that a scanner reports."""
    with np.errstate(invalid="ignore"):
        return not ((values < 0) | (values > 1)).any() or fits(np.dtype("u2"), values)


def _has_ring_column(values: np.ndarray) -> bool:
    """One nuScenes scan in four has a size that suits KITTI as well."""
    if len(values) % 5 or len(values) < 100:
        return False
    byte = np.dtype("u1")
    return fits(byte, values[4::5]) and not fits(byte, values[::5])
