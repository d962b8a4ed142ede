"""Pooling, of voxel sets and of octrees."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._backends import ConvOptions
from ocnn._ops.conv import MappedConv, convolve, rows_through
from ocnn._ops.rows import scatter_rows, suits_row_kernels
from ocnn._runtime import RowsOfCall, deferrable, is_batched, is_padding_active
from ocnn._support import cast_to, widened
from ocnn._voxels import VoxelMap

# Pooling over the windows of a voxel map. Results and gradients repeat bit for bit.


def _rows(x: Tensor, windows: VoxelMap, transposed: bool = False) -> RowsOfCall:
    return rows_through(x, [MappedConv(x, None, windows, ConvOptions(transposed))])


@deferrable(_rows)
def window_sums(x: Tensor, windows: VoxelMap, transposed: bool = False) -> Tensor:
    """In the dtype of `x`, also under autocast."""
    kernel_map = windows.built()
    ones = x.new_ones(kernel_map.spec.taps, 1, x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        return convolve(x, ones, None, kernel_map, ConvOptions(transposed, depthwise=True))


@deferrable(_rows)
def window_means(x: Tensor, windows: VoxelMap) -> Tensor:
    """Over the rows that are present, or zero if none is."""
    kernel_map = windows.built()
    assert kernel_map.table is not None
    counts = (kernel_map.table >= 0).sum(1, keepdim=True).clamp_(min=1)
    # The sum may not fit in float16.
    return cast_to(window_sums(widened(x), windows) / counts, x.dtype)


def window_maxima(x: Tensor, windows: VoxelMap) -> Tensor:
    """Of equal values, the first tap's gets the gradient. A NaN wins.

    An empty window gives the lowest finite number.
    """
    kernel_map = windows.built()
    assert kernel_map.table is not None
    winners = _winners(x.detach(), kernel_map.table) + 1
    padded = pad(x, (0, 0, 1, 0), value=torch.finfo(x.dtype).min)
    if kernel_map.spec.partition or not x.is_cuda:
        return padded.gather(0, winners)
    # A row may win several windows. On a GPU, only this gradient adds those in a fixed order.
    return padded[winners, torch.arange(x.shape[1], device=x.device)]


def _winners(x: Tensor, table: Tensor) -> Tensor:
    """Int64 (windows, C): the row of each maximum, or -1."""
    if suits_row_kernels(x) and len(table):
        from ocnn import _kernels

        _, slots = _kernels.max_pool(x, table)
        return table.gather(1, slots.long().clamp_(min=0)).long()
    # One tap at a time, so that the windows' values are never all held at once.
    values = pad(x, (0, 0, 0, 1), value=-torch.inf)
    best = values.new_full((len(table), x.shape[1]), -torch.inf)
    winners = torch.full_like(best, -1, dtype=torch.int64)
    for rows in reversed(table.long().unbind(1)):
        candidates = values[rows]
        wins = ((candidates >= best) | candidates.isnan()) & (rows >= 0)[:, None]
        best, winners = candidates.where(wins, best), rows[:, None].where(wins, winners)
    return winners


# An octree's max and global mean pooling on the Triton route. The layers have the PyTorch forms.


class TritonMaxPool(torch.autograd.Function):
    """The kernels' `max_pool`, over a table that names every row of `data` once."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, table: Tensor) -> Tensor:
        from ocnn import _kernels

        out, slots = _kernels.max_pool(data, table)
        ctx.save_for_backward(slots, table)
        ctx.rows, ctx.is_padded = data.shape[0], is_padding_active()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        from ocnn import _kernels

        slots, table = ctx.saved_tensors
        if not (torch.is_grad_enabled() or is_batched(grad)):
            return _kernels.max_unpool(grad, slots, table, ctx.rows, ctx.is_padded), None
        # A higher derivative or vmap needs PyTorch's own operators. An extra row 0 takes the
        # gradients of the parents that had nothing to pool.
        if table.dim() == 1:
            winners = (table.long()[:, None] * 8 + slots).clamp(min=-1) + 1
        else:
            winners = table.gather(1, slots.long().clamp(min=0)).long() + 1
        return grad.new_zeros(ctx.rows + 1, grad.shape[1]).scatter_add(0, winners, grad)[1:], None


class TritonRunMeans(torch.autograd.Function):
    """The kernels' `run_means`. It is linear, so its gradient is its transpose."""

    @staticmethod
    def forward(
        ctx: Any, data: Tensor, keys: Tensor, shift: int, runs: int, transposed: bool
    ) -> Tensor:
        from ocnn import _kernels

        ctx.save_for_backward(keys)
        ctx.settings = shift, runs, not transposed
        return _kernels.run_means(data, keys, shift, runs, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (keys,), (shift, runs, transposed) = ctx.saved_tensors, ctx.settings
        if not is_batched(grad):
            return TritonRunMeans.apply(grad, keys, shift, runs, transposed), None, None, None, None
        run = keys >> shift
        sizes = torch.bincount(run, minlength=runs).clamp_(min=1)[:, None]
        if transposed:
            return (grad / sizes).index_select(0, run), None, None, None, None
        return scatter_rows(grad, run, runs) / sizes, None, None, None, None
