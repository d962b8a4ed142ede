"""The `.bin` scans of KITTI and nuScenes: rows of float32, with labels in a file of their own."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ocnn._atomic import replacing
from ocnn.io._files import check_distinct, damaged
from ocnn.io._names import XYZ, canonical
from ocnn.io._table import Fields, Labelling, Request, Table, holds, named_fields

_KITTI = (*XYZ, "intensity")
_NUSCENES = (*_KITTI, "ring")
# The low and the high half of each 32-bit word in a .label file.
_LABEL_FIELDS = ("label", "instance")
# From here on float32 has steps of more than a centimetre, in metres.
_FLOAT32_REACH = 2.0**17


def read(path: Path, request: Request) -> Table:
    fields = _read_scan(path, request.columns)
    asked = {canonical(name) for name in request.fields or ()} & {*_LABEL_FIELDS} - {*fields}
    label_file = _label_file(path)
    if asked and label_file is None:
        raise ValueError(
            f"it has no labels: {' and '.join(map(str, _label_places(path)))} not found. "
            f"Its fields are: {', '.join(fields)}."
        )
    if label_file is not None and (asked or request.fields is None):
        halves = _read_halves(label_file, len(next(iter(fields.values()))))
        fields |= {name: values for name, values in halves.items() if name not in fields}
    return Table(fields)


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
    if not holds(np.dtype("<f4"), far):
        raise ValueError("its float32 would round these map coordinates. Write LAZ, PLY or PCD.")
    _write_files(path, rows.astype("<f4").tobytes(), fields)


def relabel(source: Path, destination: Path, labelling: Labelling) -> None:
    if canonical(labelling.field) not in _LABEL_FIELDS:
        raise ValueError(
            f"a .label file holds 'label' and 'instance', not {labelling.field!r}. "
            "Name one of those, or give the copy the suffix .ply."
        )
    if _usual_columns(source) != _usual_columns(destination):
        raise ValueError("the suffixes .bin and .pcd.bin mean different columns. Keep the suffix.")
    count = len(next(iter(_read_scan(source, labelling.columns).values())))
    labelling.check_count(count)
    halves = {}
    if (label_file := _label_file(source)) is not None:
        check_distinct(label_file, destination.with_suffix(".label"))
        halves = _read_halves(label_file, count)
    halves[canonical(labelling.field)] = labelling.labels
    _write_files(destination, source.read_bytes(), halves)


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
            "If it is not truncated, name its columns with columns=[...]."
        )
    values = np.frombuffer(data, "<f4")
    if names is _KITTI and _has_ring_column(values):
        raise ValueError(
            "every fifth value is a small whole number, as in a nuScenes scan. "
            "Give it the suffix .pcd.bin, or name its columns with columns=[...]."
        )
    return named_fields(zip(names, values.reshape(-1, len(names)).T, strict=True))


def _has_ring_column(values: np.ndarray) -> bool:
    """One nuScenes scan in four has a size that suits KITTI as well."""
    if len(values) % 5 or len(values) < 100:
        return False
    byte = np.dtype("u1")
    return holds(byte, values[4::5]) and not holds(byte, values[::5])


def _label_places(scan: Path) -> list[Path]:
    beside = scan.with_suffix(".label")
    folder = scan.absolute().parent
    if folder.name == "velodyne":
        return [beside, folder.with_name("labels") / beside.name]
    return [beside]


def _label_file(scan: Path) -> Path | None:
    return next((place for place in _label_places(scan) if place.is_file()), None)


def _read_halves(label_file: Path, count: int) -> Fields:
    size = label_file.stat().st_size
    if size != 4 * count:
        raise damaged(f"it has {count:,} points, but {label_file} has {size / 4:,.10g} labels")
    return dict(zip(_LABEL_FIELDS, np.fromfile(label_file, "<u2").reshape(-1, 2).T, strict=True))


def _write_files(path: Path, scan: bytes, fields: Fields) -> None:
    halves = {name: fields[name] for name in _LABEL_FIELDS if name in fields}
    if not all(holds(np.dtype("<u2"), values) for values in halves.values()):
        raise ValueError("a .label file holds labels from 0 to 65535. Map them, or write PLY.")
    with replacing(path) as stream:
        stream.write(scan)
        if halves:
            zeros = np.zeros_like(next(iter(halves.values())))
            words = np.stack([halves.get(name, zeros) for name in _LABEL_FIELDS], axis=1)
            with replacing(path.with_suffix(".label")) as label_stream:
                label_stream.write(words.astype("<u2").tobytes())
