"""The mean of each run of consecutive rows, and its transpose, which is its gradient.

One program loops over a whole run, so the kernel suits short runs.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Kernel, aligned_contiguous, ceil_div, specialize, unaligned

BLOCK_ROWS = tl.constexpr(128)
BLOCK_CHANNELS = tl.constexpr(32)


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
    rows_ptr: tl.tensor,
    means_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    shift: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:
    channel_blocks = tl.cdiv(channels, BLOCK_CHANNELS)
    run = tl.program_id(0) // channel_blocks
    channel = tl.program_id(0) % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    start, end = _start_of(keys_ptr, rows, shift, run), _start_of(keys_ptr, rows, shift, run + 1)
    mean_ptrs = means_ptr + run.to(tl.int64) * channels + channel
    size = tl.maximum(end - start, 1)

    values = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    if TRANSPOSED:
        values += (tl.load(mean_ptrs, channel < channels).to(tl.float32) / size)[None, :]
    for first in range(start, end, BLOCK_ROWS):
        row = (first + tl.arange(0, BLOCK_ROWS))[:, None]
        pointers = rows_ptr + row.to(tl.int64) * channels + channel[None, :]
        mask = (row < end) & (channel < channels)[None, :]
        if TRANSPOSED:
            tl.store(pointers, values, mask)
        else:
            values += tl.load(pointers, mask, 0.0)
    if not TRANSPOSED:
        tl.store(mean_ptrs, tl.sum(values, 0) / size, channel < channels)


@functools.cache
def mean_kernel(dtype: torch.dtype, transposed: bool) -> Kernel:
    return specialize(_mean_kernel, (dtype, dtype, unaligned(torch.int64)), TRANSPOSED=transposed)


def run_means(data: Tensor, keys: Tensor, shift: int, runs: int, transposed: bool) -> Tensor:
    """Averages (rows, C) to (runs, C), or with `transposed` maps a gradient the other way.

    Row i belongs to run `keys[i] >> shift`, and the keys must be sorted. An empty run's mean is 0.
    """
    rows, channels = keys.shape[0], data.shape[1]
    out = data.new_empty(rows if transposed else runs, channels)
    per_row, means = (
        (out, aligned_contiguous(data)) if transposed else (aligned_contiguous(data), out)
    )
    programs = runs * ceil_div(channels, BLOCK_CHANNELS.value)
    mean_kernel(data.dtype, transposed)(programs, per_row, means, keys, rows, channels, shift)
    return out
