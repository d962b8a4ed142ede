"""The mean of each run of rows, and its adjoint. It suits short runs: a program walks each."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._launch import Kernel, ceil_div, packed, specialize, unaligned

BLOCK_ROWS = tl.constexpr(128)
SLAB = tl.constexpr(32)


@triton.jit
def _start_of(keys_ptr: tl.tensor, rows: tl.tensor, shift: tl.tensor, run: tl.tensor) -> tl.tensor:
    """The first row that is in `run` or a later one."""
    first, span = 0, rows
    while span > 0:
        half = span >> 1
        is_before = tl.load(keys_ptr + first + half) >> shift < run
        first = tl.where(is_before, first + half + 1, first)
        span = tl.where(is_before, span - half - 1, half)
    return first


@triton.jit
def _mean_kernel(
    many_ptr: tl.tensor,
    means_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    shift: tl.tensor,
    ADJOINT: tl.constexpr,
) -> None:
    slabs = tl.cdiv(channels, SLAB)
    run = tl.program_id(0) // slabs
    channel = tl.program_id(0) % slabs * SLAB + tl.arange(0, SLAB)
    start, end = _start_of(keys_ptr, rows, shift, run), _start_of(keys_ptr, rows, shift, run + 1)
    mean_ptrs = means_ptr + run.to(tl.int64) * channels + channel
    size = tl.maximum(end - start, 1)

    values = tl.zeros((BLOCK_ROWS, SLAB), tl.float32)
    if ADJOINT:
        values += (tl.load(mean_ptrs, channel < channels).to(tl.float32) / size)[None, :]
    for first in range(start, end, BLOCK_ROWS):
        row = (first + tl.arange(0, BLOCK_ROWS))[:, None]
        pointers = many_ptr + row.to(tl.int64) * channels + channel[None, :]
        mask = (row < end) & (channel < channels)[None, :]
        if ADJOINT:
            tl.store(pointers, values, mask)
        else:
            values += tl.load(pointers, mask, 0.0)
    if not ADJOINT:
        tl.store(mean_ptrs, tl.sum(values, 0) / size, channel < channels)


@functools.cache
def mean_kernel(dtype: torch.dtype, adjoint: bool) -> Kernel:
    return specialize(_mean_kernel, (dtype, dtype, unaligned(torch.int64)), ADJOINT=adjoint)


def run_means(data: Tensor, keys: Tensor, shift: int, runs: int, adjoint: bool) -> Tensor:
    """(rows, C) -> (runs, C), or back. Row i is in run `keys[i] >> shift`, and the keys ascend.

    An empty run's mean is zero.
    """
    rows, channels = keys.shape[0], data.shape[1]
    out = data.new_empty(rows if adjoint else runs, channels)
    many, means = (out, packed(data)) if adjoint else (packed(data), out)
    programs = runs * ceil_div(channels, SLAB.value)
    mean_kernel(data.dtype, adjoint)(programs, many, means, keys, rows, channels, shift)
    return out
