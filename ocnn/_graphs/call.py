"""The arguments of one call: their counts of rows, and all else that a graph would depend on."""

import itertools
import numbers
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ocnn._backends import launch_settings
from ocnn._graphs.capacity import Extent
from ocnn._graphs.refusal import NotGraphable
from ocnn.octree import Octree
from ocnn.octree._cells import MAX_BATCH_SIZE
from ocnn.octree._core import built_depths, level_record

# A tensor of up to this many rows that fits neither a level nor the query points, such as a table
# of class embeddings, is taken to keep its shape from call to call.
_MAX_FIXED_ROWS = 512


class Call:
    """A model's arguments, which must be one octree, tensors, and plain values.

    Attributes:
        leaves: The arguments, out of their tuples, lists and dicts.
        counts: The nodes of the first level, the non-empty nodes of each level, and then each
            other number of rows among the tensors, such as that of the query points.
        extents: For each leaf that is to be padded, by its position, what its rows count.
        kind: Equal for calls that differ only in their counts and in the values of their tensors.
    """

    def __init__(self, leaves: list[Any], structure: Any) -> None:
        self.leaves, self.structure = leaves, structure
        self.octree = octree = _only_octree(leaves)
        self.depths, self.counts = _count_levels(octree)
        self.device: torch.device = octree.keys[self.depths[0]].device
        self.tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        self.with_grad = torch.is_grad_enabled()
        device_type = self.device.type
        is_autocast = torch.is_autocast_enabled(device_type)
        self.autocast = torch.get_autocast_dtype(device_type) if is_autocast else None

        self._extents_by_rows = self._level_extents()
        self.extents: dict[int, Extent] = {}
        # Query points come first, so that other tensors with as many rows are padded like them.
        for position in sorted(self.tensors, key=lambda i: self.tensors[i].shape[1:] != (4,)):
            if extent := self._extent(self.tensors[position]):
                self.extents[position] = extent
        points = octree.query_points
        self.points_extent = None if points is None else self._extent_of_rows(points.shape[0])
        self.kind = self._kind()

    @classmethod
    def of(cls, args: tuple, kwargs: dict[str, Any]) -> "Call | None":
        """None if nothing in it is on a device that has graphs."""
        leaves, structure = tree_flatten((args, kwargs))
        devices = (leaf.device for leaf in leaves if isinstance(leaf, Tensor | Octree))
        return cls(leaves, structure) if any(map(has_graphs, devices)) else None

    @property
    def is_degenerate(self) -> bool:
        """Whether it has so few rows that they could be taken for samples."""
        return min(self.counts) == 0 or self.counts[len(self.depths)] <= self.octree.batch_size

    def _level_extents(self) -> dict[int, Extent]:
        """By number of rows. Where levels have as many, the depth that was passed goes first."""
        named = [leaf for leaf in self.leaves if isinstance(leaf, int) and leaf in self.depths]
        extents = {}
        for depth in (*self.depths, *named):
            above = depth - self.depths.start
            for extent in Extent(above, 8 if above else 1), Extent(above + 1):
                extents[extent.rows(self.counts)] = extent
        return extents

    def _extent(self, tensor: Tensor) -> Extent | None:
        if tensor.dim() == 0 or (rows := tensor.shape[0]) == self.octree.batch_size:
            return None
        varies = rows in self._extents_by_rows or rows > _MAX_FIXED_ROWS or tensor.shape[1:] == (4,)
        return self._extent_of_rows(rows) if varies else None

    def _extent_of_rows(self, rows: int) -> Extent:
        if rows not in self._extents_by_rows:
            self._extents_by_rows[rows] = Extent(len(self.counts))
            self.counts.append(rows)
        return self._extents_by_rows[rows]

    def _kind(self) -> Hashable:
        octree = self.octree
        signals = octree.points, octree.normals, octree.features
        leaf_signals = (signal[octree.depth] for signal in signals)
        return (
            self.structure,
            *(self._leaf_kind(position, leaf) for position, leaf in enumerate(self.leaves)),
            (self.device, self.depths, octree.depth, octree.full_depth, octree.batch_size),
            *(s if s is None else (s.dtype, s.shape[1:], s.requires_grad) for s in leaf_signals),
            (self.points_extent, self.with_grad, self.autocast),
            launch_settings(),
        )

    def _leaf_kind(self, position: int, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            is_plain = type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
            if leaf.device != self.device or not is_plain:
                raise NotGraphable(f"an argument is not a plain, dense tensor on {self.device}")
            extent = self.extents.get(position)
            shape = leaf.shape if extent is None else leaf.shape[1:]
            return extent, shape, leaf.dtype, leaf.requires_grad
        if leaf is self.octree:
            return Octree
        if not is_constant(leaf):
            raise NotGraphable(f"an argument is a {type(leaf).__name__}")
        return type(leaf), leaf


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def is_constant(value: Any) -> bool:
    """Whether a value cannot change, so that a graph may be captured for it."""
    return value is None or isinstance(value, numbers.Number | str | torch.dtype)


def _only_octree(leaves: list[Any]) -> Octree:
    octrees = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Octree)}
    if len(octrees) != 1:
        raise NotGraphable(f"its arguments hold {len(octrees)} octrees, and a graph takes one")
    (octree,) = octrees.values()
    if type(octree) is not Octree:
        raise NotGraphable(f"its octree is a {type(octree).__name__}, and not a plain Octree")
    if octree.batch_size >= MAX_BATCH_SIZE:
        raise NotGraphable("its batch leaves no sample index for the padding")
    return octree


def _count_levels(octree: Octree) -> tuple[range, list[int]]:
    built = built_depths(octree)
    records = [level_record(octree, depth) for depth in built]
    are_linked = all(level.parent is above for above, level in itertools.pairwise(records))
    if octree.depth not in built or not are_linked or not all(level.counted for level in records):
        raise NotGraphable("a level of its octree was edited, or has not been grown yet")
    counts = [records[0].rows(False), *(level.rows(True) for level in records)]
    return range(built[0], built[-1] + 1), counts
