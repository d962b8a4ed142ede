"""Builds a neighbour table in one launch, from the parent level's table or by binary search.

Programs loop over all nodes, and each non-empty node writes the row given by its rank among the
non-empty nodes. So the non-empty table needs neither the all-node table nor a list of those nodes.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._geometry import Geometry
from ocnn._runtime import Kernel, ceil_div, specialize, unaligned
from ocnn.octree._triton.keys import Z_BITS, find_keys, renumber

BLOCK = tl.constexpr(32)
MAX_SPAN = tl.constexpr(256)  # the most nodes that one program covers
LANES = tl.constexpr(32)  # the tap axis, padded to a power of two


@triton.jit
def _rows_from_parent(
    parent_table_ptr: tl.tensor,
    node: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    dz: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    # The neighbour's cell relative to the node's first sibling, from -1 to 2 along each axis.
    x, y, z = (node >> 2 & 1) + dx, (node >> 1 & 1) + dy, (node & 1) + dz
    column = (x >> 1) * 9 + (y >> 1) * 3 + (z >> 1) + 13
    pointers = parent_table_ptr + (node >> 3).to(tl.int64) * 27 + column
    parent = tl.load(pointers, mask=wanted, other=-1)
    return tl.where(parent >= 0, parent * 8 + (x & 1) * 4 + (y & 1) * 2 + (z & 1), -1)


@triton.jit
def _move_key(key: tl.tensor, axis_bits: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Moves a key one cell along an axis. Beyond the boundary, the result is negative."""
    here, other_bits = key & axis_bits, key & ~axis_bits
    # The carry or the borrow runs through the bits of the other axes.
    up = tl.where(here == axis_bits, -1, ((key | ~axis_bits) + 1) & axis_bits)
    down = tl.where(here == 0, -1, (here - 1) & axis_bits)
    return other_bits | tl.where(step == 0, here, tl.where(step > 0, up, down))


@triton.jit
def _table_kernel(
    table_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    children_ptr: tl.tensor,
    parent_table_ptr: tl.tensor,
    nodes: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    depth: tl.tensor,
    size_x: tl.tensor,
    size_y: tl.tensor,
    size_z: tl.tensor,
    strided: tl.tensor,
    nempty: tl.tensor,
    from_parent: tl.tensor,
) -> None:
    tap, taps = tl.arange(0, LANES)[None, :], size_x * size_y * size_z
    dx = tap // (size_y * size_z) - (size_x - 1) // 2
    dy = tap // size_z % size_y - (size_y - 1) // 2
    dz = tap % size_z - (size_z - 1) // 2

    first = tl.program_id(0) * span
    count = tl.minimum(span, tl.where(strided != 0, rows, nodes) - first)
    skips_nodes = (nempty != 0) & (strided == 0)
    if skips_nodes:
        # The non-empty nodes have consecutive rows. Each first writes its node index into its own
        # row of the table, and the loop below reads it back. The loop then wastes no threads on
        # empty nodes, which are five in six on a LiDAR sweep.
        index = tl.arange(0, MAX_SPAN)
        rank = tl.load(children_ptr + first + index, mask=index < count, other=-1)
        has_row = (rank >= 0) & (rank < rows)
        tl.store(table_ptr + rank.to(tl.int64) * taps, first + index, mask=has_row)
        count = tl.sum(has_row.to(tl.int32))
        first = tl.max(tl.where(has_row, rank, -1)) + 1 - count
        tl.debug_barrier()

    for start in range(0, count, BLOCK):
        offset = (start + tl.arange(0, BLOCK))[:, None]
        row_ptr = table_ptr + (first + offset).to(tl.int64) * taps
        node = tl.where(offset < count, first + offset, 0) * tl.where(strided != 0, 8, 1)
        if skips_nodes:
            node = tl.load(row_ptr, mask=offset < count, other=0)
            tl.debug_barrier()
        wanted = (offset < count) & (tap < taps)

        if from_parent:
            neighbor = _rows_from_parent(parent_table_ptr, node, dx, dy, dz, wanted)
        else:
            z_bits = tl.full((), Z_BITS, tl.int64) >> 3 * (16 - depth)
            key = tl.load(keys_ptr + node, mask=node < nodes, other=0)
            key = _move_key(_move_key(_move_key(key, z_bits << 2, dx), z_bits << 1, dy), z_bits, dz)
            neighbor = find_keys(keys_ptr, nodes, key, wanted & (key >= 0))
        tl.store(row_ptr + tap, renumber(neighbor, children_ptr, nempty), mask=wanted)


@functools.cache
def table_kernel() -> Kernel:
    types = (torch.int32, unaligned(torch.int64), unaligned(torch.int32), unaligned(torch.int32))
    return specialize(_table_kernel, types)


def fill_table(
    table: Tensor,
    keys: Tensor,
    children: Tensor,
    depth: int,
    parent_table: Tensor | None,
    geometry: Geometry,
    nempty: bool,
) -> None:
    """Writes the table of a geometry that fits in 3x3x3.

    `parent_table` is the non-empty 3x3x3 table of the level above, or None to search.
    """
    stride = geometry.stride[0]
    nodes, rows, from_parent = keys.shape[0], table.shape[0], parent_table is not None
    # A binary search is a long chain of dependent loads. Many small programs hide its latency.
    span = (MAX_SPAN if from_parent and nempty and stride == 1 else BLOCK).value
    table_kernel()(
        ceil_div(nodes if stride == 1 else rows, span),
        *(table, keys, children, parent_table if from_parent else children, nodes, rows, span),
        *(depth, *geometry.size, int(stride == 2), int(nempty), int(from_parent)),
    )
