"""The voxels that a kernel reaches from a set, counted or padded to a fixed length.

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
from ocnn._runtime import Route, active_trace, choose_route, outside_inference_mode, unwatched
from ocnn._voxels.box import Box, DeviceBox
from ocnn._voxels.tables import arms, cells_read
from ocnn._voxels.voxel_set import VoxelSet, cells_at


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
