"""The voxels that a kernel reaches from a set."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._geometry import Geometry
from ocnn._runtime import Route, beside_graphs, choose_route, outside_inference_mode
from ocnn._voxels.box import Box
from ocnn._voxels.tables import cells_read
from ocnn._voxels.voxel_set import VoxelSet


@outside_inference_mode
def reached(
    inputs: VoxelSet,
    geometry: Geometry,
    transposed: bool,
    stride: tuple[int, ...],
    box: Box | None = None,
) -> VoxelSet:
    """The cells that read any input or, if `transposed`, that any input reads, sorted.

    Counting them is one wait for the GPU.

    Args:
        stride: That of the result.
        box: Cells outside it are left out. By default, none is.
    """
    box = box or inputs.box.reached(geometry, transposed)
    box.check(stride)
    # In a run of so many taps, at most one lands on an output cell. Listing one candidate for each
    # run shortens the sort.
    periods = [
        1 if transposed else min(size, step // math.gcd(step, dilation))
        for size, step, _, dilation in geometry.axes
    ]
    with beside_graphs(inputs.device):
        keys = _candidates(inputs.cells, box, geometry, periods, transposed)
        # On a GPU, the result of `unique` keeps as much memory as its input.
        return VoxelSet.of_keys(keys.unique()[1:].clone(), box, stride)


def _candidates(
    cells: Tensor, box: Box, geometry: Geometry, periods: list[int], transposed: bool
) -> Tensor:
    """Keys in the box, with repeats, and at least one -1, which stands for no cell."""
    if len(cells) and choose_route(cells.device) is Route.TRITON:
        from ocnn._voxels._triton import reached_keys

        return reached_keys(cells, box, geometry, periods, transposed)
    values = cells_read(cells, geometry) if transposed else _readers(cells, geometry, periods)
    return pad(box.keys_of_product(values).flatten(), (1, 0), value=-1)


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
