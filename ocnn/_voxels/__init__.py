"""Sets of voxels, and the kernel maps between them. Both voxel front ends are built on these."""

from ocnn._voxels.box import Box, DeviceBox
from ocnn._voxels.coordinates import (
    coordinates_of,
    corners_around,
    distinct_samples,
    stride_ratio,
    voxelize,
    voxels_holding,
    whole,
    whole_samples,
)
from ocnn._voxels.maps import (
    Reach,
    VoxelMap,
    cross_map,
    kernel_map,
    padded_reach,
    padded_set,
    reached,
    reached_by_cross,
    rows_at,
)
from ocnn._voxels.voxel_set import Repeats, VoxelSet
