"""The convolution as operators of PyTorch's dispatcher, for whatever records a graph.

`torch.compile`, `torch.export` and `torch.jit.trace` see only tensors and numbers, so here a
`MapRecipe`, spread over the arguments `tensors` to `taps`, stands for the kernel map. A recipe
without settings is a bare table. Eager calls go around these, which cost 30 microseconds each.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ocnn._dtypes import sum_dtype
from ocnn.nn._octree_maps import MapRecipe, map_from_recipe
from ocnn.nn.kernels._backends import choose_backend
from ocnn.nn.kernels._kernel_map import KernelMap
from ocnn.octree._records import LOOKUP_TAGS

_maps = WeakTensorKeyDictionary()


def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    table: Tensor,
    sources: int,
    adjoint: bool,
    symmetric: bool,
    *options: Any,
) -> Tensor:
    """Over a bare table. The options are `depthwise`, `use_triton` and `max_buffer`."""
    recipe = MapRecipe([table], None, sources, table.shape[0], table.shape[1])
    return convolve_op(x, weights, bias, adjoint, *recipe, symmetric, *options)


def convolve_levels(
    x: Tensor, weights: Tensor, bias: Tensor | None, recipe: MapRecipe, adjoint: bool, *options: Any
) -> Tensor:
    """Over levels of an octree, with the options of `convolve`."""
    return convolve_op(x, weights, bias, adjoint, *recipe, False, *options)


def _map_of(recipe: MapRecipe, symmetric: bool) -> KernelMap:
    if recipe.settings is not None:
        return map_from_recipe(recipe)
    # A table's plans are kept for as long as the table lives.
    (table,), sources = recipe.tensors, recipe.sources
    kernel_map = _maps.get(table)
    if kernel_map is None or kernel_map.sources != sources:
        # An alias, since a value that held its own key would never be freed.
        kernel_map = _maps[table] = KernelMap(table.detach().contiguous(), sources, symmetric)
    return kernel_map


@torch.library.custom_op("ocnn::convolve", mutates_args=(), tags=LOOKUP_TAGS)
def convolve_op(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    adjoint: bool,
    tensors: list[Tensor],
    settings: list[int] | None,
    sources: int,
    targets: int,
    taps: int,
    symmetric: bool,
    depthwise: bool,
    use_triton: bool,
    max_buffer: int,
) -> Tensor:
    kernel_map = _map_of(MapRecipe(tensors, settings, sources, targets, taps), symmetric)
    backend = choose_backend(x, taps, depthwise, use_triton, max_buffer)
    return backend.convolve(x, weights.to(x.dtype), bias, kernel_map, adjoint)


@torch.library.custom_op("ocnn::weight_grad", mutates_args=(), tags=LOOKUP_TAGS)
def weight_grad_op(
    at_sources: Tensor,
    at_targets: Tensor,
    tensors: list[Tensor],
    settings: list[int] | None,
    sources: int,
    targets: int,
    taps: int,
    symmetric: bool,
    depthwise: bool,
    use_triton: bool,
    max_buffer: int,
) -> Tensor:
    kernel_map = _map_of(MapRecipe(tensors, settings, sources, targets, taps), symmetric)
    backend = choose_backend(at_sources, taps, depthwise, use_triton, max_buffer)
    return backend.weight_grad(at_sources, at_targets, kernel_map)


@convolve_op.register_fake
def _(x: Tensor, weights: Tensor, bias: Any, adjoint: bool, *rest: Any) -> Tensor:
    _, _, sources, targets, _, _, depthwise, *_ = rest
    channels = weights.shape[1 if adjoint and not depthwise else 2]
    return x.new_empty(sources if adjoint else targets, channels)


@weight_grad_op.register_fake
def _(at_sources: Tensor, at_targets: Tensor, *rest: Any) -> Tensor:
    _, _, _, _, taps, _, depthwise, *_ = rest
    shape = taps, 1 if depthwise else at_sources.shape[1], at_targets.shape[1]
    return at_sources.new_empty(shape, dtype=sum_dtype(at_sources.dtype))


def _save_convolve(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weights, _, ctx.adjoint, tensors, *ctx.numbers = inputs
    ctx.save_for_backward(x, weights, *tensors)


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple:
    x, weights, *tensors = ctx.saved_tensors
    needs_x, needs_weights, needs_bias = ctx.needs_input_grad[:3]
    grad_x = grad_weights = grad_bias = None
    if needs_x:
        grad_x = convolve_op(grad, weights, None, not ctx.adjoint, tensors, *ctx.numbers)
    if needs_weights:
        at_sources, at_targets = (grad, x) if ctx.adjoint else (x, grad)
        grad_weights = weight_grad_op(at_sources, at_targets, tensors, *ctx.numbers)
    if needs_bias:
        grad_bias = grad.sum(0, dtype=sum_dtype(grad.dtype))
    return grad_x, grad_weights, grad_bias, None, *_no_grads(tensors, ctx.numbers)


def _save_weight_grad(ctx: Any, inputs: tuple, output: Tensor) -> None:
    at_sources, at_targets, tensors, *ctx.numbers = inputs
    ctx.save_for_backward(at_sources, at_targets, *tensors)


def _weight_grad_backward(ctx: Any, grad: Tensor) -> tuple:
    at_sources, at_targets, *tensors = ctx.saved_tensors
    return (
        convolve_op(at_targets, grad, None, True, tensors, *ctx.numbers),
        convolve_op(at_sources, grad, None, False, tensors, *ctx.numbers),
        *_no_grads(tensors, ctx.numbers),
    )


def _no_grads(tensors: list[Tensor], numbers: list) -> list:
    return [[None] * len(tensors), *[None] * len(numbers)]


convolve_op.register_autograd(_convolve_backward, setup_context=_save_convolve)
weight_grad_op.register_autograd(_weight_grad_backward, setup_context=_save_weight_grad)
