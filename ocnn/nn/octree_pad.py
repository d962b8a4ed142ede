"""Moves features between the non-empty nodes of a level and all of its nodes."""

from torch import Tensor

from ocnn._runtime import deferrable
from ocnn.nn._rows import between_modes
from ocnn.octree import Octree
from ocnn.octree._levels import check_rows, row_count

__all__ = ["octree_depad", "octree_pad"]


@deferrable(between_modes(nempty=True))
def octree_pad(data: Tensor, octree: Octree, depth: int, val: float = 0.0) -> Tensor:
    """Inserts a row for each empty node, so that every node of the level has one.

    Args:
        data: Features or labels of the non-empty nodes, of shape (nnum_nempty[depth], ...).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        val: The value that fills the new rows.

    Returns:
        A tensor of shape (nnum[depth], ...).
    """
    _check_leading_rows(data, octree, depth, True)
    out = data.new_full((row_count(octree, depth, False), *data.shape[1:]), val)
    return out.index_copy_(0, octree.nempty_index(depth), data)


@deferrable(between_modes(nempty=False))
def octree_depad(data: Tensor, octree: Octree, depth: int) -> Tensor:
    """Drops the rows of empty nodes. This undoes `octree_pad`.

    Args:
        data: Features or labels of all nodes, of shape (nnum[depth], ...).
        octree: The octree that the features belong to.
        depth: The depth of the input features.

    Returns:
        A tensor of shape (nnum_nempty[depth], ...).
    """
    _check_leading_rows(data, octree, depth, False)
    return data.index_select(0, octree.nempty_index(depth))


def _check_leading_rows(data: Tensor, octree: Octree, depth: int, nempty: bool) -> None:
    """`check_rows` for any number of further axes, so that labels (rows,) can be padded too."""
    if isinstance(data, Tensor) and data.dim() not in (0, 2):
        data = data.new_empty(data.shape[0], 0)
    check_rows(data, octree, depth, nempty)
