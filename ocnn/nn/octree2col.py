"""The octree's im2col: each node's neighbourhood as a dense block, and the adjoint."""

from torch import Tensor

from ocnn.nn._arguments import check_tensors, kernel_name
from ocnn.nn._gather import gather_rows, scatter_rows
from ocnn.octree import Octree
from ocnn.octree._checks import ShapeError
from ocnn.octree._derived import check_rows, row_count
from ocnn.octree._neighbors import neighbor_table

__all__ = ["col2octree", "octree2col"]


def octree2col(
    data: Tensor,
    octree: Octree,
    depth: int,
    kernel_size: str = "333",
    stride: int = 1,
    nempty: bool = False,
) -> Tensor:
    """(rows, C) -> (M, K, C), laid out like `octree.get_neigh`, with zeros for missing nodes."""
    check_rows(data, octree, depth, nempty)
    table = neighbor_table(octree, depth, kernel_name(kernel_size), stride, nempty)
    return gather_rows(data, table.flatten()).unflatten(0, table.shape)


def col2octree(
    data: Tensor,
    octree: Octree,
    depth: int,
    kernel_size: str = "333",
    stride: int = 1,
    nempty: bool = False,
) -> Tensor:
    """(M, K, C) -> (rows, C): adds each entry to the node that `octree2col` reads it from."""
    table = neighbor_table(octree, depth, kernel_name(kernel_size), stride, nempty)
    check_tensors(data=data)
    if data.dim() != 3 or data.shape[:2] != table.shape:
        raise ShapeError(
            f"The columns have shape {tuple(data.shape)}, but depth {depth} with nempty={nempty}, "
            f"kernel_size={kernel_size} and stride={stride} needs "
            f"({table.shape[0]}, {table.shape[1]}, channels). Pass the arguments of octree2col."
        )
    return scatter_rows(data.flatten(0, 1), table.flatten(), row_count(octree, depth, nempty))
