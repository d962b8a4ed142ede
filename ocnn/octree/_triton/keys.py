"""Device functions that convert coordinates to cells, cells to keys, and keys to rows."""

import triton
import triton.language as tl

from ocnn.octree import _cells

BATCH_SHIFT = tl.constexpr(_cells.BATCH_SHIFT)
Z_BITS = tl.constexpr(_cells.Z_BITS)

# The types of the arguments `x0, y0, z0, cell_size`, which `grid_of` gives.
GRID_TYPES = ("fp64",) * 4


@triton.jit
def to_position(
    xyz: tl.tensor,
    axis: tl.tensor,
    x0: tl.tensor,
    y0: tl.tensor,
    z0: tl.tensor,
    cell_size: tl.tensor,
) -> tl.tensor:
    """Converts coordinates to float64 cell units. `axis` says which axis each column holds."""
    xyz = xyz.to(tl.float64)
    return tl.where(axis == 0, xyz - x0, tl.where(axis == 1, xyz - y0, xyz - z0)) / cell_size


@triton.jit
def clamp(position: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """Limits a position to the range from 0 to `highest`. NaN gives 0."""
    return tl.where(position > 0, tl.where(position < highest, position, highest), 0.0)


@triton.jit
def interleave(cell: tl.tensor, axis: tl.tensor) -> tl.tensor:
    """Turns int64 cells (rows, 4) into Morton codes (rows,). The last column is ignored."""
    bits = (cell | cell << 16) & 0x0000FF0000FF
    bits = (bits | bits << 8) & 0x00F00F00F00F
    bits = (bits | bits << 4) & 0x0C30C30C30C3
    bits = (bits | bits << 2) & Z_BITS
    return tl.sum(tl.where(axis < 3, bits << 2 >> axis, 0), 1)


@triton.jit
def any_axis(flags: tl.tensor, axis: tl.tensor) -> tl.tensor:
    """Reduces flags (rows, 4) to (rows,): whether the flag is set for x, y or z."""
    return tl.max((flags & (axis < 3)).to(tl.int32), 1) != 0


@triton.jit
def find_keys(
    keys_ptr: tl.tensor, nodes: tl.tensor, query: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Binary search in `nodes` sorted keys. Returns int32 rows, -1 if absent or not `wanted`."""
    row = tl.zeros(query.shape, tl.int32)
    span = nodes
    while span > 1:
        half = span >> 1
        probe = tl.load(keys_ptr + (row + half), mask=wanted, other=0)
        row = tl.where(probe <= query, row + half, row)
        span -= half
    wanted = wanted & (nodes > 0)
    return tl.where(wanted & (tl.load(keys_ptr + row, mask=wanted, other=0) == query), row, -1)


@triton.jit
def renumber(row: tl.tensor, children_ptr: tl.tensor, nempty: tl.tensor) -> tl.tensor:
    """With `nempty`, converts rows among all nodes to rows among the non-empty ones, or -1."""
    if nempty:
        row = tl.load(children_ptr + row, mask=row >= 0, other=-1)
    return row
