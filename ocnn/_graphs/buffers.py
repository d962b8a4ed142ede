"""Where a graph reads its inputs.

Tensors, octrees and voxel sets are copied into buffers, each followed by padding. Parameters and
running statistics are *residents*, which it reads where they lie.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ocnn._graphs.history import memory_of
from ocnn._graphs.operands import Levels, Operands, Voxels
from ocnn._graphs.program import Program
from ocnn._graphs.steps import Extent, Input
from ocnn._runtime import private
from ocnn._voxels import Box, DeviceBox, VoxelSet, padded_reach, padded_set
from ocnn.octree import Octree
from ocnn.octree._levels import PaddedLevels

# From so many cells on, a box gets int64 keys, so that it has room to grow.
_CELLS_FOR_WIDE_KEYS = 3 * 2**29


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


class VoxelBuffer:
    """The buffers of a voxel set, and of the sets that a graph derives from it.

    Loading a set replays a graph that finds all derived sets, and reports their counts.

    Attributes:
        graph: Replays `derive`.
    """

    def __init__(
        self, root: int, operands: Operands, capacities: list[int], counts: Tensor
    ) -> None:
        inputs, self._capacities, self._counts = operands.inputs, capacities, counts
        self._family: dict[int, Voxels] = {
            index: one
            for index, one in operands.loaded.items()
            if index < len(inputs) and isinstance(one, Voxels) and one.root == root
        }
        self._key_dtypes = {
            index: torch.int64
            if _cells_in(inputs[index].box) >= _CELLS_FOR_WIDE_KEYS
            else torch.int32
            for index in self._family
        }
        self._root, self._stride = root, inputs[root].stride
        rows = self._family[root].extent.rows(capacities)
        cells, _, order = inputs[root].tensors()
        self._tensors: Any = (
            cells.new_empty(rows, cells.shape[1]),
            cells.new_empty(rows, dtype=self._key_dtypes[root]),
            None if order is None else order.new_empty(rows),
        )
        self._numbers = cells.new_empty(len(self._family), 2, cells.shape[1])
        self._reported = torch.empty_like(counts, device="cpu", pin_memory=counts.is_cuda)
        self._has_reported = torch.cuda.Event() if counts.is_cuda else None
        self._boxes = {index: inputs[index].box for index in self._family}
        self._cells: dict[int, Tensor] = {}
        self.graph: Any = None

    def fits(self, voxels: VoxelSet) -> bool:
        """Whether the keys of all its sets would. It also finds the boxes that `load` needs."""
        if voxels.box == self._boxes[self._root]:
            return True
        boxes: dict[int, Box] = {}
        try:
            for index, one in self._family.items():
                boxes[index] = one.reach.box_from(boxes[one.parent]) if one.reach else voxels.box
        except ValueError:  # The model's own call will say what is wrong, if it comes to that.
            return False
        narrow = (boxes[i] for i, dtype in self._key_dtypes.items() if dtype is torch.int32)
        if any(_cells_in(box) >= 2**31 for box in narrow):
            return False
        self._boxes = boxes
        return True

    def load(self, voxels: VoxelSet) -> None:
        rows = len(voxels)
        for buffer, tensor in zip(self._tensors, voxels.tensors(), strict=True):
            if buffer is not None:
                buffer[:rows].copy_(tensor)
        boxes = torch.tensor(list(self._boxes.values()), dtype=torch.int32, device="cpu")
        self._numbers.copy_(boxes, non_blocking=True)
        if self.graph is not None:
            self.graph()
        if len(self._family) > 1:
            self._reported.copy_(self._counts, non_blocking=True)
            if self._has_reported is not None:
                self._has_reported.record(torch.cuda.current_stream(self._counts.device))

    def derive(self) -> dict[Input, VoxelSet]:
        """The padded sets."""
        sets: dict[Input, VoxelSet] = {}
        for numbers, (index, one) in zip(self._numbers, self._family.items(), strict=True):
            box, count = (
                DeviceBox.of(numbers, self._key_dtypes[index]),
                self._counts[one.extent.slot],
            )
            if one.reach is None:
                sets[Input(index)] = padded_set(self._tensors, count, box, self._stride)
            else:
                rows, parent = one.extent.rows(self._capacities), sets[Input(one.parent)]
                sets[Input(index)] = padded_reach(parent, one.reach, rows, count, box)
        self._cells = {reference.index: voxels.cells for reference, voxels in sets.items()}
        return sets

    def found(self, index: int) -> VoxelSet | None:
        """A derived set of the last `load`, with memory of its own. None if it did not fit."""
        one = self._family[index]
        if self._has_reported is not None:
            self._has_reported.synchronize()
        count = self._reported.tolist()[one.extent.slot]
        if one.reach is None or count >= one.extent.rows(self._capacities):
            return None
        cells = self._cells[index][:count].clone()
        return VoxelSet(cells, None, None, self._boxes[index], one.reach.stride)

    def memory(self) -> list[Tensor]:
        return [self._numbers, *(tensor for tensor in self._tensors if tensor is not None)]


def _cells_in(box: Box) -> int:
    return math.prod(box.extent)


class Residents:
    """The parameters and running statistics of a capture, all by the index of their input.

    Attributes:
        originals: The model's own tensors.
        aliases: These keep the memory alive, so a graph may run before its inputs are known.
        statistics: Those that the program updates, as they were before its last replay.
        vectors: The copies that the graphs use of `Program.vectors`.
    """

    def __init__(self, program: Program, operands: Operands) -> None:
        inputs = enumerate(operands.inputs)
        self.originals = {index: one for index, one in inputs if index not in operands.loaded}
        self.aliases = aliases = {index: tensor.data for index, tensor in self.originals.items()}
        self.statistics = Copies({index: aliases[index] for index in program.written})
        self.vectors = Copies({index: aliases[index] for index in program.vectors})
        self.memory = set(map(memory_of, aliases.values()))
        self.written_memory = {memory_of(aliases[index]) for index in program.written}
        self._addresses = list(map(Tensor.data_ptr, aliases.values()))
        self._layouts = list(map(_layout, self.originals.values()))
        self._guards: Any = None

    def are_unchanged(self) -> bool:
        """In all but their values. Call it in the context of the capture, which guards include."""
        tensors = self.originals.values()
        if list(map(Tensor.data_ptr, tensors)) != self._addresses:
            return False
        if self._guards is None:
            if list(map(_layout, tensors)) != self._layouts:
                return False
            self._guards = private.TensorGuards(
                *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
        return self._guards.check(*tensors)


class Copies:
    """Of some tensors, by index. All of one dtype are copied with one launch."""

    def __init__(self, tensors: dict[int, Tensor]) -> None:
        self.of = {index: tensor.clone() for index, tensor in tensors.items()}
        self._groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for index, tensor in tensors.items():
            originals, copies = self._groups.setdefault(tensor.dtype, ([], []))
            originals.append(tensor)
            copies.append(self.of[index])

    def save(self) -> None:
        for originals, copies in self._groups.values():
            private.foreach_copy_(copies, originals)

    def restore(self) -> None:
        for originals, copies in self._groups.values():
            private.foreach_copy_(originals, copies)


def _layout(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
