"""Copies of many tensors at once, with few launches and few allocations."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ocnn._runtime import Route, aligned_cast, choose_route

_Copy = Callable[[Sequence[Tensor], torch.dtype], list[Tensor]]


def cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """`aligned_cast` of each tensor, without gradients. They must be on the Triton route."""
    first = tensors[0].dtype
    is_uniform = all(tensor.dtype is first and tensor.is_contiguous() for tensor in tensors)
    if len(tensors) > 1 and first is torch.float32 is not dtype and is_uniform:
        return _concatenation(*(tensor.shape for tensor in tensors))(tensors, dtype)
    return [aligned_cast(tensor, dtype) for tensor in tensors]


def copier_of(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """A function that makes new copies of these tensors, which must not need gradients."""
    first = tensors[0]
    is_uniform = all(
        (tensor.dtype, tensor.device, tensor.layout) == (first.dtype, first.device, torch.strided)
        and tensor.is_contiguous()
        for tensor in tensors
    )
    if is_uniform and choose_route(first.device, first.dtype) is Route.TRITON:
        copy = _concatenation(*(tensor.shape for tensor in tensors))
        return lambda: copy(tensors, first.dtype)
    # Multiplying is PyTorch's one way to copy a list of tensors into new ones with few launches.
    return lambda: list(torch._foreach_mul(tuple(tensors), 1))


@functools.lru_cache(256)
def _concatenation(*shapes: torch.Size) -> _Copy:
    from ocnn.nn.kernels import _triton

    return _triton.Concatenation(shapes)
