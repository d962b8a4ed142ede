"""Lets float16 stand in for TF32, which has the same mantissa but a wider exponent.

Hopper's fast matrix instruction reads TF32 only along the summed axis. In a weight gradient that
axis is the gathered one, and the instruction then runs several times slower than in float16.
So each channel is scaled by the power of two that puts its largest finite value in [2^14, 2^15),
and rounded. Values down to 2^-28 of that largest one keep TF32's precision, and those below
2^-39 of it vanish. Infinities and NaNs pass through.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._kernels import TwoPasses, begin_pass, end_first_pass
from ocnn._runtime import ceil_div

BLOCK_ROWS = tl.constexpr(128)
BLOCK_CHANNELS = tl.constexpr(32)
MAX_PARTS = tl.constexpr(256)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def unscale(
    product: tl.tensor,
    exponents_ptr: tl.tensor,
    ins: tl.tensor,
    outs: tl.tensor,
    c_in: tl.tensor,
    c_out: tl.tensor,
) -> tl.tensor:
    """Undoes the scaling of both operands. The exponents are c_in for one, then c_out."""
    shift = -tl.load(exponents_ptr + ins, mask=ins < c_in, other=0)[:, None]
    shift -= tl.load(exponents_ptr + c_in + outs, mask=outs < c_out, other=0)[None, :]
    # Scale in two steps, since the whole factor can overflow where the result does not.
    return product * _power_of_two(shift >> 1) * _power_of_two(shift - (shift >> 1))


@triton.jit
def _load_block(
    x_ptr: tl.tensor, block: tl.tensor, channel: tl.tensor, rows: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row = (tl.arange(0, BLOCK_ROWS) + block * BLOCK_ROWS)[:, None]
    offsets = row.to(tl.int64) * channels + channel[None, :]
    mask = (row < rows) & (channel < channels)[None, :]
    return tl.load(x_ptr + offsets, mask=mask, other=0.0), offsets, mask


@triton.jit
def _scale_kernel(
    counters_ptr: tl.tensor,
    x_ptr: tl.tensor,
    half_ptr: tl.tensor,
    other_x_ptr: tl.tensor,
    other_half_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    other_rows: tl.tensor,
    other_channels: tl.tensor,
    MULTIPLE: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    """The first pass finds each channel's largest exponent; the second scales and rounds.

    The rows are divided into parts. A program handles one part, and one block of the channels of
    one operand. `exponents` has the shape (1 + parts, channels of both operands). Row 0 holds the
    exponents of the scales, and the other rows hold the largest exponents of each part.
    """
    program, programs, is_second = begin_pass(counters_ptr, PASSES)
    first_channel_blocks, width = tl.cdiv(channels, BLOCK_CHANNELS), channels + other_channels
    channel_blocks = first_channel_blocks + tl.cdiv(other_channels, BLOCK_CHANNELS)
    channel_block, part, parts = (
        program % channel_blocks,
        program // channel_blocks,
        programs // channel_blocks,
    )
    if channel_block >= first_channel_blocks:
        x_ptr, half_ptr, exponents_ptr = other_x_ptr, other_half_ptr, exponents_ptr + channels
        rows, channels, channel_block = (
            other_rows,
            other_channels,
            channel_block - first_channel_blocks,
        )
    # This keeps the value, and tells the compiler that it can vectorise.
    channels = channels // MULTIPLE * MULTIPLE
    channel = channel_block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    blocks, inside = tl.cdiv(rows, BLOCK_ROWS), channel < channels

    if is_second:
        each = tl.arange(0, MAX_PARTS)[:, None]
        pointers = exponents_ptr + (1 + each) * width + channel[None, :]
        highest = tl.max(tl.load(pointers, (each < parts) & inside[None, :], 0), 0)
        shift = tl.minimum(127 + 14 - highest, 126)  # 2^shift must fit in float32.
        tl.store(exponents_ptr + channel, shift, inside & (part == 0))
        for block in range(part, blocks, parts):
            # Go backwards, since the first pass left the end of the tensor in the L2 cache.
            x, offsets, mask = _load_block(x_ptr, blocks - 1 - block, channel, rows, channels)
            tl.store(half_ptr + offsets, x * _power_of_two(shift)[None, :], mask=mask)
    else:
        largest = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.int32)
        for block in range(part, blocks, parts):
            bits = _load_block(x_ptr, block, channel, rows, channels)[0].to(tl.int32, bitcast=True)
            exponent = (bits >> 23) & 255
            largest = tl.maximum(largest, tl.where(exponent == 255, 0, exponent))
        tl.store(exponents_ptr + (1 + part) * width + channel, tl.max(largest, 0), inside)
        end_first_pass(counters_ptr, PASSES)


class ScaleToHalf:
    """Scales and rounds two float32 matrices, and gives the exponents that `unscale` needs."""

    def __init__(self, c_a: int, c_b: int, multiprocessors: int) -> None:
        self._width, self._channel_blocks = (
            c_a + c_b,
            ceil_div(c_a, BLOCK_CHANNELS.value) + ceil_div(c_b, BLOCK_CHANNELS.value),
        )
        self._max_parts = min(MAX_PARTS.value, ceil_div(4 * multiprocessors, self._channel_blocks))
        types = *(torch.float32, torch.float16) * 2, torch.int32
        multiple = 1 if c_a % 8 or c_b % 8 else 8
        self._scale = TwoPasses(
            _scale_kernel, types, options=(("num_warps", 8),), MULTIPLE=multiple
        )
        self.kernels = self._scale.kernels

    def __call__(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        half_a = torch.empty_like(a, dtype=torch.float16)
        half_b = torch.empty_like(b, dtype=torch.float16)
        parts = min(ceil_div(max(a.shape[0], b.shape[0]), BLOCK_ROWS.value), self._max_parts)
        exponents = a.new_empty(1 + parts, self._width, dtype=torch.int32)
        args = a, half_a, b, half_b, exponents, *a.shape, *b.shape
        programs = parts * self._channel_blocks
        self._scale((programs, programs), a.numel() + b.numel(), *args)
        return half_a, half_b, exponents
