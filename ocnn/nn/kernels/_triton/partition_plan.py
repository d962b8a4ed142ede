"""The tile plan for the adjoint of a partition, in which every output row has exactly one tap.

Grouping the rows by tap takes no sort and no inverse table, and a tile needs one column. Rows are
grouped within windows, so that siblings find their parent in the L2 cache.
"""

import functools

import torch
import triton
import triton.language as tl

from ocnn._launch import Kernel, ceil_div, specialize
from ocnn.nn.kernels._kernel_map import KernelMap
from ocnn.nn.kernels._triton.plan import LANES, TILE

TAPS = tl.constexpr(8)
WINDOW = tl.constexpr(8192)
BLOCK = tl.constexpr(1024)
TILE_SIZE = tl.constexpr(2 * TILE.value + LANES.value)


@triton.jit
def _place_kernel(table_ptr: tl.tensor, places_ptr: tl.tensor, size: tl.tensor) -> None:
    """Where the flattened table names each row."""
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(table_ptr + place, mask=place < size, other=-1)
    tl.store(places_ptr + row, place, mask=row >= 0)


@triton.jit
def _store_slots(
    tiles_ptr: tl.tensor, slot: tl.tensor, row: tl.tensor, source: tl.tensor, mask: tl.tensor
) -> None:
    slot_ptr = tiles_ptr + slot // TILE * TILE_SIZE + slot % TILE
    tl.store(slot_ptr, row, mask=mask)
    tl.store(slot_ptr + TILE + LANES, source, mask=mask)


@triton.jit
def _group_kernel(places_ptr: tl.tensor, tiles_ptr: tl.tensor, rows: tl.tensor) -> None:
    """One window. Each tap starts a new tile, and the tiles left over have no live tap."""
    first = tl.program_id(0) * WINDOW
    tiles_ptr += tl.program_id(0).to(tl.int64) * ((WINDOW // TILE + TAPS) * TILE_SIZE)
    tiles = tl.cdiv(tl.minimum(rows - first, WINDOW), TILE) + TAPS
    row, index = first + tl.arange(0, WINDOW), tl.arange(0, TILE)
    valid = tl.arange(0, WINDOW) < rows - first
    place = tl.load(places_ptr + row, mask=valid, other=0)

    slot, tap_of_tile, start = tl.zeros_like(row), tl.zeros_like(index), 0
    for tap in range(TAPS):
        mine = (valid & (place % TAPS == tap)).to(tl.int32)
        slot += mine * (start + tl.cumsum(mine, 0) - 1)
        tap_of_tile = tl.where(index * TILE >= start, tap, tap_of_tile)
        end = start + tl.sum(mine)
        start = tl.cdiv(end, TILE) * TILE
        _store_slots(tiles_ptr, end + index, -1, -1, end + index < start)
    _store_slots(tiles_ptr, slot, row, place // TAPS, valid)
    spare = start + tl.arange(0, TAPS * TILE)
    _store_slots(tiles_ptr, spare, -1, -1, spare < tiles * TILE)

    header_ptr = tiles_ptr + index * TILE_SIZE + TILE
    tl.store(header_ptr, tap_of_tile, mask=index < tiles)
    tl.store(header_ptr + LANES - 1, (index * TILE < start).to(tl.int32), mask=index < tiles)


@functools.cache
def partition_kernels() -> tuple[Kernel, Kernel]:
    types = (torch.int32,) * 2
    return specialize(_place_kernel, types), specialize(_group_kernel, types, (("num_warps", 16),))


def partition_plan(kernel_map: KernelMap) -> torch.Tensor:
    table, rows = kernel_map.table, kernel_map.sources
    find_places, group = partition_kernels()
    places, windows = table.new_empty(rows), ceil_div(rows, WINDOW.value)
    find_places(ceil_div(table.numel(), BLOCK.value), table, places, table.numel())
    tiles = table.new_empty(ceil_div(rows, TILE.value) + windows * TAPS.value, TILE_SIZE.value)
    group(windows, places, tiles, rows)
    return tiles
