"""How the convolution's kernels address and gather rows."""

import torch
import triton
import triton.language as tl


@triton.jit
def within(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`index < SIZE`, or a constant where whole blocks cover SIZE exactly."""
    if SIZE % BLOCK == 0:
        return tl.full(index.shape, True, tl.int1)
    else:
        return index < SIZE


@triton.jit
def identity_rows(row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The source rows of a 1x1x1 convolution: each row itself, or -1 past the last row."""
    return tl.where(row < rows, row, -1)


@triton.jit
def gather(
    x_ptr: tl.tensor, row: tl.tensor, channel: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """x[row, channel] of a matrix with C columns; zero for row -1 and beyond the last column."""
    pointers = x_ptr + row.to(tl.int64)[:, None] * C + channel[None, :]
    mask = (row >= 0)[:, None] & within(channel, C, BLOCK)[None, :]
    return tl.load(pointers, mask=mask, other=0.0)


def gathered_width(channels: int, dtype: torch.dtype, has_table: bool) -> int:
    """The channel count to pad a gathered matrix to. Rows of 3 or 7 values load slower than 8."""
    if not has_table or channels * dtype.itemsize % 8 == 0:
        return channels
    return channels + -channels % (16 // dtype.itemsize)
