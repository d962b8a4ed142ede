"""Convolutions, their batch norms, a residual and ReLU as one op, on Triton only.

A training step is bound by the host, so one autograd node for a run of residual blocks counts
for more than the passes over memory that fusing saves.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ocnn._launch import packed
from ocnn.nn._ops.chain import Chain, Stage
from ocnn.nn._ops.conv import Convolve, cast_to
from ocnn.nn.kernels._backends import triton_backend
from ocnn.nn.kernels._layer_launchers import LayerLaunchers, launchers_for, settings_of
from ocnn.nn.kernels._triton.epilogue import Epilogue


def conv_norm(x: Tensor, chains: list[Chain], parameters: list[Tensor], training: bool) -> Tensor:
    """Runs chains in turn, whose shapes the caller has checked. Only training has gradients.

    `parameters` is the weights, gamma and beta of each stage, in the order in which they run.
    """
    if training:
        return _ConvNorm.apply(chains, x, *parameters)
    return _Forward(x, parameters[::3], training=False).run(chains, x)


class _Forward:
    """Runs stages, and in training keeps what `_Backward` needs of each."""

    def __init__(self, x: Tensor, weights: Sequence[Tensor], training: bool) -> None:
        self._settings, self._training = settings_of(x), training
        self._casts = iter(_cast_all(weights, x.dtype))
        self.tensors: list[Tensor] = []
        self.launchers: list[LayerLaunchers] = []

    def run(self, chains: list[Chain], x: Tensor) -> Tensor:
        x = packed(x)
        for chain in chains:
            x = chain.run(x, self._run_stage)
            # Only behind a residual does the ReLU's input not follow from the convolution's output.
            if self._training and chain.shortcut is not None:
                self.tensors.append(x)
        return x

    def _run_stage(self, stage: Stage, x: Tensor, residual: Tensor | None) -> Tensor:
        weights, kernel_map, adjoint, norm, batches, momentum, eps, _, relu = stage
        launchers = launchers_for(self._settings, x, weights, norm[0], kernel_map, adjoint)
        cast, has_residual = next(self._casts), residual is not None
        epilogue = Epilogue(*norm, x if residual is None else residual, eps, has_residual, relu)
        if not self._training:
            return launchers.forward(x, cast, None, kernel_map, adjoint, epilogue)
        y = launchers.forward(x, cast, None, kernel_map, adjoint)
        out, moments = launchers.norm.train(y, epilogue, batches, momentum)
        self.tensors += x, cast, y, moments
        self.launchers.append(launchers)
        return out


def _cast_all(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Packed copies in `dtype`, where needed. Several share a launch."""
    if len(weights) == 1 or weights[0].dtype is dtype:
        return [packed(cast_to(tensor, dtype)) for tensor in weights]
    layout = torch.contiguous_format
    casts = [torch.empty_like(tensor, dtype=dtype, memory_format=layout) for tensor in weights]
    torch._foreach_copy_(casts, list(weights))
    return casts


class _ConvNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chains: list[Chain], x: Tensor, *parameters: Tensor) -> Tensor:
        forward = _Forward(x, parameters[::3], training=True)
        out = forward.run(chains, x)
        ctx.save_for_backward(*parameters, x, *forward.tensors)
        ctx.chains, ctx.launchers = chains, forward.launchers
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chains, (_, needs_x, *needs_parameters) = ctx.chains, ctx.needs_input_grad
        saved = list(ctx.saved_tensors)
        if torch.is_grad_enabled():
            count = len(needs_parameters)
            return None, *_differentiable_backward(chains, saved[count], saved[:count], grad)
        # As separate nodes would, let go of each stage's tensors before the next ones are made.
        ctx.maybe_clear_saved_tensors()
        backward = _Backward(saved, ctx.launchers, needs_parameters)
        return None, backward.run(chains, packed(grad), needs_x), *backward.grads


class _Backward:
    """Undoes stages, from the last that ran. `saved` starts with all the parameters."""

    def __init__(
        self, saved: list[Tensor], launchers: list[LayerLaunchers], needs_parameters: list[bool]
    ) -> None:
        self._saved, self._launchers, self._needs = saved, launchers, needs_parameters
        self._remaining = len(launchers)
        self.grads: list[Tensor | None] = [None] * len(needs_parameters)

    def run(self, chains: list[Chain], grad: Any, needs_x: bool) -> Tensor | None:
        for chain in reversed(chains):
            adds = chain.shortcut is not None
            needs_input, owns_grad = needs_x or chain is not chains[0], chain is not chains[-1]
            grad, grad_added = self._undo(chain.main, grad, needs_input, adds, owns_grad)
            if chain.shortcut:
                grad_added, _ = self._undo(chain.shortcut, grad_added, needs_input, False, True)
            if needs_input and adds:
                grad.add_(grad_added)
            del grad_added
        return grad

    def _undo(
        self, stages: list[Stage], grad: Any, needs_x: bool, adds: bool, owns_grad: bool
    ) -> tuple[Any, Any]:
        """The gradients of a branch's input and, if it `adds` one, of its residual."""
        saved, grads, grad_residual = self._saved, self.grads, None
        gate = saved.pop() if adds else None
        for stage in reversed(stages):
            self._remaining -= 1
            launchers, at = self._launchers[self._remaining], 3 * self._remaining
            x, cast, y, moments = saved[-4:]
            del saved[-4:]
            grad, grads[at + 1], grads[at + 2], of_residual = launchers.norm.backward(
                grad, y, gate, moments, saved[at + 1], saved[at + 2], stage.relu, owns_grad
            )
            if gate is not None:
                grad_residual, gate = of_residual, None
            kernel_map, adjoint, owns_grad = stage.kernel_map, stage.adjoint, True
            del y
            if self._needs[at]:
                grads[at] = launchers.weight_grad(*(grad, x) if adjoint else (x, grad), kernel_map)
            del x
            if needs_x or stage is not stages[0]:
                grad = launchers.input_grad(grad, cast, None, kernel_map, not adjoint)
        return grad if needs_x else None, grad_residual


def _differentiable_backward(
    chains: list[Chain], x: Tensor, parameters: list[Tensor], grad: Tensor
) -> list[Tensor | None]:
    """For higher derivatives: runs the chains again, from ops that autograd can follow."""
    # Aliases, or a layer used twice would also be credited with its effect on its own input.
    inputs = [t.view_as(t) for t in (x, *parameters)]
    remaining = iter(inputs[1:])

    def train(stage: Stage, x: Tensor, residual: Tensor | None) -> Tensor:
        weights, gamma, beta = (next(remaining) for _ in range(3))
        y = Convolve.apply(x, weights, None, stage.kernel_map, triton_backend(False), stage.adjoint)
        z = torch.nn.functional.batch_norm(y, None, None, gamma, beta, True, eps=stage.eps)
        z = z if residual is None else z + residual
        return z.relu() if stage.relu else z

    out, wanted = inputs[0], [t for t in inputs if t.requires_grad]
    for chain in chains:
        out = chain.run(out, train)
    grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
    return [next(grads) if t.requires_grad else None for t in inputs]
