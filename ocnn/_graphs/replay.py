"""Puts each part of a replayed segment behind an autograd node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ocnn._graphs.capture import Capture
from ocnn._graphs.context import Context
from ocnn._graphs.operands import Operands
from ocnn._graphs.steps import Input, Reference, Value, run_all
from ocnn._ops import releases_context
from ocnn._runtime import is_batched, private

_EDITED = (
    "A tensor that this backward pass needs has been modified by an inplace operation since the "
    "forward pass. Edit a clone of it, or edit it after the backward pass."
)


class Replay:
    """One replay of the forward graphs, whose activations wait in the pool for the backward ones.

    Only its autograd nodes hold it, so it dies when no backward pass can come any more.

    Attributes:
        awaited: The parts that the graphs can still serve, the next one last.
    """

    def __init__(self, capture: Capture, operands: Operands, context: Context) -> None:
        self.capture: Capture | None = capture
        self._program, self._context, self._start = capture.program, context, capture.starts
        self._inputs, self._counts, self._on_miss = (
            operands.inputs,
            operands.counts,
            capture.on_miss,
        )
        self.awaited = list(capture.served_parts)
        self._patterns = [(False,) * len(part.outputs) for part in self._program.parts]
        self._has_missed = False
        read = self._program.read
        self._versions = dict(zip(read, _versions([self._inputs[i] for i in read]), strict=True))

    def results(self, deliver: Callable[[Value, Tensor], Tensor]) -> dict[Reference, Any]:
        """The exposed values. `deliver` gets each, and gives the tensor to go on with."""
        capture, counts, inputs = self.capture, self._counts, self._inputs
        assert capture is not None
        exposed, values = self._program.exposed, dict[Reference, Any]()
        for index, part in enumerate(self._program.parts):
            sources = [values[s] if type(s) is Value else inputs[s.index] for s in part.sources]  # type: ignore[union-attr]
            outputs = [
                capture.output(value, counts) if value in exposed else self._handle(value)
                for value in part.outputs
            ]
            tensors = _apply(self, index, outputs, *sources)
            values.update(zip(part.outputs, map(deliver, part.outputs, tensors), strict=True))
        for value in exposed - values.keys():
            values[value] = deliver(value, capture.output(value, counts))
        return values

    def backward(self, index: int, sources: Sequence[Tensor], grads: tuple) -> Sequence[Any]:
        pattern = self._patterns[index] = tuple(grad is not None for grad in grads)
        if not any(pattern):
            return [None] * len(sources)
        self._check_unedited(self._program.matrices[index])
        capture, given = self.capture, (grad for grad in grads if grad is not None)
        is_plain = not torch.is_grad_enabled() and not any(map(is_batched, given))
        is_next = self.awaited[-1:] == [index]
        if is_plain and is_next and capture is not None and capture.patterns[index] == pattern:
            self.awaited.pop()  # The graph overwrites the part's activations.
            return capture.backward(index, grads, self._counts)
        if not self._has_missed:
            self._has_missed = True
            self._on_miss(self._patterns if is_plain and self.awaited else None)
        self.awaited.clear()
        return self._backward_anew(index, sources, grads)

    def _backward_anew(self, index: int, sources: Sequence[Tensor], grads: tuple) -> Sequence[Any]:
        """Without the graphs, from a new pass on the true rows. It can be differentiated."""
        create_graph, program = torch.is_grad_enabled(), self._program
        part = program.parts[index]
        values = self._inputs_as_they_were()
        with self._context.computing():
            with torch.no_grad():
                earlier = program.steps[: program.steps.index(part.steps[0])]
                run_all(earlier, values, {one for step in part.steps for one in step.reads})
            leaves = [
                _Rebound.apply(source, [values[reference]])
                for reference, source in zip(part.sources, sources, strict=True)
            ]
            values.update(zip(part.sources, leaves, strict=True))
            run_all(part.steps, values, part.outputs)
        pairs = [(values[v], g) for v, g in zip(part.outputs, grads, strict=True) if g is not None]
        outputs, given = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, leaves, given, None, create_graph, allow_unused=True)

    def _inputs_as_they_were(self) -> dict[Reference, Any]:
        """Running statistics are copied, since the pass would update them again."""
        inputs, capture = list(self._inputs), self.capture
        for index in self._program.written:
            inputs[index] = inputs[index].clone()
        for index in self._program.read:
            held = capture.held(index) if capture and capture.starts == self._start else None
            if held is None:
                self._check_unedited([index])
            else:
                inputs[index] = held.clone()
        return {Input(index): one for index, one in enumerate(inputs)}

    def _check_unedited(self, indices: list[int]) -> None:
        now = _versions([self._inputs[index] for index in indices])
        if now != [self._versions[index] for index in indices]:
            raise RuntimeError(_EDITED)

    def _handle(self, value: Value) -> Tensor:
        """Carries a gradient from one part to an earlier one. The value stays in the pool."""
        shape, device = value.shape(self._counts), self._context.device
        return torch.empty_strided(shape, (0,) * len(shape), dtype=value.dtype, device=device)


class _Graphed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, replay: Replay, index: int, outputs: list[Tensor], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.replay, ctx.index, ctx.sources = replay, index, sources
        ctx.results = [source for source in sources if type(source) is Tensor]
        ctx.versions = _versions(ctx.results)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @releases_context
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not hasattr(ctx, "replay"):
            raise RuntimeError(
                "Trying to backward through the graph a second time. Give the first backward pass "
                "retain_graph=True."
            )
        # An edit gives a tensor a new history, which only a second derivative would follow.
        if torch.is_grad_enabled() and _versions(ctx.results) != ctx.versions:
            raise RuntimeError(_EDITED)
        return None, None, None, *ctx.replay.backward(ctx.index, ctx.sources, grads)


class _Rebound(torch.autograd.Function):
    """A tensor's history, with the values of another."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


# `Function.apply` first looks at every parameter for `torch.func`, under which nothing is graphed.
# This is taken before `spread_nets` can have wrapped it.
_apply = super(torch.autograd.Function, _Graphed).apply


def _versions(tensors: list[Tensor]) -> list[int]:
    try:
        return private.versions_of(tensors)
    except RuntimeError:  # An inference tensor has no counter.
        return [0 if tensor.is_inference() else private.version_of(tensor) for tensor in tensors]
