"""Cutting a scene into pieces that fit the octree: random crops, and tiles that cover it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocnn.train._config import Config

Tile = tuple[float, float]
"""The column and the row of a tile. They are floats, since no integer holds every coordinate."""

# The lines of the grid lie this share of a tile below round numbers. No point of a file lies on
# them then, where the last bit of its coordinate would choose its tile.
_OFFSET = 6.180339887e-5
# A line may cut a sliver off a cloud, which could not be labelled without any of its surroundings.
_LEAST_MARGIN = 1 / 16
_ROUNDING = 1 + 1e-6
_HASH_STEPS_PER_UNIT = 9869.604401
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class Split(NamedTuple):
    """The rows that the network sees with each tile, one tile after another."""

    tiles: list[Tile]
    counts: list[int]
    rows: np.ndarray
    is_core: np.ndarray
    """Whether the row lies in the tile itself, and not in its margin."""


class Grid(NamedTuple):
    """Square tiles whose place depends on no cloud, so that all files of a survey share them."""

    size: float
    margin: float = 0.0

    @classmethod
    def of(cls, config: Config) -> "Grid":
        side, margin = config.octree.side, config.tiles.margin
        if math.isinf(side):
            return cls(side)
        size = config.tiles.size or side - 2 * margin
        margin = max(margin, _LEAST_MARGIN * min(size, side / (1 + 2 * _LEAST_MARGIN)))
        return cls(min(size, side - 2 * margin), margin)

    @property
    def origin(self) -> float:
        """The x and the y of one corner of a tile."""
        return -_OFFSET * self.size if self.size < math.inf else 0.0

    @property
    def width(self) -> float:
        """That of a tile with its margins."""
        return self.size + 2 * self.margin

    def holds(self, extents: Sequence[float]) -> bool:
        """Whether a cloud that spans so much along x and y is labelled at once, wherever it is."""
        return max(extents[0], extents[1]) <= self.width * _ROUNDING

    def tile_at(self, values: np.ndarray) -> np.ndarray:
        """The column or the row of the tile at each coordinate."""
        if math.isinf(self.size):
            return np.zeros(np.shape(values))
        return np.floor((values - self.origin) / self.size)

    def split(self, xyz: np.ndarray) -> Split:
        """Within a tile, the rows keep their order."""
        if not len(xyz):
            return Split([], [], np.empty(0, np.int64), np.empty(0, bool))
        (columns, along_x), (lines, along_y) = (self._axis(xyz[:, axis].copy()) for axis in (0, 1))
        tiles, rows = [], []
        for (x, x_own, x_is_in), (y, y_own, y_is_in) in itertools.product(along_x, along_y):
            found = np.flatnonzero(x_is_in & y_is_in)
            if len(found) < len(xyz):
                x, y, x_own, y_own = (values.take(found) for values in (x, y, x_own, y_own))
            tiles.append(x * len(lines) + y)
            rows.append(2 * found + (x_own & y_own))
        keys, marked = np.concatenate(tiles), np.concatenate(rows)
        bits = (2 * len(xyz)).bit_length()
        if len(columns) * len(lines) <= 2 ** (63 - bits):
            packed = np.sort(keys << bits | marked)  # Several times as fast as an argsort.
            keys, marked = packed >> bits, packed & (2**bits - 1)
        else:
            order = np.lexsort((marked, keys))
            keys, marked = keys[order], marked[order]
        starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
        x, y = np.divmod(keys[starts], len(lines))
        names = list(zip(columns[x].tolist(), lines[y].tolist(), strict=True))
        return Split(
            names, np.diff(starts, append=len(keys)).tolist(), marked >> 1, marked & 1 == 1
        )

    def _axis(self, values: np.ndarray) -> tuple[np.ndarray, list[tuple[np.ndarray, ...]]]:
        """The indices of the tiles along one axis, and the first, second, ... that sees each row.

        Each is its position among the indices, whether it is the row's own, and if it exists.
        """
        own, first, last = (
            self.tile_at(values + shift) for shift in (0, -self.margin, self.margin)
        )
        seen = [first + step for step in range(int((last - first).max()) + 1)]
        low, high = first.min(), last.max()
        if high - low < len(values) and max(-low, high) < 2**52:
            indices = np.arange(low, high + 1)
            places = [(index - low).astype(np.int64) for index in seen]
        else:
            indices = np.unique(seen)
            places = [indices.searchsorted(index) for index in seen]
        # Beyond 2^53, adding a step may not lead to another tile.
        exists = [(i <= last) & (step == 0 or i != seen[step - 1]) for step, i in enumerate(seen)]
        return indices, list(zip(places, (index == own for index in seen), exists, strict=True))


def tiles(xyz: Tensor, config: Config) -> Iterator[tuple[Tensor | slice, Tensor | slice]]:
    """Yields (rows, core): a tile with its margin, and which of those rows it labels.

    Every row is in the core of exactly one tile. A tile of more than `tiles.max_points` rows is
    split into subsets, each of which covers the whole tile more sparsely.
    """
    grid, most = Grid.of(config), config.tiles.max_points
    is_one_tile = grid.holds((xyz.amax(0) - xyz.amin(0)).tolist())
    if is_one_tile and len(xyz) <= most:
        yield slice(None), slice(None)
        return
    values, count = xyz.cpu().double().numpy(), len(xyz)
    if is_one_tile:
        split = Split([], [count], np.arange(count), np.ones(count, bool))
    else:
        split = grid.split(values)
    ends = np.cumsum(split.counts)[:-1]
    for rows, core in zip(np.split(split.rows, ends), np.split(split.is_core, ends), strict=True):
        order = np.arange(len(rows)) if len(rows) <= most else scatter(values[rows]).argsort()
        for subset in np.array_split(order, math.ceil(len(rows) / most)):
            if core[subset].any():
                yield torch.from_numpy(rows[subset]), torch.from_numpy(core[subset])


def scatter(xyz: np.ndarray) -> np.ndarray:
    """A number from 0 to 1 for each point, which looks random and depends only on its place."""
    mixed = np.zeros(len(xyz), np.uint64)
    for values in xyz.T:
        mixed ^= np.floor(values * _HASH_STEPS_PER_UNIT + 0.5).view(np.uint64)
        for _ in range(2):
            mixed ^= mixed >> np.uint64(32)
            mixed *= _HASH_FACTOR
    return (mixed >> np.uint64(11)) / 2.0**53


def slabs(xyz: Tensor, config: Config) -> Iterator[tuple[Tensor | None, Tensor | slice]]:
    """Cuts a tile that is too tall for the cube, from below. Yields (slab, core) as `tiles` does.

    `slab` is a mask, or None for a tile that fits. Where float64 is coarser than a tile, it may be
    too wide as well.
    """
    side, margin = config.octree.side, Grid.of(config).margin
    is_too_long = (xyz.amax(0) - xyz.amin(0) > side * _ROUNDING).tolist()
    if not any(is_too_long):
        yield None, slice(None)
        return

    def cut(slab: Tensor, core: Tensor, axes: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        if not axes:
            yield slab, core[slab]
        while axes and core.any():
            height = xyz[:, axes[0]].double() - xyz[core, axes[0]].min()
            own = core & (height < side - 2 * margin)
            yield from cut(slab & (height >= -margin) & (height <= side - margin), own, axes[1:])
            core = core & ~own

    everything = torch.ones_like(xyz[:, 0], dtype=torch.bool)
    yield from cut(everything, everything, [axis for axis in range(3) if is_too_long[axis]])


def crop_box(centre: np.ndarray, bounds: np.ndarray, config: Config) -> np.ndarray:
    """The (2, 3) corners of a crop, moved back inside the scene so that it is as full as others."""
    width = config.tiles.crop or config.octree.side
    box = bounds.astype(np.float64)
    for axis, size in enumerate((width, width, config.octree.side)):
        (low, high), middle = box[:, axis], float(centre[axis])
        if high - low > size:
            start = min(max(middle - size / 2, low), high - size)
            box[:, axis] = min(start, middle), max(start + size, middle)
    return box


def in_column(xyz: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The mask of the points above, in and below a box."""
    x, y = xyz[:, 0], xyz[:, 1]
    return (x >= box[0, 0]) & (x <= box[1, 0]) & (y >= box[0, 1]) & (y <= box[1, 1])


def thinned_column(
    z: np.ndarray, box: np.ndarray, config: Config
) -> tuple[np.ndarray, Tensor | None]:
    """At most `tiles.max_points` rows of a column, and the mask of those in the box if not all."""
    rows = np.arange(len(z))
    if len(z) > config.tiles.max_points:
        rows = torch.randperm(len(z))[: config.tiles.max_points].numpy()
    slab = (z[rows] >= box[0, 2]) & (z[rows] <= box[1, 2])
    # A crop around a stray point may have lost it by thinning, and is then taken as it comes.
    return rows, None if slab.all() or not slab.any() else torch.from_numpy(slab)


def random_crop(xyz: Tensor, config: Config) -> tuple[Tensor, Tensor | None]:
    """The rows of a column around a random point, and the mask of its slab, as for `to_cube`."""
    values = xyz.numpy()
    bounds = np.array([(column.min(), column.max()) for column in values.T]).T
    box = crop_box(values[torch.randint(len(xyz), ())], bounds, config)
    rows = np.flatnonzero(in_column(values, box))
    chosen, slab = thinned_column(values[rows, 2], box, config)
    return torch.from_numpy(rows[chosen]), slab
