"""What is kept of one file once it has been read: its size, its fields' ranges and its labels."""

import contextlib
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ocnn.io
from ocnn._conventions import HUGE, RGB, Limits, canonical, is_las, no_returns, parse_unit
from ocnn.train._config import DataConfig
from ocnn.train._data import UnsuitableError, column_choices, declared, factors, intensity_of
from ocnn.train._inspection.geometry import lowest_rows, spacing_of, thinned

MOST_LABELS, MOST_GUESSED_LABELS = 256, 64
MEASUREMENTS = (
    *("intensity", "reflectance", "reflectivity", "remission", "strength", "amplitude"),
    *("deviation", "echo_width", "pulse_width", "return_number", "number_of_returns"),
    *(*RGB, "nir", "infrared"),
)
_LABEL_NAME = re.compile(r"class|label|semantic|segment|categor|truth|(^|_)(sem|seg|gt|cls)(_|$)")
# Fields that often have a few whole numbers, and are known not to be classes.
_OTHER_NAME = re.compile(
    r"inst|object|cluster|scan|source|user_data|flight|synthetic|key_point|withheld|overlap|wave"
    r"|time|return|ring|laser|channel|batch|^(row|column(_\d+)?|alpha|n[xyz]|id|index)$"
)
_XYZ = ("x", "y", "z")


@dataclass(frozen=True)
class Range:
    """The least and the greatest value of a field, and the number of points that have none."""

    low: float
    high: float
    missing: int


@dataclass(frozen=True)
class Labels:
    """A field of whole numbers, taken as labels."""

    counts: Counter[int]
    lowest: Counter[int]
    """In the field "classification", how often each label is that of the lowest point around."""
    shown_by_colour: bool
    """Whether the colours merely display these labels."""


@dataclass(frozen=True)
class Summary:
    """One file. All but `rows` and `withheld` is about the points that training would use."""

    path: Path
    rows: int
    withheld: int
    points: int
    low: np.ndarray
    high: np.ndarray
    core: np.ndarray
    """The extent along each axis without the outermost points."""
    spacing: float | None
    digest: bytes
    """Is equal for files with the same coordinates."""
    columns: list[str]
    """The names of all fields, in the file's order."""
    fields: dict[str, Range]
    """The fields of numbers, apart from the coordinates."""
    labels: dict[str, Labels]
    """The fields that may be labels."""
    metadata: ocnn.io.Metadata
    intensity_scale: Limits | None
    """As in `Scales`."""


def declared_unit(path: Path, data: DataConfig) -> float | None:
    try:
        return declared(path, data).unit
    except (ValueError, OSError, ModuleNotFoundError):
        return None  # Reading the file will report it.


def read_cloud(
    path: Path, data: DataConfig
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, ocnn.io.Metadata]:
    """A file's fields, the mask and coordinates of the rows for training, and its metadata."""
    fields = _read_fields(path, data)
    kept = np.logical_and.reduce([_has_value(fields[axis]) for axis in _XYZ])
    kept &= ~_withheld(path, fields) & ~no_returns(*(fields[axis] for axis in _XYZ))
    if not kept.any():
        raise ValueError(f"{path}: it has no point that is finite and not withheld.")
    xyz = np.stack([fields[axis][kept] for axis in _XYZ], 1, dtype=np.float64)
    unit = parse_unit(data.unit, "data.unit") if data.unit else None
    metadata = declared(path, data)
    xyz *= factors(metadata, unit, xyz[:, 1].mean())
    return fields, kept, xyz, metadata


def summarise(path: Path, data: DataConfig) -> Summary:
    fields, kept, xyz, metadata = read_cloud(path, data)
    names, withheld = list(fields), int(_withheld(path, fields).sum())
    numbers = {
        name: fields.pop(name)[kept]
        for name in names
        if name not in _XYZ and fields[name].dtype.kind in "fiub"
    }
    spacing, labels = spacing_of(xyz), {}
    for name, values in numbers.items():
        if counts := _label_counts(name, values, data.label_field):
            # This shows whether the codes are those of LAS, which no other field is taken for.
            lowest = values[lowest_rows(xyz, spacing)] if name == "classification" else values[:0]
            labels[name] = Labels(counts, count_values(lowest), _colours_show(numbers, name))
    intensity_scale = None
    with contextlib.suppress(KeyError, UnsuitableError):
        intensity_scale = intensity_of(path, numbers["intensity"], metadata.intensity_limits)
    low, high = np.quantile(thinned(xyz), [0.005, 0.995], axis=0)
    return Summary(
        path=path,
        rows=len(kept),
        withheld=withheld,
        points=len(xyz),
        low=xyz.min(0),
        high=xyz.max(0),
        core=high - low,
        spacing=spacing,
        digest=hashlib.sha256(xyz.data).digest(),
        columns=names,
        fields={name: _range(values) for name, values in numbers.items()},
        labels=labels,
        metadata=metadata,
        intensity_scale=intensity_scale,
    )


def joint_range(files: Sequence[Summary], field: str) -> Range:
    """The range of a field over those of `files` that have it."""
    ranges = [file.fields[field] for file in files if field in file.fields]
    return Range(
        min(item.low for item in ranges),
        max(item.high for item in ranges),
        sum(item.missing for item in ranges),
    )


def is_named_like_labels(field: str) -> bool:
    return bool(_LABEL_NAME.search(field)) and "inst" not in field


def _read_fields(path: Path, data: DataConfig) -> dict[str, np.ndarray]:
    """Applies `data.columns` as training does, so a table may lack the one with the labels."""
    errors = []
    for names in column_choices(path, data):
        try:
            return ocnn.io.read_fields(path, columns=names)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _label_counts(name: str, values: np.ndarray, label_field: str | None) -> Counter[int] | None:
    """The points with each value, if the field may be the labels."""
    if label_field:
        return count_values(values) if name == canonical(label_field) else None
    if is_named_like_labels(name):
        return count_values(values)
    if name in MEASUREMENTS or _OTHER_NAME.search(name):
        return None
    is_few = 0 < len(count_values(thinned(values, 10_000))) <= MOST_GUESSED_LABELS
    return count_values(values) if is_few else None


def _withheld(path: Path, fields: dict[str, np.ndarray]) -> np.ndarray:
    is_flagged = is_las(path) and "withheld" in fields
    return fields["withheld"] != 0 if is_flagged else np.zeros(len(fields["x"]), bool)


def _has_value(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return np.ones(len(values), bool)
    return abs(values) < np.float64(HUGE)


def _range(values: np.ndarray) -> Range:
    present = values[_has_value(values)]
    if not len(present):
        return Range(np.inf, -np.inf, len(values))
    return Range(float(present.min()), float(present.max()), len(values) - len(present))


def count_values(values: np.ndarray) -> Counter[int]:
    """The points with each label. It is empty unless all values are whole numbers or NaN."""
    labels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if labels.dtype.kind == "f" and ((labels != labels.round()) | (abs(labels) >= 2**63)).any():
        return Counter()
    return Counter(dict(zip(map(int, labels), counts.tolist(), strict=True)))


def _colours_show(fields: dict[str, np.ndarray], label_field: str) -> bool:
    """Whether each label has one colour, and not all the same one."""
    if not set(RGB) <= fields.keys():
        return False
    rows = np.stack([thinned(fields[name], 10_000) for name in (label_field, *RGB)], 1)
    pairs = np.unique(rows[np.isfinite(rows).all(1)], axis=0)
    return len(np.unique(pairs[:, 0])) == len(pairs) and len(np.unique(pairs[:, 1:], axis=0)) > 1
