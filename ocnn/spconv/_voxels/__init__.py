"""Sets of voxels in a grid, and the kernel maps between them."""

from ocnn.spconv._voxels.links import Link, reaching_link, submanifold_link
from ocnn.spconv._voxels.voxel_set import VoxelSet, check_indices
from ocnn.spconv._voxels.window import PerAxis, Window, per_axis

__all__ = [
    "Link",
    "PerAxis",
    "VoxelSet",
    "Window",
    "check_indices",
    "per_axis",
    "reaching_link",
    "submanifold_link",
]
