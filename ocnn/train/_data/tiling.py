"""Cutting a scene into pieces that fit the octree: random crops, and tiles that cover it."""

import math
from collections.abc import Iterator

import torch

from ocnn.train._config import Config


def random_crop(xyz: torch.Tensor, config: Config) -> torch.Tensor:
    """The rows of a column around a random point, thinned to `tiles.max_points`."""
    inside = torch.ones(len(xyz), dtype=torch.bool)
    width = config.tiles.crop or config.octree.side
    center = xyz[torch.randint(len(xyz), ())].tolist()
    for values, middle, size in zip(xyz.T, center, (width, width, config.octree.side), strict=True):
        low, high = float(values.min()), float(values.max())
        if high - low > size:
            # The crop is moved back inside the scene, so that one at the edge is as full as others.
            start = min(max(middle - size / 2, low), high - size)
            inside &= (values >= min(start, middle)) & (values <= max(start + size, middle))
    rows = inside.nonzero().squeeze(1)
    if len(rows) > config.tiles.max_points:
        rows = rows[torch.randperm(len(rows))[: config.tiles.max_points]]
    return rows


def tiles(xyz: torch.Tensor, config: Config) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields (rows, core): a tile with its margin, and the mask of the rows that it labels.

    Every row is in the core of exactly one tile. A tile of more than `tiles.max_points` rows is
    split into random subsets, each of which covers the whole tile more sparsely.
    """
    margin = config.tiles.margin
    tallest = config.octree.side - 2 * margin
    limits = (config.tiles.size or tallest, config.tiles.size or tallest, tallest)
    everything = torch.arange(len(xyz)), torch.ones(len(xyz), dtype=torch.bool)
    for rows, core in _bisect(xyz, *everything, limits, margin):
        subsets = math.ceil(len(rows) / config.tiles.max_points)
        if subsets == 1:
            yield rows, core
            continue
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        for subset in order.chunk(subsets):
            if core[subset].any():
                yield rows[subset], core[subset]


def _bisect(
    xyz: torch.Tensor,
    rows: torch.Tensor,
    core: torch.Tensor,
    limits: tuple[float, ...],
    margin: float,
    axis: int = 0,
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Halves the core along each axis in turn. Unlike a grid, this skips empty space."""
    if axis == 3:
        yield rows, core
        return
    values = xyz[:, axis][rows].double()
    low, high = map(float, values[core].aminmax())
    pieces = math.ceil((high - low) / limits[axis])
    if pieces <= 1:
        near = (values >= low - margin) & (values <= high + margin)
        yield from _bisect(xyz, rows[near], core[near], limits, margin, axis + 1)
        return
    # At least one value lies on each side, even where float64 is coarser than a tile.
    cut = max(low + (high - low) * (pieces // 2 / pieces), math.nextafter(low, high))
    sides = (values < cut + margin, values < cut), (values >= cut - margin, values >= cut)
    del values
    for near, own in sides:
        yield from _bisect(xyz, rows[near], (core & own)[near], limits, margin, axis)
