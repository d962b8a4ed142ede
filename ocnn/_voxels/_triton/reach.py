"""The voxels that a kernel reaches: their keys, with repeats, and the cells of keys."""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._geometry import Geometry
from ocnn._runtime import Kernel, ceil_div, specialize, unaligned
from ocnn._voxels._triton.box import box_arguments, box_number, box_types
from ocnn._voxels.box import Box

BLOCK = tl.constexpr(512)


@triton.jit
def _reach_kernel(
    keys_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    origin: tl.tensor,
    extent: tl.tensor,
    box_ptr: tl.tensor,
    is_on_device: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    padding: tl.tensor,
    dilation: tl.tensor,
    period: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    transposed: tl.tensor,
    AXES: tl.constexpr,
) -> None:
    """One key for each row and each combination of the axes' periods, and then a -1."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, slot = entry // slots, (entry % slots).to(tl.int32)
    cell_ptr, is_row = cells_ptr + row * (AXES + 1), row < rows
    key = tl.load(cell_ptr, mask=is_row, other=0).to(tl.int64)
    key -= box_number(origin[0], box_ptr, is_on_device)
    exists = is_row & (key >= 0)
    for axis in tl.static_range(AXES):
        cell = tl.load(cell_ptr + axis + 1, mask=is_row, other=0).to(tl.int64)
        low = box_number(origin[axis + 1], box_ptr + axis + 1, is_on_device)
        length = box_number(extent[axis + 1], box_ptr + AXES + axis + 2, is_on_device)
        periods, reached = tl.cdiv(size[axis], period[axis]), tl.full((BLOCK,), -1, tl.int64)
        for i in range(period[axis]):
            tap = slot % periods * period[axis] + i
            offset = tap.to(tl.int64) * dilation[axis] - padding[axis]
            reader, is_tap = (cell - offset) // stride[axis], tap < size[axis]
            is_tap &= (transposed != 0) | (reader * stride[axis] == cell - offset)
            found = tl.where(transposed != 0, cell * stride[axis] + offset, reader)
            reached = tl.where(is_tap, found - low, reached)
        slot //= periods
        exists &= (reached >= 0) & (reached < length)
        key = key * length + reached
    tl.store(keys_ptr + entry, tl.where(exists, key, -1), mask=entry <= rows.to(tl.int64) * slots)


@triton.jit
def _cells_kernel(
    cells_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    origin: tl.tensor,
    extent: tl.tensor,
    box_ptr: tl.tensor,
    is_on_device: tl.tensor,
    rows: tl.tensor,
    AXES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest = tl.load(keys_ptr + row, mask=row < rows, other=0)
    for column in tl.static_range(AXES, -1, -1):
        length = box_number(extent[column], box_ptr + AXES + 1 + column, is_on_device)
        cell = rest % length + box_number(origin[column], box_ptr + column, is_on_device)
        tl.store(cells_ptr + row * (AXES + 1) + column, cell, mask=row < rows)
        rest = rest // length


@functools.cache
def reach_kernel(axes: int, keys: torch.dtype) -> Kernel:
    numbers = *box_types(axes), *[("i32",) * axes] * 5
    return specialize(_reach_kernel, (keys, unaligned(torch.int32), *numbers), AXES=axes)


@functools.cache
def cells_kernel(axes: int, keys: torch.dtype) -> Kernel:
    return specialize(_cells_kernel, (torch.int32, unaligned(keys), *box_types(axes)), AXES=axes)


def reached_keys(
    cells: Tensor, box: Box, geometry: Geometry, periods: Sequence[int], transposed: bool
) -> Tensor:
    """Keys in the box, and at least one -1.

    Args:
        periods: For each axis, the number of consecutive taps among which at most one reaches a
            cell.
    """
    slots = math.prod(map(ceil_div, geometry.size, periods))
    keys = cells.new_empty(len(cells) * slots + 1, dtype=box.key_dtype)
    numbers = *box_arguments(box, cells), *geometry, tuple(periods), len(cells), slots, transposed
    reach_kernel(len(periods), keys.dtype)(ceil_div(len(keys), BLOCK.value), keys, cells, *numbers)
    return keys


def cells_of(keys: Tensor, box: Box) -> Tensor:
    """Int32 (keys, 1 + axes)."""
    cells = keys.new_empty((len(keys), len(box.extent)), dtype=torch.int32)
    kernel = cells_kernel(len(box.extent) - 1, keys.dtype)
    kernel(ceil_div(len(keys), BLOCK.value), cells, keys, *box_arguments(box, cells), len(keys))
    return cells
