"""A segment's inputs, and the keys by which its calls are recognised.

Two calls have equal keys if they differ only in the values of their tensors and in the counts of
their rows. Every step of every call comes here, so the common types have short ways.
"""

import itertools
import numbers
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ocnn._backends import ConvOptions
from ocnn._fusion import ChainOperands, Norm, StageOperands
from ocnn._graphs.functions import TorchOp, elementwise
from ocnn._graphs.pending import Pending
from ocnn._graphs.steps import Counter, Extent, Input, Value, leaves
from ocnn._ops import MappedConv
from ocnn._runtime import Level, NotDeferrable, Op, Rows
from ocnn._voxels import Reach, VoxelMap, VoxelSet
from ocnn.octree import Octree
from ocnn.octree._cells import MAX_BATCH_SIZE
from ocnn.octree._levels import LevelMap, built_depths, level_record

# A batch norm refuses a single row, and a single row broadcasts. The next batch may have more.
TOO_FEW_ROWS = "a level has fewer than two rows"


class Levels(NamedTuple):
    """An octree's counts: the nodes of its first level, and then each level's non-empty nodes."""

    first_slot: int
    depths: range

    def extent(self, depth: int, nempty: bool) -> Extent:
        slot = self.first_slot + self.depths.index(depth)
        return Extent(slot + 1) if nempty else Extent(slot, 8 if slot > self.first_slot else 1)


class Voxels(NamedTuple):
    """A voxel set: one that is loaded, or one that a graph derives from its parent.

    Attributes:
        root: The index of the loaded set that it stems from, which may be itself.
    """

    extent: Extent
    root: int
    parent: int = -1
    reach: Reach | None = None


class Operands:
    """Parameters and running statistics are read where they lie. Other inputs are *loaded*.

    Attributes:
        inputs: Each tensor, voxel set and octree, at the index of its `Input`.
        loaded: For each input that a graph copies into a buffer, by index: the extent of a tensor,
            the `Levels` of an octree, or the `Voxels` of a set.
        derived: The sets that were made in this segment, by their parent's index and their reach.
        counts: The true number of rows, for each slot of an `Extent`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inputs: list[Any] = []
        self.loaded: dict[int, Any] = {}
        self.counts: list[int] = []
        self.derived: dict[tuple, VoxelSet] = {}
        self._index_of: dict[int, int] = {}
        self._slot_of: dict[int, int] = {}
        self._octrees: list[Octree] = []  # An id is only unique while its object lives.
        # Results that were computed at once, by id.
        self._tracked: dict[int, tuple[weakref.ref, Value]] = {}
        self._call: tuple[Op, tuple, dict[str, Any]]
        self._new_structures: list[Hashable] = []

    def key_of_call(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> Hashable:
        """Also adds the call's new inputs."""
        self._call, key = (op, args, kwargs), self._key
        try:
            found = op, *map(key, args), *kwargs, *map(key, kwargs.values()), *self._new_structures
        finally:
            del self._call  # It would keep placeholders alive.
        self._new_structures.clear()
        return found

    def keys_of_plain(self, args: tuple) -> tuple | None:
        """Those of whole numbers and of octrees that are inputs already, or None."""
        keys = []
        for one in args:
            index = self._index_of.get(id(one)) if type(one) is Octree else None
            if index is not None and _has_same_levels(one, self.inputs[index]):
                keys.append(Input(index))
            elif type(one) is int:
                keys.append(one)  # type: ignore[arg-type]
            else:
                return None
        return tuple(keys)

    def voxel_set(self, voxels: VoxelSet) -> int:
        """Its index."""
        if (index := self._index_of.get(id(voxels))) is None:
            if len(voxels) < 2:
                raise NotDeferrable(TOO_FEW_ROWS)
            index, extent = len(self.inputs), self.extent(len(voxels))
            self._add(voxels, voxels, Voxels(extent, index))  # type: ignore[arg-type]
            self._new_structures.append((extent, voxels.stride, voxels.is_sorted))
        return index

    def key_of_reach(self, voxels: VoxelSet, reach: Reach) -> tuple:
        found = self.voxel_set(voxels), reach, *self._new_structures
        self._new_structures.clear()
        return found

    def add_derived(self, voxels: VoxelSet, parent: int, reach: Reach) -> None:
        self._slot_of[len(voxels)] = slot = len(self.counts)
        self.counts.append(len(voxels))
        self._add(voxels, voxels, Voxels(Extent(slot), self.loaded[parent].root, parent, reach))
        self.derived[parent, reach] = voxels

    def add_residents(self, tensors: list[Tensor], index_of: dict[int, int]) -> None:
        self.inputs += tensors
        self._index_of.update(index_of)

    def track(self, tensor: Tensor, value: Value) -> None:
        self._tracked[id(tensor)] = weakref.ref(tensor), value

    def value_of(self, operand: Any) -> Value | None:
        """If it is a result of this segment."""
        if type(operand) is Pending:
            return operand._value
        entry = self._tracked.get(id(operand))
        return entry[1] if entry is not None and entry[0]() is operand else None

    def has_rows(self, tensor: Tensor) -> bool:
        """Whether it is an input that a graph pads."""
        return isinstance(self.loaded.get(self._index_of.get(id(tensor), -1)), Extent)

    def reference(self, leaf: Any) -> Any:
        """What stands for an operand in a `Step`."""
        if not isinstance(leaf, Tensor | VoxelSet | Octree):
            return leaf
        return self.value_of(leaf) or Input(self._index_of[id(leaf)])

    def extent(self, rows: Rows) -> Extent | None:
        if isinstance(rows, Level):
            return self.loaded[self._octree(rows.octree)].extent(rows.depth, rows.nempty)
        if isinstance(rows, VoxelSet):
            return self.loaded[self.voxel_set(rows)].extent
        if isinstance(rows, Tensor):
            if value := self.value_of(rows):
                return value.extent
            return self.loaded.get(self._index_of[id(rows)])
        if rows is not None and rows not in self._slot_of:
            self._slot_of[rows] = len(self.counts)
            self.counts.append(rows)
        return None if rows is None else Extent(self._slot_of[rows])

    def tensors(self, indices: Any) -> Iterator[Tensor]:
        """Those of some inputs that the model can get at."""
        for one in map(self.inputs.__getitem__, indices):
            if isinstance(one, Octree):
                yield from (level for level in (*one.keys, *one.children) if level is not None)
            elif isinstance(one, Tensor):
                yield one

    def _key(self, operand: Any) -> Hashable:
        kind = type(operand)
        return operand if kind in _OWN_KEYS else _KEYS.get(kind, _other)(self, operand)

    def _sequence(self, items: Any) -> Hashable:
        return type(items), *map(self._key, items)

    def _resident(self, tensor: Tensor) -> Hashable:
        new = len(self.inputs)
        if (index := self._index_of.setdefault(id(tensor), new)) != new:
            return (index,)
        self.inputs.append(tensor)
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad

    def _statistic(self, tensor: Any) -> Hashable:
        return self._resident(tensor) if type(tensor) is Tensor else self._key(tensor)

    def _conv(self, conv: MappedConv) -> Hashable:
        key, (weights, bias, rows, options, arrange) = self._key, conv
        return key(weights), bias is None or key(bias), key(rows), options, arrange

    def _norm(self, norm: Norm) -> Hashable:
        key, statistic = self._key, self._statistic
        gamma, beta, mean, variance, batches, momentum, eps, training = norm
        tensors = key(gamma), key(beta), statistic(mean), statistic(variance), statistic(batches)
        return tensors, key(momentum), key(eps), bool(training)

    def _tensor(self, tensor: Tensor) -> Hashable:
        if (value := self.value_of(tensor)) is not None:
            return value
        if (index := self._index_of.get(id(tensor))) is not None:
            return (index,)
        if tensor.device != self.device or tensor.layout != torch.strided:
            raise NotDeferrable(f"it uses a tensor that is not a dense one on {self.device}")
        extent = self._extent_of_new(tensor)
        self._add(tensor, tensor, extent)
        return extent, tensor.shape[extent is not None :], tensor.dtype, tensor.requires_grad

    def _extent_of_new(self, tensor: Tensor) -> Extent | None:
        op, args, kwargs = self._call
        if op.rows is not None:
            declared = (rows for operand, rows in op.rows(*args, **kwargs)[0] if operand is tensor)
            extent = self.extent(next(declared, None))
            if extent is not None and tensor.shape[:1] != (extent.rows(self.counts),):
                raise NotDeferrable(f"the features do not fit {op.name}")
            return extent
        assert isinstance(op, TorchOp)
        if tensor.dim() and (op.rule is elementwise or op.name in ("cat", "concat", "stack")):
            for other in leaves((args, kwargs)):
                value = self.value_of(other)
                if value and other.dim() == tensor.dim() and len(other) == len(tensor):
                    return value.extent
        return None

    def _voxel_map(self, voxel_map: VoxelMap) -> Hashable:
        return self.voxel_set(voxel_map.sources), self.voxel_set(voxel_map.targets), *voxel_map[2:]

    def _level_map(self, level_map: LevelMap) -> Hashable:
        return self._octree(level_map.octree), self._key(level_map.depth), *level_map[2:]

    def _octree(self, octree: Any) -> int:
        """Its index. An octree that has been grown or split since counts as a new one."""
        index = self._index_of.get(id(octree))
        if index is not None and _has_same_levels(octree, self.inputs[index]):
            return index
        depths, counts = _count_levels(octree)
        self._octrees.append(octree)
        self._add(octree, _frozen(octree), Levels(len(self.counts), depths))
        self.counts += counts
        self._new_structures.append((depths, octree.depth, octree.full_depth, octree.batch_size))
        return len(self.inputs) - 1

    def _add(self, operand: Any, kept: Any, extents: Any) -> None:
        index = self._index_of[id(operand)] = len(self.inputs)
        self.inputs.append(kept)
        self.loaded[index] = extents


def _other(operands: Operands, operand: Any) -> Hashable:
    if isinstance(operand, numbers.Real):
        return type(operand), repr(operand)
    raise NotDeferrable(f"it passes a {type(operand).__name__} to a layer or to PyTorch")


def _slice(operands: Operands, span: slice) -> Hashable:
    if not all(end is None or type(end) is int for end in (span.start, span.stop, span.step)):
        raise NotDeferrable("it slices by a tensor")
    return slice, span.start, span.stop, span.step


_OWN_KEYS = frozenset(
    [int, str, types.NoneType, types.EllipsisType, torch.dtype, torch.device, ConvOptions]
)
_KEYS: dict[type, Callable[[Operands, Any], Hashable]] = {
    Pending: lambda _, pending: pending._value,
    Tensor: Operands._tensor,
    nn.Parameter: Operands._resident,
    Counter: lambda operands, counter: operands._resident(counter.tensor),
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but their results may differ.
    bool: lambda _, flag: (bool, flag),
    float: lambda _, number: (float, number.hex()),
    slice: _slice,
    MappedConv: Operands._conv,
    Norm: Operands._norm,
    VoxelMap: Operands._voxel_map,
    LevelMap: Operands._level_map,
    Octree: Operands._octree,
    **dict.fromkeys([tuple, list, torch.Size, ChainOperands, StageOperands], Operands._sequence),
}


def _count_levels(octree: Any) -> tuple[range, list[int]]:
    if type(octree) is not Octree:
        raise NotDeferrable(f"its octree is a {type(octree).__name__}, and not a plain Octree")
    if octree.batch_size >= MAX_BATCH_SIZE:
        raise NotDeferrable("its batch leaves no sample index for the padding")
    if any(map(callable, vars(octree).values())):
        raise NotDeferrable("a method of its octree was replaced")
    built = built_depths(octree)
    records = [level_record(octree, depth) for depth in built]
    are_linked = all(level.parent is above for above, level in itertools.pairwise(records))
    if octree.depth not in built or not are_linked or not all(level.counted for level in records):
        raise NotDeferrable("a level of its octree was edited, or has not been grown yet")
    counts = [records[0].rows(False), *(level.rows(True) for level in records)]
    if not min(counts):
        raise NotDeferrable(TOO_FEW_ROWS)
    return range(built[0], built[-1] + 1), counts


def _frozen(octree: Octree) -> Octree:
    """A copy that shares the levels and their tables, and keeps them if the octree moves on."""
    frozen = object.__new__(Octree)
    for name, value in vars(octree).items():
        vars(frozen)[name] = value.copy() if type(value) in (list, dict, set) else value
    return frozen


def _has_same_levels(octree: Octree, frozen: Octree) -> bool:
    now, then = octree.keys + octree.children, frozen.keys + frozen.children
    return len(now) == len(then) and all(map(operator.is_, now, then))
