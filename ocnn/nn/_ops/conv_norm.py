"""Convolutions, their batch norms, a residual and ReLU as one op, on Triton only.

A training step is bound by the host, so one autograd node for a whole residual block counts for
more than the passes over memory that fusing saves.
"""

from typing import Any

import torch
from torch import Tensor

from ocnn._launch import packed
from ocnn.nn._ops.chain import Chain, Stage
from ocnn.nn._ops.conv import Convolve, cast_to
from ocnn.nn.kernels._backends import triton_backend
from ocnn.nn.kernels._layer_launchers import LayerLaunchers, launchers_for, settings_of
from ocnn.nn.kernels._triton.epilogue import Epilogue


def conv_norm(x: Tensor, chain: Chain, training: bool) -> Tensor:
    """Runs the chain, whose shapes the caller has checked. Out of training it has no gradients."""
    if training:
        return _ConvNorm.apply(chain, x, *chain.parameters())
    return chain.run(packed(x), _Forward(x, training=False).run_stage)


class _Forward:
    """Runs stages, and in training keeps what `_Backward` needs of each."""

    def __init__(self, x: Tensor, training: bool) -> None:
        self._settings, self._dtype, self._training = settings_of(x), x.dtype, training
        self.tensors: list[Tensor] = []
        self.launchers: list[LayerLaunchers] = []

    def run_stage(self, stage: Stage, x: Tensor, residual: Tensor | None) -> Tensor:
        weights, kernel_map, adjoint, norm, batches, momentum, eps, _, relu = stage
        launchers = launchers_for(self._settings, x, weights, norm[0], kernel_map, adjoint)
        cast = packed(cast_to(weights, self._dtype))
        has_residual = residual is not None
        epilogue = Epilogue(*norm, x if residual is None else residual, eps, has_residual, relu)
        if not self._training:
            return launchers.forward(x, cast, None, kernel_map, adjoint, epilogue)
        y = launchers.forward(x, cast, None, kernel_map, adjoint)
        out, moments = launchers.norm.train(y, epilogue, batches, momentum)
        self.tensors += x, cast, y, moments
        self.launchers.append(launchers)
        return out


class _ConvNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, x: Tensor, *parameters: Tensor) -> Tensor:
        forward = _Forward(x, training=True)
        out = chain.run(packed(x), forward.run_stage)
        # Only behind a residual does the ReLU's input not follow from the convolution's output.
        gate = None if chain.shortcut is None else out
        ctx.save_for_backward(*parameters, x, *forward.tensors, gate)
        ctx.chain, ctx.launchers = chain, forward.launchers
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chain, (_, needs_x, *needs_parameters) = ctx.chain, ctx.needs_input_grad
        saved = list(ctx.saved_tensors)
        if torch.is_grad_enabled():
            count = len(needs_parameters)
            return None, *_differentiable_backward(chain, saved[count], saved[:count], grad)
        # As separate nodes would, let go of each stage's tensors before the next ones are made.
        ctx.maybe_clear_saved_tensors()
        backward = _Backward(saved, ctx.launchers, needs_parameters)
        grad_x, grad_added = backward.undo(chain.main, packed(grad), needs_x, saved.pop(), False)
        if chain.shortcut:
            grad_added, _ = backward.undo(chain.shortcut, grad_added, needs_x, None, True)
        if needs_x and chain.shortcut is not None:
            grad_x.add_(grad_added)
        return None, grad_x, *backward.grads


class _Backward:
    """Undoes stages, from the last that ran. `saved` starts with all the parameters."""

    def __init__(
        self, saved: list[Tensor], launchers: list[LayerLaunchers], needs_parameters: list[bool]
    ) -> None:
        self._saved, self._launchers, self._needs = saved, launchers, needs_parameters
        self._remaining = len(launchers)
        self.grads: list[Tensor | None] = [None] * len(needs_parameters)

    def undo(
        self, stages: list[Stage], grad: Any, needs_x: bool, gate: Tensor | None, owns_grad: bool
    ) -> tuple[Any, Any]:
        """The gradients of a branch's input and, if its output `gate` is given, of its residual."""
        saved, grads, grad_residual = self._saved, self.grads, None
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
    chain: Chain, x: Tensor, parameters: list[Tensor], grad: Tensor
) -> list[Tensor | None]:
    """For higher derivatives: runs the chain again, from ops that autograd can follow."""
    # Aliases, or a layer used twice would also be credited with its effect on its own input.
    inputs = [t.view_as(t) for t in (x, *parameters)]
    remaining = iter(inputs[1:])

    def train(stage: Stage, x: Tensor, residual: Tensor | None) -> Tensor:
        weights, gamma, beta = (next(remaining) for _ in range(3))
        y = Convolve.apply(x, weights, None, stage.kernel_map, triton_backend(False), stage.adjoint)
        z = torch.nn.functional.batch_norm(y, None, None, gamma, beta, True, eps=stage.eps)
        z = z if residual is None else z + residual
        return z.relu() if stage.relu else z

    out, wanted = chain.run(inputs[0], train), [t for t in inputs if t.requires_grad]
    grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
    return [next(grads) if t.requires_grad else None for t in inputs]
