"""The points of a file that training would use, a batch at a time or in a few patches.

Lengths are measured among them in the file's own units. z is up.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np
import torch

import ocnn.io
from ocnn._conventions import HUGE, XYZ, is_las, parse_unit
from ocnn.train._config import DataConfig
from ocnn.train._data import columns_for, factors
from ocnn.train._tasks import point_spacing

T = TypeVar("T")

_PROBES, _BLOCK_POINTS = 9, 2000
# In point spacings: wide enough to hold both a thing's top and the ground beside it.
_COLUMN_WIDTH = 16

WHOLE_ROWS = 2_000_000
"""A file of up to this many rows is measured whole."""
_PATCHES, _PATCH_POINTS, _MOST_PATCH_POINTS = 4, 200_000, 1_000_000

Fields = dict[str, np.ndarray]


@dataclass(frozen=True)
class Crop:
    """A square column of a cloud."""

    width: float
    height: float
    points: int


def thinned(values: np.ndarray, most: int = 1_000_000) -> np.ndarray:
    return values[:: len(values) // most + 1]


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: math.ceil(len(items) / most) or 1]


def spacing_of(xyz: np.ndarray) -> float | None:
    """The median of `point_spacing` at several places, since the density varies in a cloud."""
    blocks = [xyz]
    if len(xyz) > 2 * _BLOCK_POINTS:
        reaches = (reach_from(xyz, probe) for probe in _probes(xyz))
        blocks = [xyz[reach.argpartition(_BLOCK_POINTS)[:_BLOCK_POINTS]] for reach in reaches]
    spacings = [spacing for block in blocks if (spacing := point_spacing(torch.from_numpy(block)))]
    return median(spacings) if spacings else None


def lowest_rows(xyz: np.ndarray, spacing: float | None) -> np.ndarray:
    """The row of the lowest point in each narrow column."""
    if spacing is None:
        return np.array([xyz[:, 2].argmin()])
    rows = thinned(np.arange(len(xyz)))
    order, starts = _by_cell(xyz[rows], _COLUMN_WIDTH * spacing, axes=2)
    return rows[order[starts]]


def height_of_things(xyz: np.ndarray, spacing: float) -> float:
    """How tall walls and trees are: the height of narrow columns, which relief does not add to.

    Nine points in ten lie in a column that is no taller than this.
    """
    xyz = thinned(xyz)
    order, starts = _by_cell(xyz, _COLUMN_WIDTH * spacing, axes=2)
    counts = np.diff(starts, append=len(order))
    z = xyz[order, 2]
    return float(np.quantile(np.repeat(z[starts + counts - 1] - z[starts], counts), 0.9))


def crops(xyz: np.ndarray, voxel_size: float, voxels: int, widths: range) -> Iterator[Crop]:
    """At several places, the crop with that many occupied voxels. `widths` are in voxels."""
    low, high = xyz.min(0), xyz.max(0)
    for probe in _probes(xyz):
        near = xyz[reach_from(xyz, probe[:2]) <= voxel_size * widths.stop]
        for width in voxel_size * np.array(widths):
            # As in training, a crop at the edge is moved back inside the cloud.
            centre = np.minimum(np.maximum(probe, low + width / 2), high - width / 2)
            inside = reach_from(near, centre[:2]) <= (width + voxel_size) / 2
            column = thinned(near[inside])
            if len(column) == len(xyz) or (
                len(column) >= voxels and len(_by_cell(column, voxel_size, axes=3)[1]) >= voxels
            ):
                break
        bottom, top = np.quantile(column[:, 2], [0.001, 0.999])
        yield Crop(float(width), float(top - bottom), int(inside.sum()))


def _probes(xyz: np.ndarray) -> np.ndarray:
    return xyz[np.random.default_rng(0).integers(len(xyz), size=_PROBES)]


def reach_from(xyz: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Each point's greatest distance from `centre` along any of the axes that `centre` has."""
    reach = np.zeros(len(xyz))
    for values, middle in zip(xyz.T, centre, strict=False):
        np.maximum(reach, abs(values - middle), out=reach)
    return reach


def _by_cell(xyz: np.ndarray, side: float, axes: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows in the order of their cells and then of z, and where each cell's rows start."""
    cells = np.floor(xyz[:, :axes] / side)
    order = np.lexsort((xyz[:, 2], *cells.T))
    return order, np.flatnonzero(np.diff(cells[order], axis=0, prepend=np.nan).any(1))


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
