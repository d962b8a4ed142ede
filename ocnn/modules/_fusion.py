"""Runs a convolution and its batch norm as one op, wherever nobody could tell the difference."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ocnn import _backend
from ocnn.nn import OctreeConv, OctreeConvTriton, OctreeDeconv, octree_conv
from ocnn.nn._ops.conv import compute_dtype, noted_calls
from ocnn.octree import Octree

_CONVOLUTIONS = (OctreeConv, OctreeConvTriton, OctreeDeconv)
_NORM_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_GLOBAL_HOOKS = (
    torch_module._global_forward_hooks,
    torch_module._global_forward_pre_hooks,
    torch_module._global_backward_hooks,
    torch_module._global_backward_pre_hooks,
)

# Takes a residual or None, and whether to end with a ReLU.
Fused = Callable[[Tensor | None, bool], Tensor]


def is_plain(module: nn.Module, *types: type) -> bool:
    """Whether calling `module` would do exactly what one of these classes does, and no more."""
    return type(module) in types and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def may_fuse(data: Any) -> bool:
    """Whether Triton serves `data`, and nothing is watching the calls."""
    return (
        not torch.compiler.is_compiling()
        and type(data) is Tensor
        and _backend.triton_obstacle(data.device, compute_dtype(data)) is None
        and data.is_floating_point()
        and not (octree_conv.DISABLE_TRITON or any(_GLOBAL_HOOKS) or torch.jit.is_tracing())
        and noted_calls.get() is None
    )


def fuse(conv: Any, bn: Any, data: Tensor, octree: Octree | None, depth: int) -> Fused | None:
    """`bn(conv(data))`, ready to run, or None if the two have to be called in turn.

    `conv` is an octree convolution or, without an octree, a linear layer. Bad input is never
    fused, so that it gets the layers' own errors.
    """
    if not is_plain(bn, nn.BatchNorm1d) or bn.momentum is None:
        return None
    if octree is None:
        if not is_plain(conv, nn.Linear) or conv.bias is not None:
            return None
        weights, kernel_map, adjoint = conv.weight, None, True
        if data.dim() != 2 or data.shape[1] != weights.shape[1] or data.device != weights.device:
            return None
        rows, channels = data.shape[0], weights.shape[0]
    else:
        if not is_plain(conv, *_CONVOLUTIONS) or conv.method != "triton":
            return None
        if getattr(conv, "bias", None) is not None:
            return None
        weights, adjoint = conv.weights, conv._transposed
        kernel_map = conv._checked_map(data, weights, None, octree, depth, conv._pads_parents())
        rows, channels = kernel_map.sources if adjoint else kernel_map.targets, conv.out_channels

    vectors = gamma, beta, _, _ = bn.weight, bn.bias, bn.running_mean, bn.running_var
    batches, device = bn.num_batches_tracked, data.device
    if min(rows, data.shape[0]) < 2 or batches is None or not bn.track_running_stats:
        return None
    for vector in vectors:
        if vector is None or vector.shape != (channels,) or not vector.is_contiguous():
            return None
        if vector.dtype != gamma.dtype or vector.device != device:
            return None
    if gamma.dtype not in _NORM_DTYPES or batches.dtype != torch.int64 or batches.device != device:
        return None
    learning = (t.requires_grad for t in (weights, data, gamma, beta))
    if not bn.training and torch.is_grad_enabled() and any(learning):
        return None

    ops, dtype = _fused_ops(), compute_dtype(data)
    norm = ops.Norm(*vectors, batches, float(bn.momentum), float(bn.eps), bn.training)

    def run(residual: Tensor | None, relu: bool) -> Tensor:
        x = data.to(dtype)
        if residual is None or _fits(residual, x, (rows, channels), norm.training):
            return ops.conv_norm(x, weights, kernel_map, adjoint, norm, residual, relu)
        out = ops.conv_norm(x, weights, kernel_map, adjoint, norm, None, False) + residual
        return out.relu() if relu else out

    return run


def _fits(residual: Tensor, x: Tensor, shape: tuple[int, int], training: bool) -> bool:
    """Whether the kernel can add it: nothing to promote or broadcast, and no gradient to lose."""
    return (residual.dtype, residual.shape, residual.device) == (x.dtype, shape, x.device) and (
        training or not (residual.requires_grad and torch.is_grad_enabled())
    )


@functools.cache
def _fused_ops() -> Any:
    from ocnn.nn._ops import conv_norm  # imports Triton

    return conv_norm
