"""The buffers that a graph reads tensors and octrees from, each followed by padding."""

from typing import Any

from torch import Tensor

from ocnn._graphs.capacity import Extent
from ocnn._graphs.operands import Levels
from ocnn.octree import Octree
from ocnn.octree._core import PaddedLevels


class Buffer:
    """Holds one tensor after another at one address."""

    def __init__(self, tensor: Tensor, is_padded: bool) -> None:
        self.tensor = tensor.zero_()
        self._rows_in_use = 0 if is_padded else None

    def load(self, source: Any) -> None:
        """Call it without gradients."""
        if self._rows_in_use is None:
            self.tensor.copy_(source)
            return
        rows = source.shape[0]
        self.tensor[:rows].copy_(source)
        if rows < self._rows_in_use:
            self.tensor[rows : self._rows_in_use].zero_()
        self._rows_in_use = rows

    def held(self) -> Tensor:
        """What was loaded last."""
        return self.tensor if self._rows_in_use is None else self.tensor[: self._rows_in_use]

    def stand_in(self, like: Any) -> Any:
        """What a pass on padded rows gets in the place of an input."""
        return self.tensor.detach().requires_grad_(like.requires_grad)

    def memory(self) -> list[Tensor]:
        return [self.tensor]


class OctreeBuffer:
    """Only the levels are copied. The graph builds their tables."""

    def __init__(self, like: Octree, levels: Levels, capacities: list[int]) -> None:
        own = capacities[levels.first_slot :][: len(levels.depths) + 1]
        device = like.keys[like.depth].device
        self._levels = PaddedLevels(levels.depths, own, like.batch_size, device)
        self.load = self._levels.load

    def stand_in(self, like: Octree) -> Octree:
        records, octree = self._levels.records(), object.__new__(_PaddedOctree)
        levels = [records.get(depth) for depth in range(len(like.keys))]
        settings = ("depth", "full_depth", "start_depth", "batch_size", "device")
        vars(octree).update(
            {name: getattr(like, name) for name in settings},
            keys=[level and level.keys for level in levels],
            children=[level and level.children for level in levels],
            _records=records,
            _neighs=[None] * len(levels),
            _pending_neighs=set(),
        )
        return octree

    def memory(self) -> list[Tensor]:
        return [self._levels.keys[0], self._levels.children[0]]


class _PaddedOctree(Octree):
    """It has levels, and none of the counts and signals that change from call to call."""


def buffer_for(like: Any, extents: Any, capacities: list[int]) -> Buffer | OctreeBuffer:
    """For a tensor or an octree, with its entry of `Operands.loaded`."""
    if isinstance(extents, Levels):
        return OctreeBuffer(like, extents, capacities)
    is_padded = isinstance(extents, Extent)
    shape = (extents.rows(capacities), *like.shape[1:]) if is_padded else like.shape
    return Buffer(like.new_empty(shape), is_padded)
