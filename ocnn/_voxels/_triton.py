"""The Triton kernels of voxel sets. Importing this module imports Triton.

Each is compiled for a number of columns and a type of key, and takes its geometry as arguments.
A box is among those too, or is read from the device if a graph replays the kernel.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._geometry import Geometry
from ocnn._runtime import Kernel, Types, ceil_div, specialize, unaligned
from ocnn._voxels.box import Box, DeviceBox

# What one program takes: cells, or lines of a table.
CELLS, LINES = tl.constexpr(512), tl.constexpr(256)


@triton.jit
def box_number(given: tl.tensor, number_ptr: tl.tensor, is_on_device: tl.tensor) -> tl.tensor:
    return tl.load(number_ptr, mask=is_on_device != 0, other=given)


def box_types(axes: int) -> Types:
    """Of the parameters `origin`, `extent`, `box_ptr` and `is_on_device`."""
    return *[("i32",) * (axes + 1)] * 2, unaligned(torch.int32), "i32"


def box_arguments(box: Box, unread: Tensor) -> tuple[Any, ...]:
    """`unread` is any int32 tensor, and fills the place of the pointer."""
    if isinstance(box, DeviceBox):
        return *[(0,) * len(box.extent)] * 2, box.numbers, True
    return *box, unread, False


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
    entry = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    row, slot = entry // slots, (entry % slots).to(tl.int32)
    cell_ptr, is_row = cells_ptr + row * (AXES + 1), row < rows
    key = tl.load(cell_ptr, mask=is_row, other=0).to(tl.int64)
    key -= box_number(origin[0], box_ptr, is_on_device)
    exists = is_row & (key >= 0)
    for axis in tl.static_range(AXES):
        cell = tl.load(cell_ptr + axis + 1, mask=is_row, other=0).to(tl.int64)
        low = box_number(origin[axis + 1], box_ptr + axis + 1, is_on_device)
        length = box_number(extent[axis + 1], box_ptr + AXES + axis + 2, is_on_device)
        periods, reached = tl.cdiv(size[axis], period[axis]), tl.full((CELLS,), -1, tl.int64)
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
    row = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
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
    reach_kernel(len(periods), keys.dtype)(ceil_div(len(keys), CELLS.value), keys, cells, *numbers)
    return keys


def cells_of(keys: Tensor, box: Box) -> Tensor:
    """Int32 (keys, 1 + axes)."""
    cells = keys.new_empty((len(keys), len(box.extent)), dtype=torch.int32)
    kernel = cells_kernel(len(box.extent) - 1, keys.dtype)
    kernel(ceil_div(len(keys), CELLS.value), cells, keys, *box_arguments(box, cells), len(keys))
    return cells


@triton.jit
def _first_not_below(
    keys_ptr: tl.tensor,
    count: tl.tensor,
    place: tl.tensor,
    span: tl.tensor,
    query: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """The place of the first key that is not below the query, if it is at most `span` ahead."""
    while span > 0:
        ahead = place + (span - (span >> 1))
        probe = tl.load(keys_ptr + (ahead - 1), mask=wanted & (ahead <= count), other=query)
        place = tl.where(probe < query, ahead, place)
        span = span >> 1
    return place


@triton.jit
def _table_kernel(
    table_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    order_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    voxel_of_key_ptr: tl.tensor,
    origin: tl.tensor,
    extent: tl.tensor,
    box_ptr: tl.tensor,
    is_on_device: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    padding: tl.tensor,
    dilation: tl.tensor,
    targets: tl.tensor,
    sources: tl.tensor,
    lines: tl.tensor,
    has_order: tl.tensor,
    has_voxel_of_key: tl.tensor,
    AXES: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * LINES
    entry = (first % lines).to(tl.int32) + tl.arange(0, LINES)
    row, line = first // lines + entry // lines, entry % lines
    is_row = row < targets
    if has_order:
        row = tl.load(order_ptr + row, mask=is_row, other=0).to(tl.int64)
    cell_ptr = cells_ptr + row * (AXES + 1)

    start = tl.load(cell_ptr, mask=is_row, other=0).to(tl.int64)
    start -= box_number(origin[0], box_ptr, is_on_device)
    samples = box_number(extent[0], box_ptr + AXES + 1, is_on_device)
    is_inside = is_row & (start >= 0) & (start < samples)
    later_lines = lines
    for axis in tl.static_range(AXES):
        cell = tl.load(cell_ptr + axis + 1, mask=is_row, other=0).to(tl.int64)
        low = box_number(origin[axis + 1], box_ptr + axis + 1, is_on_device)
        length = box_number(extent[axis + 1], box_ptr + AXES + axis + 2, is_on_device)
        read = cell * stride[axis] - padding[axis] - low
        start *= length
        if axis < AXES - 1:
            later_lines //= size[axis]
            read += (line // later_lines % size[axis]).to(tl.int64) * dilation[axis]
            is_inside &= (read >= 0) & (read < length)
            start += read

    taps, step = size[AXES - 1], dilation[AXES - 1]
    line_ptr = table_ptr + (row * lines + line) * taps
    place, span = tl.zeros((LINES,), tl.int32), sources
    for tap in range(taps):
        key = (start + tl.minimum(tl.maximum(read, 0), length)).to(keys_ptr.dtype.element_ty)
        place = _first_not_below(keys_ptr, sources, place, span, key, is_inside)
        may_exist = is_inside & (read >= 0) & (read < length) & (place < sources)
        exists = may_exist & (tl.load(keys_ptr + place, mask=may_exist, other=0) == key)
        voxel = tl.where(exists, place, -1)
        if has_voxel_of_key:
            voxel = tl.load(voxel_of_key_ptr + place, mask=exists, other=-1)
        tl.store(line_ptr + tap, voxel, mask=is_row)
        read += step
        span = tl.minimum(step, sources)


@functools.cache
def table_kernel(axes: int, keys: torch.dtype) -> Kernel:
    pointers = map(unaligned, (torch.int32, torch.int32, torch.int32, keys, torch.int32))
    numbers = *box_types(axes), *[("i32",) * axes] * 4
    return specialize(_table_kernel, (*pointers, *numbers), AXES=axes)


def fill_table(
    table: Tensor,
    cells: Tensor,
    order: Tensor | None,
    keys: Tensor,
    voxel_of_key: Tensor | None,
    box: Box,
    geometry: Geometry,
) -> None:
    """Fills the neighbour table of any geometry in one launch, by searching the sorted keys.

    Taps that differ only along the last axis form a line, whose keys are close together. So one
    binary search finds the start of a line, and each further tap is a step or two away. Targets are
    taken in the order of their own keys, so that the threads of a warp probe the same few places.

    `cells` and `order` are the targets', and `keys`, `voxel_of_key` and `box` the sources'.
    """
    targets, lines = len(cells), geometry.taps // geometry.size[-1]
    flags = order is not None, voxel_of_key is not None
    order, voxel_of_key = (cells if tensor is None else tensor for tensor in (order, voxel_of_key))
    table_kernel(len(geometry.size), keys.dtype)(
        ceil_div(targets * lines, LINES.value),
        *(table, cells, order, keys, voxel_of_key),
        *(*box_arguments(box, cells), *geometry, targets, len(keys), lines, *flags),
    )
