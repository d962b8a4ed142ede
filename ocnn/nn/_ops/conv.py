"""The one convolution that every layer runs.

Three bilinear maps close under differentiation: the convolution, its adjoint and the weight
gradient. Each one's gradients are the other two, so derivatives of any order exist.
"""

import contextvars
from typing import Any, NamedTuple

import torch

from ocnn._dtypes import sum_dtype
from ocnn.nn._ops import registered
from ocnn.nn.kernels._backends import DEFAULT_MAX_BUFFER, Backend, choose_backend
from ocnn.nn.kernels._kernel_map import Identity, KernelMap


class ConvCall(NamedTuple):
    """All that tuning needs to know about a call."""

    kernel_map: KernelMap | Identity
    weights_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    depthwise: bool = False
    adjoint: bool = False
    input_grad: bool = True
    weight_grad: bool = True

    @classmethod
    def of(
        cls,
        x: torch.Tensor,
        dtype: torch.dtype,
        weights: torch.Tensor,
        kernel_map: KernelMap | Identity,
        adjoint: bool,
        depthwise: bool = False,
    ) -> "ConvCall":
        needs = (torch.is_grad_enabled() and t.requires_grad for t in (x, weights))
        return cls(kernel_map, weights.shape, dtype, x.device, depthwise, adjoint, *needs)


# While this holds a list, calls that would use Triton are noted in it and run on PyTorch.
noted_calls: contextvars.ContextVar[list[ConvCall] | None] = contextvars.ContextVar(
    "noted_calls", default=None
)


def convolve(
    x: torch.Tensor,
    weights: torch.Tensor,
    bias: torch.Tensor | None,
    kernel_map: KernelMap,
    *,
    adjoint: bool = False,
    depthwise: bool = False,
    use_triton: bool = True,
    max_buffer: int = DEFAULT_MAX_BUFFER,
) -> torch.Tensor:
    """Convolves `x`, whose shape the caller has checked. The result has its type, or autocast's.

    The weights are cast inside the autograd node, so their gradient is never rounded to 16 bits.
    """
    x = cast_to(x, compute_dtype(x))
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        geometry = kernel_map.table, kernel_map.sources, adjoint, kernel_map.symmetric
        return registered.convolve(x, weights, bias, *geometry, depthwise, use_triton, max_buffer)
    if use_triton and (noted := noted_calls.get()) is not None:
        noted.append(ConvCall.of(x, x.dtype, weights, kernel_map, adjoint, depthwise))
        use_triton = False
    backend = choose_backend(x, kernel_map.taps, depthwise, use_triton, max_buffer)
    return Convolve.apply(x, weights, bias, kernel_map, backend, adjoint)


def cast_to(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, which spends microseconds on its arguments even if it has nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    """Autocast's type where that is on, except for float64; otherwise the tensor's own."""
    kind = "cuda" if x.is_cuda else x.device.type
    # torch.compile in 2.11 cannot trace the question, so the usual devices are not asked.
    available = kind in ("cuda", "cpu") or torch.amp.is_autocast_available(kind)
    if available and torch.is_autocast_enabled(kind):
        return x.dtype if x.dtype == torch.float64 else torch.get_autocast_dtype(kind)
    return x.dtype


class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor | None,
        kernel_map: KernelMap,
        backend: Backend,
        adjoint: bool,
    ) -> torch.Tensor:
        cast = cast_to(weights, x.dtype)
        # Each operand is needed only for the other's gradient.
        needs_x, needs_weights = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weights else None, *(weights, cast) * needs_x)
        ctx.operator = kernel_map, backend, adjoint
        return backend.convolve(x, cast, bias, kernel_map, adjoint)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kernel_map, backend, adjoint = ctx.operator
        x, *saved_weights = ctx.saved_tensors
        needs_x, needs_weights, needs_bias = ctx.needs_input_grad[:3]
        # Only a higher derivative needs autograd nodes, which cost as much as a launch.
        higher_order = torch.is_grad_enabled()
        grad = grad.contiguous()
        grad_x = grad_weights = grad_bias = None
        if needs_x:
            weights, cast = saved_weights
            if higher_order:
                grad_x = Convolve.apply(grad, weights, None, kernel_map, backend, not adjoint)
            else:
                grad_x = backend.convolve(grad, cast, None, kernel_map, not adjoint)
        if needs_weights:
            at_sources, at_targets = (grad, x) if adjoint else (x, grad)
            if higher_order:
                grad_weights = _WeightGrad.apply(at_sources, at_targets, kernel_map, backend)
            else:
                grad_weights = backend.weight_grad(at_sources, at_targets, kernel_map)
        if needs_bias:
            grad_bias = grad.sum(0, dtype=sum_dtype(grad.dtype))
        return grad_x, grad_weights, grad_bias, None, None, None


class _WeightGrad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        at_sources: torch.Tensor,
        at_targets: torch.Tensor,
        kernel_map: KernelMap,
        backend: Backend,
    ) -> torch.Tensor:
        ctx.save_for_backward(at_sources, at_targets)
        ctx.operator = kernel_map, backend
        return backend.weight_grad(at_sources, at_targets, kernel_map)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        at_sources, at_targets = ctx.saved_tensors
        grad_sources = grad_targets = None
        if ctx.needs_input_grad[0]:
            grad_sources = Convolve.apply(at_targets, grad, None, *ctx.operator, True)
        if ctx.needs_input_grad[1]:
            grad_targets = Convolve.apply(at_sources, grad, None, *ctx.operator, False)
        return grad_sources, grad_targets, None, None
