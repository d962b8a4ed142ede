"""Runs chains of stages as one autograd node.

A training step is bound by the host, so having one node for a run of residual blocks saves more
time than the passes over memory that fusing avoids.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ocnn._fusion.stages import BatchNorm, ByPart, Chain, Convolution, Gradient, Stage
from ocnn._ops import releases_context
from ocnn._runtime import (
    aligned_cast,
    aligned_contiguous,
    is_batched,
    is_padding_active,
    join_side_stream,
    on_lead_stream,
    private,
)


class FusedOp:
    """Chains that run one after another, on an input whose shape the caller has checked."""

    def __init__(self, chains: list[Chain]) -> None:
        self.chains = chains
        self.stages = [stage for main, shortcut in chains for stage in (*main, *(shortcut or ()))]
        self.parts: list[Convolution | BatchNorm] = []
        self.parameters: list[Tensor] = []
        for conv, norm, _ in self.stages:
            self.parts += conv, norm
            self.parameters += conv.parameters + norm.parameters

    def train(self, x: Tensor) -> Tensor:
        """Normalises by the batch's statistics, and has gradients."""
        main, shortcut = self.chains[0]
        if not any(branch[0].conv.weights.requires_grad for branch in (main, shortcut) if branch):
            # The node saves its input for higher derivatives. Frozen convolutions do not, so their
            # caller is free to edit it in place.
            x = x.clone()
        return _apply(self, x, *self.parameters)

    def infer(self, x: Tensor) -> Tensor:
        """Normalises by the running statistics, and has no gradients."""
        x = aligned_contiguous(x)
        return self._run(Stage.infer, (self._cast_weights(x.dtype), x), x)

    def forward(self, x: Tensor, tape: ByPart) -> Tensor:
        return self._run(Stage.forward, (self._cast_weights(x.dtype), tape), aligned_contiguous(x))

    def backward(self, grad: Tensor, needs_x: bool, tape: ByPart) -> list[Tensor | None]:
        """The gradients of the input and of `parameters`."""
        grads: ByPart = {}
        terms = Gradient(grad)
        first, last = self.chains[0], self.chains[-1]
        for chain in reversed(self.chains):
            # The gradient that autograd handed to the last chain is not ours to overwrite.
            terms = chain.backward(
                terms, needs_x or chain is not first, chain is not last, tape, grads
            )
        grad_x = terms.total()
        join_side_stream()
        return [grad_x, *itertools.chain.from_iterable(map(grads.pop, self.parts))]

    def reference_backward(self, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        """`backward` for higher derivatives and for vmap: autograd's, over the reference forms."""
        create_graph = torch.is_grad_enabled()
        # Each use of a parameter gets a view of its own. Otherwise autograd would also follow the
        # input back to earlier uses of the same layer, and count those gradients twice.
        with torch.enable_grad():
            views = {part: tuple(p.view_as(p) for p in part.parameters) for part in self.parts}
            x = x.view_as(x)
            out = self._run(Stage.reference, (views, grad), x)
        inputs = [x, *itertools.chain.from_iterable(views.values())]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=create_graph))
        return [next(grads) if tensor.requires_grad else None for tensor in inputs]

    def _run(self, form: Any, context: tuple, x: Tensor) -> Tensor:
        for chain in self.chains:
            x = chain.run(form, context, x)
        return x

    def _cast_weights(self, dtype: torch.dtype) -> dict[Convolution, Tensor]:
        convs = [stage.conv for stage in self.stages]
        weights = [conv.weights for conv in convs]
        # A graph does not compute its parameters, so their casts may run ahead.
        if is_padding_active() and all(map(_is_parameter, weights)):
            casts = on_lead_stream(cast_together, weights, dtype)
        else:
            casts = cast_together(weights, dtype)
        return dict(zip(convs, casts, strict=True))


def _is_parameter(weights: Tensor) -> bool:
    return isinstance(private.base_of(weights), torch.nn.Parameter)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: FusedOp, x: Tensor, *parameters: Tensor) -> Tensor:
        tape: ByPart = {op: (x,)}
        out = op.forward(x, tape)
        ctx.save_for_backward(*itertools.chain.from_iterable(tape.values()))
        # The parts hold their parameters, and saving those only to notice an edit would be slow.
        ctx.versions = private.versions_of(parameters) if any(ctx.needs_input_grad) else None
        ctx.op, ctx.owners = op, list(tape)
        ctx.ends = list(itertools.accumulate(map(len, tape.values())))
        return out

    @staticmethod
    @releases_context
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tape, op = _read_tape(ctx), ctx.op
        if private.versions_of(op.parameters) != ctx.versions:
            raise RuntimeError(
                "A block's parameter has been modified by an inplace operation since its forward "
                "pass. Step the optimiser after the backward pass."
            )
        if torch.is_grad_enabled() or is_batched(grad):
            (x,) = tape[op]
            return None, *op.reference_backward(grad, x)
        # Leave the tape as the only owner, so that each stage's tensors are freed as it finishes.
        ctx.maybe_clear_saved_tensors()
        del tape[op]
        _, needs_x, *_ = ctx.needs_input_grad
        return None, *op.backward(grad, needs_x, tape)


# `Function.apply` first looks at every argument for `torch.func`, under which nothing is fused.
_apply = super(torch.autograd.Function, _Fused).apply


def _read_tape(ctx: Any) -> ByPart:
    saved, spans = ctx.saved_tensors, zip(ctx.owners, [0, *ctx.ends], ctx.ends, strict=False)
    return {owner: saved[start:end] for owner, start, end in spans}


def cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """`aligned_cast` of each tensor, with few launches and allocations, and without gradients.

    They must be on the Triton route.
    """
    narrows = tensors[0].dtype is torch.float32 and dtype is not torch.float32
    if narrows and len(tensors) > 1 and _can_concatenate(tensors):
        return _concatenation(*(tensor.shape for tensor in tensors))(tensors, dtype)
    return [aligned_cast(tensor, dtype) for tensor in tensors]


def _can_concatenate(tensors: Sequence[Tensor]) -> bool:
    kind = tensors[0].dtype, tensors[0].device, torch.strided
    return all((t.dtype, t.device, t.layout) == kind and t.is_contiguous() for t in tensors)


@functools.lru_cache(256)
def _concatenation(*shapes: torch.Size) -> Callable[[Sequence[Tensor], torch.dtype], list[Tensor]]:
    from ocnn import _kernels

    return _kernels.Concatenation(shapes)
