"""Builds all levels from points with three kernels, one sort and one host synchronisation.

Once the points are sorted by code (see `build.py`), a point *starts* a node of a level if it
is the node's first point: its code differs from the previous one in that level's bits or above. The
node's rank, its index among the non-empty nodes, is the number of earlier points that start one. So
one kernel counts these points for each block and level, the host reads the totals to allocate the
levels, and another kernel writes all the levels.

The levels share one buffer, the finest first. Every level but the root has a multiple of eight
nodes, so this order keeps each of them aligned.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Kernel, ceil_div, specialize, unaligned
from ocnn.octree._cells import (
    Box,
    Grouping,
    LevelData,
    batch_id_error,
    check_full_level,
    check_level_size,
    grid_of,
    report_strays,
)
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
# The `totals` buffer starts with this many counts of invalid points: bad batch id, not finite, and
# outside the box. The counts of non-empty nodes for each level and sample follow.
ERROR_COUNTS = tl.constexpr(3)
# Codes that fit in 32 bits are stored as int32, with this bias subtracted to keep their order. That
# halves the passes of the radix sort.
INT32_BIAS = tl.constexpr(2**31)

# With four warps, the encoding needs over 140 registers per thread.
_OPTIONS = (("num_warps", 8),)
_ID_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


@triton.jit
def _count_invalid(count_ptr: tl.tensor, invalid: tl.tensor) -> None:
    count = tl.sum(invalid.to(tl.int32))
    tl.atomic_add(count_ptr, count, mask=count > 0, sem="relaxed")


@triton.jit
def _encode_kernel(
    points_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    x0: tl.tensor,
    y0: tl.tensor,
    z0: tl.tensor,
    cell_size: tl.tensor,
    points: tl.tensor,
    depth: tl.tensor,
    batch_size: tl.tensor,
    has_ids: tl.tensor,
    is_int32: tl.tensor,
) -> None:
    """Computes each point's code, and counts the invalid points. These get a valid code too."""
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid, axis = point < points, tl.arange(0, 4)[None, :]
    xyz = tl.load(points_ptr + point[:, None] * 3 + axis, mask=valid[:, None] & (axis < 3), other=0)
    position = to_position(xyz, axis, x0, y0, z0, cell_size)
    side = (1 << depth).to(tl.float64)
    code = interleave(clamp(position, side - 1).to(tl.int64), axis)

    sample = tl.load(ids_ptr + point, mask=valid & (has_ids != 0), other=0).to(tl.float64)
    nearest_sample = clamp(sample, (batch_size - 1).to(tl.float64)).to(tl.int64)
    code |= nearest_sample << 3 * depth
    if is_int32:
        int32_ptr = codes_ptr.to(tl.pointer_type(tl.int32))
        tl.store(int32_ptr + point, (code - INT32_BIAS).to(tl.int32), mask=valid)
    else:
        tl.store(codes_ptr + point, code, mask=valid)

    outside = tl.abs(position / side - 0.5) > tl.full((), 0.5 + 1e-12, tl.float64)
    _count_invalid(totals_ptr, ~(nearest_sample.to(tl.float64) == sample))
    _count_invalid(totals_ptr + 1, any_axis(~(tl.abs(xyz) < float("inf")), axis))
    _count_invalid(totals_ptr + 2, any_axis(outside, axis) & valid)


@triton.jit
def _load_codes(
    codes_ptr: tl.tensor, index: tl.tensor, mask: tl.tensor, is_int32: tl.tensor
) -> tl.tensor:
    if is_int32:
        stored = tl.load(codes_ptr.to(tl.pointer_type(tl.int32)) + index, mask=mask, other=0)
        code = stored.to(tl.int64) + INT32_BIAS
    else:
        code = tl.load(codes_ptr + index, mask=mask, other=0).to(tl.int64)
    return code


@triton.jit
def _load_block(
    codes_ptr: tl.tensor, points: tl.tensor, is_int32: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this block's sorted positions, their codes, and each code XOR the previous one."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = index < points
    code = _load_codes(codes_ptr, index, valid, is_int32)
    previous = _load_codes(codes_ptr, index - 1, valid & (index > 0), is_int32)
    return index, code, tl.where(valid, tl.where(index > 0, code ^ previous, -1), 0)


@triton.jit
def _count_kernel(
    codes_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    points: tl.tensor,
    depth: tl.tensor,
    top: tl.tensor,
    batch_size: tl.tensor,
    is_int32: tl.tensor,
) -> None:
    """Counts the non-empty nodes of levels `top` to `depth`, per block and per sample."""
    index, code, changed_bits = _load_block(codes_ptr, points, is_int32)
    sample = (code >> 3 * depth).to(tl.int32)
    # Nearly every block lies within one sample, and then needs one atomic for each level.
    main_sample = tl.min(tl.where(index < points, sample, batch_size))
    level = top
    while level <= depth:
        starts_node = changed_bits >> 3 * (depth - level) != 0
        count_ptr = counts_ptr + (level - top) * tl.num_programs(0) + tl.program_id(0)
        tl.store(count_ptr, tl.sum(starts_node.to(tl.int32)))
        samples_ptr = totals_ptr + ERROR_COUNTS + (level - top) * batch_size
        in_main = tl.sum((starts_node & (sample == main_sample)).to(tl.int32))
        tl.atomic_add(samples_ptr + main_sample, in_main, sem="relaxed")
        tl.atomic_add(
            samples_ptr + sample, 1, mask=starts_node & (sample != main_sample), sem="relaxed"
        )
        level += 1


@triton.jit
def _key_of(code: tl.tensor, level: tl.tensor) -> tl.tensor:
    sample = code >> 3 * level
    return code - (sample << 3 * level) + (sample << BATCH_SHIFT)


@triton.jit
def _rank_nodes(starts_node: tl.tensor, ends_ptr: tl.tensor) -> tl.tensor:
    """The rank of each point's node. `ends` is the level's cumulative node count per block."""
    before = tl.load(ends_ptr + tl.program_id(0) - 1, mask=tl.program_id(0) > 0, other=0)
    return before + tl.cumsum(starts_node.to(tl.int32), 0) - 1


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
    is_int32: tl.tensor,
) -> None:
    """Writes the keys and children of every level, and the grouping of the points by leaf.

    `children` must be filled with -1. No output element is written by two threads.
    """
    start = total_nodes.to(tl.int64)  # where the current level starts in the buffer
    level = start_depth
    while level <= full_depth:
        nodes = batch_size.to(tl.int64) << 3 * level
        start -= nodes
        _write_full_level(keys_ptr + start, children_ptr + start, nodes, level, level < full_depth)
        level += 1

    level -= 1
    index, code, changed_bits = _load_block(codes_ptr, points, is_int32)
    starts_node = changed_bits >> 3 * (depth - level) != 0
    rank = _rank_nodes(starts_node, ends_ptr)
    if start_depth <= full_depth:  # In a full level, a node's code is its row.
        tl.store(children_ptr + start + (code >> 3 * (depth - level)), rank, mask=starts_node)

    while level < depth:
        level += 1
        ends_ptr += tl.num_programs(0)
        start -= 8 * tl.load(ends_ptr - 1).to(tl.int64)
        first_sibling = start + 8 * rank.to(tl.int64)
        node = code >> 3 * (depth - level)
        first_key = _key_of(node >> 3 << 3, level)
        # Few points start a node. As one block, all their keys would pass through shared memory.
        for slot in tl.static_range(8):
            tl.store(keys_ptr + first_sibling + slot, first_key + slot, mask=starts_node)
        starts_node = changed_bits >> 3 * (depth - level) != 0
        rank = _rank_nodes(starts_node, ends_ptr)
        tl.store(children_ptr + first_sibling + (node & 7), rank, mask=starts_node)

    point = tl.load(order_ptr + index, mask=index < points, other=0)
    tl.store(leaf_of_point_ptr + point, rank.to(tl.int64), mask=index < points)
    tl.store(offsets_ptr + rank, index, mask=starts_node)
    tl.store(offsets_ptr + rank + 1, index + 1, mask=index == points - 1)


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
    ends: Tensor  # (levels, blocks), the non-empty nodes up to the end of each block
    errors: list[int]  # the points with a bad id, those not finite, and those outside
    occupied: dict[int, list[int]]  # the number of non-empty nodes, by level and sample


def build_levels(
    cloud: Points, xyz: Tensor, box: Box, depth: int, full_depth: int, start_depth: int
) -> tuple[dict[int, LevelData], Grouping]:
    """Builds a cloud's levels. Its coordinates `xyz` are contiguous float32 or float64, N > 0."""
    points, batch_size = xyz.shape[0], cloud.batch_size
    if start_depth <= full_depth:
        check_full_level(full_depth, batch_size)
    top = max(full_depth, start_depth - 1)
    codes, order, ends, errors, occupied = _sort_points(cloud, xyz, box, depth, top)
    if errors[0]:
        raise batch_id_error(errors[0], batch_size)
    report_strays(xyz, errors[1], errors[2], box, stacklevel=7)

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
    # Unlike ordinary views, these parts each have their own version counter. The level records use
    # it to detect in-place edits.
    parts = keys.unsafe_split_with_sizes(sizes), children.unsafe_split_with_sizes(sizes)
    levels = {
        d: LevelData(level_keys, level_children, counts, occupied.get(d, counts), True)
        for d, counts, level_keys, level_children in zip(depths, nodes, *parts, strict=True)
    }
    return levels, grouping


def _sort_points(cloud: Points, xyz: Tensor, box: Box, depth: int, top: int) -> _SortedPoints:
    points, batch_size, levels = xyz.shape[0], cloud.batch_size, depth - top + 1
    blocks, is_int32 = ceil_div(points, BLOCK.value), int(batch_size * 8**depth <= 2**32)
    ids = xyz if cloud.batch_id is None else cloud.batch_id.contiguous()
    if ids.dtype not in _ID_DTYPES:
        ids = ids.float()
    codes = xyz.new_empty(points, dtype=torch.int32 if is_int32 else torch.int64)
    totals = xyz.new_zeros(ERROR_COUNTS.value + levels * batch_size, dtype=torch.int32)
    encode_kernel(xyz.dtype, ids.dtype)(
        blocks,
        *(xyz, ids, codes, totals, *grid_of(box, depth)),
        *(points, depth, batch_size, int(cloud.batch_id is not None), is_int32),
    )
    codes, order = codes.sort(stable=True)
    ends = totals.new_empty(levels, blocks)
    count_kernel()(blocks, codes, ends, totals, points, depth, top, batch_size, is_int32)
    ends.cumsum_(1)
    numbers = totals.tolist()
    starts = range(ERROR_COUNTS.value, len(numbers), batch_size)
    occupied = {top + i: numbers[start : start + batch_size] for i, start in enumerate(starts)}
    return _SortedPoints(codes, order, ends, numbers[: ERROR_COUNTS.value], occupied)
