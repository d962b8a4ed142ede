"""Runs a model's head before a gather of rows, where the model has it after the gather.

The head treats each row alone, but for the statistics of its norm. So it can run once for each row
that is read, weighted by how often that is, and only its narrow result has to be gathered.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ocnn._fusion.matching import ChainOperands, run_chains
from ocnn._ops import gather_rows, project, suits_row_kernels
from ocnn._runtime import compute_dtype, true_row_count

# Entries of -1 read these in turn. With a single row all their atomics would queue, and the sum of
# their gradients would lose digits, or overflow float16.
_ZERO_ROWS = 128
# Counted in bytes moved, gathering first is cheaper below about this many entries for each row.
_MIN_ENTRIES_PER_ROW = 0.75


def run_head(
    data: Tensor,
    index: Tensor,
    points: Tensor,
    chains: Sequence[ChainOperands],
    last: tuple[Tensor, Any],
) -> Tensor | None:
    """`linear(run_chains(gather_rows(data, index), chains), *last)`, for one stage on single rows.

    It is None where `run_chains` is. Both orders are right for any sizes, so a graph may keep the
    one that it was captured with. An entry whose x, y or z in `points` is not finite must be -1. It
    then gets NaN, and passes no gradient back.
    """
    from ocnn import _kernels

    if not suits_row_kernels(data):
        return None
    entries, rows = index.shape[0], data.shape[0]
    if entries < max(2, _MIN_ENTRIES_PER_ROW * rows):
        hidden = run_chains(gather_rows(data, index), chains)
        is_finite = points[:, :3].isfinite().all(1, keepdim=True)
        return None if hidden is None else linear(hidden, *last).where(is_finite, torch.nan)
    points = points if points.is_floating_point() else points.float()
    length = true_row_count(entries)
    sources, places, counts = _kernels.count_reads(index, points, length, rows, _ZERO_ROWS)
    repeats = counts, places, counts if length is None else length, length is not None, entries
    hidden = run_chains(_RowsInUse.apply(data, sources), chains, repeats)
    if hidden is None:
        return None
    scores = (project if _fits(hidden, *last) else linear)(hidden, *last)
    scores[-1].fill_(torch.nan)
    return gather_rows(scores, places)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Otherwise PyTorch raises its own error, or broadcasts."""
    has_shapes = weight.shape[1:] == x.shape[1:] and (
        bias is None or bias.shape == weight.shape[:1]
    )
    return has_shapes and all(
        one is None or (one.device, compute_dtype(one)) == (x.device, x.dtype)
        for one in (weight, bias)
    )


class _RowsInUse(torch.autograd.Function):
    """Appends the rows of zeros, and clears those that nothing reads, which might not be finite."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, sources: Tensor) -> Tensor:
        from ocnn import _kernels

        return _kernels.gather_rows(data, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # No row has moved, and the norm has given those of weight 0 no gradient.
        return grad[: -_ZERO_ROWS - 1], None
