"""The voxels that a window reaches: their keys, with repeats, and the coordinates of keys."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Kernel, ceil_div, specialize, unaligned

BLOCK = tl.constexpr(512)

# The length, size, stride, padding, dilation and period of the axis that a 2-D grid lacks.
_FLAT_AXIS = 1, 1, 1, 0, 1, 1


@triton.jit
def _slots(axis: tl.tensor) -> tl.tensor:
    return tl.cdiv(axis[1], axis[5])


@triton.jit
def _extend_key(
    key: tl.tensor, cell: tl.tensor, slot: tl.tensor, axis: tl.tensor, transposed: tl.tensor
) -> tl.tensor:
    """Appends the cell that is reached through one period of taps. A key of -1 stands for none."""
    length, size, stride, padding, dilation, period = axis
    cell, reached = cell.to(tl.int64), tl.full(cell.shape, -1, tl.int64)
    for i in range(period):
        tap = slot % _slots(axis) * period + i
        offset = tap.to(tl.int64) * dilation - padding
        start = cell - offset
        reader = tl.where((start >= 0) & (start % stride == 0), start // stride, -1)
        found = tl.where(transposed != 0, cell * stride + offset, reader)
        reached = tl.where(tap < size, tl.maximum(reached, found), reached)
    return tl.where((key >= 0) & (reached >= 0) & (reached < length), key * length + reached, -1)


@triton.jit
def _reach_kernel(
    keys_ptr: tl.tensor,
    coordinates_ptr: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    transposed: tl.tensor,
) -> None:
    """One key for each row and each combination of the axes' slots, and then a -1."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slots = _slots(first) * _slots(second) * _slots(third)
    row, slot = entry // slots, (entry % slots).to(tl.int32)
    start, is_row = coordinates_ptr + row * columns, row < rows
    key = tl.load(start, mask=is_row, other=-1).to(tl.int64)
    cell = tl.where(columns == 4, tl.load(start + 1, mask=is_row, other=0), 0)
    key = _extend_key(key, cell, slot // (_slots(second) * _slots(third)), first, transposed)
    cell = tl.load(start + columns - 2, mask=is_row, other=0)
    key = _extend_key(key, cell, slot // _slots(third), second, transposed)
    cell = tl.load(start + columns - 1, mask=is_row, other=0)
    key = _extend_key(key, cell, slot, third, transposed)
    tl.store(keys_ptr + entry, key, mask=entry <= rows.to(tl.int64) * slots)


@triton.jit
def _coordinates_kernel(
    coordinates_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest, start = tl.load(keys_ptr + row, mask=row < rows, other=0), coordinates_ptr + row * columns
    for axis in tl.static_range(3):
        column = columns - 1 - axis
        tl.store(start + column, rest % lengths[2 - axis], mask=(row < rows) & (column > 0))
        rest = rest // lengths[2 - axis]
    tl.store(start, rest, mask=row < rows)


def reach_kernel(keys: torch.dtype) -> Kernel:
    return specialize(_reach_kernel, (keys, unaligned(torch.int32), *[("i32",) * 6] * 3))


def coordinates_kernel() -> Kernel:
    return specialize(_coordinates_kernel, (torch.int32, unaligned(torch.int64), ("i32",) * 3))


def reached_keys(
    coordinates: Tensor, extent: Sequence[int], axes: Sequence[Sequence[int]], transposed: bool
) -> Tensor:
    """Keys in a grid of `extent`, and at least one -1. They are int32 if that holds them.

    Args:
        axes: The size, stride, padding and dilation of each, and its period: the number of
            consecutive taps among which at most one reaches a cell.
    """
    (rows, columns), dtype = coordinates.shape, torch.int64
    if math.prod(extent) < 2**31:  # These sort in half the time.
        dtype = torch.int32
    slots = math.prod(ceil_div(size, period) for size, *_, period in axes)
    keys = coordinates.new_empty(rows * slots + 1, dtype=dtype)
    grid = [_FLAT_AXIS] * (3 - len(axes)) + [(n, *a) for n, a in zip(extent[1:], axes, strict=True)]
    programs = ceil_div(len(keys), BLOCK.value)
    reach_kernel(dtype)(programs, keys, coordinates, *grid, rows, columns, transposed)
    return keys


def coordinates_of(keys: Tensor, extent: Sequence[int]) -> Tensor:
    """Int32 (keys, 1 + axes): the position of each int64 key in a dense array of `extent`."""
    coordinates = keys.new_empty((len(keys), len(extent)), dtype=torch.int32)
    lengths = (1, *extent[1:])[-3:]
    programs = ceil_div(len(keys), BLOCK.value)
    coordinates_kernel()(programs, coordinates, keys, lengths, *coordinates.shape)
    return coordinates
