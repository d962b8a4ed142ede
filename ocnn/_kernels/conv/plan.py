"""Rearranges a neighbour table for the matrix kernels, without synchronising with the host.

A row has about 13 of its 27 neighbours on a dense surface, and about 3 on a LiDAR sweep. Both plans
let the kernels skip the missing ones.

The tile plan sorts rows by which taps they have and cuts them into tiles. A tap is live in a tile
if any of the tile's rows has a neighbour there. Each tile is one row of an int32 matrix:

    TILE output rows | LANES - 1 live taps | their count | TILE input rows for each live tap

The pair plan lists, for each tap, the (source, target) rows that it joins, in target order.
In both, -1 is padding. The number of taps is an argument, so one compilation serves every table.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ocnn import _operands
from ocnn._operands import KernelMap, MapSpec
from ocnn._runtime import Kernel, ceil_div, specialize, unaligned

TILE = tl.constexpr(_operands.TILE)
LANES = tl.constexpr(_operands.MAX_TAPS + 1)  # the tap axis, padded to a power of two

# Long tables are sorted in windows of rows, so that a tile's neighbours stay in the L2 cache. A
# table of up to two windows is sorted as a whole, which is faster because it leaves fewer live
# taps.
_WINDOW_BITS = 18

_TABLE = unaligned(torch.int32)  # It may be some columns of a wider one.


class PairPlan(NamedTuple):
    pairs: torch.Tensor  # (taps, 2, capacity): sources then targets, padded to a whole TILE
    ends: torch.Tensor  # (taps, blocks): how many pairs lie in or before each TILE of targets


@triton.jit
def _load_rows(
    table_ptr: tl.tensor, row: tl.tensor, valid: tl.tensor, taps: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    tap = tl.arange(0, LANES)[None, :]
    pointers = table_ptr + row.to(tl.int64)[:, None] * stride + tap
    return tl.load(pointers, mask=valid[:, None] & (tap < taps), other=-1)


@triton.jit
def _sort_key_kernel(
    table_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    rows: tl.tensor,
    window_bits: tl.tensor,
    dropped_bits: tl.tensor,
    taps: tl.tensor,
    stride: tl.tensor,
) -> None:
    """Computes each row's sort key: the position of its bit mask of taps in Gray code order.

    Masks that are close in that order differ in few taps.
    """
    tap = tl.arange(0, LANES)
    bit = tap
    if taps == 27:
        # The rarest taps (corners, then edges) get the most significant bits, and opposite taps get
        # adjacent bits.
        distance = tl.abs(tap // 9 - 1) + tl.abs(tap // 3 % 3 - 1) + tl.abs(tap % 3 - 1)
        rarity = tl.where(tap < taps, distance * 1024 + tl.minimum(tap, 26 - tap) * 32 + tap, 4096)
        bit = tl.sum((rarity[None, :] < rarity[:, None]).to(tl.int32), 1)
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    present = _load_rows(table_ptr, row, row < rows, taps, stride) >= 0
    key = tl.sum(present.to(tl.int32) << bit[None, :], 1)
    for power in tl.static_range(5):
        key ^= key >> (1 << power)
    # The index of the row's window goes in the highest bits. If the key then exceeds 31 bits, its
    # lowest bits are dropped.
    key = ((row >> window_bits).to(tl.int64) << taps | key) >> dropped_bits
    tl.store(keys_ptr + row, key, mask=row < rows)


@triton.jit
def _tile_kernel(
    table_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    rows: tl.tensor,
    is_sorted: tl.tensor,
    taps: tl.tensor,
    stride: tl.tensor,
) -> None:
    slot = tl.arange(0, TILE)
    row = tl.program_id(0) * TILE + slot
    valid = row < rows
    if is_sorted:
        row = tl.load(order_ptr + row, mask=valid, other=0).to(tl.int32)
    sources = _load_rows(table_ptr, row, valid, taps, stride)
    live = tl.max(sources, 0) >= 0
    column = tl.cumsum(live.to(tl.int32), 0) - 1

    tile_ptr = tiles_ptr + tl.program_id(0).to(tl.int64) * (TILE + LANES + taps * TILE)
    tl.store(tile_ptr + slot, tl.where(valid, row, -1))
    tl.store(tile_ptr + TILE + column, tl.arange(0, LANES), mask=live)
    tl.store(tile_ptr + TILE + LANES - 1, tl.sum(live.to(tl.int32)))
    sources_ptr = tile_ptr + TILE + LANES + column[None, :] * TILE + slot[:, None]
    tl.store(sources_ptr, sources, mask=live[None, :])


@triton.jit
def _invert_kernel(
    table_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    rows: tl.tensor,
    taps: tl.tensor,
    stride: tl.tensor,
) -> None:
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    sources = _load_rows(table_ptr, row, row < rows, taps, stride)
    pointers = inverse_ptr + sources.to(tl.int64) * taps + tl.arange(0, LANES)[None, :]
    tl.store(pointers, row[:, None], mask=sources >= 0)


@triton.jit
def _count_pairs_kernel(
    table_ptr: tl.tensor, counts_ptr: tl.tensor, rows: tl.tensor, taps: tl.tensor, stride: tl.tensor
) -> None:
    tap = tl.arange(0, LANES)
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    count = tl.sum((_load_rows(table_ptr, row, row < rows, taps, stride) >= 0).to(tl.int32), 0)
    tl.store(counts_ptr + tap * tl.num_programs(0) + tl.program_id(0), count, mask=tap < taps)


@triton.jit
def _list_pairs_kernel(
    table_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    rows: tl.tensor,
    taps: tl.tensor,
    stride: tl.tensor,
) -> None:
    block, blocks = tl.program_id(0), tl.num_programs(0)
    capacity = blocks.to(tl.int64) * TILE
    tap, slot = tl.arange(0, LANES), tl.arange(0, TILE)
    row = block * TILE + slot
    sources = _load_rows(table_ptr, row, row < rows, taps, stride)
    present = sources >= 0
    start = tl.load(ends_ptr + tap * blocks + block - 1, mask=(tap < taps) & (block > 0), other=0)
    lists_ptr = (pairs_ptr + tap * 2 * capacity)[None, :]
    pair_ptr = lists_ptr + start[None, :] + tl.cumsum(present.to(tl.int32), 0) - 1
    tl.store(pair_ptr, sources, mask=present)
    tl.store(pair_ptr + capacity, row[:, None], mask=present)

    if block == blocks - 1:
        count = tl.load(ends_ptr + tap * blocks + block, mask=tap < taps, other=0)
        after = count[None, :] + slot[:, None]
        padding = after < (tl.cdiv(count, TILE) * TILE)[None, :]
        tl.store(lists_ptr + after, -1, mask=padding)
        tl.store(lists_ptr + after + capacity, -1, mask=padding)


@functools.cache
def invert_kernel() -> Kernel:
    return specialize(_invert_kernel, (_TABLE, torch.int32))


@functools.cache
def tile_kernels() -> tuple[Kernel, Kernel]:
    return (
        specialize(_sort_key_kernel, (_TABLE, torch.int32)),
        specialize(_tile_kernel, (_TABLE, unaligned(torch.int64), torch.int32)),
    )


@functools.cache
def pair_kernels() -> tuple[Kernel, Kernel]:
    return (
        specialize(_count_pairs_kernel, (_TABLE, torch.int32)),
        specialize(_list_pairs_kernel, (_TABLE, torch.int32, torch.int32)),
    )


def gathering_map(kernel_map: KernelMap, transposed: bool) -> KernelMap:
    """The kernel map to gather by: the given one, or its inverse for a transposed convolution.

    A symmetric map needs no inverse, since the kernel can read its taps in reverse order.
    """
    needs_inverse = transposed and not kernel_map.spec.symmetric
    return kernel_map.plan(_inverse_map) if needs_inverse else kernel_map


def _inverse_map(table: torch.Tensor, spec: MapSpec) -> KernelMap:
    if not spec.one_to_one:
        raise ValueError(
            "A column of the neighbour table names a row twice, so the kernels cannot compute the "
            "input gradient. Use a table from Octree.get_neigh."
        )
    rows, taps = spec.targets, spec.taps
    inverse = table.new_full((spec.sources, taps), -1)
    invert_kernel()(ceil_div(rows, TILE.value), table, inverse, rows, taps, table.stride(0))
    return KernelMap(inverse, MapSpec(rows, spec.sources, taps))


def unsorted_tile_plan(table: torch.Tensor, spec: MapSpec) -> torch.Tensor:
    return tile_plan(table, spec, is_sorted=False)


def tile_plan(table: torch.Tensor, spec: MapSpec, is_sorted: bool = True) -> torch.Tensor:
    rows, taps = spec.targets, spec.taps
    make_keys, make_tiles = tile_kernels()
    count = ceil_div(rows, TILE.value)
    order = table  # not read unless sorted
    if is_sorted:
        keys = table.new_empty(rows)
        window_bits = _WINDOW_BITS if rows > 2 << _WINDOW_BITS else 31
        dropped_bits = max(0, (rows - 1 >> window_bits).bit_length() + taps - 31)
        make_keys(count, table, keys, rows, window_bits, dropped_bits, taps, table.stride(0))
        # Sort in descending order, so that the cheapest tiles run last and fill idle
        # multiprocessors.
        order = keys.argsort(descending=True, stable=True)
    tiles = table.new_empty(count, TILE.value + LANES.value + taps * TILE.value)
    make_tiles(count, table, order, tiles, rows, int(is_sorted), taps, table.stride(0))
    return tiles


def pair_plan(table: torch.Tensor, spec: MapSpec) -> PairPlan:
    rows, taps = spec.targets, spec.taps
    count_pairs, list_pairs = pair_kernels()
    blocks = ceil_div(rows, TILE.value)
    ends = table.new_empty(taps, blocks)
    count_pairs(blocks, table, ends, rows, taps, table.stride(0))
    ends.cumsum_(1)
    # Allocate for a table with no missing neighbour, since only the device knows the true length.
    pairs = table.new_empty(taps, 2, blocks * TILE.value)
    list_pairs(blocks, table, ends, pairs, rows, taps, table.stride(0))
    return PairPlan(pairs, ends)
