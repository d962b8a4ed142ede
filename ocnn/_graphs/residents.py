"""The parameters and running statistics of a capture, which its graphs read where they lie."""

from typing import Any

import torch
from torch import Tensor

from ocnn._graphs.history import memory_of
from ocnn._graphs.operands import Operands
from ocnn._graphs.program import Program
from ocnn._runtime import private


class Residents:
    """All are by the index of their input.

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
