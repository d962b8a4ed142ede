"""Batch norm over rows that count any number of times, in operators that autograd can follow."""

from typing import Any

import torch
from torch import Tensor

from ocnn._support import widened


def masked_batch_norm(
    x: Tensor,
    counts: Tensor,
    running: tuple[Any, Any],
    affine: tuple[Any, Any],
    momentum: float,
    eps: float,
) -> Tensor:
    """`torch.nn.functional.batch_norm` as if row i came `counts[i]` times.

    Args:
        counts: Integers or booleans. A row whose count is 0 gives zeros.
        running: The running mean and variance, which are updated. Each may be None.
        affine: The weight and the bias. Each may be None.
    """
    is_true, count = counts[:, None] > 0, counts.sum()
    wide = widened(x).where(is_true, 0)
    mean = (wide * counts[:, None]).sum(0) / count
    centred = (wide - mean).where(is_true, 0)
    squares = (centred.square() * counts[:, None]).sum(0)
    for statistic, value in zip(running, (mean, squares / (count - 1)), strict=True):
        if statistic is not None:
            statistic.lerp_(value.detach().to(statistic.dtype), momentum)
    (weight, bias), out = affine, centred * torch.rsqrt(squares / count + eps)
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return out.where(is_true, 0).to(x.dtype)
