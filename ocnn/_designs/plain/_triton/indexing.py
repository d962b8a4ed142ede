"""How the convolution's kernels address and gather rows.

A kernel's taps and channel counts are constants if it is specialised, and arguments if it is
general. The source is the same, since the compiler folds what is constant.
"""

import torch
import triton
import triton.language as tl

# The channel counts of a general kernel are multiples of this, so that its loads are wide.
GENERAL_MULTIPLE = 8


@triton.jit
def within(index: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """`index < size`. It folds away if `size` is a constant that whole blocks cover exactly."""
    return (index < size) | (size % BLOCK == 0)


@triton.jit
def identity_rows(row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The source rows of a 1x1x1 convolution: each row itself, or -1 past the last row."""
    return tl.where(row < rows, row, -1)


@triton.jit
def gather(
    x_ptr: tl.tensor, row: tl.tensor, channel: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """x[row, channel] of a matrix with `width` columns; zero for row -1 and beyond those."""
    pointers = x_ptr + row.to(tl.int64)[:, None] * width + channel[None, :]
    mask = (row >= 0)[:, None] & within(channel, width, BLOCK)[None, :]
    return tl.load(pointers, mask=mask, other=0.0)


def split_sizes(is_general: bool, **sizes: int) -> tuple[dict[str, int], tuple[int, ...]]:
    """A kernel's sizes, as the constants to compile it with and the arguments to launch it with."""
    if is_general:
        return {"MULTIPLE": GENERAL_MULTIPLE}, tuple(sizes.values())
    return {**sizes, "MULTIPLE": 1}, ()


def gathered_width(channels: int, dtype: torch.dtype, has_table: bool) -> int:
    """The channel count to pad a gathered matrix to. Rows of 3 or 7 values load slower than 8."""
    if not has_table or channels * dtype.itemsize % 8 == 0:
        return channels
    return channels + -channels % (16 // dtype.itemsize)
