"""The buffers of a voxel set, and of the sets that a graph derives from it."""

import math
from typing import Any

import torch
from torch import Tensor

from ocnn._graphs.operands import Operands, Voxels
from ocnn._graphs.steps import Input
from ocnn._voxels import Box, DeviceBox, VoxelSet, padded_reach, padded_set

# From so many cells on, a box gets int64 keys, so that it has room to grow.
_CELLS_FOR_WIDE_KEYS = 3 * 2**29


class VoxelBuffer:
    """Loading a set replays a graph that finds all derived sets, and reports their counts.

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
