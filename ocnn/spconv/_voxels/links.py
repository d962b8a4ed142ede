"""Which voxels a layer reads and writes, and the kernel map between them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._operands import KernelMap, MapSpec
from ocnn._runtime import Route, choose_route, outside_inference_mode
from ocnn.spconv._voxels.voxel_set import VoxelSet, check_volume
from ocnn.spconv._voxels.window import Window

_ENTRIES_AT_ONCE = 1 << 22


class Link(NamedTuple):
    """A layer's way from one voxel set to another. It is what an `indice_key` stands for.

    With `transposed`, the kernel map leads from the outputs to the inputs.
    """

    inputs: VoxelSet
    outputs: VoxelSet
    window: Window
    kernel_map: KernelMap
    transposed: bool = False

    @property
    def is_submanifold(self) -> bool:
        return self.inputs is self.outputs

    def inverse(self) -> "Link":
        return Link(self.outputs, self.inputs, self.window, self.kernel_map, not self.transposed)


def submanifold_link(voxels: VoxelSet, window: Window) -> Link:
    """From a set to itself, through a centred window."""
    if window not in voxels.submanifold_maps:
        voxels.submanifold_maps[window] = _kernel_map(voxels, voxels, window)
    return Link(voxels, voxels, window, voxels.submanifold_maps[window])


@outside_inference_mode
def reaching_link(inputs: VoxelSet, window: Window, transposed: bool = False) -> Link:
    """From a set to every voxel that it reaches. Counting those is one wait for the GPU."""
    batch_size, *shape = inputs.extent
    extent = batch_size, *window.output_shape(shape, transposed)
    check_volume(extent)
    if len(inputs) and choose_route(inputs.keys.device) is Route.TRITON:
        from ocnn.spconv import _triton

        axes = [(*axis, 1 if transposed else _period(*axis)) for axis in window.axes]
        keys = (
            _triton.reached_keys(inputs.coordinates, extent, axes, transposed).unique()[1:].long()
        )
        outputs = VoxelSet(_triton.coordinates_of(keys, extent), extent, keys)
    else:
        outputs = VoxelSet.of_keys(_reached_keys(inputs, extent, window, transposed), extent)
    sources, targets = (outputs, inputs) if transposed else (inputs, outputs)
    return Link(inputs, outputs, window, _kernel_map(sources, targets, window), transposed)


def _reached_keys(
    inputs: VoxelSet, extent: tuple[int, ...], window: Window, transposed: bool
) -> Tensor:
    sample, *cells = inputs.coordinates.long().unbind(1)
    reach = _cells_read if transposed else _cells_reading
    reached = [reach(cell, *axis) for cell, axis in zip(cells, window.axes, strict=True)]
    # The padding makes sure that the first key is the one that stands for no cell.
    return pad(_keys_within(sample, reached, extent).flatten(), (1, 0), value=-1).unique()[1:]


@outside_inference_mode
def _kernel_map(sources: VoxelSet, targets: VoxelSet, window: Window) -> KernelMap:
    spec = MapSpec(
        len(sources), len(targets), window.taps, sources is targets, partition=window.is_partition
    )
    table = targets.coordinates.new_empty(spec.targets, spec.taps)
    if not spec.sources:
        table.fill_(-1)
    elif spec.targets and choose_route(table.device) is Route.TRITON:
        from ocnn.spconv._triton import fill_table

        operands = targets.coordinates, sources.keys, sources.voxel_of_key
        fill_table(table, *operands, sources.extent[1:], window)
    else:
        _fill_table(table, sources, targets, window)
    return KernelMap(table, spec)


def _fill_table(table: Tensor, sources: VoxelSet, targets: VoxelSet, window: Window) -> None:
    step = max(1, _ENTRIES_AT_ONCE // window.taps)
    for part, coordinates in zip(table.split(step), targets.coordinates.split(step), strict=True):
        sample, *cells = coordinates.long().unbind(1)
        read = [_cells_read(cell, *axis) for cell, axis in zip(cells, window.axes, strict=True)]
        wanted = _keys_within(sample, read, sources.extent)
        place = torch.searchsorted(sources.keys, wanted).clamp_(max=len(sources) - 1)
        part.copy_(sources.voxel_of_key[place].where(sources.keys[place] == wanted, -1))


def _cells_read(cell: Tensor, size: int, stride: int, padding: int, step: int) -> Tensor:
    """(rows,) to (rows, size): along one axis, the cell at each tap."""
    offsets = torch.arange(-padding, size * step - padding, step, device=cell.device)
    return torch.add(offsets, cell[:, None], alpha=stride)


def _cells_reading(cell: Tensor, size: int, stride: int, padding: int, step: int) -> Tensor:
    """(rows,) to (rows, any): along one axis, the cells that have `cell` as a tap, or negatives."""
    starts = cell[:, None] - torch.arange(-padding, size * step - padding, step, device=cell.device)
    readers = (starts // stride).where(starts % stride == 0, -1)
    period = _period(size, stride, padding, step)  # One candidate for each run shortens the sort.
    return pad(readers, (0, -size % period), value=-1).unflatten(1, (-1, period)).amax(2)


def _period(size: int, stride: int, padding: int, step: int) -> int:
    """The length of a run of taps in which at most one lands on an output cell."""
    return min(size, stride // math.gcd(stride, step))


def _keys_within(sample: Tensor, cells: list[Tensor], extent: tuple[int, ...]) -> Tensor:
    """(rows, any): the key of each combination of the axes' cells, or -1 outside the grid."""
    keys = sample[:, None]
    for cell, length in zip(cells, extent[1:], strict=True):
        is_inside = (keys >= 0)[:, :, None] & ((cell >= 0) & (cell < length))[:, None]
        keys = torch.add(cell[:, None], keys[:, :, None], alpha=length)
        keys = keys.where(is_inside, -1).flatten(1)
    return keys
