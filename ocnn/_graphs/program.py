"""A finished segment, fused, and cut into the graphs that it will run as."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ocnn._graphs.fusing import fused
from ocnn._graphs.history import Node
from ocnn._graphs.operands import Operands, Voxels
from ocnn._graphs.steps import Input, Reference, Step, Value


class Piece(NamedTuple):
    """One forward graph. It is launched as soon as the model has given its `inputs` to load."""

    inputs: list[int]
    steps: list[Step]


class Part(NamedTuple):
    """One backward graph, behind an autograd node of its own.

    A part ends at each result that the model keeps, so that hooks on that result, and gradients
    asked for it, see all that flows into it.

    Attributes:
        sources: What it reads that needs a gradient.
        outputs: What it gives that may get one.
    """

    steps: list[Step]
    sources: list[Reference]
    outputs: list[Value]


class Program:
    """What all calls have in common that end at one node, and keep the same results alive.

    Attributes:
        written: The indices of the inputs that it updates.
        read: Those of its other tensors, if it has a backward pass.
        vectors: Those of them that are parameters with one axis. A model may edit a bias or a shift
            before the backward pass, so the graphs work on copies.
        matrices: For each part, the other parameters that it reads, which must not be edited.
    """

    def __init__(self, end: Node, exposed: frozenset[Value], operands: Operands) -> None:
        self.path, self.exposed, self.written = end.path(), exposed, sorted(end.written)
        # For each loaded input, the one that is copied for it.
        copied = {
            i: one.root if isinstance(one, Voxels) else i for i, one in operands.loaded.items()
        }
        self.steps = fused(end.steps(), exposed, set(copied.values()))
        self.pieces = _pieces(self.steps, copied)
        self.parts = _parts(self.steps, exposed, operands)
        inputs = operands.inputs if self.parts else []
        self.read = [
            i for i, t in enumerate(inputs) if isinstance(t, Tensor) and i not in end.written
        ]
        resident = [index for index in self.read if index not in operands.loaded]
        self.vectors = [i for i in resident if inputs[i].numel() == max(inputs[i].shape, default=1)]
        matrices = set(map(Input, resident)) - set(map(Input, self.vectors))
        self.matrices = [
            [one.index for step in part.steps for one in matrices.intersection(step.reads)]
            for part in self.parts
        ]
        shapes = [value.tail for step in end.steps() for value in step.results if not value.extent]
        fixed = [index for index in range(end.inputs) if operands.loaded.get(index) is None]
        shapes += [tensor.shape for tensor in operands.tensors(fixed)]
        self.fixed_rows = {shape[0] for shape in shapes if shape}


def _pieces(steps: Sequence[Step], copied: dict[int, int]) -> list[Piece]:
    pieces: list[Piece] = []
    unseen = set(copied.values())
    for step in steps:
        read = {copied.get(one.index) for one in step.reads if isinstance(one, Input)}
        new = sorted(unseen & read)
        unseen.difference_update(new)
        if new or not pieces:
            pieces.append(Piece(new, []))
        pieces[-1].steps.append(step)
    return pieces


def _parts(steps: Sequence[Step], exposed: frozenset[Value], operands: Operands) -> list[Part]:
    def needs_grad(one: Reference) -> bool:
        found = operands.inputs[one.index] if isinstance(one, Input) else one
        return getattr(found, "requires_grad", False)

    parts: list[Part] = []
    kept = set(filter(needs_grad, exposed))
    wanted: set[Reference] = set(kept)  # By the model, or by a later part.
    for step in reversed(steps):
        if not kept.isdisjoint(step.results):
            wanted.update(parts[0].sources if parts else ())
            parts.insert(0, Part([], [], []))
        if not parts:
            continue
        own_steps, sources, outputs = parts[0]
        own_steps.insert(0, step)
        outputs += [value for value in step.results if value in wanted]
        if any(value in wanted or value in sources for value in step.results):
            sources[:] = [one for one in sources if one not in step.results]
            sources += [one for one in step.reads if needs_grad(one) and one not in sources]
    return parts
