"""Neighbour tables between voxel sets, found by searching the sorted keys."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ocnn._geometry import Geometry
from ocnn._operands import KernelMap, MapSpec
from ocnn._runtime import Route, choose_route, outside_inference_mode
from ocnn._voxels.voxel_set import VoxelSet

_ENTRIES_AT_ONCE = 1 << 22


class VoxelMap(NamedTuple):
    """A kernel map that is not built yet. A CUDA graph holds this, and builds the map itself."""

    sources: VoxelSet
    targets: VoxelSet
    geometry: Geometry
    build: Callable[[VoxelSet, VoxelSet, Geometry], KernelMap]

    def built(self) -> KernelMap:
        return self.build(self.sources, self.targets, self.geometry)

    def ends(self) -> tuple[VoxelSet, VoxelSet]:
        """The rows that the map reads, and those that it writes."""
        return self.sources, self.targets


def kernel_map(sources: VoxelSet, targets: VoxelSet, geometry: Geometry) -> KernelMap:
    """The map by which each of the targets reads the sources. It is built once."""
    return sources.derived(targets, geometry, _build_map, geometry)


def _build_map(sources: VoxelSet, targets: VoxelSet, geometry: Geometry) -> KernelMap:
    cells, _, order = targets.tensors()
    is_symmetric = sources is targets and geometry.is_symmetric
    spec = MapSpec(
        len(sources), len(targets), geometry.taps, is_symmetric, partition=geometry.is_partition
    )
    return KernelMap(search_table(sources, cells, geometry, order), spec)


def cross_map(sources: VoxelSet, targets: VoxelSet, geometry: Geometry) -> KernelMap:
    """As `kernel_map`, with only the lines of taps through the centre of a geometry of odd sizes.

    After the centre, each axis from the last on has 1 to r, then -r to -1.
    """
    return sources.derived(targets, ("cross", geometry), _build_cross_map, geometry)


def _build_cross_map(sources: VoxelSet, targets: VoxelSet, geometry: Geometry) -> KernelMap:
    columns: list[Tensor] = []
    for arm in arms(geometry):
        line = search_table(sources, targets.cells, arm).roll(-(arm.taps // 2), 1)
        columns.append(line[:, 1:] if columns else line)
    table = torch.cat(columns, 1)
    return KernelMap(table, MapSpec(len(sources), len(targets), table.shape[1]))


def arms(geometry: Geometry) -> list[Geometry]:
    """The lines of a cross, from the last axis on."""
    axes = range(len(geometry.size))
    sizes = [tuple(geometry.size[i] if i == axis else 1 for i in axes) for axis in reversed(axes)]
    lines = (Geometry.centred(size, 1, geometry.dilation) for size in sizes)
    return [line._replace(stride=geometry.stride) for line in lines]


def rows_at(voxels: VoxelSet, cells: Tensor) -> Tensor:
    """Int32 (rows,): the voxel at each of some int32 cells, or -1."""
    return search_table(voxels, cells, Geometry.of_blocks((1,) * len(voxels.stride)))[:, 0]


@outside_inference_mode
def search_table(
    sources: VoxelSet, cells: Tensor, geometry: Geometry, order: Tensor | None = None
) -> Tensor:
    """Int32 (rows, taps): the source that each tap of some int32 cells reads, or -1.

    Args:
        order: The int32 rows in the order of their cells, in which a GPU searches faster.
    """
    table = cells.new_empty(len(cells), geometry.taps)
    if not table.numel() or not len(sources):
        return table.fill_(-1)
    _, keys, voxel_of_key = sources.tensors()
    if choose_route(table.device) is Route.TRITON:
        from ocnn._voxels._triton import fill_table

        fill_table(table, cells.contiguous(), order, keys, voxel_of_key, sources.box, geometry)
        return table
    step = max(1, _ENTRIES_AT_ONCE // geometry.taps)
    for part, some_cells in zip(table.split(step), cells.split(step), strict=True):
        wanted = sources.box.keys_of_product(cells_read(some_cells, geometry))
        place = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        voxel = place if voxel_of_key is None else voxel_of_key[place]
        part.copy_(voxel.where(keys[place] == wanted, -1))
    return table


def cells_read(cells: Tensor, geometry: Geometry) -> list[Tensor]:
    """For each column of the cells, int64 (rows, size): its value at each tap along that axis."""
    sample, *columns = cells.long().split(1, dim=1)
    read = [sample]
    for column, stride, taps in zip(columns, geometry.stride, geometry.axis_offsets, strict=True):
        offsets = torch.arange(taps.start, taps.stop, taps.step, device=cells.device)
        read.append(torch.add(offsets, column, alpha=stride))
    return read
