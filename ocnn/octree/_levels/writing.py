"""Writing levels. Every change to an octree's structure goes through this module."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._support import ShapeError, as_tensor
from ocnn.octree._cells import (
    BATCH_SHIFT,
    LevelData,
    check_full_level,
    check_level_size,
    child_keys,
    full_keys,
)
from ocnn.octree._levels.record import LevelRecord
from ocnn.octree._levels.store import LevelStore, follows_parent, is_built, level_keys, level_record

SIGNALS = ("points", "normals", "features")
TENSOR_LISTS = ("keys", "children", *SIGNALS)
COUNTS = ("nnum", "nnum_nempty", "batch_nnum", "batch_nnum_nempty")


def replace_levels(octree: LevelStore, levels: dict[int, LevelData]) -> None:
    """Replaces all levels, in new containers. An octree that shared the old ones keeps them."""
    size = octree.depth + 1
    for name in (*TENSOR_LISTS, "_neighs"):
        setattr(octree, name, [None] * size)
    # Collect the counts in NumPy. Writing them into tensors one by one would take as long as the
    # rest of a build on a GPU.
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


def use_records(octree: LevelStore, records: dict[int, LevelRecord]) -> None:
    """Gives a new octree every level from the root on. Its counts and signals are left unset."""
    octree._records = records
    octree.keys = [record.keys for record in records.values()]
    octree.children = [record.children for record in records.values()]
    octree._neighs, octree._pending_neighs = [None] * len(records), set()


def append_level(octree: LevelStore) -> None:
    """Makes room for one more level, in place."""
    for name in (*TENSOR_LISTS, "_neighs"):
        getattr(octree, name).append(None)
    for name in COUNTS:
        counts = getattr(octree, name)
        counts.data = torch.cat([counts, torch.zeros_like(counts[:1])])


def store_level(octree: LevelStore, depth: int, level: LevelData) -> None:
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


def unlink_below(octree: LevelStore, depth: int) -> None:
    """Records that level `depth + 1` may no longer be the children of level `depth`."""
    if depth + 1 in octree._records:
        octree._records[depth + 1].parent = None


def _store_tensors(octree: LevelStore, depth: int, level: LevelData) -> None:
    octree.keys[depth], octree.children[depth] = level.keys, level.children
    count = sum(level.nempty_nodes)
    parent = octree._records.get(depth - 1) if level.linked else None
    octree._records[depth] = LevelRecord(depth, level.keys, level.children, count, parent)


def read_level(octree: LevelStore, depth: int) -> LevelData:
    """Returns a stored level. Its nodes are counted again if the user has edited it."""
    record = level_record(octree, depth)
    if record.counted and octree.batch_nnum.shape[1] == octree.batch_size:
        counts = [octree.batch_nnum[depth].tolist(), octree.batch_nnum_nempty[depth].tolist()]
    else:
        ranks = _count_before(record.children >= 0)
        counts = _count_by_sample(record.keys, ranks, octree.batch_size).tolist()
    return LevelData(
        record.keys, record.children, counts[0], counts[1], follows_parent(octree, depth)
    )


def _count_before(mask: Tensor) -> Tensor:
    """The exclusive cumulative sum (n + 1,) of `mask` (n,), whose last entry is the total."""
    return pad(mask.cumsum(0), (1, 0))


def _count_by_sample(keys: Tensor, ranks: Tensor, batch_size: int) -> Tensor:
    """Counts each sample's nodes and non-empty nodes, as (2, batch_size).

    `ranks` is `_count_before` of the mask of non-empty nodes.
    """
    samples = torch.arange(batch_size + 1, device=keys.device)
    bounds = torch.searchsorted(keys >> BATCH_SHIFT, samples)
    return torch.stack([bounds, ranks.take(bounds)]).diff()


def _all_nempty(keys: Tensor, counts: list[int], linked: bool) -> LevelData:
    children = torch.arange(keys.shape[0], dtype=torch.int32, device=keys.device)
    return LevelData(keys, children, counts, counts, linked)


def full_level(depth: int, batch_size: int, device: torch.device, linked: bool = True) -> LevelData:
    """Every cell of a level, all non-empty."""
    check_full_level(depth, batch_size)
    return _all_nempty(full_keys(depth, batch_size, device), [8**depth] * batch_size, linked)


def is_full(octree: LevelStore, depth: int) -> bool:
    """Whether every cell of a level is there and non-empty."""
    return is_built(octree, depth) and (
        read_level(octree, depth).nempty_nodes == [8**depth] * octree.batch_size
    )


def grown_level(octree: LevelStore, depth: int) -> LevelData:
    """Eight non-empty children for each non-empty node of level `depth - 1`."""
    counts = [8 * count for count in read_level(octree, depth - 1).nempty_nodes]
    check_level_size(sum(counts))
    return _all_nempty(child_keys(level_keys(octree, depth - 1, True)), counts, True)


def split_level(octree: LevelStore, depth: int, split: Tensor) -> LevelData:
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
    # Keep node 0 if no node is chosen, so that a decoder's next level still has rows.
    chosen[:1] |= ~chosen.any()
    ranks = _count_before(chosen)
    counts = _count_by_sample(keys, ranks, octree.batch_size)
    *numbers, invalid_count = torch.cat([counts.flatten(), invalid[None]]).tolist()
    if invalid_count:
        raise ValueError(
            f"split must hold only 0 and 1, but {invalid_count} values are neither; "
            "take an argmax or apply a threshold first"
        )
    children = torch.where(chosen, ranks[:-1], -1).int()
    nodes, nempty_nodes = numbers[: octree.batch_size], numbers[octree.batch_size :]
    return LevelData(keys, children, nodes, nempty_nodes, follows_parent(octree, depth))
