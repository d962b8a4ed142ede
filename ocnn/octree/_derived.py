"""Data derived from a level of an octree: built on first use, and never stale.

Programs replace `keys[d]` and `children[d]`, or edit them in place, without telling the octree. So
the record of each level remembers which tensors it describes, and is discarded once they differ.
Records refer to tensors only, never to the octree, so that memory is freed without the collector.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ocnn.octree._checks import ShapeError, as_depth
from ocnn.octree._tensors import find_true, making_constants, runs_kernels

if TYPE_CHECKING:
    from ocnn.octree.octree import Octree

T = TypeVar("T")


class LevelRecord:
    """What is known about one version of a level's keys and children.

    Attributes:
        nempty_count: the number of non-empty nodes, if known.
        counted: the level is as the octree wrote it, so the octree's counts are right.
        linked: it was made from the level above, which the octree has not rewritten since.
        entries: the derived data.
    """

    def __init__(
        self, keys: Tensor, children: Tensor, nempty_count: int | None = None, linked: bool = False
    ) -> None:
        self.keys, self.children = keys, children
        self.versions = _version(keys), _version(children)
        self.nempty_count, self.counted = nempty_count, nempty_count is not None
        self.linked = linked
        self.entries: dict[Hashable, Any] = {}


def suits_kernels(record: LevelRecord) -> bool:
    """Whether Triton kernels can read a level. They trust it, so one edited from outside is out."""
    return (
        record.counted
        and runs_kernels(record.keys)
        and record.keys.dtype == torch.int64
        and record.children.dtype == torch.int32
        and record.keys.is_contiguous()
        and record.children.is_contiguous()
    )


def _version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # Inference tensors do not count their edits.
        return -1


def level_record(octree: Octree, depth: int) -> LevelRecord:
    """The current record of a level. Raises a ValueError if the level is not there."""
    record = octree._records.get(depth)
    if (
        record is not None
        and depth < len(octree.keys)
        and record.keys is octree.keys[depth]
        and record.children is octree.children[depth]
        and record.versions == (_version(record.keys), _version(record.children))
    ):
        return record
    if type(depth) is not int:
        return level_record(octree, as_depth(depth))
    if not is_built(octree, depth):
        raise _missing_level(octree, depth)
    record = octree._records[depth] = LevelRecord(octree.keys[depth], octree.children[depth])
    return record


def is_built(octree: Octree, depth: int) -> bool:
    # The lists decide, because programs assign to `depth` and `start_depth` for their own ends.
    return (
        0 <= depth < len(octree.keys)
        and octree.keys[depth] is not None
        and octree.children[depth] is not None
    )


def built_depths(octree: Octree) -> list[int]:
    return [depth for depth in range(len(octree.keys)) if is_built(octree, depth)]


def _missing_level(octree: Octree, depth: int) -> ValueError:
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


def follows_parent(octree: Octree, depth: int) -> bool:
    """Whether rows 8r..8r+7 of a level are known to be the children of non-empty node r above."""
    return (
        level_record(octree, depth).linked
        and is_built(octree, depth - 1)
        and level_record(octree, depth - 1).counted
    )


def derived(octree: Octree, depth: int, key: Hashable, build: Callable[[], T]) -> T:
    """The result of `build()`, kept under `key` until level `depth` changes.

    The result must depend on that level alone, and must not refer to the octree.
    """
    entries = level_record(octree, depth).entries
    try:
        return entries[key]
    except KeyError:
        pass
    with making_constants():
        value = build()
    if not torch.compiler.is_exporting():  # An export computes with stand-ins for tensors.
        entries[key] = value
    return value


def row_count(octree: Octree, depth: int, nempty: bool) -> int:
    """The number of nodes of a level, or of its non-empty nodes."""
    return _row_count(level_record(octree, depth), nempty)


def _row_count(record: LevelRecord, nempty: bool) -> int:
    if not nempty:
        return record.keys.shape[0]
    if record.nempty_count is None:
        record.nempty_count = int((record.children >= 0).sum())
    return record.nempty_count


def check_rows(data: Tensor, octree: Octree, depth: int, nempty: bool) -> None:
    """Raises unless `data` is a (rows, channels) tensor for the level, on the level's device."""
    if not isinstance(data, Tensor):
        raise TypeError(f"data must be a tensor (rows, channels), got {type(data).__name__}")
    record = level_record(octree, depth)
    rows = _row_count(record, nempty)
    if data.dim() != 2 or data.shape[0] != rows:
        raise ShapeError(
            f"expected data of shape ({rows}, channels), one row for each node at depth {depth} "
            f"with nempty={bool(nempty)}, got {tuple(data.shape)}{_row_hint(data, octree, depth)}"
        )
    if data.device != record.keys.device:
        raise ValueError(
            f"data is on device {data.device} but the octree is on {record.keys.device}; "
            f"use octree = octree.to('{data.device}')"
        )


def _row_hint(data: Tensor, octree: Octree, depth: int) -> str:
    if data.dim() == 2:
        for other in sorted(built_depths(octree), key=lambda other: abs(other - depth)):
            for nempty in (False, True):
                if row_count(octree, other, nempty) == data.shape[0]:
                    return f"; that many rows fit depth {other} with nempty={nempty}"
    return ""


def nempty_mask(octree: Octree, depth: int) -> Tensor:
    """Bool (nnum,): which nodes are non-empty."""
    return derived(octree, depth, "nempty_mask", lambda: octree.children[depth] >= 0)


def nempty_index(octree: Octree, depth: int) -> Tensor:
    """Int64 (nnum_nempty,): the rows of the non-empty nodes."""
    return derived(
        octree,
        depth,
        "nempty_index",
        lambda: find_true(nempty_mask(octree, depth), row_count(octree, depth, True)),
    )


def level_keys(octree: Octree, depth: int, nempty: bool) -> Tensor:
    """The keys of a level, or of its non-empty nodes."""
    keys = level_record(octree, depth).keys
    return keys.index_select(0, nempty_index(octree, depth)) if nempty else keys
