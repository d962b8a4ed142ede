"""Puts a capture's two graphs behind one autograd node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ocnn._graphs.call import Call
from ocnn._graphs.capture import Capture, generator_of
from ocnn._runtime import is_batched


class Replay:
    """One replay of a forward graph, whose activations wait in the pool for the backward graph.

    Only its autograd node holds it, so it dies when no backward pass can come any more.

    Args:
        on_rerun: Is called if the backward graph cannot serve a backward pass.

    Attributes:
        is_waiting: Whether its activations are still needed.
    """

    def __init__(self, capture: Capture, call: Call, on_rerun: Callable[[], None]) -> None:
        self._capture, self._call, self._on_rerun = capture, call, on_rerun
        self.is_waiting = True
        self._versions = self._argument_versions()
        self._random_state = capture.random_state

    def run(self) -> tuple[Tensor, ...]:
        arguments = [self._call.leaves[position] for position in self._capture.positions]
        return _apply(self, *arguments, *self._capture.parameters)

    def forward(self, ctx: Any) -> tuple[Tensor, ...]:
        capture = self._capture
        outputs = capture.outputs(self._call)
        # The graphs read the parameters themselves. Saving them lets autograd notice an edit.
        ctx.save_for_backward(*capture.parameters)
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, capture.differentiable, strict=True)
        ctx.mark_non_differentiable(*(out for out, differentiable in pairs if not differentiable))
        return tuple(outputs)

    def backward(self, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        given = [grad for grad in grads if grad is not None]
        if not given:
            return [None] * (len(self._capture.positions) + len(self._capture.parameters))
        is_plain = not torch.is_grad_enabled() and not any(map(is_batched, given))
        if not (self.is_waiting and is_plain and self._capture.has_graphs):
            return self._backward_anew(grads)
        found = self._capture.backward(self._call, grads)
        self.is_waiting = False  # The backward graph has overwritten the activations.
        return found

    def _backward_anew(self, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        self._on_rerun()
        if not self._capture.state.is_current() or self._argument_versions() != self._versions:
            raise RuntimeError(
                "This backward pass has to run a graphed model again, but the model or an argument "
                "has changed since. Change them after the backward pass, or do not use graphed."
            )
        generator = generator_of(self._call.device)
        present = generator.get_state()
        if self._random_state is not None:
            generator.set_state(self._random_state)
        try:
            return self._capture.backward_anew(self._call, grads)
        finally:
            generator.set_state(present)

    def _argument_versions(self) -> list[int]:
        return [t._version for t in self._call.tensors.values() if not t.is_inference()]


class _Graphed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.replay = replay
        return replay.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 (It raises if a parameter was edited, or after a first pass.)
        return None, *ctx.replay.backward(grads)


# `Function.apply` first looks at every parameter for `torch.func`, under which nothing is graphed.
_apply = super(torch.autograd.Function, _Graphed).apply
