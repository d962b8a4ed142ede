"""Kernels that only move rows: a gather, its adjoint, and max pooling over a table.

Channel counts are not constants here, so one compilation serves a whole network.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._launch import Kernel, ceil_div, packed, specialize, unaligned

BLOCK_ROWS = tl.constexpr(32)
SLAB = tl.constexpr(32)


@triton.jit
def _my_block(
    rows: tl.tensor, channels: tl.tensor, MULTIPLE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """(channels, the rows, a row of channels, where both exist), for this program."""
    channels = channels // MULTIPLE * MULTIPLE  # No change, but the compiler can now vectorise.
    slabs = tl.cdiv(channels, SLAB)
    row = (tl.program_id(0) // slabs).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channel = (tl.program_id(0) % slabs * SLAB + tl.arange(0, SLAB))[None, :]
    return channels, row, channel, (row < rows)[:, None] & (channel < channels)


@triton.jit
def _gather_kernel(
    many_ptr: tl.tensor,
    few_ptr: tl.tensor,
    index_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    MULTIPLE: tl.constexpr,
    ADJOINT: tl.constexpr,
) -> None:
    """many[i] = few[index[i]], or for the adjoint few[index[i]] += many[i]."""
    channels, row, channel, mask = _my_block(rows, channels, MULTIPLE)
    index = tl.load(index_ptr + row, mask=row < rows, other=-1).to(tl.int64)[:, None]
    many, few = many_ptr + row[:, None] * channels + channel, few_ptr + index * channels + channel
    if ADJOINT:
        tl.atomic_add(few, tl.load(many, mask).to(tl.float32), mask & (index >= 0), sem="relaxed")
    else:
        tl.store(many, tl.load(few, mask & (index >= 0), 0.0), mask)


@triton.jit
def _max_pool_kernel(
    coarse_ptr: tl.tensor,
    fine_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    by_family: tl.tensor,
    MULTIPLE: tl.constexpr,
    ADJOINT: tl.constexpr,
) -> None:
    """The first largest of eight rows, and its slot; the adjoint sends a value back there."""
    channels, row, channel, mask = _my_block(rows, channels, MULTIPLE)
    offsets = row[:, None] * channels + channel
    if ADJOINT:
        best, winner = tl.load(coarse_ptr + offsets, mask), tl.load(slots_ptr + offsets, mask)
    else:
        best = tl.zeros((BLOCK_ROWS, SLAB), tl.float32)
        winner = tl.full((BLOCK_ROWS, SLAB), -1, tl.int32)
    for slot in tl.static_range(8):
        entry = tl.where(by_family != 0, row, row * 8 + slot)
        child = tl.load(table_ptr + entry, mask=row < rows, other=-1).to(tl.int64)[:, None]
        child = tl.where(by_family != 0, child * 8 + slot, child)
        fine, exists = fine_ptr + child * channels + channel, mask & (child >= 0)
        if ADJOINT:
            tl.store(fine, tl.where(winner == slot, best, tl.zeros_like(best)), exists)
        else:
            value = tl.load(fine, exists).to(tl.float32)
            # As in torch.max, a NaN beats every number.
            wins = exists & ((winner < 0) | (~(value <= best) & (best == best)))
            best, winner = tl.where(wins, value, best), tl.where(wins, slot, winner)
    if not ADJOINT:
        tl.store(coarse_ptr + offsets, best, mask)
        tl.store(slots_ptr + offsets, winner, mask)


@functools.cache
def gather_kernel(dtype: torch.dtype, index: torch.dtype, multiple: int, adjoint: bool) -> Kernel:
    types = dtype, torch.float32 if adjoint else dtype, unaligned(index)
    return specialize(_gather_kernel, types, MULTIPLE=multiple, ADJOINT=adjoint)


@functools.cache
def max_pool_kernel(dtype: torch.dtype, multiple: int, adjoint: bool) -> Kernel:
    types = dtype, dtype, torch.int8, unaligned(torch.int32)
    return specialize(_max_pool_kernel, types, MULTIPLE=multiple, ADJOINT=adjoint)


def _multiple(matrix: Tensor) -> int:
    return 1 if matrix.shape[1] % 8 else 8


def _cover(kernel: Kernel, matrix: Tensor, others: tuple[Tensor, ...], *flags: bool) -> None:
    rows, channels = matrix.shape
    programs = ceil_div(rows, BLOCK_ROWS.value) * ceil_div(channels, SLAB.value)
    kernel(programs, matrix, *others, rows, channels, *flags)


def gather(data: Tensor, index: Tensor) -> Tensor:
    """`data[index]`, with zeros for -1."""
    out = data.new_empty(index.shape[0], data.shape[1])
    kernel = gather_kernel(data.dtype, index.dtype, _multiple(data), False)
    _cover(kernel, out, (packed(data), index.contiguous()))
    return out


def scatter_add(data: Tensor, index: Tensor, rows: int) -> Tensor:
    """The adjoint of `gather`. It adds in float32 with atomics, so the last bits can vary."""
    total = data.new_zeros(rows, data.shape[1], dtype=torch.float32)
    kernel = gather_kernel(data.dtype, index.dtype, _multiple(data), True)
    _cover(kernel, packed(data), (total, index.contiguous()))
    return total.to(data.dtype)


def max_pool(data: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The maximum over each row of an (R, 8) table, and its int8 slot; 0 and -1 if it is empty.

    A table (R,) names families: f stands for rows 8f to 8f + 7.
    """
    out = data.new_empty(table.shape[0], data.shape[1])
    slots = torch.empty_like(out, dtype=torch.int8)
    kernel = max_pool_kernel(data.dtype, _multiple(data), False)
    _cover(kernel, out, (packed(data), slots, table), table.dim() == 1)
    return out, slots


def max_unpool(data: Tensor, slots: Tensor, table: Tensor, rows: int) -> Tensor:
    """The gradient of `max_pool`. The table must name each of the `rows` rows exactly once."""
    out = data.new_empty(rows, data.shape[1])
    kernel = max_pool_kernel(data.dtype, _multiple(data), True)
    _cover(kernel, packed(data), (out, slots, table), table.dim() == 1)
    return out
