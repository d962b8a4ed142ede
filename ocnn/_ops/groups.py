"""Sums and maxima over groups of rows, such as the points of a voxel or the voxels of a sample.

Rows are added in a fixed order and without atomics, so results and gradients repeat bit for bit.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._ops.rows import gather_rows
from ocnn._runtime import TensorCache, savable
from ocnn._support import cast_to, widened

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
