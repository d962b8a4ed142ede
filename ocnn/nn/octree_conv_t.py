"""The layer that insists on Triton, and the conversion of existing models."""

import warnings
from typing import TypeVar

import torch
from torch import Tensor, nn

from ocnn import _backend
from ocnn.nn import octree_conv
from ocnn.nn._ops.conv import convolve
from ocnn.nn.kernels._neighbor_api import checked_map
from ocnn.nn.octree_conv import OctreeConv
from ocnn.octree import Octree

__all__ = ["OctreeConvT", "OctreeConvTriton", "convert_conv_triton"]

_Model = TypeVar("_Model", bound=nn.Module)


class OctreeConvTriton(OctreeConv):
    """An `OctreeConv` that is meant for the Triton kernels, whatever its `method` argument says.

    On a CPU it runs on PyTorch. Where it has to do so on a GPU, it warns with the reason.
    """

    _always_triton = True

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        out = super().forward(data, octree, depth)
        if out.is_cuda and not torch.compiler.is_compiling():
            obstacle = _backend.triton_obstacle(out.device, out.dtype)
            if octree_conv.DISABLE_TRITON:
                obstacle = "OCNN_DISABLE_TRITON is set"
            if obstacle:
                warnings.warn(f"OctreeConvTriton runs on PyTorch: {obstacle}.", stacklevel=1)
        return out


OctreeConvT = OctreeConvTriton


def convert_conv_triton(module: _Model) -> _Model:
    """Moves every octree convolution in `module` onto the Triton kernels, and returns `module`.

    Each plain 3x3x3 `OctreeConv` of stride 1 becomes an `OctreeConvTriton`. Other shapes,
    deconvolutions and subclasses keep their class and get `method="triton"`. The layers stay the
    same objects, so parameters, hooks, training mode, sharing and optimisers are unaffected.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"convert_conv_triton takes a torch.nn.Module, not {type(module).__name__}."
        )
    for layer in module.modules():
        if isinstance(layer, OctreeConv):
            layer.method = "triton"
            if type(layer) is OctreeConv and (layer.kernel, layer.stride) == ("333", 1):
                layer.__class__ = OctreeConvTriton
    return module


def octree_conv_triton(data: Tensor, weights: Tensor, bias: Tensor | None, neigh: Tensor) -> Tensor:
    """`kernels.conv_fwd_implicit_gemm` with gradients. `weights` is (out, taps, in)."""
    kernel_map = checked_map(data, weights, bias, neigh)
    use_triton = not octree_conv.DISABLE_TRITON
    return convolve(data, weights.permute(1, 2, 0), bias, kernel_map, use_triton=use_triton)
