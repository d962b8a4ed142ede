"""A version of `weights.mT.contiguous()` that takes less host time and less GPU time."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Kernel, ceil_div, specialize

_BLOCK = 32


@triton.jit
def _transpose_kernel(
    w_ptr: tl.tensor, out_ptr: tl.tensor, height: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    program, down, across = tl.program_id(0), tl.cdiv(height, BLOCK), tl.cdiv(width, BLOCK)
    start = (program // (down * across)).to(tl.int64) * height * width
    row = (program // across % down * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = (program % across * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (row < height) & (column < width)
    values = tl.load(w_ptr + start + row * width + column, mask)
    tl.store(out_ptr + start + column * height + row, values, mask)


@functools.cache
def transpose_kernel() -> Kernel:
    return specialize(_transpose_kernel, (torch.float32,) * 2, BLOCK=_BLOCK)


def transpose_weights(weights: Tensor, taps: int, height: int, width: int) -> Tensor:
    """Transposes contiguous, aligned float32 (taps, height, width) to (taps, width, height)."""
    out = weights.new_empty(taps, width, height)
    programs = taps * ceil_div(height, _BLOCK) * ceil_div(width, _BLOCK)
    transpose_kernel()(programs, weights, out, height, width)
    return out
