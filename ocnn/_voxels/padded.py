"""Voxel sets of a fixed length, which a CUDA graph finds anew in each replay without a wait.

Their counts and boxes are on the device. Padding is of the sample -1, so it reads nothing and
reaches nothing, and its keys sort last.
"""

import torch
from torch import Tensor

from ocnn._voxels.box import DeviceBox
from ocnn._voxels.reach import Reach
from ocnn._voxels.voxel_set import VoxelSet, cells_at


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
