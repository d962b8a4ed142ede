"""Convolution, batch norm, residual and ReLU as one op, on Triton only.

A training step is bound by the host, so one autograd node and two launches each way for all that
follows the convolution count for more than the passes over memory that they save.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ocnn._launch import packed
from ocnn.nn._ops.conv import Convolve, cast_to
from ocnn.nn.kernels._kernel_map import Identity, KernelMap
from ocnn.nn.kernels._triton.epilogue import Epilogue
from ocnn.nn.kernels._triton.norm import batch_norm_for
from ocnn.nn.kernels._triton_backend import TritonBackend


class Norm(NamedTuple):
    """The state of a `BatchNorm1d`. Its vectors are contiguous and have one type."""

    gamma: Tensor
    beta: Tensor
    running_mean: Tensor
    running_var: Tensor
    batches: Tensor
    momentum: float
    eps: float
    training: bool


_BACKEND = TritonBackend(depthwise=False)


def conv_norm(
    x: Tensor,
    weights: Tensor,
    kernel_map: KernelMap | Identity,
    adjoint: bool,
    norm: Norm,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """`relu(norm(convolve(x)) + residual)`.

    The caller has checked the shapes, and that `x` and the output have two rows or more. The
    residual has the output's shape and `x`'s type. Out of training, there are no gradients.
    """
    if norm.training:
        operator = kernel_map, _BACKEND, adjoint
        return _ConvNorm.apply(x, weights, norm.gamma, norm.beta, residual, operator, norm, relu)
    epilogue = _epilogue(norm, residual, relu, x)
    return _BACKEND.convolve_and_finish(x, cast_to(weights, x.dtype), kernel_map, adjoint, epilogue)


def _epilogue(norm: Norm, residual: Tensor | None, relu: bool, spare: Tensor) -> Epilogue:
    added = spare if residual is None else packed(residual)
    return Epilogue(*norm[:4], added, norm.eps, int(residual is not None), int(relu))


class _ConvNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gamma: Tensor,
        beta: Tensor,
        residual: Tensor | None,
        operator: tuple,
        norm: Norm,
        relu: bool,
    ) -> Tensor:
        kernel_map, backend, adjoint = operator
        cast = cast_to(weights, x.dtype)
        y = backend.convolve(x, cast, None, kernel_map, adjoint)
        kernels = batch_norm_for(y.device, y.dtype, gamma.dtype, y.shape[1])
        epilogue = _epilogue(norm, residual, relu, y)
        out, moments = kernels.train(y, epilogue, norm.batches, norm.momentum)
        has_residual = residual is not None
        gate = out if has_residual and relu else None
        ctx.save_for_backward(x, weights, cast, y, gate, moments, gamma, beta)
        ctx.settings = operator, kernels, norm.eps, has_residual, relu
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return *_differentiable_backward(ctx, grad), None, None, None
        x, _, cast, *of_norm = ctx.saved_tensors
        (kernel_map, backend, adjoint), kernels, _, has_residual, relu = ctx.settings
        grad_y, *norm_grads = kernels.backward(packed(grad), *of_norm, has_residual, relu)
        # As separate nodes would, let go of the norm's tensors before the next ones are made.
        del of_norm
        ctx.maybe_clear_saved_tensors()
        grad_x = grad_weights = None
        needs_x, needs_weights = ctx.needs_input_grad[:2]
        if needs_weights:
            grad_weights = backend.weight_grad(
                *((grad_y, x) if adjoint else (x, grad_y)), kernel_map
            )
        if needs_x:
            grad_x = backend.convolve(grad_y, cast, None, kernel_map, not adjoint)
        return grad_x, grad_weights, *norm_grads, None, None, None


def _differentiable_backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """For higher derivatives: runs the block again, from ops that autograd can follow."""
    x, weights, _, _, gate, _, gamma, beta = ctx.saved_tensors
    operator, _, eps, has_residual, relu = ctx.settings
    # Aliases, or a layer used twice would also be credited with its effect on its own input.
    x, weights, gamma, beta = inputs = [t.view_as(t) for t in (x, weights, gamma, beta)]
    y = Convolve.apply(x, weights, None, *operator)
    z = torch.nn.functional.batch_norm(y, None, None, gamma, beta, training=True, eps=eps)
    if relu:
        grad = grad.masked_fill((gate if has_residual else z) <= 0, 0)
    wanted = [t for t in inputs if t.requires_grad]
    grads = iter(torch.autograd.grad(z, wanted, grad, create_graph=True) if wanted else ())
    return [
        *(next(grads) if t.requires_grad else None for t in inputs),
        grad if has_residual else None,
    ]
