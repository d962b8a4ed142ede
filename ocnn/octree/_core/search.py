"""Finding the nodes of a level. Every result is an int64 row, or -1 where there is no node."""

from torch import Tensor

from ocnn.octree._cells import CELL_UNITS, Grid, find_keys, in_cells, sample_bits
from ocnn.octree._core.neighbors import nempty_rows
from ocnn.octree._core.record import LevelRecord
from ocnn.octree.shuffled_key import xyz2key


def rows_of_keys(level: LevelRecord, query: Tensor, nempty: bool) -> Tensor:
    """The node with each int64 key."""
    if level.suits_kernels():
        from ocnn.octree._triton import search_keys

        return search_keys(level.keys, level.children, query, nempty)
    rows = find_keys(level.keys, query)
    return nempty_rows(rows, level.ranks()) if nempty else rows


def rows_of_cells(level: LevelRecord, query: Tensor, nempty: bool) -> Tensor:
    """The node at each (x, y, z, sample) of `query` (N, 4), in cell units modulo 2^depth."""
    if level.suits_kernels():
        from ocnn.octree._triton import search_points

        return search_points(
            level.keys, level.children, level.depth, query, CELL_UNITS, nempty, "wrap"
        )
    keys = _keys_of(query[:, :3].long(), query[:, 3], level.depth)
    if query.is_floating_point():
        keys.masked_fill_(~query.isfinite().all(1), -1)
    return rows_of_keys(level, keys, nempty)


def rows_of_points(
    level: LevelRecord, query: Tensor, grid: Grid, nempty: bool, clamp: bool
) -> Tensor:
    """The node that holds each (x, y, z, sample) of `query` (N, 4).

    The cube's upper boundary counts as inside. With `clamp`, a point outside the cube is moved to
    the boundary. Without it, such a point finds no node.
    """
    if level.suits_kernels():
        from ocnn.octree._triton import search_points

        return search_points(
            level.keys,
            level.children,
            level.depth,
            query,
            grid,
            nempty,
            "clamp" if clamp else "miss",
        )
    position, depth = in_cells(query.detach()[:, :3], grid), level.depth
    inside = position.clamp(0, 2**depth)
    keys = _keys_of(inside.long().clamp_(0, 2**depth - 1).to(query.device), query[:, 3], depth)
    unmatched = position.isnan() if clamp else inside != position
    return rows_of_keys(level, keys.masked_fill_(unmatched.any(1).to(query.device), -1), nempty)


def _keys_of(cells: Tensor, sample: Tensor, depth: int) -> Tensor:
    x, y, z = cells.unbind(1)
    return xyz2key(x, y, z, depth=depth) | sample_bits(sample)
