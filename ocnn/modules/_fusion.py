"""Runs a convolution and its batch norm as one op, wherever nobody could tell the difference.

These checks run for every block in every step, so they read modules' dictionaries directly:
`Module.__getattr__` would double their cost.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ocnn import _backend
from ocnn.nn import OctreeConv, OctreeConvTriton, OctreeDeconv, octree_conv
from ocnn.nn._ops.conv import ConvCall, cast_to, compute_dtype, noted_calls
from ocnn.nn.kernels._kernel_map import Identity, KernelMap
from ocnn.octree import Octree
from ocnn.octree._tensors import hides_launches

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


class Fused(NamedTuple):
    """A convolution and a norm, checked and ready to run."""

    x: Tensor
    weights: Tensor
    kernel_map: KernelMap | Identity
    adjoint: bool
    norm: Any
    shape: tuple[int, int]  # of the output

    def __call__(self, residual: Tensor | None, relu: bool) -> Tensor:
        run = _fused_ops().conv_norm
        if residual is None or self._can_add(residual):
            return run(*self[:5], residual, relu)
        out = run(*self[:5], None, False) + residual
        return out.relu() if relu else out

    def _can_add(self, residual: Tensor) -> bool:
        """Whether there is nothing to promote or broadcast, and no gradient to lose."""
        return (
            residual.dtype is self.x.dtype
            and residual.shape == self.shape
            and residual.get_device() == self.x.get_device()
            and (self.norm.training or not (residual.requires_grad and torch.is_grad_enabled()))
        )


def is_plain(module: Any, *types: type) -> bool:
    """Whether calling `module` would do exactly what one of these classes does, and no more."""
    return type(module) in types and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def fuse(conv: Any, bn: Any, data: Tensor, octree: Octree | None, depth: int) -> Fused | None:
    """`bn(conv(data))` as one op, or None if the two have to be called in turn.

    `conv` is an octree convolution or, without an octree, a linear layer. Bad input is never
    fused, so that it gets the layers' own errors. Not for use while compiling.
    """
    if type(data) is not Tensor or data.dtype not in _DTYPES or not is_plain(bn, nn.BatchNorm1d):
        return None
    dtype = compute_dtype(data)
    if _backend.triton_obstacle(data.device, dtype) or octree_conv.DISABLE_TRITON:
        return None
    if any(_GLOBAL_HOOKS) or hides_launches():
        return None
    if not (is_plain(conv, nn.Linear) if octree is None else is_plain(conv, *_CONVOLUTIONS)):
        return None
    parameters = conv._parameters
    weights = parameters.get("weight" if octree is None else "weights")
    if type(weights) not in _PLAIN_TENSORS or parameters.get("bias") is not None:
        return None

    kernel_map: KernelMap | Identity
    if octree is None:
        channels, c_in = weights.shape
        if data.shape[1:] != (c_in,) or data.device != weights.device:
            return None
        # A linear layer's weights are (out, in), like those of a deconvolution.
        kernel_map, adjoint = Identity(data.shape[0], data.shape[0]), True
    elif conv.method == "triton":
        channels, adjoint = conv.out_channels, conv._transposed
        kernel_map = conv._checked_map(data, weights, None, octree, depth, conv._pads_parents())
    else:
        return None
    if kernel_map.sources < 2 or kernel_map.targets < 2:
        return None

    if (noted := noted_calls.get()) is not None:
        if octree is None:  # Octree convolutions note themselves.
            noted.append(ConvCall.of(data, dtype, weights, kernel_map, adjoint))
        return None
    norm = _norm_state(bn, channels, data.get_device())
    if norm is None:
        return None
    frozen = not norm.training and torch.is_grad_enabled()
    if frozen and any(tensor.requires_grad for tensor in (weights, data, norm.gamma, norm.beta)):
        return None
    shape = kernel_map.sources if adjoint else kernel_map.targets, channels
    return Fused(cast_to(data, dtype), weights, kernel_map, adjoint, norm, shape)


def _norm_state(bn: Any, channels: int, device: int) -> Any:
    """What the kernels need of a batch norm, or None if they cannot take it."""
    parameters, buffers = bn._parameters, bn._buffers
    gamma, batches = parameters.get("weight"), buffers.get("num_batches_tracked")
    if gamma is None or batches is None or bn.momentum is None or not bn.track_running_stats:
        return None
    dtype = gamma.dtype
    if dtype not in _DTYPES or batches.dtype is not torch.int64 or batches.get_device() != device:
        return None
    vectors = gamma, parameters.get("bias"), buffers.get("running_mean"), buffers.get("running_var")
    for vector in vectors:
        if vector is None or vector.dtype is not dtype or vector.numel() != channels:
            return None
        if vector.get_device() != device or not vector.is_contiguous():
            return None
    return _fused_ops().Norm(*vectors, batches, float(bn.momentum), float(bn.eps), bn.training)


@functools.cache
def _fused_ops() -> Any:
    from ocnn.nn._ops import conv_norm  # imports Triton

    return conv_norm
