"""Fills the neighbour table of any geometry in one launch, by searching the sorted keys.

Taps that differ only along the last axis form a line, whose keys are close together. So one binary
search finds the start of a line, and each further tap is a step or two away. Targets are taken in
the order of their own keys, so that the threads of a warp probe the same few places.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._geometry import Geometry
from ocnn._runtime import Kernel, ceil_div, specialize, unaligned
from ocnn._voxels._triton.box import box_arguments, box_number, box_types
from ocnn._voxels.box import Box

BLOCK = tl.constexpr(256)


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
    first = tl.program_id(0).to(tl.int64) * BLOCK
    entry = (first % lines).to(tl.int32) + tl.arange(0, BLOCK)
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
    place, span = tl.zeros((BLOCK,), tl.int32), sources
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
    """`cells` and `order` are the targets', and `keys`, `voxel_of_key` and `box` the sources'."""
    targets, lines = len(cells), geometry.taps // geometry.size[-1]
    flags = order is not None, voxel_of_key is not None
    order, voxel_of_key = (cells if tensor is None else tensor for tensor in (order, voxel_of_key))
    table_kernel(len(geometry.size), keys.dtype)(
        ceil_div(targets * lines, BLOCK.value),
        *(table, cells, order, keys, voxel_of_key),
        *(*box_arguments(box, cells), *geometry, targets, len(keys), lines, *flags),
    )
