"""Reads, writes and relabels a scan and its `.label` file."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from ocnn._conventions import label_places
from ocnn._support import replacing
from ocnn.io._core import (
    NAME_THE_COLUMNS,
    XYZ,
    Fields,
    LabelStream,
    Request,
    Table,
    canonical,
    check_distinct,
    check_no_old_labels,
    fits,
    named_fields,
)
from ocnn.io._formats.kitti.checks import check_float32, check_width

_KITTI = (*XYZ, "intensity")
_NUSCENES = (*_KITTI, "ring")
# The low and the high half of each 32-bit word in a .label file.
_LABEL_FIELDS = ("label", "instance")
# From here on float32 has steps of more than a centimetre, in metres.
_FLOAT32_REACH = 2.0**17


def read(path: Path, request: Request) -> Table:
    fields = _read_scan(path, request.columns)
    names = [name for name in _LABEL_FIELDS if name not in fields]
    if (label_file := _label_file(path)) is None:
        missing = (
            f"it has no labels: {' and '.join(map(str, label_places(path)[::2]))} not found. "
            f"Its fields are: {', '.join(fields)}."
        )
        return Table(fields, absent=dict.fromkeys(names, missing))
    halves = cache(partial(_read_halves, label_file, len(next(iter(fields.values())))))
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
    new = labels.whole(len(next(iter(columns.values()))))
    halves = {}
    if (label_file := _label_file(source)) is not None:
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
    check_float32([fields[axis] for axis in XYZ if axis in fields])
    if not columns:
        check_width(rows)
    return fields


def _label_file(scan: Path) -> Path | None:
    return next((place for place in label_places(scan) if place.is_file()), None)


def _read_halves(label_file: Path, count: int) -> Fields:
    size = label_file.stat().st_size
    if size != 4 * count:
        raise ValueError(
            f"it has {count:,} points, but {label_file} has {size / 4:,.10g} labels. "
            "Check that the two files belong together, and that both are whole."
        )
    return dict(zip(_LABEL_FIELDS, np.fromfile(label_file, "<u2").reshape(-1, 2).T, strict=True))


def _write_files(path: Path, scan: bytes, fields: Fields) -> None:
    halves = {name: fields[name] for name in _LABEL_FIELDS if name in fields}
    if not all(fits(np.dtype("<u2"), values) for values in halves.values()):
        raise ValueError("a .label file holds labels from 0 to 65535. Map them, or write PLY.")
    if not halves:
        check_no_old_labels(_label_file(path))
    with replacing(path) as stream:
        stream.write(scan)
        if halves:
            stream.flush()  # A full disk then stops the write before either file is replaced.
            zeros = np.zeros_like(next(iter(halves.values())))
            words = np.stack([halves.get(name, zeros) for name in _LABEL_FIELDS], axis=1)
            with replacing(path.with_suffix(".label")) as label_stream:
                label_stream.write(words.astype("<u2").tobytes())
