"""The two products that a backend computes, and the rule that differentiates them.

Three bilinear maps close under differentiation: the convolution, the transposed convolution and
the weight gradient. Each one's gradients are the other two, so derivatives of any order exist.
"""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from ocnn._runtime import join_side_stream, on_side_stream
from ocnn._support import sum_dtype

# A `KernelMap`, or what stands for one in a recorded graph.
Map = TypeVar("Map", contravariant=True)


class Backend(Protocol[Map]):
    """Weights are (taps, a, b), or (taps, 1, channels) if depthwise, in the dtype of the rows."""

    def convolve(
        self, x: Tensor, weights: Tensor, bias: Tensor | None, kernel_map: Map, transposed: bool
    ) -> Tensor:
        """(sources, a) to (targets, b), or the other way if `transposed`."""

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: Map) -> Tensor:
        """(sources, a) and (targets, b) to the weights' shape, in float32 or wider."""


def input_gradient(
    backend: Backend[Map], kernel_map: Map, transposed: bool, grad: Tensor, weights: Tensor
) -> Tensor:
    return backend.convolve(grad, weights, None, kernel_map, not transposed)


def weight_gradient(
    backend: Backend[Map], kernel_map: Map, transposed: bool, grad: Tensor, x: Tensor
) -> Tensor:
    at_sources, at_targets = (grad, x) if transposed else (x, grad)
    return backend.weight_grad(at_sources, at_targets, kernel_map)


def convolve_backward(
    backend: Backend[Map],
    kernel_map: Map,
    transposed: bool,
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `convolve` for x, the weights and the bias, or None where `needs` is False.

    `x` is read only for the weights' gradient, and `weights` only for that of x.
    """
    operator = backend, kernel_map, transposed
    grad_weights = on_side_stream(weight_gradient, *operator, grad, x) if needs[1] else None
    grad_x = input_gradient(*operator, grad, weights) if needs[0] else None
    grad_bias = grad.sum(0, dtype=sum_dtype(grad.dtype)) if needs[2] else None
    join_side_stream()
    return grad_x, grad_weights, grad_bias


def weight_grad_backward(
    backend: Backend[Map],
    kernel_map: Map,
    grad: Tensor,
    at_sources: Tensor,
    at_targets: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `weight_grad` for its two operands, or None where `needs` is False."""
    return (
        backend.convolve(at_targets, grad, None, kernel_map, True) if needs[0] else None,
        backend.convolve(at_sources, grad, None, kernel_map, False) if needs[1] else None,
    )
