"""The points of a file that training would use, a batch at a time or in a few patches."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ocnn.io
from ocnn._conventions import HUGE, XYZ, is_las, parse_unit
from ocnn.train._config import DataConfig
from ocnn.train._data import columns_for, factors
from ocnn.train._inspection.geometry import reach_from

WHOLE_ROWS = 2_000_000
"""A file of up to this many rows is measured whole."""
_PATCHES, _PATCH_POINTS, _MOST_PATCH_POINTS = 4, 200_000, 1_000_000

Fields = dict[str, np.ndarray]


class Square(NamedTuple):
    """The place of a patch."""

    centre: np.ndarray
    reach: float
    """Half of its width."""


class Patch(NamedTuple):
    xyz: np.ndarray
    fields: Fields
    share: float = 1.0
    """Of the points in its square, which are thinned if there are very many."""


class Cloud:
    """A file, with its coordinates in `data.unit`."""

    def __init__(self, path: Path, data: DataConfig) -> None:
        self.file = ocnn.io.open_points(path, columns=columns_for(path, data))
        unit = parse_unit(data.unit, "data.unit") if data.unit else None
        self._factors = factors(self.file, data, unit)

    def points(self, batch: Fields) -> tuple[Patch, int]:
        """The usable points of a batch with their fields of numbers, and how many are withheld."""
        withheld = np.zeros(len(batch["x"]), bool)
        if is_las(self.file.path):
            withheld = batch["withheld"] != 0
        kept = np.logical_and.reduce([has_value(batch[axis]) for axis in XYZ])
        kept &= ~withheld & ~self.file.no_returns(batch)
        rows = slice(None) if kept.all() else kept
        xyz = np.stack([batch[axis][rows] for axis in XYZ], 1, dtype=np.float64)
        xyz *= self._factors
        numbers = {n: v[rows] for n, v in batch.items() if n not in XYZ and v.dtype.kind in "fiub"}
        return Patch(xyz, numbers), int(withheld.sum())

    def patches(
        self, squares: Sequence[Square], names: Sequence[str] = (), least_reach: float = 0
    ) -> list[Patch]:
        """The points in each square with those fields, or without squares all of the file's."""
        if not squares:
            return [joined(list(self._batches(names)))]
        parts: list[list[Patch]] = [[] for _ in squares]
        shares, random = [1.0] * len(squares), np.random.default_rng(0)
        for batch in self._batches(names):
            for i, (centre, reach) in enumerate(squares):
                rows = np.flatnonzero(reach_from(batch.xyz, centre) <= max(reach, least_reach))
                parts[i].append(take(batch, rows[random.random(len(rows)) < shares[i]]))
                if sum(len(part.xyz) for part in parts[i]) > _MOST_PATCH_POINTS:
                    whole, shares[i] = joined(parts[i]), shares[i] / 2
                    parts[i] = [take(whole, random.random(len(whole.xyz)) < 0.5)]
        return [joined(found)._replace(share=s) for found, s in zip(parts, shares, strict=True)]

    def _batches(self, names: Sequence[str]) -> Iterator[Patch]:
        batches = self.file.batches([*XYZ, *names, *["withheld"] * is_las(self.file.path)])
        return (self.points(batch)[0] for batch in batches)


def choose_squares(sample: np.ndarray, points: int) -> list[Square]:
    """A few typical places in a file of that many points, from the coordinates of some."""
    rank = min(_PATCH_POINTS * len(sample) // points + 1, len(sample) - 1)
    centres = sample[np.random.default_rng(0).integers(len(sample), size=_PATCHES), :2]
    return [Square(c, float(np.partition(reach_from(sample, c), rank)[rank])) for c in centres]


def take(patch: Patch, rows: np.ndarray) -> Patch:
    return Patch(patch.xyz[rows], {name: values[rows] for name, values in patch.fields.items()})


def joined(parts: Sequence[Patch]) -> Patch:
    fields = {name: np.concatenate([p.fields[name] for p in parts]) for name in parts[0].fields}
    return Patch(np.concatenate([part.xyz for part in parts]), fields)


def has_value(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return np.ones(len(values), bool)
    return abs(values) < np.float64(HUGE)
