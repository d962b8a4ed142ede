"""A convolution that always asks for Triton, and the conversion of existing models to it."""

import warnings
from typing import Any, TypeVar

from torch import Tensor, nn

from ocnn._backends import ConvOptions
from ocnn._operands import checked_map
from ocnn._ops import convolve
from ocnn._runtime import Route, choose_route, why_not_triton
from ocnn.nn.octree_conv import OctreeConv

__all__ = ["OctreeConvT", "OctreeConvTriton", "convert_conv_triton"]

_Model = TypeVar("_Model", bound=nn.Module)


class OctreeConvTriton(OctreeConv):
    """An `OctreeConv` that uses the Triton kernels wherever they can run.

    On a CPU it runs on PyTorch. If it has to do so on a GPU, it warns with the reason.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        method: Checked as for `OctreeConv`, but always replaced by "triton".
        use_bias: If True, adds a learnable bias.
        max_buffer: The largest number of elements that the PyTorch backend gathers at once.
        direct_method: Ignored.
        dilation: The factor on the kernel's offsets: one, or one for each of x, y and z.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    _always_triton = True

    def _convolve(self, *args: Any, **kwargs: Any) -> Tensor:
        out = super()._convolve(*args, **kwargs)
        if out.is_cuda and choose_route(out.device, out.dtype) is Route.PYTORCH:
            reason = why_not_triton(out.device, out.dtype)
            warnings.warn(f"OctreeConvTriton runs on PyTorch: {reason}.", stacklevel=1)
        return out


OctreeConvT = OctreeConvTriton


def convert_conv_triton(module: _Model) -> _Model:
    """Switches every `OctreeConv` of a model to the Triton kernels, in place.

    Each plain 3x3x3 `OctreeConv` of stride 1 becomes an `OctreeConvTriton`. Other shapes,
    deconvolutions and subclasses keep their class and get `method="triton"`. The layers stay the
    same objects, so parameters, hooks, training mode, sharing and optimisers are unaffected.

    Args:
        module: A model or a single layer.

    Returns:
        `module`.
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
    """A differentiable form of `ocnn.nn.kernels.conv_fwd_implicit_gemm`.

    Args:
        data: Features of shape (rows, in).
        weights: Weights of shape (out, taps, in).
        bias: A vector of shape (out,), or None.
        neigh: A table of shape (output rows, taps), with rows of `data` or -1 for no neighbour.

    Returns:
        Features of shape (output rows, out).
    """
    kernel_map = checked_map(data, weights, bias, neigh)
    return convolve(data, weights.permute(1, 2, 0), bias, kernel_map, ConvOptions())
