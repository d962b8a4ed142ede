"""Pooling: over the windows of a kernel, and over groups of rows.

A group is the points of a voxel, or the voxels of a sample. Its rows are added in a fixed order and
without atomics, so results and gradients repeat bit for bit.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._backends import ConvOptions
from ocnn._ops.conv import MappedConv, convolve, rows_through
from ocnn._ops.rows import gather_rows, scatter_rows, suits_row_kernels
from ocnn._runtime import (
    RowsOfCall,
    TensorCache,
    deferrable,
    is_batched,
    is_padding_active,
    savable,
)
from ocnn._support import cast_to, widened
from ocnn._voxels import VoxelMap

# One thread adds up a whole segment. So a group is reduced in pieces of at most so many rows, and
# then the pieces are.
_PIECE = 256


class Groups:
    """Which of `count` groups each row belongs to. A row of the group -1 belongs to none."""

    def __init__(self, group_of_row: Tensor, count: int) -> None:
        self.count = count
        self._own, self._cache = (savable(group_of_row),), TensorCache(group_of_row.device)
        self._cache.get("own", tuple, self._own)

    @property
    def of_row(self) -> Tensor:
        """The group of each row, which may be read on the current stream."""
        return self._cache.get("own", tuple, self._own)[0]

    def spread(self, values: Tensor) -> Tensor:
        """(groups, C) to (rows, C): each row gets the values of its group, or zeros."""
        return _SumOrSpread.apply(values, self, False)

    def sum(self, x: Tensor) -> Tensor:
        """(rows, C) to (groups, C). The transpose of `spread`."""
        return _SumOrSpread.apply(x, self, True)

    def mean(self, x: Tensor) -> Tensor:
        """(rows, C) to (groups, C), with zeros for an empty group."""
        _, sizes, *_ = self._segments()
        return cast_to(self.sum(widened(x)) / sizes, x.dtype)

    def max(self, x: Tensor) -> Tensor:
        """As `mean`. Of equal values, the first row's gets the gradient. A NaN wins."""
        values = widened(x.detach())
        is_best = (values == gather_rows(self._reduce(values, "max"), self.of_row)) | x.isnan()
        exact = torch.float32 if len(x) <= 2**24 else torch.float64
        rows = torch.arange(len(x), dtype=exact, device=x.device)[:, None].where(is_best, len(x))
        winners = self._reduce(rows, "min").clamp_(max=len(x)).long()
        return pad(x, (0, 0, 0, 1)).gather(0, winners)

    def standardize(self, x: Tensor, eps: float) -> Tensor:
        """(rows, C) with a mean of 0 and a variance of 1 in each group, in at least float32."""
        wide = widened(x)
        centred = wide - self.spread(self.mean(wide))
        return centred * self.spread(torch.rsqrt(self.mean(centred.square()) + eps))

    def _reduce(self, x: Tensor, reduction: str) -> Tensor:
        order, _, *levels = self._segments()
        initial = {"sum": 0, "max": -torch.inf, "min": torch.inf}[reduction]
        x = x.index_select(0, order)
        for offsets in levels:
            x = torch.segment_reduce(x, reduction, offsets=offsets, unsafe=True, initial=initial)
        return x

    def _segments(self) -> tuple[Tensor, ...]:
        return self._cache.get("segments", _find_segments, self.of_row, self.count)


def blend_repeatably(x: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    """`blend_rows`, with a gradient that is added in a fixed order. Each tap costs a sort."""
    wide, taps = widened(x), zip(table.unbind(1), weights.split(1, dim=1), strict=True)
    total: Any = sum(Groups(rows, len(x)).spread(wide) * weight for rows, weight in taps)
    return cast_to(total, x.dtype)


def _find_segments(group_of_row: Tensor, count: int) -> tuple[Tensor, ...]:
    """The sorted rows, the divisors of the means, and where the pieces and the groups begin."""
    groups, order = group_of_row.int().sort(stable=True)
    device = groups.device
    bounds = torch.searchsorted(groups, torch.arange(count + 1, dtype=torch.int32, device=device))
    pieces = torch.cat([bounds, torch.arange(0, len(order) + 1, _PIECE, device=device)]).sort()[0]
    return order, bounds.diff().clamp_(min=1)[:, None], pieces, torch.searchsorted(pieces, bounds)


class _SumOrSpread(torch.autograd.Function):
    """Both are linear, and each is the other's gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, groups: Groups, sums: bool) -> Tensor:
        if sums:
            return cast_to(groups._reduce(widened(x), "sum"), x.dtype)
        return gather_rows(x, groups.of_row)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, ctx.groups, ctx.sums = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _SumOrSpread.apply(grad, ctx.groups, not ctx.sums), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _SumOrSpread.apply(tangent, ctx.groups, ctx.sums)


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
