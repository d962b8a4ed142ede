"""Convolution and deconvolution on an octree."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from ocnn import _backend
from ocnn.nn._arguments import KernelSize, check_stride, check_tensors, kernel_name, positive_int
from ocnn.nn._octree_maps import check_parents, map_recipe, node_map, padded_map
from ocnn.nn._ops import composite, registered
from ocnn.nn._ops.conv import compute_dtype, convolve
from ocnn.nn.kernels._backends import DEFAULT_MAX_BUFFER
from ocnn.nn.kernels._kernel_map import KernelMap
from ocnn.octree import Octree
from ocnn.octree._checks import ShapeError
from ocnn.octree._derived import check_rows, row_count
from ocnn.octree._modes import transforming
from ocnn.utils import xavier_uniform_

__all__ = ["OctreeConv", "OctreeDeconv"]

DISABLE_TRITON: bool = _backend.flag("OCNN_DISABLE_TRITON")
"""While this is true, layers and octrees run on PyTorch. Layers made meanwhile stay there."""
_backend.triton_vetoes.append(lambda: DISABLE_TRITON)

_METHODS = ("triton", "block_gemm", "explicit_gemm")


class OctreeConvBase:
    """The shape of a convolution, and how to apply weights of that shape to an octree."""

    _transposed: ClassVar[bool] = False
    _depthwise: ClassVar[bool] = False
    # For layers that ocnn 2.x pickled without these attributes.
    max_buffer = DEFAULT_MAX_BUFFER
    method = "triton"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize = [3],
        stride: int = 1,
        nempty: bool = False,
        max_buffer: int = DEFAULT_MAX_BUFFER,
    ) -> None:
        super().__init__()
        check_stride(stride)
        self.in_channels = positive_int(in_channels, "in_channels")
        self.out_channels = positive_int(out_channels, "out_channels")
        self.kernel = kernel_name(kernel_size)
        self.kernel_size = [int(size) for size in self.kernel]
        self.kdim = math.prod(self.kernel_size)
        self.stride = int(stride)
        self.nempty = nempty
        self.max_buffer = positive_int(int(min(max_buffer, 2**62)), "max_buffer")
        channels = self.in_channels, self.out_channels
        self.in_conv, self.out_conv = channels[::-1] if self._transposed else channels
        self.weights_shape = self.kdim, 1 if self._depthwise else self.in_conv, self.out_conv

    def is_conv_layer(self) -> bool:
        """False for a deconvolution."""
        return not self._transposed

    def _convolve(
        self,
        data: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        octree: Octree,
        depth: int,
        pad_parents: bool,
    ) -> Tensor:
        """With `pad_parents`, the coarse side of a strided layer has rows for empty nodes too."""
        adjoint, depthwise = self._transposed, self._depthwise
        if torch.compiler.is_compiling():
            fine_depth = self._check_call(data, weights, bias, octree, depth, pad_parents)
            table = self.kernel, self.stride, self.nempty
            recipe = map_recipe(octree, fine_depth, *table, pad_parents)
            if pad_parents or fine_depth != depth:
                check_parents(octree, fine_depth, row_count(octree, fine_depth, False) // 8)
            x, options = data.to(compute_dtype(data)), (self._wants_triton(), self.max_buffer)
            out = registered.convolve_levels(x, weights, bias, recipe, adjoint, depthwise, *options)
        elif transforming():
            kernel_map = self._checked_map(data, weights, bias, octree, depth, pad_parents)
            x = data.to(compute_dtype(data))
            out = composite.convolve(x, weights, bias, kernel_map, adjoint, depthwise)
        else:
            out = convolve(
                data,
                weights,
                bias,
                self._checked_map(data, weights, bias, octree, depth, pad_parents),
                adjoint=adjoint,
                depthwise=depthwise,
                use_triton=self._wants_triton(),
                max_buffer=self.max_buffer,
            )
        if pad_parents and bias is not None and not self._transposed:
            return torch.where(octree.nempty_mask(depth - 1)[:, None], out, 0)
        return out

    def _wants_triton(self) -> bool:
        return self.method == "triton" and not DISABLE_TRITON

    def _checked_map(
        self,
        data: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        octree: Octree,
        depth: int,
        pad_parents: bool,
    ) -> KernelMap:
        self._check_call(data, weights, bias, octree, depth, pad_parents)
        return self._map(octree, depth, pad_parents)

    def _map(self, octree: Octree, depth: int, pad_parents: bool) -> KernelMap:
        fine_depth = depth + 1 if self.stride == 2 and self._transposed else depth
        if pad_parents:
            return padded_map(octree, fine_depth, self.kernel)
        kernel_map = node_map(octree, fine_depth, self.kernel, self.stride, self.nempty)
        if fine_depth != depth:
            check_parents(octree, fine_depth, kernel_map.targets)
        return kernel_map

    def _check_call(
        self,
        data: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        octree: Octree,
        depth: int,
        pad_parents: bool,
    ) -> int:
        """Returns the depth of the finer side."""
        upsampling = self.stride == 2 and self._transposed
        check_rows(data, octree, depth, not pad_parents if upsampling else self.nempty)
        self._check_operands(data, weights, bias)
        return depth + 1 if upsampling else depth

    def _check_operands(self, data: Tensor, weights: Tensor, bias: Tensor | None) -> None:
        if data.shape[1] != self.in_channels:
            raise ShapeError(
                f"Expected data of shape (rows, {self.in_channels}), to match in_channels, but got "
                f"{tuple(data.shape)}."
            )
        if not data.is_floating_point():
            raise TypeError(f"The features' dtype is {data.dtype}; convert them with .float().")
        expected = ("weights", weights, self.weights_shape), ("bias", bias, (self.out_channels,))
        for name, parameter, shape in expected:
            if parameter is None:
                continue
            if parameter.shape != shape:
                raise ShapeError(
                    f"The {name} must have shape {shape}, not {tuple(parameter.shape)}."
                )
            if parameter.device != data.device:
                raise ValueError(
                    f"The data is on device {data.device} but the {name} on {parameter.device}; "
                    f"use model.to('{data.device}')."
                )


class _ConvLayer(OctreeConvBase, nn.Module):
    """Adds the parameters."""

    weights: nn.Parameter
    bias: nn.Parameter | None

    def _create_parameters(self, use_bias: bool) -> None:
        self.use_bias = use_bias
        self.weights = nn.Parameter(torch.empty(self.weights_shape))
        bias = nn.Parameter(torch.empty(self.out_channels)) if use_bias else None
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws Xavier-uniform weights and zeroes the bias."""
        xavier_uniform_(self.weights)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        """(rows at `depth`, in_channels) -> (rows at the output depth, out_channels)."""
        bias = getattr(self, "bias", None)  # Old pickles lack an unused one.
        return self._convolve(data, self.weights, bias, octree, depth, self._pads_parents())

    def _pads_parents(self) -> bool:
        return self.stride == 2 and not self.nempty

    def extra_repr(self) -> str:
        return (
            f"in_channels={self.in_channels}, out_channels={self.out_channels}, "
            f"kernel_size={self.kernel_size}, stride={self.stride}, nempty={self.nempty}, "
            f"bias={self.use_bias}, method={self.method}"
        )


class OctreeConv(_ConvLayer):
    """Sparse convolution: `y[i] = bias + sum_k x[neighbour k of i] @ weights[k]`.

    Args:
        in_channels: Columns of the input.
        out_channels: Columns of the output. The weights have shape (taps, in_channels,
            out_channels), with the taps in the order of `torch.nn.functional.conv3d`.
        kernel_size: 3, 2, or sizes along x, y and z such as [3, 1, 1].
        stride: 2 moves from `depth` to `depth - 1`. Nodes that are empty there get zeros.
        nempty: Whether the features have rows for the non-empty nodes only.
        method: "triton" uses the Triton kernels wherever they can run, and PyTorch elsewhere.
            "block_gemm" and "explicit_gemm" always use PyTorch.
        use_bias: Whether to add a learnt bias.
        max_buffer: The most elements that the PyTorch backend gathers at once.
        direct_method: The older spelling of `method`; True means "explicit_gemm".
    """

    _always_triton: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize = [3],
        stride: int = 1,
        nempty: bool = False,
        method: str = "triton",
        use_bias: bool = False,
        max_buffer: int = DEFAULT_MAX_BUFFER,
        *,
        direct_method: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, nempty, max_buffer)
        if isinstance(method, int):  # direct_method, given by position
            method, direct_method = "triton", bool(method)
        if method not in _METHODS:
            raise ValueError(f"method must be one of {_METHODS}, not {method!r}.")
        if direct_method:
            method = "explicit_gemm"
        elif DISABLE_TRITON and method == "triton":
            method = "block_gemm"
        self.method = "triton" if self._always_triton else method
        self._create_parameters(use_bias)


class OctreeDeconv(OctreeConv):
    """The adjoint of `OctreeConv`, with weights of shape (taps, out_channels, in_channels).

    Stride 2 moves from `depth` to `depth + 1`.
    """

    _transposed = True


class _DeconvShape(OctreeConvBase):
    _transposed = True


def octree_conv(
    data: Tensor,
    weights: Tensor,
    octree: Octree,
    depth: int,
    in_channels: int,
    out_channels: int,
    kernel_size: KernelSize = [3],
    stride: int = 1,
    nempty: bool = False,
    max_buffer: int = DEFAULT_MAX_BUFFER,
) -> Tensor:
    """`OctreeConv` as a function, without bias. Stride 2 gives rows for non-empty nodes only."""
    check_tensors(weights=weights)
    shape = OctreeConvBase(in_channels, out_channels, kernel_size, stride, nempty, max_buffer)
    return shape._convolve(data, weights, None, octree, depth, pad_parents=False)


def octree_deconv(
    data: Tensor,
    weights: Tensor,
    octree: Octree,
    depth: int,
    in_channels: int,
    out_channels: int,
    kernel_size: KernelSize = [3],
    stride: int = 1,
    nempty: bool = False,
    max_buffer: int = DEFAULT_MAX_BUFFER,
) -> Tensor:
    """The adjoint of `octree_conv`. Stride 2 takes rows for non-empty nodes only."""
    check_tensors(weights=weights)
    shape = _DeconvShape(in_channels, out_channels, kernel_size, stride, nempty, max_buffer)
    return shape._convolve(data, weights, None, octree, depth, pad_parents=False)
