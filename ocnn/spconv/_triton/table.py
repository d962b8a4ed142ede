"""Fills the neighbour table of any window in one launch, by searching the sorted keys."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Kernel, ceil_div, specialize, unaligned
from ocnn.octree._triton import find_keys

ROWS, TAPS = tl.constexpr(16), tl.constexpr(32)

# The length, size, stride, padding and dilation of the axis that a 2-D grid lacks.
_FLAT_AXIS = 1, 1, 1, 0, 1


@triton.jit
def _extend_key(
    key: tl.tensor, is_inside: tl.tensor, cell: tl.tensor, tap: tl.tensor, axis: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    length, size, stride, padding, dilation = axis
    offset = (tap % size).to(tl.int64) * dilation - padding
    read = cell.to(tl.int64)[:, None] * stride + offset[None, :]
    return key * length + read, is_inside & (read >= 0) & (read < length)


@triton.jit
def _table_kernel(
    table_ptr: tl.tensor,
    coordinates_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    voxel_of_key_ptr: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    targets: tl.tensor,
    sources: tl.tensor,
    taps: tl.tensor,
    columns: tl.tensor,
) -> None:
    tap_blocks = tl.cdiv(taps, TAPS)
    row = (tl.program_id(0) // tap_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tap = tl.program_id(0) % tap_blocks * TAPS + tl.arange(0, TAPS)
    is_row = row < targets
    is_entry = is_row[:, None] & (tap < taps)[None, :]

    start = coordinates_ptr + row * columns
    key = tl.load(start, mask=is_row, other=0).to(tl.int64)[:, None]
    cell = tl.where(columns == 4, tl.load(start + 1, mask=is_row, other=0), 0)
    key, is_inside = _extend_key(key, is_entry, cell, tap // (second[1] * third[1]), first)
    cell = tl.load(start + columns - 2, mask=is_row, other=0)
    key, is_inside = _extend_key(key, is_inside, cell, tap // third[1], second)
    cell = tl.load(start + columns - 1, mask=is_row, other=0)
    key, is_inside = _extend_key(key, is_inside, cell, tap, third)

    place = find_keys(keys_ptr, sources, key, is_inside)
    voxel = tl.load(voxel_of_key_ptr + place, mask=place >= 0, other=-1)
    tl.store(table_ptr + row[:, None] * taps + tap[None, :], voxel, mask=is_entry)


def table_kernel() -> Kernel:
    pointers = torch.int32, *map(unaligned, (torch.int32, torch.int64, torch.int32))
    return specialize(_table_kernel, (*pointers, *[("i32",) * 5] * 3))


def fill_table(
    table: Tensor,
    coordinates: Tensor,
    keys: Tensor,
    voxel_of_key: Tensor,
    shape: Sequence[int],
    window: Sequence[Sequence[int]],
) -> None:
    """`coordinates` are the targets', and `keys`, `voxel_of_key` and `shape` the sources'."""
    axes = [_FLAT_AXIS] * (3 - len(shape)) + list(zip(shape, *window, strict=True))
    targets, taps = table.shape
    programs = ceil_div(targets, ROWS.value) * ceil_div(taps, TAPS.value)
    sizes = targets, len(keys), taps, coordinates.shape[1]
    table_kernel()(programs, table, coordinates, keys, voxel_of_key, *axes, *sizes)
