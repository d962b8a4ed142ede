"""The voxels that a kernel reaches from a set, and the neighbour tables between two sets.

Tables are found by searching the sorted keys. The voxels that are reached are counted, or padded to
a fixed length.

A CUDA graph finds a padded set anew in each replay without a wait, since its count and its box are
on the device. Padding is of the sample -1, so it reads nothing and reaches nothing, and its keys
sort last.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._geometry import Geometry
from ocnn._operands import KernelMap, MapSpec
from ocnn._runtime import Route, active_trace, choose_route, outside_inference_mode, unwatched
from ocnn._voxels.box import Box, DeviceBox
from ocnn._voxels.voxel_set import VoxelSet, cells_at

_ENTRIES_AT_ONCE = 1 << 22


class Reach(NamedTuple):
    """The way to the cells that read any input or, if `transposed`, that any input reads.

    Attributes:
        stride: That of the result.
        grid: From the inputs' box to one outside which cells are left out. By default, none is.
    """

    geometry: Geometry
    transposed: bool
    stride: tuple[int, ...]
    grid: Callable[[Box], Box] | None = None

    def box_from(self, box: Box) -> Box:
        box = self.grid(box) if self.grid else box.reached(self.geometry, self.transposed)
        box.check(self.stride)
        return box

    def of(self, inputs: VoxelSet) -> VoxelSet:
        box = self.box_from(inputs.box)
        keys = self.candidates(inputs.cells, box)
        # On a GPU, the result of `unique` keeps as much memory as its input.
        return VoxelSet.of_keys(keys.unique()[1:].clone(), box, self.stride)

    def candidates(self, cells: Tensor, box: Box) -> Tensor:
        """Keys in the box, with repeats, and at least one -1, which stands for no cell."""
        geometry, transposed = self.geometry, self.transposed
        # In a run of so many taps, at most one lands on an output cell. Listing one candidate for
        # each run shortens the sort.
        periods = [
            1 if transposed else min(size, step // math.gcd(step, dilation))
            for size, step, _, dilation in geometry.axes
        ]
        if len(cells) and choose_route(cells.device) is Route.TRITON:
            from ocnn._voxels._triton import reached_keys

            return reached_keys(cells, box, geometry, periods, transposed)
        values = cells_read(cells, geometry) if transposed else _readers(cells, geometry, periods)
        return pad(box.keys_of_product(values).flatten(), (1, 0), value=-1)


@outside_inference_mode
@unwatched
def reached(
    inputs: VoxelSet,
    geometry: Geometry,
    transposed: bool,
    stride: tuple[int, ...],
    grid: Callable[[Box], Box] | None = None,
) -> VoxelSet:
    """The cells of a `Reach`, sorted. Counting them is one wait for the GPU."""
    reach, trace = Reach(geometry, transposed, stride, grid), active_trace.get()
    return reach.of(inputs) if trace is None else trace.reach(inputs, reach)


def reached_by_cross(
    inputs: VoxelSet, geometry: Geometry, transposed: bool, stride: tuple[int, ...]
) -> VoxelSet:
    """As `reached`, for the kernel of a `cross_map`."""
    return VoxelSet.union([reached(inputs, arm, transposed, stride) for arm in arms(geometry)])


def _readers(cells: Tensor, geometry: Geometry, periods: list[int]) -> list[Tensor]:
    """As `cells_read`, but the cells that have these as a tap. Others lie outside any box."""
    sample, *columns = cells.long().split(1, dim=1)
    readers, nowhere = [sample], -(2**40)
    axes = zip(columns, geometry.stride, geometry.axis_offsets, periods, strict=True)
    for column, stride, taps, period in axes:
        starts = column - torch.arange(taps.start, taps.stop, taps.step, device=cells.device)
        found = (starts // stride).where(starts % stride == 0, nowhere)
        found = pad(found, (0, -len(taps) % period), value=nowhere)
        readers.append(found.unflatten(1, (-1, period)).amax(2))
    return readers


def padded_set(
    tensors: tuple[Tensor, Tensor, Tensor | None],
    count: Tensor,
    box: DeviceBox,
    stride: tuple[int, ...],
) -> VoxelSet:
    """From those of `VoxelSet.tensors`, whose rows from `count` on may hold anything."""
    cells, keys, order = tensors
    row = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    is_true = row < count
    cells, keys = (
        cells.where(is_true[:, None], -1),
        keys.where(is_true, torch.iinfo(keys.dtype).max),
    )
    order = None if order is None else order.where(is_true, row)
    return VoxelSet(cells, keys, order, box, stride, leads=True)


def padded_reach(
    inputs: VoxelSet, reach: Reach, rows: int, count: Tensor, box: DeviceBox
) -> VoxelSet:
    """`reach.of(inputs)`. It sets `count`, which is `rows` if they do not all fit."""
    candidates = reach.candidates(inputs.cells, box).sort().values
    keys = candidates[1:]  # The first is -1.
    dtype = torch.int32 if len(keys) < 2**31 else torch.int64
    ranks = (keys != candidates[:-1]).cumsum(0, dtype=dtype)
    count.copy_(ranks[-1].clamp(max=rows))
    firsts = torch.searchsorted(ranks, torch.arange(1, rows + 1, dtype=dtype, device=keys.device))
    keys = keys.index_select(0, firsts.clamp_(max=len(keys) - 1))
    return padded_set((cells_at(keys, box), keys, None), count, box, reach.stride)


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
