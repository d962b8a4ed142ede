"""Runs convolutions and their batch norms as one op, wherever nobody could tell the difference.

These checks run for every block in every step, so they read modules' dictionaries directly:
`Module.__getattr__` would double their cost.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ocnn import _backend
from ocnn.nn import OctreeConv, OctreeConvTriton, OctreeDeconv, octree_conv
from ocnn.nn._ops.chain import Chain, Stage
from ocnn.nn._ops.conv import ConvCall, cast_to, compute_dtype, noted_calls
from ocnn.nn.kernels._kernel_map import Identity, KernelMap
from ocnn.octree import Octree
from ocnn.octree._modes import hides_launches

# (main, shortcut): blocks that give `main(x)`, or with a shortcut `relu(main(x) + shortcut(x))`.
# A block that must be called is None.
Link = tuple[Sequence[nn.Module | None], Sequence[nn.Module | None] | None]

_CONVOLUTIONS = (OctreeConv, OctreeConvTriton, OctreeDeconv)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A subclass, such as a quantised weight, computes in its own way.
_PLAIN_TENSORS = (nn.Parameter, Tensor)
_GLOBAL_HOOKS = (
    torch_module._global_forward_hooks,
    torch_module._global_forward_pre_hooks,
    torch_module._global_backward_hooks,
    torch_module._global_backward_pre_hooks,
)


def plain_state(module: Any, *types: type) -> Any:
    """The module's attributes, if calling it would do just what one of these classes does."""
    if type(module) not in types:
        return None
    state = module.__dict__
    is_changed = (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )
    return None if is_changed else state


def fuse(links: Sequence[Link], data: Tensor, octree: Any, depth: int) -> Tensor | None:
    """Runs links in turn as one op, or returns None if their blocks have to be called.

    Bad input is never fused, so that it gets the layers' own errors. Not for use while compiling.
    """
    if type(data) is not Tensor or data.dtype not in _DTYPES or data.dim() != 2:
        return None
    dtype = compute_dtype(data)
    if _backend.triton_obstacle(data.device, dtype) or octree_conv.DISABLE_TRITON:
        return None
    if (
        any(_GLOBAL_HOOKS)
        or hides_launches()
        or not (chains := _chains(links, data, octree, depth))
    ):
        return None
    if chains[0].shortcut == [] and data.dtype is not dtype:  # The sum would be promoted.
        return None

    stages = [stage for chain in chains for stage in chain.stages()]
    if (noted := noted_calls.get()) is not None:
        weights, kernel_map, adjoint = stages[0][:3]
        if isinstance(kernel_map, Identity):  # Octree convolutions note themselves.
            noted.append(ConvCall.of(data, dtype, weights, kernel_map, adjoint))
        return None
    training, *others = {stage.training for stage in stages}
    parameters = [tensor for stage in stages for tensor in (stage.weights, *stage.norm[:2])]
    frozen = not training and torch.is_grad_enabled()
    if others or (frozen and any(tensor.requires_grad for tensor in (data, *parameters))):
        return None
    return _conv_norm()(cast_to(data, dtype), chains, parameters, training)


def _chains(links: Sequence[Link], data: Tensor, octree: Octree, depth: int) -> list[Chain] | None:
    chains, shape, where = [], tuple(data.shape), (data.get_device(), octree, depth)
    for main, shortcut in links:
        stages, out_shape = _branch(main, shape, where)
        added, added_shape = (
            (None, out_shape) if shortcut is None else _branch(shortcut, shape, where)
        )
        if not stages or added_shape != out_shape:
            return None
        if added is not None:
            stages[-1] = Stage(*stages[-1][:-1], relu=True)
        chains.append(Chain(stages, added))
        shape = out_shape
    return chains


def _branch(blocks: Sequence[Any], shape: tuple, where: tuple) -> tuple[list[Stage] | None, tuple]:
    """The blocks as stages and the shape of their output, or None and () if one cannot be."""
    stages = []
    for block in blocks:
        stage = None if block is None else _stage(block, *shape, *where)
        if stage is None:
            return None, ()
        stages.append(stage)
        rows = stage.kernel_map.sources if stage.adjoint else stage.kernel_map.targets
        shape = rows, stage.norm[0].numel()
    return stages, shape


def _stage(
    block: Any, rows: int, c_in: int, device: int, octree: Octree, depth: int
) -> Stage | None:
    """What the kernels need of a `ConvNormBlock`, or None if they cannot take it."""
    children, steps, pointwise = block._modules, block._steps, block._pointwise
    conv, bn, relu = children.get(steps[0]), children.get(steps[1]), "relu" in steps
    bn = plain_state(bn, nn.BatchNorm1d) if steps[1] == "bn" else None
    if not bn or (relu and not plain_state(children.get("relu"), nn.ReLU)):
        return None
    if pointwise:
        wrapper = plain_state(conv, pointwise)
        state = wrapper and plain_state(wrapper["_modules"].get("linear"), nn.Linear)
    else:
        state = plain_state(conv, *_CONVOLUTIONS)
    if not state or not (pointwise or conv.method == "triton"):
        return None
    parameters = state["_parameters"]
    weights = parameters.get("weight" if pointwise else "weights")
    if type(weights) not in _PLAIN_TENSORS or parameters.get("bias") is not None:
        return None

    kernel_map: KernelMap | Identity
    if pointwise:
        # A linear layer's weights are (out, in), like those of a deconvolution.
        kernel_map, adjoint, (c_out, expected) = Identity(rows, rows), True, weights.shape
    else:
        kernel_map, adjoint = conv._map(octree, depth, conv._pads_parents()), conv._transposed
        c_out, expected = state["out_channels"], state["in_channels"]
        if weights.shape != conv.weights_shape or kernel_map.table.get_device() != device:
            return None
    if c_in != expected or rows != (kernel_map.targets if adjoint else kernel_map.sources):
        return None
    if weights.get_device() != device or kernel_map.sources < 2 or kernel_map.targets < 2:
        return None

    norm, batches = _norm_vectors(bn, c_out, device), bn["_buffers"].get("num_batches_tracked")
    if norm is None or batches is None or bn["momentum"] is None or not bn["track_running_stats"]:
        return None
    if batches.dtype is not torch.int64 or batches.get_device() != device:
        return None
    momentum, eps = float(bn["momentum"]), float(bn["eps"])
    return Stage(weights, kernel_map, adjoint, norm, batches, momentum, eps, bn["training"], relu)


def _norm_vectors(bn: dict[str, Any], channels: int, device: int) -> Any:
    parameters, buffers = bn["_parameters"], bn["_buffers"]
    gamma = parameters.get("weight")
    if gamma is None or (dtype := gamma.dtype) not in _DTYPES:
        return None
    vectors = gamma, parameters.get("bias"), buffers.get("running_mean"), buffers.get("running_var")
    for vector in vectors:
        if vector is None or vector.dtype is not dtype or vector.numel() != channels:
            return None
        if vector.get_device() != device or not vector.is_contiguous():
            return None
    return vectors


@functools.cache
def _conv_norm() -> Callable[..., Tensor]:
    from ocnn.nn._ops.conv_norm import conv_norm  # imports Triton

    return conv_norm
