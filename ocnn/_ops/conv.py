"""The one convolution that every layer runs: autocast, the route, and autograd."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ocnn._backends import (
    Backend,
    CompositeBackend,
    ConvOptions,
    GroupedBackend,
    TritonBackend,
    choose_backend,
    convolve_backward,
    weight_grad_backward,
)
from ocnn._operands import KernelMap
from ocnn._ops import registered
from ocnn._runtime import (
    NotDeferrable,
    Route,
    RowsOfCall,
    aligned_cast,
    choose_route,
    compute_dtype,
    deferrable,
    is_batched,
    needs_grad,
    private,
)
from ocnn._support import ShapeError, cast_to
from ocnn._voxels import VoxelMap
from ocnn.octree._levels import LevelMap, MapRecipe


class ConvCall(NamedTuple):
    """All that tuning needs to know about a call."""

    kernel_map: KernelMap
    weights_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    options: ConvOptions = ConvOptions()
    input_grad: bool = True
    weight_grad: bool = True

    @classmethod
    def of(
        cls, x: Tensor, weights: Tensor, kernel_map: KernelMap, options: ConvOptions
    ) -> "ConvCall":
        needs = needs_grad(x), needs_grad(weights)
        return cls(kernel_map, weights.shape, compute_dtype(x), x.device, options, *needs)


# While this holds a list, calls that want Triton are appended to it and run on PyTorch. Tuning
# finds a model's convolutions in this way, without compiling any.
noted_calls: contextvars.ContextVar[list[ConvCall] | None] = contextvars.ContextVar(
    "noted_calls", default=None
)


def check_operands(
    x: Tensor, in_channels: int, **parameters: tuple[Tensor | None, tuple[int, ...]]
) -> None:
    """Checks a layer's features, and each of its parameters against the shape that it must have."""
    if x.dim() != 2 or x.shape[1] != in_channels:
        raise ShapeError(
            f"Expected data of shape (rows, {in_channels}), to match in_channels, but got "
            f"{tuple(x.shape)}."
        )
    if not x.is_floating_point():
        raise TypeError(f"The features' dtype is {x.dtype}; convert them with .float().")
    for name, (parameter, shape) in parameters.items():
        if parameter is None:
            continue
        if parameter.shape != shape:
            raise ShapeError(f"The {name} must have shape {shape}, not {tuple(parameter.shape)}.")
        if parameter.device != x.device:
            raise ValueError(
                f"The data is on device {x.device} but the {name} on {parameter.device}; "
                f"use model.to('{x.device}')."
            )


def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    kernel_map: KernelMap | MapRecipe,
    options: ConvOptions,
) -> Tensor:
    """Convolves `x`, whose shape the caller has checked, in its own dtype or in autocast's."""
    x = cast_to(x, compute_dtype(x))
    route = choose_route(x.device, x.dtype, options.use_triton)
    # After a graph break, a recipe may arrive here in eager mode.
    if route is Route.OPERATOR or isinstance(kernel_map, MapRecipe):
        return registered.convolve(x, weights, bias, kernel_map, options)
    if options.use_triton and (noted := noted_calls.get()) is not None:
        noted.append(ConvCall.of(x, weights, kernel_map, options))
        return convolve(x, weights, bias, kernel_map, options._replace(use_triton=False))
    backend = choose_backend(route, x, kernel_map.spec, options)
    if route is Route.COMPOSITE:
        return backend.convolve(x, weights, bias, kernel_map, options.transposed)
    return _Convolve.apply(x, weights, bias, kernel_map, options.transposed, backend)


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` on the Triton route. cuBLAS takes twice as long if a width is no multiple of 8."""
    x, rows = cast_to(x, compute_dtype(x)), KernelMap.identity(x.shape[0])
    return _Convolve.apply(x, weight, bias, rows, True, TritonBackend(depthwise=False))


def differentiable_backend(backend: Any, grad: Tensor) -> Backend[KernelMap]:
    """`backend` for a backward pass that is itself differentiated, or is batched by vmap.

    It takes weights of any dtype.
    """
    return CompositeBackend(backend.depthwise) if is_batched(grad) else _Differentiable(backend)


def releases_context(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` whose context holds a kernel map, which autograd cannot save or free.

    Without it, each table and its plans live as long as the loss does. The backward pass builds
    more plans, so those of all levels would add up at its end. `backward` has to read
    `ctx.saved_tensors` first, so that a second pass gets PyTorch's error about `retain_graph`.
    """

    @functools.wraps(backward)
    def run_and_release(ctx: Any, *grads: Any) -> Any:
        result = backward(ctx, *grads)
        if not private.is_graph_kept():
            vars(ctx).clear()
        return result

    return run_and_release


class _Differentiable(NamedTuple):
    """A backend whose products autograd can follow."""

    backend: Backend[KernelMap]

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
    ) -> Tensor:
        return _Convolve.apply(x, weights, bias, kernel_map, transposed, self.backend)

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: KernelMap) -> Tensor:
        return _WeightGrad.apply(at_sources, at_targets, kernel_map, self.backend)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
        backend: Backend[KernelMap],
    ) -> Tensor:
        # Casting inside the node means that the weights' gradient is never rounded to 16 bits.
        cast = aligned_cast(weights, x.dtype)
        # Each operand is needed only for the other's gradient.
        needs_x, needs_weights = ctx.needs_input_grad[:2]
        saved_weights = (weights, cast) if needs_x else (None, None)
        ctx.save_for_backward(x if needs_weights else None, *saved_weights)
        ctx.kernel_map, ctx.transposed, ctx.backend = kernel_map, transposed, backend
        if not needs_x and isinstance(backend, GroupedBackend):
            # The tile plans of a wide first layer are as large as its table, and only the input's
            # gradient would read them again.
            ctx.kernel_map = KernelMap(kernel_map.table, kernel_map.spec)
        return backend.convolve(x, cast, bias, kernel_map, transposed)

    @staticmethod
    @releases_context
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, cast = ctx.saved_tensors
        # An autograd node costs as much as a launch, so only a higher derivative gets them.
        if torch.is_grad_enabled() or is_batched(grad):
            backend = differentiable_backend(ctx.backend, grad)
        else:
            backend, weights = ctx.backend, cast
        operands = grad.contiguous(), x, weights, ctx.needs_input_grad
        grads = convolve_backward(backend, ctx.kernel_map, ctx.transposed, *operands)
        return *grads, None, None, None


class _WeightGrad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        at_sources: Tensor,
        at_targets: Tensor,
        kernel_map: KernelMap,
        backend: Backend[KernelMap],
    ) -> Tensor:
        ctx.save_for_backward(at_sources, at_targets)
        ctx.kernel_map, ctx.backend = kernel_map, backend
        return backend.weight_grad(at_sources, at_targets, kernel_map)

    @staticmethod
    @releases_context
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        at_sources, at_targets = ctx.saved_tensors
        operands = grad, at_sources, at_targets, ctx.needs_input_grad
        backend = differentiable_backend(ctx.backend, grad)
        return *weight_grad_backward(backend, ctx.kernel_map, *operands), None, None


# A convolution as every layer hands it over, to be run at once, fused or deferred


class MappedConv(NamedTuple):
    """A layer's own parameters, and which rows meet.

    Attributes:
        rows: None if each row meets only itself. The weights are then a matrix.
        arrange: From the weights and `options` to a view of them in the kernels' layout. It is
            applied late, so that a graph reads a parameter where it lies.
    """

    weights: Tensor
    bias: Tensor | None
    rows: LevelMap | VoxelMap | None
    options: ConvOptions
    arrange: Callable[[Tensor, ConvOptions], Tensor] | None = None

    def operands(self) -> tuple[Tensor, Tensor | None, Any]:
        """The weights, the bias and the kernel map, as `convolve` takes them."""
        weights, bias, rows, options, arrange = self
        return (
            weights if arrange is None else arrange(weights, options),
            bias if bias is None or bias.dim() == 1 else bias.view(-1),
            None if rows is None else rows.built(),
        )


def rows_through(x: Tensor, convs: Sequence[MappedConv]) -> RowsOfCall:
    """The rows that some convolutions read and write, one after another."""
    ends: list[Any] = []
    for _, _, rows, options, _ in convs:
        if rows is None:
            continue
        route = choose_route(x.device, compute_dtype(x), options.use_triton)
        if x.is_cuda and route is not Route.TRITON:
            raise NotDeferrable("a convolution runs on PyTorch, which waits for the GPU")
        ends += rows.ends()[:: -1 if options.transposed else 1]
    return ([(x, ends[0])], ends[-1:]) if ends else ([], [x])


@deferrable(lambda x, conv: rows_through(x, [conv]), role="conv")
def convolve_mapped(x: Tensor, conv: MappedConv) -> Tensor:
    """Convolves `x`, whose shape the caller has checked."""
    weights, bias, kernel_map = conv.operands()
    if kernel_map is not None:
        return convolve(x, weights, bias, kernel_map, conv.options)
    weights = cast_to(weights if conv.options.transposed else weights.t(), x.dtype)
    return linear(x, weights, None if bias is None else cast_to(bias, x.dtype))
