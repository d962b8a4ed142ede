"""The tile plan for the transposed convolution of a partition, such as 2x2x2 at stride 2.

The table of a partition names no row twice, so each output row of the transposed
convolution has at most one tap. The rows can then be grouped by tap without a sort or an inverse
table, and a tile needs only one column of input rows. Rows are grouped within windows of
consecutive rows, so that siblings find their parent's features in the L2 cache.
"""

import functools

import torch
import triton
import triton.language as tl

from ocnn._kernels.tiles.plan import LANES, TILE
from ocnn._operands import MapSpec
from ocnn._runtime import Kernel, ceil_div, specialize

TAPS = tl.constexpr(8)
WINDOW = tl.constexpr(8192)
BLOCK = tl.constexpr(1024)
TILE_SIZE = tl.constexpr(2 * TILE.value + LANES.value)


@triton.jit
def _position_kernel(table_ptr: tl.tensor, positions_ptr: tl.tensor, size: tl.tensor) -> None:
    """Stores, for each row, the position at which it appears in the flattened table."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(table_ptr + position, mask=position < size, other=-1)
    tl.store(positions_ptr + row, position, mask=row >= 0)


@triton.jit
def _store_slots(
    tiles_ptr: tl.tensor, slot: tl.tensor, row: tl.tensor, source: tl.tensor, mask: tl.tensor
) -> None:
    slot_ptr = tiles_ptr + slot // TILE * TILE_SIZE + slot % TILE
    tl.store(slot_ptr, row, mask=mask)
    tl.store(slot_ptr + TILE + LANES, source, mask=mask)


@triton.jit
def _field(tap: tl.tensor) -> tl.tensor:
    return (tap % 4 * 16).to(tl.int64)


@triton.jit
def _counter(low: tl.tensor, high: tl.tensor, tap: tl.tensor) -> tl.tensor:
    return (tl.where(tap < 4, low, high) >> _field(tap)).to(tl.int32) & 0xFFFF


@triton.jit
def _group_kernel(positions_ptr: tl.tensor, tiles_ptr: tl.tensor, rows: tl.tensor) -> None:
    """Groups one window's rows by tap. Each tap starts a new tile, and unused tiles get no tap."""
    first = tl.program_id(0) * WINDOW
    tiles_ptr += tl.program_id(0).to(tl.int64) * ((WINDOW // TILE + TAPS) * TILE_SIZE)
    tiles = tl.cdiv(tl.minimum(rows - first, WINDOW), TILE) + TAPS
    row, index = first + tl.arange(0, WINDOW), tl.arange(0, TILE)
    valid = tl.arange(0, WINDOW) < rows - first
    position = tl.load(positions_ptr + row, mask=valid, other=0)

    # Each of two words holds the counters of four taps, so two scans rank the rows of all eight.
    tap, each = position % TAPS, tl.arange(0, TAPS)
    one = valid.to(tl.int64) << _field(tap)
    low, high = tl.where(tap < 4, one, 0), tl.where(tap < 4, 0, one)
    counts = _counter(tl.sum(low), tl.sum(high), each)
    padded = tl.cdiv(counts, TILE) * TILE
    starts, start = tl.cumsum(padded, 0) - padded, tl.sum(padded)
    packed = starts.to(tl.int64) << _field(each)
    low = tl.cumsum(low, 0) + tl.sum(tl.where(each < 4, packed, 0))
    high = tl.cumsum(high, 0) + tl.sum(tl.where(each < 4, 0, packed))
    slot = _counter(low, high, tap) - 1

    tap_of_tile = tl.sum((index[None, :] * TILE >= starts[:, None]).to(tl.int32), 0) - 1
    after = (starts + counts)[:, None] + index[None, :]
    _store_slots(tiles_ptr, after, -1, -1, after < (starts + padded)[:, None])
    _store_slots(tiles_ptr, slot, row, position // TAPS, valid)
    spare = start + tl.arange(0, TAPS * TILE)
    _store_slots(tiles_ptr, spare, -1, -1, spare < tiles * TILE)

    header_ptr = tiles_ptr + index * TILE_SIZE + TILE
    tl.store(header_ptr, tap_of_tile, mask=index < tiles)
    tl.store(header_ptr + LANES - 1, (index * TILE < start).to(tl.int32), mask=index < tiles)


@functools.cache
def partition_kernels() -> tuple[Kernel, Kernel]:
    types = (torch.int32,) * 2
    return specialize(_position_kernel, types), specialize(
        _group_kernel, types, (("num_warps", 16),)
    )


def partition_plan(table: torch.Tensor, spec: MapSpec) -> torch.Tensor:
    rows = spec.sources
    find_positions, group = partition_kernels()
    # A row that the table does not name, such as padding, keeps this position: tap 0 of parent -1.
    positions, windows = table.new_full((rows,), -TAPS.value), ceil_div(rows, WINDOW.value)
    find_positions(ceil_div(table.numel(), BLOCK.value), table, positions, table.numel())
    tiles = table.new_empty(ceil_div(rows, TILE.value) + windows * TAPS.value, TILE_SIZE.value)
    group(windows, positions, tiles, rows)
    return tiles
