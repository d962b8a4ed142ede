"""The convolution as operators of PyTorch's dispatcher, for whatever records a graph.

`torch.compile`, `torch.export` and `torch.jit.trace` see only tensors and numbers, so here the
table stands for its kernel map. Eager calls go around these, which cost 30 microseconds each.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ocnn.nn.kernels._backends import choose_backend
from ocnn.nn.kernels._kernel_map import KernelMap

_maps = WeakTensorKeyDictionary()


def _map_of(table: Tensor, sources: int, symmetric: bool) -> KernelMap:
    """Keeps a table's plans for as long as the table lives."""
    kernel_map = _maps.get(table)
    if kernel_map is None or kernel_map.sources != sources:
        # An alias, since a value that held its own key would never be freed.
        kernel_map = _maps[table] = KernelMap(table.detach().contiguous(), sources, symmetric)
    return kernel_map


@torch.library.custom_op("ocnn::convolve", mutates_args=())
def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    table: Tensor,
    sources: int,
    adjoint: bool,
    symmetric: bool,
    depthwise: bool,
    use_triton: bool,
    max_buffer: int,
) -> Tensor:
    backend = choose_backend(x, table.shape[1], depthwise, use_triton, max_buffer)
    return backend.convolve(
        x, weights.to(x.dtype), bias, _map_of(table, sources, symmetric), adjoint
    )


@torch.library.custom_op("ocnn::weight_grad", mutates_args=())
def weight_grad(
    at_sources: Tensor,
    at_targets: Tensor,
    table: Tensor,
    symmetric: bool,
    depthwise: bool,
    use_triton: bool,
    max_buffer: int,
) -> Tensor:
    backend = choose_backend(at_sources, table.shape[1], depthwise, use_triton, max_buffer)
    return backend.weight_grad(at_sources, at_targets, _map_of(table, len(at_sources), symmetric))


@convolve.register_fake
def _(
    x: Tensor, weights: Tensor, bias: Any, table: Tensor, sources: int, adjoint: bool, *flags: Any
) -> Tensor:
    depthwise = flags[1]
    rows = sources if adjoint else table.shape[0]
    return x.new_empty(rows, weights.shape[1 if adjoint and not depthwise else 2])


@weight_grad.register_fake
def _(at_sources: Tensor, at_targets: Tensor, table: Tensor, *flags: Any) -> Tensor:
    depthwise = flags[1]
    shape = table.shape[1], 1 if depthwise else at_sources.shape[1], at_targets.shape[1]
    return at_sources.new_empty(shape, dtype=torch.promote_types(at_sources.dtype, torch.float32))


def _save_convolve(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weights, _, table, ctx.sources, ctx.adjoint, *ctx.flags = inputs
    ctx.save_for_backward(x, weights, table)


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, table = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        grads[0] = convolve(grad, weights, None, table, ctx.sources, not ctx.adjoint, *ctx.flags)
    if ctx.needs_input_grad[1]:
        grads[1] = weight_grad(*((grad, x) if ctx.adjoint else (x, grad)), table, *ctx.flags)
    if ctx.needs_input_grad[2]:
        grads[2] = grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32))
    return tuple(grads)


def _save_weight_grad(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.flags = inputs[3:]


def _weight_grad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    at_sources, at_targets, table = ctx.saved_tensors
    sources = at_sources.shape[0]
    return (
        convolve(at_targets, grad, None, table, sources, True, *ctx.flags),
        convolve(at_sources, grad, None, table, sources, False, *ctx.flags),
        *[None] * (1 + len(ctx.flags)),
    )


convolve.register_autograd(_convolve_backward, setup_context=_save_convolve)
weight_grad.register_autograd(_weight_grad_backward, setup_context=_save_weight_grad)
