"""Writing levels. Every change to an octree's structure goes through this module."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocnn.octree._checks import ShapeError, as_tensor, check_full_level, check_level_size
from ocnn.octree._derived import follows_parent, is_built, level_keys, level_record
from ocnn.octree._keys import BATCH_SHIFT, child_keys, full_keys
from ocnn.octree._records import LevelRecord
from ocnn.utils import cumsum

if TYPE_CHECKING:
    from ocnn.octree.octree import Octree

SIGNALS = ("points", "normals", "features")
TENSOR_LISTS = ("keys", "children", *SIGNALS)
COUNTS = ("nnum", "nnum_nempty", "batch_nnum", "batch_nnum_nempty")


class Level(NamedTuple):
    """A level ready to be stored. The counts have one entry for each sample.

    It is `linked` if its rows 8r to 8r + 7 are the children of non-empty node r of the level above.
    """

    keys: Tensor
    children: Tensor
    nodes: list[int]
    nempty_nodes: list[int]
    linked: bool


def replace_levels(octree: Octree, levels: dict[int, Level]) -> None:
    """Gives `octree` new containers with these levels. One that shares the old ones keeps them."""
    size = octree.depth + 1
    for name in (*TENSOR_LISTS, "_neighs"):
        setattr(octree, name, [None] * size)
    # In numpy, because writing them into tensors would take as long as the rest of a GPU build.
    nodes, nempty_nodes = (np.zeros((size, octree.batch_size), np.int64) for _ in range(2))
    octree._records = {}
    for depth, level in sorted(levels.items()):
        nodes[depth], nempty_nodes[depth] = level.nodes, level.nempty_nodes
        _store_tensors(octree, depth, level)
        octree.device = level.keys.device
    counts = nodes.sum(1), nempty_nodes.sum(1), nodes, nempty_nodes
    for name, array in zip(COUNTS, counts, strict=True):
        setattr(octree, name, torch.from_numpy(array))
    octree._pending_neighs = set()
    octree._boxes = octree.leaf_of_point = octree.query_points = None


def append_level(octree: Octree) -> None:
    """Makes room for one more level, in place."""
    for name in (*TENSOR_LISTS, "_neighs"):
        getattr(octree, name).append(None)
    for name in COUNTS:
        counts = getattr(octree, name)
        counts.data = torch.cat([counts, torch.zeros_like(counts[:1])])


def store_level(octree: Octree, depth: int, level: Level) -> None:
    """Writes a level in place, and drops what was derived from the one it replaces."""
    if level.keys is not octree.keys[depth]:
        octree._neighs[depth] = None
        octree._pending_neighs.discard(depth)
    _store_tensors(octree, depth, level)
    for total, by_sample, counts in (
        (octree.nnum, octree.batch_nnum, level.nodes),
        (octree.nnum_nempty, octree.batch_nnum_nempty, level.nempty_nodes),
    ):
        if by_sample.shape[1] != len(counts):  # `batch_size` was assigned after construction.
            by_sample.data = by_sample.new_zeros(len(total), len(counts))
        total[depth] = sum(counts)
        by_sample[depth] = by_sample.new_tensor(counts)
    unlink_below(octree, depth)


def unlink_below(octree: Octree, depth: int) -> None:
    """Notes that level `depth + 1` no longer follows from level `depth`."""
    if depth + 1 in octree._records:
        octree._records[depth + 1].parent = None


def _store_tensors(octree: Octree, depth: int, level: Level) -> None:
    octree.keys[depth], octree.children[depth] = level.keys, level.children
    count = sum(level.nempty_nodes)
    parent = octree._records.get(depth - 1) if level.linked else None
    octree._records[depth] = LevelRecord(depth, level.keys, level.children, count, parent)


def read_level(octree: Octree, depth: int) -> Level:
    """A stored level. One that was edited from outside is counted anew."""
    record = level_record(octree, depth)
    if record.counted and octree.batch_nnum.shape[1] == octree.batch_size:
        counts = [octree.batch_nnum[depth].tolist(), octree.batch_nnum_nempty[depth].tolist()]
    else:
        ranks = cumsum(record.children >= 0, 0, exclusive=True)
        counts = _count_by_sample(record.keys, ranks, octree.batch_size).tolist()
    return Level(record.keys, record.children, counts[0], counts[1], follows_parent(octree, depth))


def _count_by_sample(keys: Tensor, ranks: Tensor, batch_size: int) -> Tensor:
    """(2, B): each sample's nodes and non-empty nodes, given the running count of the latter."""
    samples = torch.arange(batch_size + 1, device=keys.device)
    bounds = torch.searchsorted(keys >> BATCH_SHIFT, samples)
    return torch.stack([bounds, ranks.take(bounds)]).diff()


def _all_nempty(keys: Tensor, counts: list[int], linked: bool) -> Level:
    children = torch.arange(keys.shape[0], dtype=torch.int32, device=keys.device)
    return Level(keys, children, counts, counts, linked)


def full_level(depth: int, batch_size: int, device: torch.device, linked: bool = True) -> Level:
    """Every cell of a level, all non-empty."""
    check_full_level(depth, batch_size)
    return _all_nempty(full_keys(depth, batch_size, device), [8**depth] * batch_size, linked)


def is_full(octree: Octree, depth: int) -> bool:
    """Whether every cell of a level is there and non-empty."""
    return is_built(octree, depth) and (
        read_level(octree, depth).nempty_nodes == [8**depth] * octree.batch_size
    )


def grown_level(octree: Octree, depth: int) -> Level:
    """Eight non-empty children for each non-empty node of level `depth - 1`."""
    counts = [8 * count for count in read_level(octree, depth - 1).nempty_nodes]
    check_level_size(sum(counts))
    return _all_nempty(child_keys(level_keys(octree, depth - 1, True)), counts, True)


def split_level(octree: Octree, depth: int, split: Tensor) -> Level:
    """Level `depth` with the nodes that `split` marks with 1 as its non-empty ones."""
    keys = level_record(octree, depth).keys
    split = as_tensor(split, "split").to(keys.device)
    if split.shape not in (keys.shape, (*keys.shape, 1)):
        raise ShapeError(
            f"split must have shape ({len(keys)},), a 0 or 1 for every node at depth {depth}, "
            f"empty ones included (nempty=False), got {tuple(split.shape)}"
        )
    split = split.flatten()
    chosen = split != 0
    invalid = (chosen != split).sum()
    # A decoder that predicts no node at all still needs rows to run its next level on.
    chosen[:1] |= ~chosen.any()
    ranks = cumsum(chosen, 0, exclusive=True)
    counts = _count_by_sample(keys, ranks, octree.batch_size)
    *numbers, invalid_count = torch.cat([counts.flatten(), invalid[None]]).tolist()
    if invalid_count:
        raise ValueError(
            f"split must hold only 0 and 1, but {invalid_count} values are neither; "
            "take an argmax or apply a threshold first"
        )
    children = torch.where(chosen, ranks[:-1], -1).int()
    nodes, nempty_nodes = numbers[: octree.batch_size], numbers[octree.batch_size :]
    return Level(keys, children, nodes, nempty_nodes, follows_parent(octree, depth))
