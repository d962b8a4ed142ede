"""Lengths that are measured in a cloud, in its own units. z is up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

import numpy as np
import torch

from ocnn.train._tasks import point_spacing

T = TypeVar("T")

_PROBES, _BLOCK_POINTS = 9, 2000
# In point spacings: wide enough to hold both a thing's top and the ground beside it.
_COLUMN_WIDTH = 16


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
