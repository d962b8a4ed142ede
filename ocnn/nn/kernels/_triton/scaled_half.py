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

from ocnn._launch import ceil_div, specialize

_BLOCK_ELEMENTS = 4096


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _shift(exponents_ptr: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The exponent of each channel's scale, held to what float32 can express."""
    largest = tl.load(exponents_ptr + channel, mask=channel < C, other=0)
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
    """Undoes both operands' scales. The second's exponents follow the first's, 16-byte aligned."""
    second_ptr = exponents_ptr + (C_IN + 3) // 4 * 4
    shift = -_shift(exponents_ptr, ins, C_IN)[:, None] - _shift(second_ptr, outs, C_OUT)[None, :]
    # In two equal halves, as the whole factor can overflow where the result does not.
    return product * _power_of_two(shift >> 1) * _power_of_two(shift - (shift >> 1))


@triton.jit
def _largest_exponent_kernel(
    x_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    largest = tl.zeros((BLOCK_ROWS, BLOCK), tl.int32)
    first, stride = tl.program_id(0) // BLOCKS, tl.num_programs(0) // BLOCKS
    for block in range(first, tl.cdiv(rows, BLOCK_ROWS), stride):
        row = (block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
        mask = (row < rows) & (channel < C)[None, :]
        x = tl.load(x_ptr + row.to(tl.int64) * C + channel[None, :], mask=mask, other=0.0)
        exponent = (x.to(tl.int32, bitcast=True) >> 23) & 255
        largest = tl.maximum(largest, tl.where(exponent == 255, 0, exponent))
    tl.atomic_max(exponents_ptr + channel, tl.max(largest, 0), mask=channel < C, sem="relaxed")


@triton.jit
def _scale_to_half_kernel(
    x_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    half_ptr: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
    # Backwards, since the end of the tensor is what the first pass left in the L2 cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    channel = program % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    row = (program // BLOCKS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    offsets = row.to(tl.int64) * C + channel[None, :]
    mask = (row < rows) & (channel < C)[None, :]
    scale = _power_of_two(_shift(exponents_ptr, channel, C))
    tl.store(half_ptr + offsets, tl.load(x_ptr + offsets, mask=mask) * scale[None, :], mask=mask)


class ScaleToHalf:
    """Scales and rounds a float32 matrix. `exponents` comes in as zeros, one for each channel."""

    def __init__(self, channels: int, multiprocessors: int) -> None:
        block = min(128, 1 << (channels - 1).bit_length())
        self._block_rows = _BLOCK_ELEMENTS // block
        self._blocks = ceil_div(channels, block)
        # Few enough programs that their atomics are cheap, and enough to saturate memory.
        self._max_row_programs = ceil_div(4 * multiprocessors, self._blocks)
        sizes = {"C": channels, "BLOCK_ROWS": self._block_rows, "BLOCK": block}
        pointers = torch.float32, torch.int32
        self.kernels = (
            specialize(_largest_exponent_kernel, pointers, (), **sizes),
            specialize(_scale_to_half_kernel, (*pointers, torch.float16), (), **sizes),
        )

    def __call__(self, x: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
        find_exponents, scale = self.kernels
        rows = x.shape[0]
        row_blocks = ceil_div(rows, self._block_rows)
        find_exponents(min(row_blocks, self._max_row_programs) * self._blocks, x, exponents, rows)
        half = torch.empty_like(x, dtype=torch.float16)
        scale(row_blocks * self._blocks, x, exponents, half, rows)
        return half
