"""Neighbour tables: for each node, the rows of the nodes under a kernel, or -1.

A neighbour of a node is a child of a neighbour of its parent, and only non-empty nodes have
children. So the table of any kernel within 3x3x3 follows from the non-empty 3x3x3 table of the
level above by a few gathers, with no search and no host synchronisation.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._geometry import Geometry, named_geometry
from ocnn._runtime import device_constant
from ocnn.octree._cells import BATCH_SHIFT, decode, find_keys, spread
from ocnn.octree._levels.record import LOOKUP_TAGS, LevelRecord, check_traced_rows, find_record
from ocnn.octree._levels.store import LevelStore, level_record, nempty_index

# Levels up to this size are searched directly. A GPU does that in about the time that the host
# takes to launch a kernel, so building the parent levels' tables first would gain nothing. In a
# CUDA graph launches cost the host nothing, so its padded levels have a lower limit.
_MAX_NODES_TO_SEARCH, _MAX_PADDED_NODES_TO_SEARCH = 2**16, 2**13


def neighbor_table(
    octree: LevelStore, depth: int, kernel: str = "333", stride: int = 1, nempty: bool = False
) -> Tensor:
    """`Octree.get_neigh` as a contiguous int32 tensor (rows, K). It is shared: do not edit it."""
    return level_table(level_record(octree, depth), named_geometry(kernel, stride), nempty)


def level_table(level: LevelRecord, geometry: Geometry, nempty: bool) -> Tensor:
    """`neighbor_table` for a level's record."""
    if level.traced:
        shape = table_shape(level, geometry, nempty)
        kernel = geometry.name, geometry.stride[0]
        return _table_op(level.depth, level.keys, level.children, *kernel, nempty, *shape)
    key = "neighbors", geometry, nempty
    return level.derive(key, lambda: _build_table(level, geometry, nempty))


def table_shape(level: LevelRecord, geometry: Geometry, nempty: bool) -> tuple[int, int]:
    """The rows and the taps of a table. Raises a ValueError if there is no such table."""
    if geometry.is_strided and level.depth == 0:
        raise ValueError("stride 2 at depth 0 goes past the root; use a deeper octree")
    rows = level.rows(False) // 8 if geometry.is_strided else level.rows(nempty)
    return rows, geometry.taps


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
    table = level_table(find_record(depth, keys, children), named_geometry(kernel, stride), nempty)
    check_traced_rows(table.shape[0], rows, depth)
    return table.clone()  # A compiler may overwrite what an operator returns.


@_table_op.register_fake
def _(depth: int, keys: Tensor, *rest: Any) -> Tensor:
    return keys.new_empty(rest[-2:], dtype=torch.int32)


def _build_table(level: LevelRecord, geometry: Geometry, nempty: bool) -> Tensor:
    shape = table_shape(level, geometry, nempty)
    nodes, device = level.keys.shape[0], level.keys.device
    children = level.ranks().int().contiguous() if nempty else None
    if geometry.is_partition:
        if children is None:
            return torch.arange(nodes, dtype=torch.int32, device=device).view(-1, 8)
        # Kernels need a 16-byte aligned table, but the user may have assigned any slice to
        # `children`.
        must_copy = children.is_inference() or children.storage_offset() % 4
        return (children.clone() if must_copy else children).view(-1, 8)

    if geometry.fits_3x3x3 and level.suits_kernels():
        from ocnn.octree._triton import fill_table

        limit = _MAX_PADDED_NODES_TO_SEARCH if level.padded else _MAX_NODES_TO_SEARCH
        parent_table = _parent_table(level) if nodes > limit else None
        table = level.children.new_empty(shape)
        if level.padded and nempty:  # No node has the rank of a padding row, so none writes it.
            table.fill_(-1)
        fill_table(table, level.keys, level.children, level.depth, parent_table, geometry, nempty)
        return table
    if geometry.is_strided:
        rows = torch.arange(0, nodes, 8, device=device)
    else:
        rows = nempty_index(level) if nempty else torch.arange(nodes, device=device)
    if geometry.fits_3x3x3 and (parent_table := _parent_table(level)) is not None:
        return table_from_parent(parent_table, rows, sibling_luts(device, geometry), children)
    return table_by_search(level.keys, level.depth, rows, geometry, children)


def _parent_table(level: LevelRecord) -> Tensor | None:
    """The parent level's non-empty 3x3x3 table, or None if it is unlinked or was edited."""
    if level.parent is None or not level.parent.is_unedited():
        return None
    return level_table(level.parent, named_geometry("333"), True)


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
    # `table` is reassigned at each step, so that at most two tensors of its size exist at once.
    table = luts[0].to(index_type).index_select(0, slots).add_((rows >> 3)[:, None], alpha=27)
    table = parent_table.view(-1).index_select(0, table.view(-1)).view(shape)
    # The children of a missing parent, -1, come out as rows -8..-1.
    table = luts[1].index_select(0, slots).add_(table, alpha=8)
    if children is None:
        return table.clamp_(min=-1)
    return pad(children, (8, 0), value=-1).index_select(0, table.add_(8).view(-1)).view(shape)


def table_by_search(
    keys: Tensor, depth: int, rows: Tensor, geometry: Geometry, children: Tensor | None
) -> Tensor:
    """The table of `table_from_parent`, found by looking each neighbour up in the level's keys."""
    *xyz, sample = decode(keys.index_select(0, rows).long(), depth)
    query = sample[:, None] << BATCH_SHIFT
    for coordinate, offsets, shift in zip(xyz, geometry.axis_offsets, (2, 1, 0), strict=True):
        steps = torch.arange(offsets.start, offsets.stop, offsets.step, device=keys.device)
        moved = coordinate[:, None] + steps
        inside = moved.clamp(0, 2**depth - 1)
        # Outside the cube, set all bits. That gives the key -1, which no node has.
        bits = (spread(inside) << shift).masked_fill_(moved != inside, -1)
        query = (query[:, :, None] | bits[:, None, :]).flatten(1)
    table = find_keys(keys, query)
    return (table if children is None else nempty_rows(table, children)).int()


def nempty_rows(rows: Tensor, children: Tensor) -> Tensor:
    """Renumbers rows of a level among its non-empty nodes. Empty nodes and -1 give -1."""
    return pad(children, (1, 0), value=-1).take(rows.long().clamp(min=-1) + 1).to(rows.dtype)


def _offsets(geometry: Geometry) -> Tensor:
    return torch.tensor(list(product(*geometry.axis_offsets)))


def _column(offset: Tensor) -> Tensor:
    return ((offset + 1) * torch.tensor([9, 3, 1])).sum(-1)


def kernel_columns(geometry: Geometry) -> Tensor:
    """Int64 (K,): the columns of the 3x3x3 table that a kernel covers."""
    return _column(_offsets(geometry))


@device_constant
def sibling_luts(geometry: Geometry) -> Tensor:
    """Lookup tables that locate a node's neighbours from its parent's, as int32 (2, 8, taps).

    Both are indexed by the node's index among its siblings and by the tap. The first gives the
    column of the neighbour's parent in the 3x3x3 table of the level above. The second gives the
    neighbour's index among its own siblings.
    """
    cell = _offsets(named_geometry("222"))[:, None] + _offsets(geometry)
    slot = ((cell & 1) * torch.tensor([4, 2, 1])).sum(-1)
    return torch.stack([_column(cell >> 1), slot]).int()
