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
        return np.floor((values - self.origin) / self.size)

    def split(self, x: np.ndarray, y: np.ndarray) -> Split:
        """Each tile has its own rows in their order, and then those of its margin."""
        if not len(x):
            return Split([], [], np.empty(0, np.int64), np.empty(0, bool))
        (columns, own_x, *span_x), (lines, own_y, *span_y) = self._axis(x), self._axis(y)
        # Keys of 16 bits are sorted in linear time.
        dtype = np.min_scalar_type(len(columns) * len(lines))
        keys, rows = [own_x.astype(dtype) * len(lines) + own_y.astype(dtype)], [np.arange(len(x))]
        near = np.flatnonzero((span_x[0] != span_x[1]) | (span_y[0] != span_y[1]))
        own, (left, right, bottom, top) = (
            keys[0].take(near),
            (v.take(near) for v in span_x + span_y),
        )
        steps = (range(int(span.max(initial=-1)) + 1) for span in (right - left, top - bottom))
        for across, up in itertools.product(*steps):
            key = (left + across).astype(dtype) * len(lines) + (bottom + up).astype(dtype)
            found = np.flatnonzero((left + across <= right) & (bottom + up <= top) & (key != own))
            keys.append(key.take(found))
            rows.append(near.take(found))
        joined = np.concatenate(keys)
        order = joined.argsort(kind="stable")
        joined = joined.take(order)
        starts = np.flatnonzero(np.r_[True, joined[1:] != joined[:-1]])
        column, line = np.divmod(joined[starts], len(lines))
        names = list(zip(columns[column].tolist(), lines[line].tolist(), strict=True))
        counts = np.diff(starts, append=len(order)).tolist()
        return Split(names, counts, np.concatenate(rows).take(order), order < len(x))

    def _axis(self, values: np.ndarray) -> tuple[np.ndarray, ...]:
        """The tiles along an axis, and each row's own, first and last among them."""
        places, reach = (values - self.origin) / self.size, self.margin / self.size
        low, high = np.floor([places.min() - reach, places.max() + reach])
        if high - low < min(len(values), 2**15) and max(-low, high) < 2**31:
            places -= low  # Cutting off the fraction now rounds down.
            found = (places, places - reach, places + reach) if reach else (places,) * 3
            return np.arange(low, high + 2), *(each.astype(np.int32) for each in found)
        own, first, last = (np.floor(places + shift) for shift in (0, -reach, reach))
        steps = range(math.ceil(2 * reach) + 1)
        indices = np.unique([own, last, *(np.minimum(first + step, last) for step in steps)])
        return indices, *(indices.searchsorted(each) for each in (own, first, last))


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
        split = grid.split(values[:, 0], values[:, 1])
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
