"""The two products that a backend computes, the rule that differentiates them, and which runs.

Three bilinear maps close under differentiation: the convolution, the transposed convolution and
the weight gradient. Each one's gradients are the other two, so derivatives of any order exist.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from ocnn._backends.torch_backend import CompositeBackend, TorchBackend
from ocnn._backends.triton_backend import GroupedBackend, TritonBackend, needs_tap_groups
from ocnn._operands import KernelMap, MapSpec
from ocnn._runtime import TRITON_DISABLED, Route, join_side_stream, on_side_stream, why_not_triton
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


# From the route of a convolution to the backend that runs it

DEFAULT_MAX_BUFFER = int(2e8)

_reported: set[str] = set()


class ConvOptions(NamedTuple):
    """All that a layer says about its convolution, apart from the operands and the kernel map.

    A field that the fused path does not know turns that path off, unless it has its default.

    Attributes:
        tf32_is_opt_in: If True, TF32 also needs PyTorch's setting, which is off by default.
    """

    transposed: bool = False
    depthwise: bool = False
    use_triton: bool = True
    max_buffer: int = DEFAULT_MAX_BUFFER
    tf32_is_opt_in: bool = False


def choose_backend(
    route: Route, x: Tensor, spec: MapSpec, options: ConvOptions
) -> Backend[KernelMap]:
    """The backend that convolves `x`. A GPU that has to fall back to PyTorch says why, once."""
    if route is Route.COMPOSITE:
        return CompositeBackend(options.depthwise)
    if route is Route.TRITON and not needs_tap_groups(spec):
        return TritonBackend(options.depthwise, options.tf32_is_opt_in)
    if route is Route.TRITON and spec.one_to_one:
        return GroupedBackend(options.depthwise, options.tf32_is_opt_in)
    if x.is_cuda and options.use_triton:
        repeats = f"a column of its table of {spec.taps} taps names a row twice"
        reason = repeats if route is Route.TRITON else why_not_triton(x.device, x.dtype)
        if reason and reason != TRITON_DISABLED and reason not in _reported:
            _reported.add(reason)
            warnings.warn(f"Octree convolution runs on PyTorch: {reason}.", stacklevel=2)
    return TorchBackend(options.depthwise, options.max_buffer)
