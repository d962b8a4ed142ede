"""Copies many tensors into one buffer, and casts them on the way.

PyTorch's kernels for lists of tensors give each program 65,536 values, which leaves most of the GPU
idle on a block's few weights.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Kernel, allocate, ceil_div, specialize, unaligned

SLOTS = tl.constexpr(32)
BLOCK = tl.constexpr(8192)
# Each tensor starts at a multiple of this many values, which is 16 bytes or more.
ALIGNMENT = tl.constexpr(8)


@triton.jit
def _concatenate_kernel(
    out_ptr: tl.tensor, sources: tl.tensor, sizes: tl.tensor, first_start: tl.tensor
) -> None:
    """A program copies one block of one source."""
    # A tuple cannot be indexed at run time, so walk the slots and keep the last that is reached.
    address, size, start, block = sources[0].to(tl.int64), sizes[0], first_start, tl.program_id(0)
    next_start, blocks_left = start, block
    for slot in tl.static_range(1, SLOTS):
        next_start += tl.cdiv(sizes[slot - 1], ALIGNMENT) * ALIGNMENT
        blocks_left -= tl.cdiv(sizes[slot - 1], BLOCK).to(tl.int32)
        is_reached = blocks_left >= 0
        address = tl.where(is_reached, sources[slot].to(tl.int64), address)
        size = tl.where(is_reached, sizes[slot], size)
        start = tl.where(is_reached, next_start, start)
        block = tl.where(is_reached, blocks_left, block)

    # Rounding what is already a multiple tells the compiler that it can vectorise.
    index = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    target_ptr = out_ptr + start // ALIGNMENT * ALIGNMENT
    if (address % 16 == 0) & (size % ALIGNMENT == 0):
        aligned_ptr = tl.multiple_of((address // 16 * 16).to(sources[0].dtype), 16)
        inside = index < size // ALIGNMENT * ALIGNMENT
        tl.store(target_ptr + index, tl.load(aligned_ptr + index, inside), inside)
    else:
        # In short steps, so that this rare case does not set the number of registers.
        for step in range(0, BLOCK, 512):
            part = block.to(tl.int64) * BLOCK + step + tl.arange(0, 512)
            values = tl.load(address.to(sources[0].dtype) + part, part < size)
            tl.store(target_ptr + part, values, part < size)


@functools.cache
def concatenate_kernel(source: torch.dtype, target: torch.dtype) -> Kernel:
    types = target, (unaligned(source),) * SLOTS.value, ("i64",) * SLOTS.value, "i64"
    return specialize(_concatenate_kernel, types, (("num_warps", 8),))


class Concatenation:
    """Copies lists of contiguous tensors that have these shapes, and one dtype and device."""

    def __init__(self, shapes: Sequence[torch.Size]) -> None:
        self._shapes = [None if len(shape) == 1 else shape for shape in shapes]
        # The length of each copy and of the gap behind it, if there is one.
        self._lengths: list[int] = []
        self._positions: list[int] = []
        self._launches = []
        for first in range(0, len(shapes), SLOTS.value):
            sizes = [shape.numel() for shape in shapes[first : first + SLOTS.value]]
            programs = sum(ceil_div(size, BLOCK.value) for size in sizes)
            all_sizes = *sizes, *[0] * (SLOTS.value - len(sizes))
            self._launches.append((first, programs, all_sizes, sum(self._lengths)))
            for size in sizes:
                gap = -size % ALIGNMENT.value
                self._positions.append(len(self._lengths))
                self._lengths += [size, gap] if gap else [size]
        self._total = sum(self._lengths)

    def __call__(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The copies, each aligned. They share one allocation, but no version counter."""
        out = allocate(tensors[0], (self._total,), dtype)
        kernel = concatenate_kernel(tensors[0].dtype, dtype)
        sources = *tensors, *[tensors[0]] * (-len(tensors) % SLOTS.value)
        for first, programs, sizes, start in self._launches:
            kernel(programs, out, sources[first : first + SLOTS.value], sizes, start)
        pieces = map(out.unsafe_split_with_sizes(self._lengths).__getitem__, self._positions)
        return [
            piece if shape is None else piece.view(shape)
            for piece, shape in zip(pieces, self._shapes, strict=True)
        ]
