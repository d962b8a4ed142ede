"""Copies of many tensors at once, with few launches and few allocations."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ocnn._runtime import aligned_cast

_Copy = Callable[[Sequence[Tensor], torch.dtype], list[Tensor]]


def cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """`aligned_cast` of each tensor, without gradients. They must be on the Triton route."""
    narrows = tensors[0].dtype is torch.float32 and dtype is not torch.float32
    if narrows and len(tensors) > 1 and _can_concatenate(tensors):
        return _concatenation(*(tensor.shape for tensor in tensors))(tensors, dtype)
    return [aligned_cast(tensor, dtype) for tensor in tensors]


def _can_concatenate(tensors: Sequence[Tensor]) -> bool:
    kind = tensors[0].dtype, tensors[0].device, torch.strided
    return all((t.dtype, t.device, t.layout) == kind and t.is_contiguous() for t in tensors)


@functools.lru_cache(256)
def _concatenation(*shapes: torch.Size) -> _Copy:
    from ocnn import _kernels

    return _kernels.Concatenation(shapes)
