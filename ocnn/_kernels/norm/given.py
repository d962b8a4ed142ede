"""Takes the place of the first pass, where a convolution has already summed what it wrote.

The sums have the shape (parts, 2, channels). A program turns those of one block of channels into
the coefficients of the second pass.
"""

import functools

import torch
import triton
import triton.language as tl

from ocnn._kernels.epilogue import epilogue_types
from ocnn._kernels.norm.backward import store_gradients
from ocnn._kernels.norm.blocks import (
    INVERSE_STD,
    MEAN,
    block_rows,
    load_stat,
    total_sums,
    true_rows,
)
from ocnn._kernels.norm.forward import load_vectors, store_statistics
from ocnn._runtime import Kernel, specialize, unaligned

BLOCK_CHANNELS = tl.constexpr(8)
_PARTS_PER_LOAD, _BLOCK_ROWS = tl.constexpr(32), tl.constexpr(1024)
# Past this ratio of the squared mean to the variance, over ten bits of the variance would cancel.
_MAX_CANCELLATION = tl.constexpr(1024.0)


@triton.jit
def _share(channels: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, ...]:
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    return channels // BLOCK_CHANNELS * BLOCK_CHANNELS, tl.program_id(0), channel, 0, parts


@triton.jit
def _forward_sums_kernel(
    sums_ptr: tl.tensor,
    y_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    batches_ptr: tl.tensor,
    epilogue: tl.tensor,
    momentum: tl.tensor,
    count_ptr: tl.tensor,
    is_padded: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    parts: tl.tensor,
) -> None:
    """From the sums of y and of its squares."""
    share, count = _share(channels, parts), true_rows(count_ptr, is_padded, rows)
    channels, _, channel, _, _ = share
    vectors = load_vectors(epilogue, share)
    total, squares = total_sums(sums_ptr, share, _PARTS_PER_LOAD)
    mean = total / count
    variance = squares / count - mean * mean
    is_lost = (mean * mean > variance * _MAX_CANCELLATION) | (squares == float("inf"))
    if tl.max(is_lost.to(tl.int32)) != 0:
        # A nearly constant channel is rare, so this program may take its time to read it again.
        deviations = tl.zeros((_BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        products = tl.zeros((_BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        for block in range(tl.cdiv(count, _BLOCK_ROWS)):
            row = block_rows(block, _BLOCK_ROWS)
            y = tl.load(y_ptr + row * channels + channel, row < count)
            deviation = tl.where(row < count, y - mean, 0.0)
            deviations += deviation
            products += deviation * deviation
        offset = tl.sum(deviations, 0, keep_dims=True) / count
        variance = tl.sum(products, 0, keep_dims=True) / count - offset * offset
        mean += offset
    store_statistics(
        stats_ptr, share, epilogue, vectors, batches_ptr, momentum, count, mean, variance
    )


@triton.jit
def _backward_sums_kernel(
    sums_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    grad_gamma_ptr: tl.tensor,
    grad_beta_ptr: tl.tensor,
    count_ptr: tl.tensor,
    is_padded: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    parts: tl.tensor,
) -> None:
    """From the sums of the gradient, and of its products with y."""
    share, count = _share(channels, parts), true_rows(count_ptr, is_padded, rows)
    mean, inverse_std = load_stat(stats_ptr, MEAN, share), load_stat(stats_ptr, INVERSE_STD, share)
    grad_beta, product = total_sums(sums_ptr, share, _PARTS_PER_LOAD)
    product -= mean * grad_beta  # This cancels fewer digits than rounding y has lost.
    store_gradients(
        stats_ptr, share, grad_gamma_ptr, grad_beta_ptr, count, inverse_std, grad_beta, product
    )


@functools.cache
def given_sums_kernels(dtype: torch.dtype, norm_dtype: torch.dtype) -> tuple[Kernel, Kernel]:
    """For the forward and the backward pass. The channels must be a multiple of BLOCK_CHANNELS."""
    single, count, vector = torch.float32, unaligned(torch.int32), unaligned(norm_dtype)
    epilogue, batches = epilogue_types(dtype, norm_dtype), unaligned(torch.int64)
    return (
        specialize(_forward_sums_kernel, (single, dtype, single, batches, epilogue, "fp32", count)),
        specialize(_backward_sums_kernel, (single, single, vector, vector, count)),
    )
