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


def fuse(
    main: Sequence[Any], shortcut: Sequence[Any] | None, data: Tensor, octree: Any, depth: int
) -> Tensor | None:
    """Runs blocks as one op, or returns None if their children have to be called in turn.

    The result is `main(data)`, or with a shortcut `relu(main(data) + shortcut(data))`. None
    stands for a block that must be called. Bad input is never fused, so that it gets the layers'
    own errors. Not for use while compiling.
    """
    if type(data) is not Tensor or data.dtype not in _DTYPES or data.dim() != 2:
        return None
    dtype = compute_dtype(data)
    if _backend.triton_obstacle(data.device, dtype) or octree_conv.DISABLE_TRITON:
        return None
    if any(_GLOBAL_HOOKS) or hides_launches():
        return None
    stages, shape = _branch(main, data, octree, depth)
    if stages is None:
        return None
    chain = Chain(stages, None)
    if shortcut is not None:
        added, added_shape = _branch(shortcut, data, octree, depth)
        # The sum must have nothing to broadcast or promote.
        if added is None or added_shape != shape or not (added or data.dtype is dtype):
            return None
        stages[-1] = stages[-1]._replace(relu=True)
        chain = Chain(stages, added)

    if (noted := noted_calls.get()) is not None:
        weights, kernel_map, adjoint = stages[0][:3]
        if isinstance(kernel_map, Identity):  # Octree convolutions note themselves.
            noted.append(ConvCall.of(data, dtype, weights, kernel_map, adjoint))
        return None
    training = stages[0].training
    if any(stage.training != training for stage in chain.stages()):
        return None
    frozen = not training and torch.is_grad_enabled()
    if frozen and any(tensor.requires_grad for tensor in (data, *chain.parameters())):
        return None
    return _conv_norm()(cast_to(data, dtype), chain, training)


def _branch(
    blocks: Sequence[Any], data: Tensor, octree: Octree, depth: int
) -> tuple[list[Stage] | None, tuple[int, int]]:
    """The blocks as stages, if all can be, and the shape of their output."""
    stages, (rows, channels), device = [], data.shape, data.get_device()
    for block in blocks:
        stage = None if block is None else _stage(block, rows, channels, device, octree, depth)
        if stage is None:
            return None, (0, 0)
        stages.append(stage)
        rows = stage.kernel_map.sources if stage.adjoint else stage.kernel_map.targets
        channels = stage.norm[0].numel()
    return stages, (rows, channels)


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
def _conv_norm() -> Callable[[Tensor, Chain, bool], Tensor]:
    from ocnn.nn._ops.conv_norm import conv_norm  # imports Triton

    return conv_norm
