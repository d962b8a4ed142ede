"""Kernels that have only the lines of taps through the centre of a geometry of odd sizes."""

import torch
from torch import Tensor

from ocnn._geometry import Geometry
from ocnn._operands import KernelMap, MapSpec
from ocnn._voxels.reach import reached
from ocnn._voxels.tables import search_table
from ocnn._voxels.voxel_set import VoxelSet


def cross_map(sources: VoxelSet, targets: VoxelSet, geometry: Geometry) -> KernelMap:
    """As `kernel_map`. After the centre, each axis from the last on has 1 to r, then -r to -1."""
    return sources.derived(targets, ("cross", geometry), _build_map, geometry)


def reached_by_cross(
    inputs: VoxelSet, geometry: Geometry, transposed: bool, stride: tuple[int, ...]
) -> VoxelSet:
    """As `reached`."""
    return VoxelSet.union([reached(inputs, arm, transposed, stride) for arm in _arms(geometry)])


def _build_map(sources: VoxelSet, targets: VoxelSet, geometry: Geometry) -> KernelMap:
    columns: list[Tensor] = []
    for arm in _arms(geometry):
        line = search_table(sources, targets.cells, arm).roll(-(arm.taps // 2), 1)
        columns.append(line[:, 1:] if columns else line)
    table = torch.cat(columns, 1)
    return KernelMap(table, MapSpec(len(sources), len(targets), table.shape[1]))


def _arms(geometry: Geometry) -> list[Geometry]:
    axes = range(len(geometry.size))
    sizes = [tuple(geometry.size[i] if i == axis else 1 for i in axes) for axis in reversed(axes)]
    arms = (Geometry.centred(size, 1, geometry.dilation) for size in sizes)
    return [arm._replace(stride=geometry.stride) for arm in arms]
