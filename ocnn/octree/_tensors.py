"""Tensor idioms that keep the host from waiting for a GPU, and the types of results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ocnn._dtypes import sum_dtype


def upload(values: Sequence, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small tensor on `device`. Unlike `torch.tensor(device=...)`, it does not synchronise."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def find_true(mask: Tensor, count: int) -> Tensor:
    """The int64 positions of the `count` true entries of a 1-D mask."""
    return mask.nonzero().squeeze(1) if mask.is_cpu else find_true_by_rank(mask, count)


def find_true_by_rank(mask: Tensor, count: int) -> Tensor:
    """`find_true` without `nonzero`, which makes the host wait to learn the result's size."""
    return torch.searchsorted(mask.cumsum(0), torch.arange(1, count + 1, device=mask.device))


def resolve_device(device: torch.device | str | int) -> torch.device:
    """The device that a tensor sent to `device` reports: 'cuda' becomes 'cuda:0', for example."""
    return torch.empty(0, device=device).device


def float_dtype(tensor: Tensor) -> torch.dtype:
    """The type of a result computed from `tensor`: its own, or float32 for integers."""
    return tensor.dtype if tensor.is_floating_point() else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32, unless it is float64."""
    return tensor.to(sum_dtype(tensor.dtype))
