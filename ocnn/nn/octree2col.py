"""im2col on an octree, which gathers each node's neighbours, and its transpose col2im."""

import functools

from torch import Tensor

from ocnn._geometry import kernel_name
from ocnn._ops import gather_rows, scatter_rows
from ocnn._runtime import RowsOfCall, deferrable
from ocnn._support import ShapeError, check_tensors
from ocnn.nn._rows import window_ends
from ocnn.octree import Octree
from ocnn.octree._levels import check_rows, neighbor_table, row_count

__all__ = ["col2octree", "octree2col"]


def _rows(
    direction: int,
    data: Tensor,
    octree: Octree,
    depth: int,
    kernel_size: str = "333",
    stride: int = 1,
    nempty: bool = False,
) -> RowsOfCall:
    read, written = window_ends(octree, depth, stride, nempty)[::direction]
    return [(data, read)], [written]


@deferrable(functools.partial(_rows, 1))
def octree2col(
    data: Tensor,
    octree: Octree,
    depth: int,
    kernel_size: str = "333",
    stride: int = 1,
    nempty: bool = False,
) -> Tensor:
    """Gathers the features of each node's neighbours, like im2col for images.

    Args:
        data: Features of shape (rows, C).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        kernel_size: The kernel, as for `Octree.get_neigh`.
        stride: 1 or 2, as for `Octree.get_neigh`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Returns:
        A tensor (M, taps, C), where (M, taps) is the shape of the table of `Octree.get_neigh`.
        Missing neighbours give zeros.
    """
    check_rows(data, octree, depth, nempty)
    table = neighbor_table(octree, depth, kernel_name(kernel_size), stride, nempty)
    return gather_rows(data, table.flatten()).unflatten(0, table.shape)


@deferrable(functools.partial(_rows, -1))
def col2octree(
    data: Tensor,
    octree: Octree,
    depth: int,
    kernel_size: str = "333",
    stride: int = 1,
    nempty: bool = False,
) -> Tensor:
    """The transpose of `octree2col`: adds each entry to the node that it would be read from.

    Args:
        data: A tensor (M, taps, C), in the layout that `octree2col` returns.
        octree: The octree that the features belong to.
        depth: The depth of the output features.
        kernel_size: The kernel, as for `Octree.get_neigh`.
        stride: 1 or 2, as for `Octree.get_neigh`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Returns:
        Features of shape (rows, C).
    """
    table = neighbor_table(octree, depth, kernel_name(kernel_size), stride, nempty)
    check_tensors(data=data)
    if data.dim() != 3 or data.shape[:2] != table.shape:
        raise ShapeError(
            f"The columns have shape {tuple(data.shape)}, but depth {depth} with nempty={nempty}, "
            f"kernel_size={kernel_size} and stride={stride} needs "
            f"({table.shape[0]}, {table.shape[1]}, channels). Pass the arguments of octree2col."
        )
    return scatter_rows(data.flatten(0, 1), table.flatten(), row_count(octree, depth, nempty))
