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

from ocnn._operands import KernelMap, MapSpec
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
