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

from ocnn._launch import ceil_div, specialize

BLOCK_ROWS = tl.constexpr(128)
SLAB = tl.constexpr(32)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _shift(exponents_ptr: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """The exponent of each channel's scale, held to what float32 can express."""
    largest = tl.load(exponents_ptr + channel, mask=channel < channels, other=0)
    return tl.minimum(127 + 14 - largest, 126)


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
    second_ptr = exponents_ptr + C_IN
    shift = -_shift(exponents_ptr, ins, C_IN)[:, None] - _shift(second_ptr, outs, C_OUT)[None, :]
    # In two equal halves, as the whole factor can overflow where the result does not.
    return product * _power_of_two(shift >> 1) * _power_of_two(shift - (shift >> 1))


@triton.jit
def _scale_kernel(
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
    SECOND: tl.constexpr,
) -> None:
    """The first launch finds each channel's largest exponent; the second scales and rounds.

    Both operands share a launch. A program has one slab of either's channels.
    """
    first_slabs = tl.cdiv(channels, SLAB)
    slabs = first_slabs + tl.cdiv(other_channels, SLAB)
    slab = tl.program_id(0) % slabs
    if slab >= first_slabs:
        x_ptr, half_ptr, exponents_ptr = other_x_ptr, other_half_ptr, exponents_ptr + channels
        rows, channels, slab = other_rows, other_channels, slab - first_slabs
    channels = channels // MULTIPLE * MULTIPLE  # No change, but the compiler can now vectorise.
    channel = slab * SLAB + tl.arange(0, SLAB)

    if SECOND:
        scale = _power_of_two(_shift(exponents_ptr, channel, channels))[None, :]
    else:
        largest = tl.zeros((BLOCK_ROWS, SLAB), tl.int32)
    blocks = tl.cdiv(rows, BLOCK_ROWS)
    for turn in range(tl.program_id(0) // slabs, blocks, tl.num_programs(0) // slabs):
        # Backwards the second time, since the L2 cache then holds the end of the tensor.
        block = blocks - 1 - turn if SECOND else turn
        row = (block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
        offsets = row.to(tl.int64) * channels + channel[None, :]
        mask = (row < rows) & (channel < channels)[None, :]
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
        if SECOND:
            tl.store(half_ptr + offsets, x * scale, mask=mask)
        else:
            exponent = (x.to(tl.int32, bitcast=True) >> 23) & 255
            largest = tl.maximum(largest, tl.where(exponent == 255, 0, exponent))
    if not SECOND:
        tl.atomic_max(exponents_ptr + channel, tl.max(largest, 0), channel < channels, "relaxed")


class ScaleToHalf:
    """Scales and rounds two float32 matrices, and gives the exponents that `unscale` needs."""

    def __init__(self, c_a: int, c_b: int, multiprocessors: int) -> None:
        self._slabs = ceil_div(c_a, SLAB.value) + ceil_div(c_b, SLAB.value)
        # Few enough programs that their atomics are cheap, and enough to saturate memory.
        self._max_row_programs = ceil_div(4 * multiprocessors, self._slabs)
        types = *(torch.float32, torch.float16) * 2, torch.int32
        multiple = 1 if c_a % 8 or c_b % 8 else 8
        self.kernels = tuple(
            specialize(_scale_kernel, types, (("num_warps", 8),), MULTIPLE=multiple, SECOND=second)
            for second in (False, True)
        )

    def __call__(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        half_a, half_b = (torch.empty_like(x, dtype=torch.float16) for x in (a, b))
        exponents = a.new_zeros(a.shape[1] + b.shape[1], dtype=torch.int32)
        blocks = ceil_div(max(a.shape[0], b.shape[0]), BLOCK_ROWS.value)
        programs = min(blocks, self._max_row_programs) * self._slabs
        for kernel in self.kernels:
            kernel(programs, a, half_a, b, half_b, exponents, *a.shape, *b.shape)
        return half_a, half_b, exponents
