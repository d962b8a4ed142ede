"""From the nodes of a level to a dense grid."""

from torch import Tensor, nn

from ocnn.octree import Octree
from ocnn.octree._derived import check_rows, derived

__all__ = ["Octree2Voxel", "octree2voxel"]


def octree2voxel(data: Tensor, octree: Octree, depth: int, nempty: bool = False) -> Tensor:
    """(rows, C) -> (B, S, S, S, C), indexed [b, x, y, z], with S = 2^depth and zeros elsewhere."""
    check_rows(data, octree, depth, nempty)
    batch_size, side = int(octree.batch_size), 2 ** int(depth)

    def voxel_of_each_row() -> Tensor:
        x, y, z, b = octree.xyzb(depth, nempty)
        return ((b * side + x) * side + y) * side + z

    voxels = derived(octree, depth, ("voxels", nempty), voxel_of_each_row)
    grid = data.new_zeros(batch_size * side**3, *data.shape[1:]).index_copy_(0, voxels, data)
    return grid.unflatten(0, (batch_size, side, side, side))


class Octree2Voxel(nn.Module):
    """`octree2voxel` as a layer."""

    def __init__(self, nempty: bool = False) -> None:
        super().__init__()
        self.nempty = nempty

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        return octree2voxel(data, octree, depth, self.nempty)

    def extra_repr(self) -> str:
        return f"nempty={self.nempty}"
