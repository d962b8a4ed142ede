"""Converts the features of a level to a dense voxel grid."""

from torch import Tensor, nn

from ocnn._runtime import deferrable
from ocnn.nn._rows import to_depth
from ocnn.octree import Octree
from ocnn.octree._levels import check_rows, derived

__all__ = ["Octree2Voxel", "octree2voxel"]


@deferrable(to_depth(None))
def octree2voxel(data: Tensor, octree: Octree, depth: int, nempty: bool = False) -> Tensor:
    """Converts the features of a level to a dense voxel grid.

    Args:
        data: Features of shape (rows, C).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Returns:
        A tensor (batch_size, S, S, S, C) with S = 2^depth, indexed as [sample, x, y, z]. Cells
        without a row are zero.
    """
    check_rows(data, octree, depth, nempty)
    batch_size, side = int(octree.batch_size), 2 ** int(depth)

    def voxel_of_each_row() -> Tensor:
        x, y, z, b = octree.xyzb(depth, nempty)
        return ((b * side + x) * side + y) * side + z

    voxels = derived(octree, depth, ("voxels", nempty), voxel_of_each_row)
    # Rows of padding belong to the first voxel of one more sample.
    grid = data.new_zeros(batch_size * side**3 + 1, *data.shape[1:]).index_copy_(0, voxels, data)
    return grid[:-1].unflatten(0, (batch_size, side, side, side))


class Octree2Voxel(nn.Module):
    """Converts the features of a level to a dense voxel grid. See `octree2voxel`.

    Args:
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, C).
        - Output: (batch_size, S, S, S, C), with S = 2^depth.
    """

    def __init__(self, nempty: bool = False) -> None:
        super().__init__()
        self.nempty = nempty

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        return octree2voxel(data, octree, depth, self.nempty)

    def extra_repr(self) -> str:
        return f"nempty={self.nempty}"
