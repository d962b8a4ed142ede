"""Joining the octrees of single samples into the levels of one batch."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._support import upload
from ocnn.octree._cells import BATCH_SHIFT, LevelData, as_batch_size, check_level_size
from ocnn.octree._levels.store import (
    LevelStore,
    built_depths,
    follows_parent,
    level_record,
    row_count,
)
from ocnn.octree._levels.writing import SIGNALS
from ocnn.octree.points import _concatenate


def check_mergeable(octrees: Sequence[LevelStore]) -> None:
    as_batch_size(len(octrees))
    expected = _settings(octrees[0])
    for i, octree in enumerate(octrees):
        if octree.batch_size != 1:
            raise ValueError(
                f"octree {i} is already a batch (batch_size={octree.batch_size}); "
                "only octrees of one sample can be merged"
            )
        for name, value in _settings(octree).items():
            if value != expected[name]:
                raise ValueError(
                    f"octrees to merge must agree in {name}, but octree 0 has {expected[name]} "
                    f"and octree {i} has {value}"
                )


def _settings(octree: LevelStore) -> dict[str, object]:
    built = built_depths(octree)
    if not built:
        raise ValueError("an octree to merge is not built yet; call build_octree on it first")
    return {
        "depth": octree.depth,
        "full_depth": octree.full_depth,
        "start_depth": octree.start_depth,
        "device": octree.keys[built[0]].device,
        "built depths": built,
    }


def merged_level(octrees: Sequence[LevelStore], depth: int) -> LevelData:
    records = [level_record(octree, depth) for octree in octrees]
    nodes = [record.keys.shape[0] for record in records]
    nempty_nodes = [row_count(octree, depth, True) for octree in octrees]
    check_level_size(sum(nodes))
    keys = torch.cat([record.keys for record in records])
    children = torch.cat([record.ranks() for record in records]).int()

    first_ranks = [0, *accumulate(nempty_nodes[:-1])]
    sizes, offsets = upload([nodes, first_ranks], torch.int32, keys.device)
    sample = torch.repeat_interleave(sizes, output_size=len(keys))
    keys.add_(sample.long(), alpha=1 << BATCH_SHIFT)
    children.add_(offsets.index_select(0, sample).mul_(children >= 0))
    linked = all(follows_parent(octree, depth) for octree in octrees)
    return LevelData(keys, children, nodes, nempty_nodes, linked)


def merged_signals(octrees: Sequence[LevelStore], depth: int) -> dict[str, Tensor | None]:
    rows = [row_count(octree, depth, True) for octree in octrees]
    return {
        name: _concatenate(name, [getattr(octree, name)[depth] for octree in octrees], rows)
        for name in SIGNALS
    }


def merged_point_lookups(
    octrees: Sequence[LevelStore],
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """`leaf_of_point` and `query_points` of the batch, if all of its samples have them."""
    leaves, queries = [], []
    start: Tensor | int = 0
    for index, octree in enumerate(octrees):
        if octree.leaf_of_point is None or octree.query_points is None:
            return None, None
        leaves.append(octree.leaf_of_point + start)
        queries.append(pad(octree.query_points[:, :3], (0, 1), value=index))
        # The node count at `octree.depth` would be wrong if the octree has grown deeper since it
        # was built from its points.
        if len(leaves[-1]):
            start = leaves[-1].max() + 1
    return torch.cat(leaves), torch.cat(queries)
