"""Moves features between the non-empty nodes of a level and all of its nodes."""

from torch import Tensor

from ocnn.octree import Octree
from ocnn.octree._derived import check_rows, row_count

__all__ = ["octree_depad", "octree_pad"]


def octree_pad(data: Tensor, octree: Octree, depth: int, val: float = 0.0) -> Tensor:
    """Inserts a row of `val` for each empty node: (nnum_nempty[depth], C) -> (nnum[depth], C)."""
    _check_leading_rows(data, octree, depth, True)
    out = data.new_full((row_count(octree, depth, False), *data.shape[1:]), val)
    return out.index_copy_(0, octree.nempty_index(depth), data)


def octree_depad(data: Tensor, octree: Octree, depth: int) -> Tensor:
    """Drops the rows of empty nodes: (nnum[depth], C) -> (nnum_nempty[depth], C)."""
    _check_leading_rows(data, octree, depth, False)
    return data.index_select(0, octree.nempty_index(depth))


def _check_leading_rows(data: Tensor, octree: Octree, depth: int, nempty: bool) -> None:
    """`check_rows` for any number of further axes, so that labels (rows,) can be padded too."""
    if isinstance(data, Tensor) and data.dim() not in (0, 2):
        data = data.new_empty(data.shape[0], 0)
    check_rows(data, octree, depth, nempty)
