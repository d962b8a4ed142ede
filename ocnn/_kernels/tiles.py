"""Rearranges a neighbour table for the matrix kernels, without synchronising with the host.

A row has about 13 of its 27 neighbours on a dense surface, and about 3 on a LiDAR sweep. A plan
lets the kernels skip the missing ones.

The tile plan sorts rows by which taps they have and cuts them into tiles. A tap is live in a tile
if any of the tile's rows has a neighbour there. Each tile is one row of an int32 matrix:

    TILE output rows | LANES - 1 live taps | their count | TILE input rows for each live tap

If there are at most MASKS taps, two bit masks stand before the count: the taps that each half of
the tile has. Padding is -1. The number of taps is an argument, so one compilation serves all.

One sort over 27 taps leaves about 1.5 live taps for each that a row has. So the taps may be cut
into groups, each of which sorts all rows by its own masks and gives a partial sum. The tiles of one
group then follow those of another.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._operands import KernelMap, MapSpec, Problem
from ocnn._runtime import Kernel, ceil_div, specialize, unaligned

TILE = tl.constexpr(128)
# The tap axis, padded to a power of two. A row's taps must fit in an int32's 31 bits.
LANES = tl.constexpr(32)
MASKS = tl.constexpr(LANES.value - 3)

# Long tables are sorted in windows of rows, so that a tile's neighbours stay in the L2 cache. A
# table of up to two windows is sorted as a whole, which is faster because it leaves fewer live
# taps.
_WINDOW_BITS = 18

_TABLE = unaligned(torch.int32)  # It may be some columns of a wider one.

PARTITION_TAPS = tl.constexpr(8)
_GROUP_WINDOW = tl.constexpr(8192)
_GROUP_BLOCK = tl.constexpr(1024)
_ONE_TAP_TILE = tl.constexpr(2 * TILE.value + LANES.value)

# With fewer rows there are too few tiles for sorting to group rows that have the same taps.
_MIN_ROWS_TO_SORT = 8 * TILE.value
# Sorting the rows takes about 50 microseconds on an H200, and four times as long on the host. It
# pays off once a layer does this many multiplications per tap (rows * c_in * c_out).
_WORK_TO_REPAY_SORT = 3 * 10**9
# Up to 8 taps, a key is one byte, and the sort takes a third of that time.
_TAPS_IN_A_BYTE, _BYTE_SORT_GAIN = 8, 3
# For a kernel with more than 9 taps, that threshold is divided by 48. A 3x3x3 kernel has about four
# times as many taps to skip, and about twelve convolutions of a level share one sorted plan.
_MAX_TAPS_OF_SMALL_KERNEL, _LARGE_KERNEL_SORT_GAIN = 9, 48


@triton.jit
def load_rows(
    table_ptr: tl.tensor, row: tl.tensor, valid: tl.tensor, taps: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    tap = tl.arange(0, LANES)[None, :]
    pointers = table_ptr + row.to(tl.int64)[:, None] * stride + tap
    return tl.load(pointers, mask=valid[:, None] & (tap < taps), other=-1)


@triton.jit
def _share(rows: tl.tensor, taps: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's TILE rows, the place of its group, that group's first tap, and its taps.

    Of three groups, the middle one has the most neighbours, and so comes first.
    """
    tiles, width = tl.cdiv(rows, TILE), tl.cdiv(taps, groups)
    place = tl.program_id(0) // tiles
    first_tap = (place + 1) % groups * width
    row = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    return row, place, first_tap, tl.minimum(width, taps - first_tap)


@triton.jit
def _cube_mask(present: tl.tensor, first_tap: tl.tensor) -> tl.tensor:
    """A mask of 32 bits for a 3x3x3 kernel, whose highest bits say most about a row.

    Six bits tell whether the row has any neighbour on each side. On scans, that leaves a tenth
    fewer live taps than the taps alone do. Those follow, from the corners to the faces, with
    opposite ones adjacent. The centre, which nearly every row has, is left out.
    """
    tap = first_tap + tl.arange(0, LANES)
    x, y, z = tap // 9 - 1, tap // 3 % 3 - 1, tap % 3 - 1
    every = tl.arange(0, LANES)
    bit = tl.sum((_rarity(every)[None, :] < _rarity(tap)[:, None]).to(tl.int32), 1)
    own = tl.where(tap < 27, (1 << bit) >> 1, 0)
    mask = tl.sum(present * own[None, :], 1).to(tl.uint32)
    key = mask
    for side in tl.static_range(6):
        offset = y if side < 2 else x if side < 4 else z
        taps = tl.sum(tl.where(offset == 1 - side % 2 * 2, own, 0))
        key |= ((mask & taps) != 0).to(tl.uint32) << 26 + side
    return key


@triton.jit
def _rarity(tap: tl.tensor) -> tl.tensor:
    distance = tl.abs(tap // 9 - 1) + tl.abs(tap // 3 % 3 - 1) + tl.abs(tap % 3 - 1)
    return tl.where(tap < 27, distance * 1024 + tl.minimum(tap, 26 - tap) * 32 + tap, 4096)


@triton.jit
def _sort_key_kernel(
    table_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    rows: tl.tensor,
    window_bits: tl.tensor,
    mask_bits: tl.tensor,
    dropped_bits: tl.tensor,
    taps: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
) -> None:
    """Computes each row's sort key: the position of its bit mask of taps in Gray code order.

    Masks that are close in that order differ in few taps. The group and the row's window go above
    that position. Keys are stored less half their range, so that an int32 holds 32 bits.
    """
    row, place, first_tap, own_taps = _share(rows, taps, groups)
    present = (load_rows(table_ptr + first_tap, row, row < rows, own_taps, stride) >= 0).to(
        tl.int32
    )
    if taps == 27:
        key = _cube_mask(present, first_tap)
    else:
        key = tl.sum(present << tl.arange(0, LANES)[None, :], 1).to(tl.uint32)
    for power in tl.static_range(5):
        key ^= key >> (1 << power)
    section = (groups - 1 - place) * (((rows - 1) >> window_bits) + 1) + (row >> window_bits)
    # Bits that do not fit are folded into the lowest that do, so that most masks stay apart.
    folded = (key >> dropped_bits) ^ (key & (1 << dropped_bits) - 1)
    key = (section.to(tl.int64) << mask_bits - dropped_bits | folded).to(tl.uint32)
    key -= 1 << keys_ptr.dtype.element_ty.primitive_bitwidth - 1
    tl.store(keys_ptr + place.to(tl.int64) * rows + row, key, mask=row < rows)


@triton.jit
def _tile_kernel(
    table_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    rows: tl.tensor,
    is_sorted: tl.tensor,
    taps: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
) -> None:
    row, place, first_tap, own_taps = _share(rows, taps, groups)
    slot, tap, valid = tl.arange(0, TILE), first_tap + tl.arange(0, LANES), row < rows
    if is_sorted:
        start = place.to(tl.int64) * rows
        row = (tl.load(order_ptr + start + row, mask=valid, other=0) - start).to(tl.int32)
    sources = load_rows(table_ptr + first_tap, row, valid, own_taps, stride)
    in_half = (tl.max(tl.reshape(sources, (2, TILE // 2, LANES)), 1) >= 0).to(tl.int32)
    live = tl.max(in_half, 0)
    column = tl.cumsum(live, 0) - 1

    tile_size = TILE + LANES + tl.cdiv(taps, groups) * TILE
    tile_ptr = tiles_ptr + tl.program_id(0).to(tl.int64) * tile_size
    tl.store(tile_ptr + slot, tl.where(valid, row, -1))
    tl.store(tile_ptr + TILE + column, tap, mask=live != 0)
    tl.store(tile_ptr + TILE + LANES - 1, tl.sum(live))
    sources_ptr = tile_ptr + TILE + LANES + column[None, :] * TILE + slot[:, None]
    tl.store(sources_ptr, sources, mask=(live != 0)[None, :])
    masks = tl.sum(in_half << (tap % LANES)[None, :], 1)
    tl.store(tile_ptr + TILE + MASKS + tl.arange(0, 2), masks, mask=taps <= MASKS)


@triton.jit
def _invert_kernel(
    table_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    rows: tl.tensor,
    taps: tl.tensor,
    stride: tl.tensor,
) -> None:
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    sources = load_rows(table_ptr, row, row < rows, taps, stride)
    pointers = inverse_ptr + sources.to(tl.int64) * taps + tl.arange(0, LANES)[None, :]
    tl.store(pointers, row[:, None], mask=sources >= 0)


@functools.cache
def invert_kernel() -> Kernel:
    return specialize(_invert_kernel, (_TABLE, torch.int32))


@functools.cache
def tile_kernels(key_dtype: torch.dtype) -> tuple[Kernel, Kernel]:
    return (
        specialize(_sort_key_kernel, (_TABLE, key_dtype)),
        specialize(_tile_kernel, (_TABLE, unaligned(torch.int64), torch.int32)),
    )


def any_table_kernels() -> tuple[Kernel, ...]:
    """All that the tile plans of any tables can need."""
    dtypes = torch.int8, torch.int16, torch.int32
    return invert_kernel(), *(kernel for dtype in dtypes for kernel in tile_kernels(dtype))


def key_dtype(taps: int, sections: int) -> torch.dtype:
    """A radix sort takes one pass for each byte of its keys."""
    bits = _mask_bits(taps) + (sections - 1).bit_length()
    return torch.int8 if bits <= 8 else torch.int16 if bits <= 16 else torch.int32


def _mask_bits(taps: int) -> int:
    return 32 if taps == 27 else taps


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


def tile_plan(
    table: torch.Tensor, spec: MapSpec, is_sorted: bool = True, groups: int = 1
) -> torch.Tensor:
    rows, taps = spec.targets, spec.taps
    window_bits = _WINDOW_BITS if rows > 2 << _WINDOW_BITS else 31
    sections, mask_bits = groups * ((rows - 1 >> window_bits) + 1), _mask_bits(taps)
    make_keys, make_tiles = tile_kernels(dtype := key_dtype(taps, sections))
    count, shape = groups * ceil_div(rows, TILE.value), (taps, groups, table.stride(0))
    order = table  # not read unless sorted
    if is_sorted:
        keys = table.new_empty(groups * rows, dtype=dtype)
        dropped_bits = max(0, mask_bits + (sections - 1).bit_length() - 32)
        make_keys(count, table, keys, rows, window_bits, mask_bits, dropped_bits, *shape)
        # Sort in descending order, so that the cheapest tiles run last and fill idle
        # multiprocessors.
        order = keys.argsort(descending=True, stable=True)
    tiles = table.new_empty(count, (1 + ceil_div(taps, groups)) * TILE.value + LANES.value)
    make_tiles(count, table, order, tiles, rows, int(is_sorted), *shape)
    return tiles


@triton.jit
def _position_kernel(table_ptr: tl.tensor, positions_ptr: tl.tensor, size: tl.tensor) -> None:
    """Stores, for each row, the position at which it appears in the flattened table."""
    position = tl.program_id(0) * _GROUP_BLOCK + tl.arange(0, _GROUP_BLOCK)
    row = tl.load(table_ptr + position, mask=position < size, other=-1)
    tl.store(positions_ptr + row, position, mask=row >= 0)


@triton.jit
def _store_slots(
    tiles_ptr: tl.tensor, slot: tl.tensor, row: tl.tensor, source: tl.tensor, mask: tl.tensor
) -> None:
    slot_ptr = tiles_ptr + slot // TILE * _ONE_TAP_TILE + slot % TILE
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
    first = tl.program_id(0) * _GROUP_WINDOW
    tiles_ptr += tl.program_id(0).to(tl.int64) * (
        (_GROUP_WINDOW // TILE + PARTITION_TAPS) * _ONE_TAP_TILE
    )
    tiles = tl.cdiv(tl.minimum(rows - first, _GROUP_WINDOW), TILE) + PARTITION_TAPS
    row, index = first + tl.arange(0, _GROUP_WINDOW), tl.arange(0, TILE)
    valid = tl.arange(0, _GROUP_WINDOW) < rows - first
    position = tl.load(positions_ptr + row, mask=valid, other=0)

    # Each of two words holds the counters of four taps, so two scans rank the rows of all eight.
    tap, each = position % PARTITION_TAPS, tl.arange(0, PARTITION_TAPS)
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
    _store_slots(tiles_ptr, slot, row, position // PARTITION_TAPS, valid)
    spare = start + tl.arange(0, PARTITION_TAPS * TILE)
    _store_slots(tiles_ptr, spare, -1, -1, spare < tiles * TILE)

    header_ptr = tiles_ptr + index * _ONE_TAP_TILE + TILE
    tl.store(header_ptr, tap_of_tile, mask=index < tiles)
    tl.store(header_ptr + LANES - 1, (index * TILE < start).to(tl.int32), mask=index < tiles)


@functools.cache
def partition_kernels() -> tuple[Kernel, Kernel]:
    types = (torch.int32,) * 2
    return specialize(_position_kernel, types), specialize(
        _group_kernel, types, (("num_warps", 16),)
    )


def partition_plan(table: torch.Tensor, spec: MapSpec) -> torch.Tensor:
    """The tile plan for the transposed convolution of a partition, such as 2x2x2 at stride 2.

    The table of a partition names no row twice, so each output row of the transposed convolution
    has at most one tap. The rows can then be grouped by tap without a sort or an inverse table, and
    a tile needs only one column of input rows. Rows are grouped within windows of consecutive rows,
    so that siblings find their parent's features in the L2 cache.
    """
    rows = spec.sources
    find_positions, group = partition_kernels()
    # A row that the table does not name, such as padding, keeps this position: tap 0 of parent -1.
    positions, windows = (
        table.new_full((rows,), -PARTITION_TAPS.value),
        ceil_div(rows, _GROUP_WINDOW.value),
    )
    find_positions(ceil_div(table.numel(), _GROUP_BLOCK.value), table, positions, table.numel())
    tiles = table.new_empty(
        ceil_div(rows, TILE.value) + windows * PARTITION_TAPS.value, _ONE_TAP_TILE.value
    )
    group(windows, positions, tiles, rows)
    return tiles


class TilePlanner:
    """For the ops "forward" and "adjoint". Its `kernels` belong among those of the launcher."""

    def __init__(self, problem: Problem) -> None:
        work_per_row = max(problem.c_in, 16) * max(problem.c_out, 16)
        work_to_sort = _WORK_TO_REPAY_SORT // (
            _LARGE_KERNEL_SORT_GAIN if problem.taps > _MAX_TAPS_OF_SMALL_KERNEL else 1
        )
        if problem.taps <= _TAPS_IN_A_BYTE:
            work_to_sort //= _BYTE_SORT_GAIN
        self._rows_to_sort = max(_MIN_ROWS_TO_SORT, work_to_sort // work_per_row)
        self._problem = problem

    def kernels(self) -> tuple[Kernel, ...]:
        op, _, taps, _, _ = self._problem
        if not self._problem.has_table:
            return ()
        # A table in several windows has longer keys.
        dtypes = dict.fromkeys(key_dtype(taps, 2**bits) for bits in range(14))
        may_be_partition = op == "adjoint" and taps == PARTITION_TAPS.value
        return (
            *dict.fromkeys(kernel for dtype in dtypes for kernel in tile_kernels(dtype)),
            *(partition_kernels() if may_be_partition else ()),
        )

    def sorts(self, rows: int) -> bool:
        return rows >= self._rows_to_sort

    def plan(self, kernel_map: KernelMap, transposed: bool, rows: int, groups: int = 1) -> Tensor:
        """The int32 matrix of tiles for a launch that writes `rows` rows."""
        if transposed and kernel_map.spec.partition:
            return kernel_map.plan(partition_plan)
        kernel_map, kind = gathering_map(kernel_map, transposed), (self.sorts(rows), groups)
        return kernel_map.derived(
            (tile_plan, kind), tile_plan, kernel_map.table, kernel_map.spec, *kind
        )
