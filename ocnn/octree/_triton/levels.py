"""From points to all levels with three kernels, one sort and one wait for the device.

Once the points are sorted by code (see `_build`), a point *opens* a node of a level if it is the
first in it, that is, if its code differs from its predecessor's in that level's bits or above.
The node's rank is the number of points that opened one before. So one kernel counts openings by
block and level, the host reads the totals to size the levels, and one kernel writes them all.

The levels lie in one buffer, the finest first: every level but the root has a multiple of eight
nodes, so this order keeps each of them aligned.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._launch import Kernel, ceil_div, specialize, unaligned
from ocnn.octree._checks import batch_id_error, check_full_level, check_level_size
from ocnn.octree._grid import Box, Grouping, grid_of, report_strays
from ocnn.octree._levels import Level
from ocnn.octree._triton.keys import (
    BATCH_SHIFT,
    GRID_TYPES,
    any_axis,
    clamp,
    interleave,
    to_position,
)
from ocnn.octree.points import Points

BLOCK = tl.constexpr(512)
# The tally holds this many kinds of faulty points, and then the nodes by level and sample.
FAULTS = tl.constexpr(3)
# Codes that fit 32 bits are stored as int32, less this, which halves the passes of the sort.
NARROW_BIAS = tl.constexpr(2**31)

_OPTIONS = (("num_warps", 8),)  # With four, the two large kernels take over 140 registers.
_ID_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


@triton.jit
def _tally_faults(count_ptr: tl.tensor, faulty: tl.tensor) -> None:
    count = tl.sum(faulty.to(tl.int32))
    tl.atomic_add(count_ptr, count, mask=count > 0, sem="relaxed")


@triton.jit
def _encode_kernel(
    points_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    x0: tl.tensor,
    y0: tl.tensor,
    z0: tl.tensor,
    cell_size: tl.tensor,
    points: tl.tensor,
    depth: tl.tensor,
    batch_size: tl.tensor,
    has_ids: tl.tensor,
    narrow: tl.tensor,
) -> None:
    """Gives every point a valid code, even a faulty one."""
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid, axis = point < points, tl.arange(0, 4)[None, :]
    xyz = tl.load(points_ptr + point[:, None] * 3 + axis, mask=valid[:, None] & (axis < 3), other=0)
    position = to_position(xyz, axis, x0, y0, z0, cell_size)
    side = (1 << depth).to(tl.float64)
    code = interleave(clamp(position, side - 1).to(tl.int64), axis)

    sample = tl.load(ids_ptr + point, mask=valid & (has_ids != 0), other=0).to(tl.float64)
    nearest_sample = clamp(sample, (batch_size - 1).to(tl.float64)).to(tl.int64)
    code |= nearest_sample << 3 * depth
    if narrow:
        narrow_ptr = codes_ptr.to(tl.pointer_type(tl.int32))
        tl.store(narrow_ptr + point, (code - NARROW_BIAS).to(tl.int32), mask=valid)
    else:
        tl.store(codes_ptr + point, code, mask=valid)

    outside = tl.abs(position / side - 0.5) > tl.full((), 0.5 + 1e-12, tl.float64)
    _tally_faults(tally_ptr, ~(nearest_sample.to(tl.float64) == sample))
    _tally_faults(tally_ptr + 1, any_axis(~(tl.abs(xyz) < float("inf")), axis))
    _tally_faults(tally_ptr + 2, any_axis(outside, axis) & valid)


@triton.jit
def _load_codes(
    codes_ptr: tl.tensor, index: tl.tensor, mask: tl.tensor, narrow: tl.tensor
) -> tl.tensor:
    if narrow:
        stored = tl.load(codes_ptr.to(tl.pointer_type(tl.int32)) + index, mask=mask, other=0)
        code = stored.to(tl.int64) + NARROW_BIAS
    else:
        code = tl.load(codes_ptr + index, mask=mask, other=0).to(tl.int64)
    return code


@triton.jit
def _load_block(
    codes_ptr: tl.tensor, points: tl.tensor, narrow: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This block's places in the sorted order, its codes, and the bits in which each is new."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = place < points
    code = _load_codes(codes_ptr, place, valid, narrow)
    previous = _load_codes(codes_ptr, place - 1, valid & (place > 0), narrow)
    return place, code, tl.where(valid, tl.where(place > 0, code ^ previous, -1), 0)


@triton.jit
def _count_kernel(
    codes_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    points: tl.tensor,
    depth: tl.tensor,
    top: tl.tensor,
    batch_size: tl.tensor,
    narrow: tl.tensor,
) -> None:
    """Counts the nodes opened in levels `top` to `depth`: by block, and in the tally by sample."""
    place, code, new_bits = _load_block(codes_ptr, points, narrow)
    sample = (code >> 3 * depth).to(tl.int32)
    # Nearly every block lies within one sample, and then needs one atomic for each level.
    main_sample = tl.min(tl.where(place < points, sample, batch_size))
    level = top
    while level <= depth:
        opens = new_bits >> 3 * (depth - level) != 0
        count_ptr = counts_ptr + (level - top) * tl.num_programs(0) + tl.program_id(0)
        tl.store(count_ptr, tl.sum(opens.to(tl.int32)))
        samples_ptr = tally_ptr + FAULTS + (level - top) * batch_size
        in_main = tl.sum((opens & (sample == main_sample)).to(tl.int32))
        tl.atomic_add(samples_ptr + main_sample, in_main, sem="relaxed")
        tl.atomic_add(samples_ptr + sample, 1, mask=opens & (sample != main_sample), sem="relaxed")
        level += 1


@triton.jit
def _key_of(code: tl.tensor, level: tl.tensor) -> tl.tensor:
    sample = code >> 3 * level
    return code - (sample << 3 * level) + (sample << BATCH_SHIFT)


@triton.jit
def _rank_nodes(opens: tl.tensor, ends_ptr: tl.tensor) -> tl.tensor:
    """The rank of each point's node, given the level's running count by block."""
    before = tl.load(ends_ptr + tl.program_id(0) - 1, mask=tl.program_id(0) > 0, other=0)
    return before + tl.cumsum(opens.to(tl.int32), 0) - 1


@triton.jit
def _write_full_level(
    keys_ptr: tl.tensor,
    children_ptr: tl.tensor,
    nodes: tl.tensor,
    level: tl.tensor,
    all_nempty: tl.tensor,
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    while first < nodes:
        row = first + tl.arange(0, BLOCK)
        tl.store(keys_ptr + row, _key_of(row, level), mask=row < nodes)
        tl.store(children_ptr + row, row.to(tl.int32), mask=(row < nodes) & all_nempty)
        first += tl.num_programs(0).to(tl.int64) * BLOCK


@triton.jit
def _write_kernel(
    codes_ptr: tl.tensor,
    order_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    children_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    leaf_of_point_ptr: tl.tensor,
    total_nodes: tl.tensor,
    points: tl.tensor,
    depth: tl.tensor,
    full_depth: tl.tensor,
    start_depth: tl.tensor,
    batch_size: tl.tensor,
    narrow: tl.tensor,
) -> None:
    """`children` holds -1 on entry. No element of any output has two writers."""
    start = total_nodes.to(tl.int64)  # of the current level in the buffer
    level = start_depth
    while level <= full_depth:
        nodes = batch_size.to(tl.int64) << 3 * level
        start -= nodes
        _write_full_level(keys_ptr + start, children_ptr + start, nodes, level, level < full_depth)
        level += 1

    level -= 1
    place, code, new_bits = _load_block(codes_ptr, points, narrow)
    opens = new_bits >> 3 * (depth - level) != 0
    rank = _rank_nodes(opens, ends_ptr)
    if start_depth <= full_depth:  # In a full level, a node's code is its row.
        tl.store(children_ptr + start + (code >> 3 * (depth - level)), rank, mask=opens)

    slot = tl.arange(0, 8)[None, :]
    while level < depth:
        level += 1
        ends_ptr += tl.num_programs(0)
        start -= 8 * tl.load(ends_ptr - 1).to(tl.int64)
        family = start + 8 * rank.to(tl.int64)
        node = code >> 3 * (depth - level)
        first_key = _key_of(node >> 3 << 3, level)
        tl.store(keys_ptr + family[:, None] + slot, first_key[:, None] + slot, mask=opens[:, None])
        opens = new_bits >> 3 * (depth - level) != 0
        rank = _rank_nodes(opens, ends_ptr)
        tl.store(children_ptr + family + (node & 7), rank, mask=opens)

    point = tl.load(order_ptr + place, mask=place < points, other=0)
    tl.store(leaf_of_point_ptr + point, rank.to(tl.int64), mask=place < points)
    tl.store(offsets_ptr + rank, place, mask=opens)
    tl.store(offsets_ptr + rank + 1, place + 1, mask=place == points - 1)


def encode_kernel(points: torch.dtype, ids: torch.dtype) -> Kernel:
    types = (unaligned(points), unaligned(ids), torch.int64, torch.int32, *GRID_TYPES)
    return specialize(_encode_kernel, types, _OPTIONS)


def count_kernel() -> Kernel:
    return specialize(_count_kernel, (torch.int64, torch.int32, torch.int32))


def write_kernel() -> Kernel:
    i64, i32 = torch.int64, torch.int32
    types = (i64, i64, i32, i64, i32, i64, i64, "i64")
    return specialize(_write_kernel, types, _OPTIONS)


class _SortedPoints(NamedTuple):
    codes: Tensor  # (N,), ascending
    order: Tensor  # (N,)
    ends: Tensor  # (levels, blocks), the nodes opened up to the end of each block
    faults: list[int]  # the points with a bad id, those not finite, and those outside
    occupied: dict[int, list[int]]  # by level and sample


def build_levels(
    cloud: Points, xyz: Tensor, box: Box, depth: int, full_depth: int, start_depth: int
) -> tuple[dict[int, Level], Grouping]:
    """The levels of a cloud whose coordinates are `xyz`: contiguous, float32 or 64, not empty."""
    points, batch_size = xyz.shape[0], cloud.batch_size
    if start_depth <= full_depth:
        check_full_level(full_depth, batch_size)
    top = max(full_depth, start_depth - 1)
    codes, order, ends, faults, occupied = _sort_points(cloud, xyz, box, depth, top)
    if faults[0]:
        raise batch_id_error(faults[0], batch_size)
    report_strays(faults[1], faults[2], cloud, box, stacklevel=7)

    depths = range(depth, start_depth - 1, -1)
    nodes = [
        [8**d] * batch_size if d <= full_depth else [8 * count for count in occupied[d - 1]]
        for d in depths
    ]
    sizes = [sum(counts) for counts in nodes]
    check_level_size(max(sizes))
    total = sum(sizes)
    keys, children = order.new_empty(total), ends.new_full((total,), -1)
    grouping = Grouping(order, order.new_empty(sum(occupied[depth]) + 1), torch.empty_like(order))
    write_kernel()(
        ceil_div(points, BLOCK.value),
        *(codes, order, ends, keys, children, grouping.offsets, grouping.of_point, total),
        *(points, depth, full_depth, start_depth, batch_size, int(codes.dtype == torch.int32)),
    )
    # Unlike views, these parts count their edits separately, which the level records rely on.
    parts = keys.unsafe_split_with_sizes(sizes), children.unsafe_split_with_sizes(sizes)
    levels = {
        d: Level(level_keys, level_children, counts, occupied.get(d, counts), True)
        for d, counts, level_keys, level_children in zip(depths, nodes, *parts, strict=True)
    }
    return levels, grouping


def _sort_points(cloud: Points, xyz: Tensor, box: Box, depth: int, top: int) -> _SortedPoints:
    points, batch_size, levels = xyz.shape[0], cloud.batch_size, depth - top + 1
    blocks, narrow = ceil_div(points, BLOCK.value), int(batch_size * 8**depth <= 2**32)
    ids = xyz if cloud.batch_id is None else cloud.batch_id.contiguous()
    if ids.dtype not in _ID_DTYPES:
        ids = ids.float()
    codes = xyz.new_empty(points, dtype=torch.int32 if narrow else torch.int64)
    tally = xyz.new_zeros(FAULTS.value + levels * batch_size, dtype=torch.int32)
    encode_kernel(xyz.dtype, ids.dtype)(
        blocks,
        *(xyz, ids, codes, tally, *grid_of(box, depth)),
        *(points, depth, batch_size, int(cloud.batch_id is not None), narrow),
    )
    codes, order = codes.sort(stable=True)
    ends = tally.new_empty(levels, blocks)
    count_kernel()(blocks, codes, ends, tally, points, depth, top, batch_size, narrow)
    ends.cumsum_(1)
    numbers = tally.tolist()
    starts = range(FAULTS.value, len(numbers), batch_size)
    occupied = {top + i: numbers[start : start + batch_size] for i, start in enumerate(starts)}
    return _SortedPoints(codes, order, ends, numbers[: FAULTS.value], occupied)
