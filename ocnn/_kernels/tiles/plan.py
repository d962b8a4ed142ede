"""Rearranges a neighbour table for the matrix kernels, without synchronising with the host.

A row has about 13 of its 27 neighbours on a dense surface, and about 3 on a LiDAR sweep. A plan
lets the kernels skip the missing ones.

The tile plan sorts rows by which taps they have and cuts them into tiles. A tap is live in a tile
if any of the tile's rows has a neighbour there. Each tile is one row of an int32 matrix:

    TILE output rows | LANES - 1 live taps | their count | TILE input rows for each live tap

Padding is -1. The number of taps is an argument, so one compilation serves every table.
"""

import functools

import torch
import triton
import triton.language as tl

from ocnn._operands import KernelMap, MapSpec
from ocnn._runtime import Kernel, ceil_div, specialize, unaligned

TILE = tl.constexpr(128)
# The tap axis, padded to a power of two. A row's taps must fit in the 31 bits of a sort key.
LANES = tl.constexpr(32)

# Long tables are sorted in windows of rows, so that a tile's neighbours stay in the L2 cache. A
# table of up to two windows is sorted as a whole, which is faster because it leaves fewer live
# taps.
_WINDOW_BITS = 18

_TABLE = unaligned(torch.int32)  # It may be some columns of a wider one.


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


@functools.cache
def invert_kernel() -> Kernel:
    return specialize(_invert_kernel, (_TABLE, torch.int32))


@functools.cache
def tile_kernels() -> tuple[Kernel, Kernel]:
    return (
        specialize(_sort_key_kernel, (_TABLE, torch.int32)),
        specialize(_tile_kernel, (_TABLE, unaligned(torch.int64), torch.int32)),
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
