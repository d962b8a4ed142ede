"""Batch norm over the true rows of a padded matrix, in operators that autograd can follow."""

from typing import Any

import torch
from torch import Tensor

from ocnn._support import widened


def masked_batch_norm(
    x: Tensor,
    count: Tensor,
    running: tuple[Any, Any],
    affine: tuple[Any, Any],
    momentum: float,
    eps: float,
) -> Tensor:
    """`torch.nn.functional.batch_norm` of the first `count` rows, followed by rows of zeros.

    Args:
        running: The running mean and variance, which are updated. Each may be None.
        affine: The weight and the bias. Each may be None.
    """
    is_true = (torch.arange(x.shape[0], device=x.device) < count)[:, None]
    wide = widened(x).where(is_true, 0)
    mean = wide.sum(0) / count
    centred = (wide - mean).where(is_true, 0)
    squares = centred.square().sum(0)
    for statistic, value in zip(running, (mean, squares / (count - 1)), strict=True):
        if statistic is not None:
            statistic.lerp_(value.detach().to(statistic.dtype), momentum)
    (weight, bias), out = affine, centred * torch.rsqrt(squares / count + eps)
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return out.where(is_true, 0).to(x.dtype)
