"""Neighbour tables: for each node, the rows of the nodes under a kernel, or -1.

A neighbour of a node is a child of a neighbour of its parent, and only non-empty nodes have
children. So any table of a level follows from the non-empty 3x3x3 table of the level above by a
few gathers, with no search and no host synchronisation.
"""

from __future__ import annotations

import math
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn.octree._derived import level_record, nempty_index
from ocnn.octree._keys import BATCH_SHIFT, decode, find_keys, spread
from ocnn.octree._modes import device_constant
from ocnn.octree._records import LOOKUP_TAGS, LevelRecord, check_traced_rows, find_record

if TYPE_CHECKING:
    from ocnn.octree.octree import Octree

KERNELS = ("333", "222", "311", "131", "113", "331", "313", "133")
_AXIS_OFFSETS = {"1": (0,), "2": (0, 1), "3": (-1, 0, 1)}
# A GPU searches a level of this size in about the time that the host takes to launch a kernel,
# so building the tables above it first would gain nothing.
_MAX_NODES_TO_SEARCH = 2**16


def neighbor_table(
    octree: Octree, depth: int, kernel: str = "333", stride: int = 1, nempty: bool = False
) -> Tensor:
    """`Octree.get_neigh` as a contiguous int32 tensor (rows, K). It is shared: do not edit it."""
    return level_table(level_record(octree, depth), kernel, stride, nempty)


def level_table(level: LevelRecord, kernel: str, stride: int, nempty: bool) -> Tensor:
    """`neighbor_table` for a level's record."""
    if type(kernel) is not str:
        raise _unknown_kernel(kernel)
    if level.traced:
        shape = table_shape(level, kernel, stride, nempty)
        return _table_op(level.depth, level.keys, level.children, kernel, stride, nempty, *shape)
    key = "neighbors", kernel, stride, nempty
    return level.derive(key, lambda: _build_table(level, kernel, stride, nempty))


def table_shape(level: LevelRecord, kernel: str, stride: int, nempty: bool) -> tuple[int, int]:
    """The rows and the taps of a table. Raises a ValueError if there is no such table."""
    if kernel not in KERNELS:
        raise _unknown_kernel(kernel)
    if stride not in (1, 2):
        raise ValueError(f"stride must be 1 or 2, got {stride!r}")
    if stride == 2 and level.depth == 0:
        raise ValueError("stride 2 at depth 0 goes past the root; use a deeper octree")
    rows = level.rows(False) // 8 if stride == 2 else level.rows(nempty)
    return rows, math.prod([int(size) for size in kernel])


def _unknown_kernel(kernel: object) -> ValueError:
    return ValueError(f"kernel must be one of the strings {KERNELS}, got {kernel!r}")


@torch.library.custom_op("ocnn::neighbor_table", mutates_args=(), tags=LOOKUP_TAGS)
def _table_op(
    depth: int,
    keys: Tensor,
    children: Tensor,
    kernel: str,
    stride: int,
    nempty: bool,
    rows: int,
    taps: int,
) -> Tensor:
    table = level_table(find_record(depth, keys, children), kernel, stride, nempty)
    check_traced_rows(table.shape[0], rows, depth)
    return table.clone()  # A compiler may overwrite what an operator returns.


@_table_op.register_fake
def _(depth: int, keys: Tensor, *rest: Any) -> Tensor:
    return keys.new_empty(rest[-2:], dtype=torch.int32)


def _build_table(level: LevelRecord, kernel: str, stride: int, nempty: bool) -> Tensor:
    shape = table_shape(level, kernel, stride, nempty)
    nodes, device = level.keys.shape[0], level.keys.device
    children = level.ranks().int().contiguous() if nempty else None
    if kernel == "222" and stride == 2:
        if children is None:
            return torch.arange(nodes, dtype=torch.int32, device=device).view(-1, 8)
        # Kernels need a table that is 16-byte aligned, and a program may assign any slice.
        must_copy = children.is_inference() or children.storage_offset() % 4
        return (children.clone() if must_copy else children).view(-1, 8)

    if level.suits_kernels():
        from ocnn.octree._triton.neighbors import build_table

        parent_table = _parent_table(level) if nodes > _MAX_NODES_TO_SEARCH else None
        return build_table(level, parent_table, shape, kernel, stride, nempty)
    if stride == 2:
        rows = torch.arange(0, nodes, 8, device=device)
    else:
        rows = nempty_index(level) if nempty else torch.arange(nodes, device=device)
    if (parent_table := _parent_table(level)) is not None:
        return table_from_parent(parent_table, rows, sibling_luts(device, kernel), children)
    return table_by_search(level.keys, level.depth, rows, kernel, children)


def _parent_table(level: LevelRecord) -> Tensor | None:
    """The non-empty 3x3x3 table of the level that this one was made from, if that is intact."""
    if level.parent is None or not level.parent.is_unedited():
        return None
    return level_table(level.parent, "333", 1, True)


def table_from_parent(
    parent_table: Tensor, rows: Tensor, luts: Tensor, children: Tensor | None
) -> Tensor:
    """The int32 table (R, K) of some nodes of a level.

    Args:
        parent_table: int32 (P, 27), the non-empty table of the level above.
        rows: (R,), the nodes; row a is child `a & 7` of parent `a >> 3`.
        luts: int32 (2, 8, K), from `sibling_luts`.
        children: int32 (8P,), to number the neighbours among the non-empty nodes, or None.
    """
    shape = rows.shape[0], luts.shape[2]
    index_type = torch.int32 if parent_table.numel() < 2**31 else torch.int64
    rows = rows.to(index_type)
    slots = rows & 7
    # `table` is rebound at each step, so that no more than two of its size are alive at once.
    table = luts[0].to(index_type).index_select(0, slots).add_((rows >> 3)[:, None], alpha=27)
    table = parent_table.view(-1).index_select(0, table.view(-1)).view(shape)
    # The children of a missing parent, -1, come out as rows -8..-1.
    table = luts[1].index_select(0, slots).add_(table, alpha=8)
    if children is None:
        return table.clamp_(min=-1)
    return pad(children, (8, 0), value=-1).index_select(0, table.add_(8).view(-1)).view(shape)


def table_by_search(
    keys: Tensor, depth: int, rows: Tensor, kernel: str, children: Tensor | None
) -> Tensor:
    """The table of `table_from_parent`, found by looking each neighbour up in the level's keys."""
    *xyz, sample = decode(keys.index_select(0, rows).long(), depth)
    query = sample[:, None] << BATCH_SHIFT
    for coordinate, size, shift in zip(xyz, kernel, (2, 1, 0), strict=True):
        offsets = _AXIS_OFFSETS[size]
        moved = coordinate[:, None] + torch.arange(offsets[0], offsets[-1] + 1, device=keys.device)
        inside = moved.clamp(0, 2**depth - 1)
        # Beyond a wall all bits are set, and no node has a negative key.
        bits = (spread(inside) << shift).masked_fill_(moved != inside, -1)
        query = (query[:, :, None] | bits[:, None, :]).flatten(1)
    table = find_keys(keys, query)
    return (table if children is None else nempty_rows(table, children)).int()


def nempty_rows(rows: Tensor, children: Tensor) -> Tensor:
    """Renumbers rows of a level among its non-empty nodes. Empty nodes and -1 give -1."""
    return pad(children, (1, 0), value=-1).take(rows.long().clamp(min=-1) + 1).to(rows.dtype)


def _offsets(kernel: str) -> Tensor:
    return torch.tensor(list(product(*(_AXIS_OFFSETS[size] for size in kernel))))


def _column(offset: Tensor) -> Tensor:
    return ((offset + 1) * torch.tensor([9, 3, 1])).sum(-1)


def kernel_columns(kernel: str) -> Tensor:
    """Int64 (K,): the columns of the 3x3x3 table that a kernel covers."""
    return _column(_offsets(kernel))


@device_constant
def sibling_luts(kernel: str) -> Tensor:
    """Int32 (2, 8, K), by slot and tap: the column of the neighbour's parent, and its slot."""
    cell = _offsets("222")[:, None] + _offsets(kernel)
    slot = ((cell & 1) * torch.tensor([4, 2, 1])).sum(-1)
    return torch.stack([_column(cell >> 1), slot]).int()
