"""What an octree stores, and the data derived from its levels.

Derived data is built on first use. It is dropped when a level's tensors are replaced or edited
through PyTorch. An edit through `.data` or NumPy cannot be seen, and needs `reset=True`.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ocnn._support import ShapeError, find_true, find_true_by_rank
from ocnn.octree._cells import Box, as_depth
from ocnn.octree._levels.record import (
    LOOKUP_TAGS,
    LevelRecord,
    TracedRecord,
    check_traced_rows,
    find_record,
)

T = TypeVar("T")


class LevelStore:
    """The attributes of `Octree`, which documents them. This package works on these alone.

    Users' subclasses copy another octree's `__dict__`, and then share its containers. So all state
    lives in `__dict__`, and splitting and growing write into the containers in place.
    """

    depth: int
    full_depth: int
    start_depth: int
    batch_size: int
    device: torch.device
    keys: list[Any]
    children: list[Any]
    points: list[Any]
    normals: list[Any]
    features: list[Any]
    nnum: Tensor
    nnum_nempty: Tensor
    batch_nnum: Tensor
    batch_nnum_nempty: Tensor
    leaf_of_point: Tensor | None = None
    query_points: Tensor | None = None
    _records: dict[int, LevelRecord]
    _neighs: list[Any]
    _pending_neighs: set[int]
    _boxes: list[Box] | None  # One for each sample; None if all are [-1, 1]³.


def level_record(octree: LevelStore, depth: int) -> LevelRecord:
    """The current record of a level. Raises a ValueError if the level is not there."""
    if torch.compiler.is_compiling():  # Not `current_mode`, which is too slow to ask here.
        return _traced_record(octree, operator.index(depth))
    if type(depth) is not int:
        depth = as_depth(depth)
    try:
        record = octree._records.get(depth)
    except AttributeError:
        raise TypeError(
            f"expected an Octree, got {type(octree).__name__}; layers take (data, octree, depth), "
            "and merge_octrees makes one octree of a list"
        ) from None
    if (
        record is not None
        and depth < len(octree.keys)
        and record.keys is octree.keys[depth]
        and record.children is octree.children[depth]
        and record.is_unedited()
    ):
        return record
    if not is_built(octree, depth):
        raise _missing_level(octree, depth)
    record = octree._records[depth] = LevelRecord(depth, octree.keys[depth], octree.children[depth])
    return record


def _traced_record(octree: LevelStore, depth: int) -> LevelRecord:
    if not is_built(octree, depth):
        raise _missing_level(octree, depth)
    record, children = octree._records.get(depth), octree.children[depth]
    if record is None or record.children is not children:
        return TracedRecord(depth, octree.keys[depth], children, None, False)
    if record.symbolic:
        return record
    return TracedRecord(depth, octree.keys[depth], children, record.nempty_count, record.counted)


def is_built(octree: LevelStore, depth: int) -> bool:
    # The lists decide, because programs assign to `depth` and `start_depth` for their own ends.
    return (
        0 <= depth < len(octree.keys)
        and octree.keys[depth] is not None
        and octree.children[depth] is not None
    )


def built_depths(octree: LevelStore) -> list[int]:
    return [depth for depth in range(len(octree.keys)) if is_built(octree, depth)]


def _missing_level(octree: LevelStore, depth: int) -> ValueError:
    built = built_depths(octree)
    if not built:
        remedy = "it is not built yet; call build_octree first, or start from init_octree"
    elif depth < 0:
        remedy = "the network downsamples past the root; use a deeper octree or fewer stages"
    elif depth < built[0]:
        remedy = f"its levels start at depth {built[0]}; build it with a lower start_depth"
    else:
        remedy = f"the built depths are {built}; build a deeper one, or call octree_grow"
    return ValueError(f"the octree has no level at depth {depth}: {remedy}")


def follows_parent(octree: LevelStore, depth: int) -> bool:
    """Whether rows 8r..8r+7 of a level are known to be the children of non-empty node r above."""
    parent = level_record(octree, depth).parent
    return is_built(octree, depth - 1) and parent is level_record(octree, depth - 1)


def derived(octree: LevelStore, depth: int, key: Hashable, build: Callable[[], T]) -> T:
    """The result of `build()`, kept under `key` until level `depth` changes.

    The result must depend on that level alone, and must not refer to the octree. `build` must read
    no tensor that its caller has computed, since in a graph it runs ahead of its caller.
    """
    return level_record(octree, depth).derive(key, build)


def row_count(octree: LevelStore, depth: int, nempty: bool) -> int:
    """The number of nodes of a level, or of its non-empty nodes."""
    return level_record(octree, depth).rows(nempty)


def check_rows(data: Tensor, octree: LevelStore, depth: int, nempty: bool) -> None:
    """Raises unless `data` is a (rows, channels) tensor for the level, on the level's device."""
    if not isinstance(data, Tensor):
        raise TypeError(f"data must be a tensor (rows, channels), got {type(data).__name__}")
    record = level_record(octree, depth)
    rows = record.rows(nempty)
    if data.dim() != 2 or data.shape[0] != rows:
        # `torch.compile` may break its graph in this call, and cannot do so within an f-string.
        hint = _row_hint(data, octree, depth)
        raise ShapeError(
            f"expected data of shape ({rows}, channels), one row for each node at depth {depth} "
            f"with nempty={bool(nempty)}, got {tuple(data.shape)}{hint}"
        )
    if data.device != record.keys.device:
        raise ValueError(
            f"data is on device {data.device} but the octree is on {record.keys.device}; "
            f"use octree = octree.to('{data.device}')"
        )


def _row_hint(data: Tensor, octree: LevelStore, depth: int) -> str:
    if data.dim() == 2:
        for other in sorted(built_depths(octree), key=lambda other: abs(other - depth)):
            for nempty in (False, True):
                if row_count(octree, other, nempty) == data.shape[0]:
                    return f"; that many rows fit depth {other} with nempty={nempty}"
    return ""


def nempty_mask(level: LevelRecord) -> Tensor:
    """Bool (nnum,): which nodes are non-empty."""
    return level.derive("nempty_mask", lambda: level.children >= 0)


def nempty_index(level: LevelRecord) -> Tensor:
    """Int64 (nnum_nempty,): the rows of the non-empty nodes."""
    if level.traced:
        return _nempty_index_op(level.depth, level.keys, level.children, level.rows(True))
    return level.derive("nempty_index", lambda: _find_nempty(level))


def _find_nempty(level: LevelRecord) -> Tensor:
    mask, rows = nempty_mask(level), level.rows(True)
    if level.padded:  # Rows of padding stand for the last node, which is padding too.
        return find_true_by_rank(mask, rows).clamp_(max=len(mask) - 1)
    return find_true(mask, rows)


@torch.library.custom_op("ocnn::nempty_index", mutates_args=(), tags=LOOKUP_TAGS)
def _nempty_index_op(depth: int, keys: Tensor, children: Tensor, rows: int) -> Tensor:
    index = nempty_index(find_record(depth, keys, children))
    check_traced_rows(index.shape[0], rows, depth)
    return index.clone()  # A compiler may overwrite what an operator returns.


@_nempty_index_op.register_fake
def _(depth: int, keys: Tensor, children: Tensor, rows: int) -> Tensor:
    return keys.new_empty(rows, dtype=torch.int64)


def level_keys(octree: LevelStore, depth: int, nempty: bool) -> Tensor:
    """The keys of a level, or of its non-empty nodes."""
    level = level_record(octree, depth)
    return level.keys.index_select(0, nempty_index(level)) if nempty else level.keys
