"""Convolutions, their batch norms, a residual and ReLU as one op, on Triton only.

A training step is bound by the host, so one autograd node for a whole residual block counts for
more than the passes over memory that fusing saves.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ocnn._launch import packed
from ocnn.nn._ops.chain import Chain, Stage
from ocnn.nn._ops.conv import Convolve, cast_to
from ocnn.nn.kernels._triton.epilogue import Epilogue
from ocnn.nn.kernels._triton.norm import batch_norm_for
from ocnn.nn.kernels._triton_backend import TritonBackend

_BACKEND = TritonBackend(depthwise=False)


def conv_norm(x: Tensor, chain: Chain, training: bool) -> Tensor:
    """Runs the chain, whose shapes the caller has checked. Out of training it has no gradients."""
    if training:
        return _ConvNorm.apply(chain, x, *chain.parameters())
    return chain.run(x, _infer)


def _epilogue(stage: Stage, residual: Tensor | None, spare: Tensor) -> Epilogue:
    added = spare if residual is None else packed(residual)
    return Epilogue(*stage.norm, added, stage.eps, residual is not None, stage.relu)


def _infer(stage: Stage, x: Tensor, residual: Tensor | None) -> Tensor:
    weights, epilogue = cast_to(stage.weights, x.dtype), _epilogue(stage, residual, x)
    return _BACKEND.convolve_and_finish(x, weights, stage.kernel_map, stage.adjoint, epilogue)


class _ConvNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, x: Tensor, *parameters: Tensor) -> Tensor:
        saved: list[Tensor] = []
        out = chain.run(x, functools.partial(_train, saved))
        # Only behind a residual does the ReLU's input not follow from the convolution's output.
        ctx.save_for_backward(*parameters, *saved, None if chain.shortcut is None else out)
        ctx.chain = chain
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
        tape = _Tape(saved, needs_parameters)
        grad_x, grad_shortcut = tape.unwind(chain.main, packed(grad), needs_x, saved.pop())
        if chain.shortcut:
            grad_shortcut, _ = tape.unwind(chain.shortcut, grad_shortcut, needs_x, None)
        if needs_x and chain.shortcut is not None:
            grad_x.add_(grad_shortcut)
        return None, grad_x, *tape.grads


def _train(saved: list[Tensor], stage: Stage, x: Tensor, residual: Tensor | None) -> Tensor:
    cast = cast_to(stage.weights, x.dtype)
    y = _BACKEND.convolve(x, cast, None, stage.kernel_map, stage.adjoint)
    norm = batch_norm_for(y.device, y.dtype, stage.norm[0].dtype, y.shape[1])
    out, moments = norm.train(y, _epilogue(stage, residual, y), stage.batches, stage.momentum)
    saved += x, cast, y, moments
    return out


class _Tape:
    """Undoes stages from the last that ran. `saved` is the parameters, then what `_train` kept."""

    def __init__(self, saved: list[Tensor], needs_parameters: list[bool]) -> None:
        self._saved, self._needs = saved, needs_parameters
        self.grads: list[Tensor | None] = []  # of the parameters of the stages undone

    def unwind(
        self, stages: list[Stage], grad: Any, needs_x: bool, gate: Tensor | None
    ) -> tuple[Any, Any]:
        """The gradients of a branch's input and, if its output `gate` is given, of its residual."""
        saved, grad_residual = self._saved, None
        for i in reversed(range(len(stages))):
            kernel_map, adjoint = stages[i].kernel_map, stages[i].adjoint
            moments, y, cast, x = saved.pop(), saved.pop(), saved.pop(), saved.pop()
            at = len(self._needs) - len(self.grads) - 3
            gamma, beta = saved[at + 1], saved[at + 2]
            norm = batch_norm_for(y.device, y.dtype, gamma.dtype, y.shape[1])
            grad, grad_gamma, grad_beta, of_residual = norm.backward(
                grad, y, gate, moments, gamma, beta, stages[i].relu
            )
            if gate is not None:
                grad_residual = of_residual
            del y
            gate = grad_weights = None
            if self._needs[at] and adjoint:
                grad_weights = _BACKEND.weight_grad(grad, x, kernel_map)
            elif self._needs[at]:
                grad_weights = _BACKEND.weight_grad(x, grad, kernel_map)
            self.grads[:0] = grad_weights, grad_gamma, grad_beta
            del x
            grad = (
                _BACKEND.convolve(grad, cast, None, kernel_map, not adjoint)
                if i or needs_x
                else None
            )
        return grad, grad_residual


def _differentiable_backward(
    chain: Chain, x: Tensor, parameters: list[Tensor], grad: Tensor
) -> list[Tensor | None]:
    """For higher derivatives: runs the chain again, from ops that autograd can follow."""
    # Aliases, or a layer used twice would also be credited with its effect on its own input.
    inputs = [t.view_as(t) for t in (x, *parameters)]
    remaining = iter(inputs[1:])

    def train(stage: Stage, x: Tensor, residual: Tensor | None) -> Tensor:
        weights, gamma, beta = (next(remaining) for _ in range(3))
        y = Convolve.apply(x, weights, None, stage.kernel_map, _BACKEND, stage.adjoint)
        z = torch.nn.functional.batch_norm(y, None, None, gamma, beta, True, eps=stage.eps)
        z = z if residual is None else z + residual
        return z.relu() if stage.relu else z

    out, wanted = chain.run(inputs[0], train), [t for t in inputs if t.requires_grad]
    grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
    return [next(grads) if t.requires_grad else None for t in inputs]
