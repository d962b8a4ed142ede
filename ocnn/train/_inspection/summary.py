"""What is kept of one file once it has been read: its size, its fields' ranges and its labels."""

import contextlib
import functools
import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import ocnn.io
from ocnn._conventions import RGB, Limits, canonical
from ocnn._support import map_ahead, read_ahead
from ocnn.train._config import DataConfig
from ocnn.train._data import UnsuitableError, declared, distinct, intensity_of
from ocnn.train._inspection.cloud import (
    WHOLE_ROWS,
    Cloud,
    Fields,
    Patch,
    Square,
    choose_squares,
    has_value,
    joined,
    lowest_rows,
    spacing_of,
    take,
    thinned,
)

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
_OBJECT_NAME = re.compile(r"inst|object|cluster|(^|_)id$|treeid")
# An object is at most this share of its file's width.
_FEWEST_OBJECTS, _FEWEST_NAMED_OBJECTS, _OBJECT_SHARE = 20, 5, 0.35
_SAMPLED_ROWS, _THREADS = 1_000_000, 3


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
    number_objects: bool
    """Whether each seems to be the number of one object, and not a class."""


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
    squares: list[Square]
    """Where lengths are measured in a large file. It is empty for one that is measured whole."""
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


class _Counted(NamedTuple):
    """One batch of a file."""

    rows: int
    withheld: int
    xyz: np.ndarray
    ranges: dict[str, Range]
    labels: dict[str, Counter[int] | None]
    """None for a field that cannot be the labels."""
    sample: Patch


def declared_unit(path: Path, data: DataConfig) -> float | None:
    try:
        return declared(ocnn.io.read_metadata(path), data).unit
    except (ValueError, OSError, ModuleNotFoundError):
        return None  # Reading the file will report it.


def summarise(path: Path, data: DataConfig, on_rows: Callable[[int], object]) -> Summary:
    """Reads a file once. A large one is read again, for what only neighbouring points show."""
    cloud = Cloud(path, data)
    is_whole = cloud.file.stated_count <= WHOLE_ROWS
    share = 1 if is_whole else _SAMPLED_ROWS / cloud.file.stated_count
    rows = withheld = points = 0
    digest, ends, samples = hashlib.sha256(), [], []
    ranges: dict[str, Range] = {}
    counts: dict[str, Counter[int] | None] = {}
    count = functools.partial(_count, cloud, data.label_field, share)
    for batch in map_ahead(count, read_ahead(cloud.file.batches()), _THREADS):
        rows, withheld, points = (
            rows + batch.rows,
            withheld + batch.withheld,
            points + len(batch.xyz),
        )
        on_rows(batch.rows)
        if not len(batch.xyz):
            continue
        digest.update(batch.xyz.data)
        ends += [[end(column) for column in batch.xyz.T] for end in (np.min, np.max)]
        samples.append(batch.sample)
        ranges |= {n: _joint([r, ranges[n]]) if n in ranges else r for n, r in batch.ranges.items()}
        for name, found in batch.labels.items():
            if (so_far := counts.setdefault(name, Counter())) is None or found is None:
                counts[name] = None
            else:
                so_far.update(found)
    if not points:
        raise ValueError(f"{path}: it has no point that is finite and not withheld.")

    sample, metadata = joined(samples), declared(cloud.file.metadata, data)
    squares = [] if is_whole else choose_squares(sample.xyz, points)
    names = ["classification"] * ("classification" in sample.fields)
    patches = [sample] if is_whole else cloud.patches(squares, names)
    spacings = [own for patch in patches if (own := spacing_of(patch.xyz))]
    spacing, labels = median(spacings) if spacings else None, {}
    for name, found in counts.items():
        if found and _may_be_labels(name, sample.fields[name], data.label_field):
            lowest = Counter[int]()
            # This shows whether the codes are those of LAS, which no other field is taken for.
            for patch in patches if name == "classification" else ():
                lowest += count_values(patch.fields[name][lowest_rows(patch.xyz, spacing)])
            is_shown = _colours_show(sample.fields, name)
            labels[name] = Labels(found, lowest, is_shown, _number_objects(sample, name, found))
    intensity_scale = None
    with contextlib.suppress(KeyError, UnsuitableError):
        intensity_scale = intensity_of(path, sample.fields["intensity"], metadata.intensity_limits)
    low, high = np.quantile(thinned(sample.xyz), [0.005, 0.995], axis=0)
    return Summary(
        path=path,
        rows=rows,
        withheld=withheld,
        points=points,
        low=np.min(ends, 0),
        high=np.max(ends, 0),
        core=high - low,
        spacing=spacing,
        squares=squares,
        digest=digest.digest(),
        columns=list(cloud.file.fields),
        fields=ranges,
        labels=labels,
        metadata=metadata,
        intensity_scale=intensity_scale,
    )


def _count(cloud: Cloud, label_field: str | None, share: float, batch: Fields) -> _Counted:
    points, withheld = cloud.points(batch)
    labels = {
        name: _whole_numbers(values) if _may_be_labels(name, values, label_field) else None
        for name, values in points.fields.items()
    }
    ranges, sample = {name: _range(values) for name, values in points.fields.items()}, points
    if share < 1:
        count = len(points.xyz)
        sample = take(
            points, np.random.default_rng(0).choice(count, math.ceil(share * count), False)
        )
    return _Counted(len(batch["x"]), withheld, points.xyz, ranges, labels, sample)


def joint_range(files: Sequence[Summary], field: str) -> Range:
    """The range of a field over those of `files` that have it."""
    return _joint([file.fields[field] for file in files if field in file.fields])


def _joint(ranges: Sequence[Range]) -> Range:
    return Range(
        min(item.low for item in ranges),
        max(item.high for item in ranges),
        sum(item.missing for item in ranges),
    )


def is_named_like_labels(field: str) -> bool:
    return bool(_LABEL_NAME.search(field)) and "inst" not in field


def _may_be_labels(name: str, values: np.ndarray, label_field: str | None) -> bool:
    if label_field:
        return name == canonical(label_field)
    if is_named_like_labels(name):
        return True
    if name in MEASUREMENTS or _OTHER_NAME.search(name):
        return False
    found = _whole_numbers(thinned(values, 10_000))
    return found is not None and len(found) <= MOST_GUESSED_LABELS


def _range(values: np.ndarray) -> Range:
    present = values[has_value(values)] if values.dtype.kind == "f" else values
    if not len(present):
        return Range(np.inf, -np.inf, len(values))
    return Range(float(present.min()), float(present.max()), len(values) - len(present))


def count_values(values: np.ndarray) -> Counter[int]:
    """The points with each label. It is empty unless all values are whole numbers or NaN."""
    return _whole_numbers(values) or Counter()


def _whole_numbers(values: np.ndarray) -> Counter[int] | None:
    labels, _, counts = distinct(values[np.isfinite(values)])
    if labels.dtype.kind == "f" and ((labels != labels.round()) | (abs(labels) >= 2**63)).any():
        return None
    return Counter(dict(zip(map(int, labels), counts.tolist(), strict=True)))


def _number_objects(sample: Patch, name: str, counts: Counter[int]) -> bool:
    """Whether there are many labels, of which most lie in one small place each.

    The classes of a single room do too, but those are a few out of a longer list.
    """
    usual = sorted(counts)[1:-1]  # The ends may be marks for no object.
    is_counted_off = bool(usual) and 2 * len(usual) > usual[-1] - usual[0]
    is_many = len(counts) > MOST_GUESSED_LABELS or (
        len(counts) >= _FEWEST_OBJECTS and is_counted_off
    )
    if not (is_many or (_OBJECT_NAME.search(name) and len(counts) >= _FEWEST_NAMED_OBJECTS)):
        return False
    plan = thinned(sample.xyz, 200_000)[:, :2]
    _, index, sizes = distinct(thinned(sample.fields[name], 200_000))
    means = np.stack([np.bincount(index, values) / sizes for values in plan.T], 1)
    spreads = np.bincount(index, ((plan - means[index]) ** 2).sum(1)) / sizes
    return bool(np.median(spreads) < _OBJECT_SHARE**2 * plan.var(0).sum())


def _colours_show(fields: dict[str, np.ndarray], label_field: str) -> bool:
    """Whether each label has one colour, and not all the same one."""
    if not set(RGB) <= fields.keys():
        return False
    rows = np.stack([thinned(fields[name], 10_000) for name in (label_field, *RGB)], 1)
    pairs = np.unique(rows[np.isfinite(rows).all(1)], axis=0)
    return len(np.unique(pairs[:, 0])) == len(pairs) and len(np.unique(pairs[:, 1:], axis=0)) > 1
