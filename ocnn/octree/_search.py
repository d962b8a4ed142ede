"""Finding the nodes of a level. Every result is an int64 row, or -1 where there is no node."""

from torch import Tensor

from ocnn.octree._build import CELL_UNITS, Grid, in_cells
from ocnn.octree._checks import MAX_BATCH_SIZE
from ocnn.octree._derived import LevelRecord, suits_kernels
from ocnn.octree._neighbors import nempty_rows
from ocnn.octree.shuffled_key import _BATCH_SHIFT, _find_keys, xyz2key


def rows_of_keys(level: LevelRecord, query: Tensor, nempty: bool) -> Tensor:
    """The node with each int64 key."""
    if suits_kernels(level):
        from ocnn.octree._triton import search

        return search.rows_of_keys(level.keys, level.children, query, nempty)
    rows = _find_keys(level.keys, query)
    return nempty_rows(rows, level.children) if nempty else rows


def rows_of_cells(level: LevelRecord, query: Tensor, depth: int, nempty: bool) -> Tensor:
    """The node at each (x, y, z, sample) of `query` (N, 4), in cell units modulo 2^depth."""
    if suits_kernels(level):
        from ocnn.octree._triton.search import rows_of_points as search

        return search(level.keys, level.children, query, CELL_UNITS, depth, nempty, "wrap")
    keys = _keys_of(query[:, :3].long(), query[:, 3], depth)
    if query.is_floating_point():
        keys.masked_fill_(~query.isfinite().all(1), -1)
    return rows_of_keys(level, keys, nempty)


def rows_of_points(
    level: LevelRecord, query: Tensor, grid: Grid, depth: int, nempty: bool, clamp: bool
) -> Tensor:
    """The node that holds each (x, y, z, sample) of `query` (N, 4).

    The upper wall counts as inside. A point beyond a wall is moved to it if `clamp`, and else
    finds nothing.
    """
    if suits_kernels(level):
        from ocnn.octree._triton.search import rows_of_points as search

        outside = "clamp" if clamp else "miss"
        return search(level.keys, level.children, query, grid, depth, nempty, outside)
    position = in_cells(query.detach()[:, :3], grid)
    inside = position.clamp(0, 2**depth)
    keys = _keys_of(inside.long().clamp_(0, 2**depth - 1), query[:, 3], depth)
    lost = position.isnan() if clamp else inside != position
    return rows_of_keys(level, keys.masked_fill_(lost.any(1), -1), nempty)


def sample_bits(sample: Tensor) -> Tensor:
    """The part of a key that names each sample. It is negative for one that no octree can have."""
    return sample.long().clamp(-1, MAX_BATCH_SIZE) << _BATCH_SHIFT


def _keys_of(cells: Tensor, sample: Tensor, depth: int) -> Tensor:
    x, y, z = cells.unbind(1)
    return xyz2key(x, y, z, depth=depth) | sample_bits(sample)
