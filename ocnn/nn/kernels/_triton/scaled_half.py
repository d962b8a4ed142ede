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

from ocnn._launch import ceil_div
from ocnn.nn.kernels._triton.passes import TwoPasses, end_first_pass, take_turn

BLOCK_ROWS = tl.constexpr(128)
SLAB = tl.constexpr(32)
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
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
) -> tl.tensor:
    """Undoes both operands' scales. The second's exponents follow the first's."""
    shift = -tl.load(exponents_ptr + ins, mask=ins < C_IN, other=0)[:, None]
    shift -= tl.load(exponents_ptr + C_IN + outs, mask=outs < C_OUT, other=0)[None, :]
    # In two equal halves, as the whole factor can overflow where the result does not.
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

    A program has a part of the rows, in one slab of either operand's channels. `exponents` is
    (1 + parts, all channels): those of the scales, and then each part's largest.
    """
    program, programs, is_second = take_turn(counters_ptr, PASSES)
    first_slabs, width = tl.cdiv(channels, SLAB), channels + other_channels
    slabs = first_slabs + tl.cdiv(other_channels, SLAB)
    slab, part, parts = program % slabs, program // slabs, programs // slabs
    if slab >= first_slabs:
        x_ptr, half_ptr, exponents_ptr = other_x_ptr, other_half_ptr, exponents_ptr + channels
        rows, channels, slab = other_rows, other_channels, slab - first_slabs
    channels = channels // MULTIPLE * MULTIPLE  # No change, but the compiler can now vectorise.
    channel = slab * SLAB + tl.arange(0, SLAB)
    blocks, inside = tl.cdiv(rows, BLOCK_ROWS), channel < channels

    if is_second:
        each = tl.arange(0, MAX_PARTS)[:, None]
        pointers = exponents_ptr + (1 + each) * width + channel[None, :]
        highest = tl.max(tl.load(pointers, (each < parts) & inside[None, :], 0), 0)
        shift = tl.minimum(127 + 14 - highest, 126)  # held to what float32 can express
        tl.store(exponents_ptr + channel, shift, inside & (part == 0))
        for turn in range(part, blocks, parts):
            # Backwards, since the L2 cache now holds the end of the tensor.
            x, offsets, mask = _load_block(x_ptr, blocks - 1 - turn, channel, rows, channels)
            tl.store(half_ptr + offsets, x * _power_of_two(shift)[None, :], mask=mask)
    else:
        largest = tl.zeros((BLOCK_ROWS, SLAB), tl.int32)
        for turn in range(part, blocks, parts):
            bits = _load_block(x_ptr, turn, channel, rows, channels)[0].to(tl.int32, bitcast=True)
            exponent = (bits >> 23) & 255
            largest = tl.maximum(largest, tl.where(exponent == 255, 0, exponent))
        tl.store(exponents_ptr + (1 + part) * width + channel, tl.max(largest, 0), inside)
        end_first_pass(counters_ptr, PASSES)


class ScaleToHalf:
    """Scales and rounds two float32 matrices, and gives the exponents that `unscale` needs."""

    def __init__(self, c_a: int, c_b: int, multiprocessors: int) -> None:
        self._width, self._slabs = c_a + c_b, ceil_div(c_a, SLAB.value) + ceil_div(c_b, SLAB.value)
        self._max_parts = min(MAX_PARTS.value, ceil_div(4 * multiprocessors, self._slabs))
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
        self._scale(parts * self._slabs, a.numel() + b.numel(), *args)
        return half_a, half_b, exponents
