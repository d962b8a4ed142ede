"""Tensors as the kernels need them: dense, and aligned to 16 bytes."""

import functools
import math

import torch
from torch import Tensor

from ocnn._runtime import private_names as private


def allocate(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`like.new_empty(shape, dtype=dtype)`.

    An eager step allocates some 600 times. This skips the dispatcher, as Inductor's code does.
    """
    if like.is_cuda and like.get_device() == private.current_device():
        return private.empty_strided_cuda(shape, _strides(shape), dtype)
    return like.new_empty(shape, dtype=dtype)


@functools.lru_cache(1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def aligned_contiguous(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that is contiguous and 16-byte aligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def aligned_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`aligned_contiguous(tensor.to(dtype))`, with at most one copy."""
    if tensor.dtype is dtype:
        return aligned_contiguous(tensor)
    return tensor.to(dtype, memory_format=torch.contiguous_format)
