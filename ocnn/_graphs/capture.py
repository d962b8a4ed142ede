"""A program's graphs, for one size of room."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ocnn._graphs.buffers import Buffer, Residents, VoxelBuffer, buffer_for
from ocnn._graphs.context import Context
from ocnn._graphs.operands import Operands, Voxels
from ocnn._graphs.program import Part, Program
from ocnn._graphs.recorder import Recorder
from ocnn._graphs.steps import Extent, Input, Reference, Value, run_each
from ocnn._runtime import padded_rows, private
from ocnn._tuner import shared_tuner
from ocnn._voxels import VoxelSet

# For each part, whether each of its outputs gets a gradient.
Patterns = list[tuple[bool, ...]]


class Capture:
    """Making one changes nothing in the model.

    Attributes:
        patterns: What its backward graphs were captured for. A gradient of zeros would not do for
            one that is missing, since zero times an infinite derivative is NaN.
        awaited_inputs: How many inputs the model must have given before `advance` can go on.
        shortcuts: Along its path, by the node and the module that they start from.
        starts: How often it has been started.
    """

    def __init__(
        self,
        program: Program,
        operands: Operands,
        context: Context,
        capacities: list[int],
        patterns: Patterns,
        recorder: Recorder,
        memory: Any,
    ) -> None:
        self.program, self.patterns, self._capacities = program, patterns, capacities
        self._context, inputs, loaded = context, operands.inputs, operands.loaded
        self._counts = torch.empty(len(capacities), dtype=torch.int32, device=context.device)
        self.buffers: dict[int, Any] = {
            index: VoxelBuffer(index, operands, capacities, self._counts)
            if isinstance(loaded[index], Voxels)
            else buffer_for(inputs[index], loaded[index], capacities)
            for piece in program.pieces
            for index in piece.inputs
        }
        self._voxels = {i: one for i, one in self.buffers.items() if isinstance(one, VoxelBuffer)}
        self._extents = {index: loaded[index] for index in self.buffers}
        self.residents = Residents(program, operands)
        self.shortcuts: dict[tuple, Any] = {}
        self._grad_buffers = [
            [
                self._buffer(value)
                for value, given in zip(part.outputs, pattern, strict=True)
                if given
            ]
            for part, pattern in zip(program.parts, patterns, strict=True)
        ]
        self._outputs: dict[Value, Tensor] = {}
        self._grads: dict[int, _Gradients] = {}
        self.served_parts = [index for index, pattern in enumerate(patterns) if any(pattern)]

        self._load_counts(operands.counts)
        for index, buffer in self.buffers.items():
            buffer.load(inputs[index])
        # What is made on first use then exists beforehand: kernels, constants and workspaces.
        with recorder.rehearsal(), self._padding():
            copies = {index: self.residents.aliases[index].clone() for index in program.written}
            for _ in self._passes(inputs, self.residents.aliases | copies):
                pass
            self._outputs, self._grads = {}, {}
        with self._padding():
            advance = functools.partial(next, self._passes(inputs, self.residents.aliases))
            count = len(self._voxels) + len(program.pieces) + len(self.served_parts)
            graphs = recorder.record([advance] * count, memory)
        self._forward_graphs = []
        for piece in program.pieces:
            for index in filter(self._voxels.__contains__, piece.inputs):
                self._voxels[index].graph = graphs.pop(0)
            self._forward_graphs.append(graphs.pop(0))
        self._backward_graphs = dict(zip(self.served_parts, graphs[::-1], strict=True))
        self._awaited = [max(piece.inputs, default=-1) + 1 for piece in program.pieces]
        self.revision, self.starts = shared_tuner.revision, 0
        self.on_miss: Callable[[Patterns | None], None]
        self._launched = self._slots = self.awaited_inputs = 0

    def has_room_for_keys(self, inputs: Sequence[Any]) -> bool:
        return all(buffer.fits(inputs[index]) for index, buffer in self._voxels.items())

    def start(self) -> None:
        self.starts += 1
        self._launched = self._slots = self.awaited_inputs = 0

    def advance(self, operands: Operands) -> bool:
        """Launches each piece whose inputs are there. False if those do not fit."""
        inputs, counts, pieces = operands.inputs, operands.counts, self.program.pieces
        if not all(map(operator.lt, counts, self._capacities)):
            return False
        with torch.no_grad():
            while self._launched < len(pieces) and self._awaited[self._launched] <= len(inputs):
                if len(counts) > self._slots:
                    self._load_counts(counts)
                for index in pieces[self._launched].inputs:
                    if index in self._voxels and not self._voxels[index].fits(inputs[index]):
                        return False
                    self.buffers[index].load(inputs[index])
                self._forward_graphs[self._launched]()
                self._launched += 1
        is_done = self._launched == len(pieces)
        self.awaited_inputs = sys.maxsize if is_done else self._awaited[self._launched]
        return True

    def derived_set(self, root: int, index: int) -> VoxelSet | None:
        """The set that a launched graph has found. None if it has not, or had no room."""
        is_loaded = any(root in piece.inputs for piece in self.program.pieces[: self._launched])
        return self._voxels[root].found(index) if is_loaded else None

    def undo(self) -> None:
        """Takes back what the launched pieces did to running statistics."""
        if self._launched:
            self.residents.statistics.restore()

    def held(self, index: int) -> Tensor | None:
        """An input tensor as the last forward pass saw it, if there is a copy."""
        return (
            self.buffers[index].held()
            if index in self.buffers
            else self.residents.vectors.of.get(index)
        )

    def output(self, value: Value, counts: Sequence[int]) -> Tensor:
        """A new tensor of the true shape."""
        return _true_part(self._outputs[value], value.extent, counts).clone()

    def backward(self, index: int, grads: Sequence[Tensor | None], counts: Sequence[int]) -> list:
        """The gradients of a part's sources. Parts must come in the order of `served_parts`."""
        given = (grad for grad in grads if grad is not None)
        for buffer, grad in zip(self._grad_buffers[index], given, strict=True):
            buffer.load(grad)
        self._backward_graphs[index]()
        return self._grads[index].copies(counts)

    def memory(self) -> Iterator[Tensor]:
        """Its tensors outside the pool."""
        grad_buffers = (buffer for buffers in self._grad_buffers for buffer in buffers)
        yield self._counts
        yield from (*self.residents.statistics.of.values(), *self.residents.vectors.of.values())
        for buffer in (*self.buffers.values(), *grad_buffers):
            yield from buffer.memory()

    def _passes(self, inputs: Sequence[Any], aliases: dict[int, Tensor]) -> Iterator[None]:
        """Yields after each graph: each piece's voxel sets and its steps, and then the parts."""
        program = self.program
        # Aliases keep the model's own tensors, and the hooks on them, out of autograd.
        values: dict[Reference, Any] = {
            Input(index): nn.Parameter(tensor, inputs[index].requires_grad)
            for index, tensor in aliases.items()
        }
        for index, copy in self.residents.vectors.of.items():
            values[Input(index)] = copy.data.requires_grad_(inputs[index].requires_grad)
        for index in self.buffers.keys() - self._voxels.keys():
            values[Input(index)] = self.buffers[index].stand_in(inputs[index])
        tapes: list[tuple[list[Tensor], list[Tensor]]] = []
        steps = self._forward(values, tapes)
        for piece in program.pieces:
            for index in filter(self._voxels.__contains__, piece.inputs):
                values.update(self._voxels[index].derive().items())
                yield
            if piece is program.pieces[0]:
                self.residents.statistics.save()
                self.residents.vectors.save()
            with self._context.computing():
                for _ in piece.steps:
                    next(steps)
            if piece is program.pieces[-1]:
                self._outputs = {value: values[value].detach() for value in program.exposed}
                steps.close()
                values.clear()
            yield
        for index in reversed(self.served_parts):
            del tapes[index + 1 :]
            self._grads[index] = self._backward(index, *tapes.pop())
            yield

    def _forward(self, values: dict[Reference, Any], tapes: list) -> Any:
        """Yields after each step, and leaves each part's sources and outputs on `tapes`."""
        parts = self.program.parts
        ends = {part.steps[-1]: part for part in parts}
        joints = {one for part in parts for one in (*part.sources, *part.outputs)}
        for step in run_each(self.program.steps, values, joints | self.program.exposed):
            for value in step.results:
                self._check(values.get(value), value)
            if (part := ends.get(step)) is not None:
                sources, outputs = ([values[one] for one in side] for side in part[1:])
                tapes.append((sources, outputs))
                values.update({one: values[one].detach().requires_grad_() for one in part.outputs})
                del sources, outputs
            yield

    def _backward(self, index: int, sources: list[Tensor], outputs: list[Tensor]) -> "_Gradients":
        part = self.program.parts[index]
        wanted = [out for out, given in zip(outputs, self.patterns[index], strict=True) if given]
        given = [buffer.tensor for buffer in self._grad_buffers[index]]
        # In this thread, since it is the one whose tensors go to the pool.
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(self._context.device.type, enabled=False),
        ):
            grads = torch.autograd.grad(wanted, sources, given, allow_unused=True)
        return _Gradients(part, grads, self._extents, self.program.exposed)

    def _check(self, tensor: Tensor | None, value: Value) -> None:
        expected = value.shape(self._capacities), value.dtype
        if tensor is not None and (found := (tensor.shape, tensor.dtype)) != expected:
            raise RuntimeError(f"a step gives {found} on padded rows, and not {expected}")

    def _padding(self) -> Any:
        extents = [Extent(slot, factor) for slot in range(len(self._counts)) for factor in (1, 8)]
        by_rows = {extent.rows(self._capacities): extent for extent in extents}

        @functools.cache
        def true_rows(rows: int) -> Tensor | None:
            if (extent := by_rows.get(rows)) is None:
                return None
            count = self._counts[extent.slot]
            return count if extent.factor == 1 else count * extent.factor

        return padded_rows(true_rows)

    def _buffer(self, value: Value) -> Buffer:
        tensor = self._counts.new_empty(value.shape(self._capacities), dtype=value.dtype)
        return Buffer(tensor, value.extent is not None)

    def _load_counts(self, counts: list[int]) -> None:
        self._slots, on_host = len(counts), torch.tensor(counts, dtype=torch.int32, device="cpu")
        self._counts[: len(counts)].copy_(on_host, non_blocking=True)


class _Gradients:
    """Those that a backward graph leaves in the pool, where the next replay overwrites them."""

    def __init__(
        self, part: Part, grads: Sequence[Tensor | None], extents: dict, exposed: frozenset[Value]
    ) -> None:
        self._count, self._fixed, self._padded = len(grads), {}, []
        for position, (source, grad) in enumerate(zip(part.sources, grads, strict=True)):
            is_input = isinstance(source, Input)
            extent = extents.get(source.index) if isinstance(source, Input) else source.extent
            if grad is not None and extent is None:
                self._fixed[position] = grad.contiguous()
            elif grad is not None:
                self._padded.append((position, grad, extent, is_input or source in exposed))

    def copies(self, counts: Sequence[int]) -> list[Tensor | None]:
        """Each has memory of its own, unless it only goes on to an earlier part."""
        found: list[Tensor | None] = [None] * self._count
        if self._fixed:
            # Multiplying is PyTorch's one way to copy tensors into new ones with few launches.
            copies = private.foreach_mul(list(self._fixed.values()), 1)
            for position, copy in zip(self._fixed, copies, strict=True):
                found[position] = copy
        for position, grad, extent, is_seen in self._padded:
            true_part = _true_part(grad, extent, counts)
            found[position] = true_part.clone() if is_seen else true_part
        return found


def _true_part(tensor: Tensor, extent: Extent | None, counts: Sequence[int]) -> Tensor:
    return tensor if extent is None else tensor[: extent.rows(counts)]
