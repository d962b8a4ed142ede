"""The convolution's two products as operators of PyTorch's dispatcher, for recorded graphs.

`torch.compile`, `torch.export` and `torch.jit.trace` see only tensors and numbers, so the operators
take a `MapRecipe` in place of the kernel map. Eager calls avoid them, as each costs 30
microseconds. Exported programs store the schemas: only add to them, at the end and with a default.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ocnn._backends import (
    Backend,
    ConvOptions,
    choose_backend,
    convolve_backward,
    weight_grad_backward,
)
from ocnn._operands import KernelMap, MapSpec
from ocnn._runtime import Mode, choose_route
from ocnn._support import sum_dtype
from ocnn.octree._levels import LOOKUP_TAGS, MapRecipe, map_from_recipe

_SHARED_SCHEMA = (
    "Tensor[] tensors, SymInt[]? settings, SymInt sources, SymInt targets, SymInt taps, "
    "bool symmetric, bool depthwise, bool use_triton, SymInt max_buffer, "
    "bool one_to_one=True, bool partition=False, bool tf32_is_opt_in=False"
)


class _Shared(NamedTuple):
    """The arguments that both operators end with: a recipe, its spec and the options.

    It is filled by name, so a field added to `MapSpec` or `ConvOptions` and not here is an error.
    """

    tensors: list[Tensor]
    settings: list[int] | None
    sources: int
    targets: int
    taps: int
    symmetric: bool
    depthwise: bool
    use_triton: bool
    max_buffer: int
    one_to_one: bool = True
    partition: bool = False
    tf32_is_opt_in: bool = False

    def resolve(self, x: Tensor) -> tuple[Backend[KernelMap], KernelMap]:
        spec = MapSpec(*(getattr(self, name) for name in MapSpec._fields))
        options = ConvOptions(**{name: getattr(self, name) for name in _SHARED_OPTIONS})
        route = choose_route(x.device, x.dtype, self.use_triton, Mode.EAGER)
        backend = choose_backend(route, x, spec, options)
        return backend, map_from_recipe(MapRecipe(self.tensors, self.settings, spec))


# The direction is an argument of the convolution alone.
_SHARED_OPTIONS = tuple(name for name in ConvOptions._fields if name != "transposed")


def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    kernel_map: KernelMap | MapRecipe,
    options: ConvOptions,
) -> Tensor:
    """Records the convolution. A map that is already built is recorded as its table."""
    if not isinstance(kernel_map, MapRecipe):
        assert kernel_map.table is not None
        kernel_map = MapRecipe([kernel_map.table], None, kernel_map.spec)
    fields = {name: getattr(kernel_map.spec, name) for name in MapSpec._fields}
    fields.update({name: getattr(options, name) for name in _SHARED_OPTIONS})
    shared = _Shared(kernel_map.tensors, kernel_map.settings, **fields)
    return _convolve_op(x, weights, bias, options.transposed, *shared)


@torch.library.custom_op(
    "ocnn::convolve",
    mutates_args=(),
    tags=LOOKUP_TAGS,
    schema=f"(Tensor x, Tensor weights, Tensor? bias, bool adjoint, {_SHARED_SCHEMA}) -> Tensor",
)
def _convolve_op(
    x: Tensor, weights: Tensor, bias: Tensor | None, transposed: bool, *shared: Any
) -> Tensor:
    backend, kernel_map = _Shared(*shared).resolve(x)
    return backend.convolve(x, weights.to(x.dtype), bias, kernel_map, transposed)


@torch.library.custom_op(
    "ocnn::weight_grad",
    mutates_args=(),
    tags=LOOKUP_TAGS,
    schema=f"(Tensor at_sources, Tensor at_targets, {_SHARED_SCHEMA}) -> Tensor",
)
def _weight_grad_op(at_sources: Tensor, at_targets: Tensor, *shared: Any) -> Tensor:
    backend, kernel_map = _Shared(*shared).resolve(at_sources)
    return backend.weight_grad(at_sources, at_targets, kernel_map)


@_convolve_op.register_fake
def _(x: Tensor, weights: Tensor, bias: Tensor | None, transposed: bool, *rest: Any) -> Tensor:
    shared = _Shared(*rest)
    channels = weights.shape[1 if transposed and not shared.depthwise else 2]
    return x.new_empty(shared.sources if transposed else shared.targets, channels)


@_weight_grad_op.register_fake
def _(at_sources: Tensor, at_targets: Tensor, *rest: Any) -> Tensor:
    shared = _Shared(*rest)
    shape = shared.taps, 1 if shared.depthwise else at_sources.shape[1], at_targets.shape[1]
    return at_sources.new_empty(shape, dtype=sum_dtype(at_sources.dtype))


class _OperatorBackend:
    """The operators as a backend, so that the one gradient rule serves them too."""

    def convolve(
        self, x: Tensor, weights: Tensor, bias: Tensor | None, kernel_map: _Shared, transposed: bool
    ) -> Tensor:
        return _convolve_op(x, weights, bias, transposed, *kernel_map)

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: _Shared) -> Tensor:
        return _weight_grad_op(at_sources, at_targets, *kernel_map)


def _save_convolve(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weights, _, ctx.transposed, tensors, *ctx.numbers = inputs
    ctx.save_for_backward(x, weights, *tensors)


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple:
    x, weights, *tensors = ctx.saved_tensors
    shared, needs = _Shared(tensors, *ctx.numbers), ctx.needs_input_grad
    grads = convolve_backward(_OperatorBackend(), shared, ctx.transposed, grad, x, weights, needs)
    return _padded_with_none(grads, needs)


def _save_weight_grad(ctx: Any, inputs: tuple, output: Tensor) -> None:
    at_sources, at_targets, tensors, *ctx.numbers = inputs
    ctx.save_for_backward(at_sources, at_targets, *tensors)


def _weight_grad_backward(ctx: Any, grad: Tensor) -> tuple:
    at_sources, at_targets, *tensors = ctx.saved_tensors
    shared, needs = _Shared(tensors, *ctx.numbers), ctx.needs_input_grad
    grads = weight_grad_backward(_OperatorBackend(), shared, grad, at_sources, at_targets, needs)
    return _padded_with_none(grads, needs)


def _padded_with_none(grads: tuple, needs: tuple) -> tuple:
    """`grads`, then None for each further argument, or a list of None for a list of tensors."""
    rest = needs[len(grads) :]
    return *grads, *([None] * len(need) if isinstance(need, list) else None for need in rest)


_convolve_op.register_autograd(_convolve_backward, setup_context=_save_convolve)
_weight_grad_op.register_autograd(_weight_grad_backward, setup_context=_save_weight_grad)
