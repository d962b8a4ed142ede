"""Buffers of fixed size that hold the levels of one octree after another, for CUDA graphs.

Each level is followed by padding nodes, up to eight for each row that the level above has room for.
They are empty, and belong to one more sample than the batch has. So their keys sort last, and no
true node has one as a neighbour, a parent or a child.

Features with `nempty=True` have padding rows too, which no node has as its rank.
"""

import torch

from ocnn._runtime import TensorCache, private
from ocnn.octree._cells import BATCH_SHIFT
from ocnn.octree._levels.record import LevelRecord
from ocnn.octree._levels.store import LevelStore


class PaddedLevels:
    """Room for the levels of some consecutive depths.

    Args:
        capacities: The nodes of the first level, and then the non-empty nodes of each level. Each
            must exceed the count that it is for, so that every level ends in padding.
    """

    def __init__(
        self, depths: range, capacities: list[int], batch_size: int, device: torch.device
    ) -> None:
        self._depths, self._padding_key = depths, batch_size << BATCH_SHIFT
        first_nodes, *self._nempty = capacities
        sizes = [first_nodes, *(8 * rows for rows in self._nempty[:-1])]
        self._all_keys = torch.empty(sum(sizes), dtype=torch.int64, device=device)
        self._all_children = torch.empty_like(self._all_keys, dtype=torch.int32)
        # The first level comes last, since its size alone would put the others out of alignment.
        self._sizes = sizes[::-1]
        self.keys = self._all_keys.split(self._sizes)[::-1]
        self.children = self._all_children.split(self._sizes)[::-1]

    def load(self, octree: LevelStore) -> None:
        """Copies in the levels of an octree that fits, with four launches."""
        self._all_keys.fill_(self._padding_key)
        self._all_children.fill_(-1)
        span = slice(self._depths.start, self._depths.stop)
        keys, children = octree.keys[span][::-1], octree.children[span][::-1]
        # The nodes and the padding of each level in turn. One split is faster than many slices.
        sizes = []
        for level, room in zip(keys, self._sizes, strict=True):
            sizes += [level.shape[0], room - level.shape[0]]
        private.foreach_copy_(self._all_keys.split_with_sizes(sizes)[::2], keys)
        private.foreach_copy_(self._all_children.split_with_sizes(sizes)[::2], children)

    def records(self) -> dict[int, LevelRecord]:
        """New records by depth, from which nothing has been derived yet."""
        records: dict[int, LevelRecord] = {}
        levels = zip(self._depths, self.keys, self.children, self._nempty, strict=True)
        for depth, keys, children, rows in levels:
            level = LevelRecord(depth, keys, children, rows, records.get(depth - 1))
            level.padded, level.cache = True, TensorCache(keys.device, leads=True)
            records[depth] = level
        return records
