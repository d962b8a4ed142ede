"""Convolution and deconvolution on an octree."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from ocnn._backends import DEFAULT_MAX_BUFFER, ConvOptions
from ocnn._geometry import Geometry, KernelSize, along_xyz, check_stride, layer_geometry
from ocnn._ops import MappedConv, check_operands, convolve_mapped
from ocnn._runtime import expose_switch, flag, unwatched
from ocnn._support import check_tensors, positive_int
from ocnn.octree import Octree
from ocnn.octree._cells import MAX_DEPTH
from ocnn.octree._levels import LevelMap, check_parents, check_rows
from ocnn.utils import xavier_uniform_

__all__ = ["OctreeConv", "OctreeDeconv"]

DISABLE_TRITON: bool = flag("OCNN_DISABLE_TRITON")
"""While this is True, layers and octrees use PyTorch and not Triton.

An `OctreeConv` that is created meanwhile gets `method="block_gemm"`, and so stays on PyTorch.
"""

expose_switch(__name__, "DISABLE_TRITON")

_METHODS = ("triton", "block_gemm", "explicit_gemm")


class OctreeConvBase:
    """The shape of a convolution, and how to apply weights of that shape to an octree."""

    _transposed: ClassVar[bool] = False
    _depthwise: ClassVar[bool] = False
    method = "triton"  # Only `OctreeConv` offers a choice.
    _dilation: tuple[int, ...] = (1, 1, 1)  # Layers that 3.0.0 pickled have none of their own.

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize = [3],
        stride: int = 1,
        nempty: bool = False,
        max_buffer: int = DEFAULT_MAX_BUFFER,
        *,
        dilation: int | Sequence[int] = 1,
    ) -> None:
        super().__init__()
        check_stride(stride)
        self.in_channels = positive_int(in_channels, "in_channels")
        self.out_channels = positive_int(out_channels, "out_channels")
        geometry = Geometry.centred(along_xyz(kernel_size, "kernel_size"))
        self.kernel, self.kernel_size, self.kdim = geometry.name, list(geometry.size), geometry.taps
        self._dilation = along_xyz(dilation, "dilation", 2**MAX_DEPTH)
        self.stride = int(stride)
        self.nempty = nempty
        self.max_buffer = positive_int(int(min(max_buffer, 2**62)), "max_buffer")
        channels = self.in_channels, self.out_channels
        self.in_conv, self.out_conv = channels[::-1] if self._transposed else channels
        self.weights_shape = self.kdim, 1 if self._depthwise else self.in_conv, self.out_conv

    def is_conv_layer(self) -> bool:
        """Returns True for a convolution, and False for a transposed convolution."""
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
        out = convolve_mapped(data, self._checked(data, weights, bias, octree, depth, pad_parents))
        if pad_parents and bias is not None and not self._transposed:
            return torch.where(octree.nempty_mask(depth - 1)[:, None], out, 0)
        return out

    @unwatched
    def _checked(
        self,
        data: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        octree: Octree,
        depth: int,
        pad_parents: bool,
    ) -> MappedConv:
        upsampling = self.stride == 2 and self._transposed
        check_rows(data, octree, depth, not pad_parents if upsampling else self.nempty)
        check_operands(
            data,
            self.in_channels,
            weights=(weights, self.weights_shape),
            bias=(bias, (self.out_channels,)),
        )
        return MappedConv(weights, bias, self._map(octree, depth, pad_parents), self._options())

    # Every route, including the fused one, reads a layer's settings only through these two methods.

    def _map(self, octree: Octree, depth: int, pad_parents: bool) -> LevelMap:
        geometry = layer_geometry(self.kernel, self.stride, self._dilation)
        if self.stride == 2 and self._transposed:
            # Use the map of the convolution that this is the transpose of, which reads depth + 1.
            depth = depth + 1
            check_parents(octree, depth)
        return LevelMap(octree, depth, geometry, self.nempty, pad_parents)

    def _options(self) -> ConvOptions:
        use_triton = self.method == "triton"
        return ConvOptions(self._transposed, self._depthwise, use_triton, self.max_buffer)


class _ConvLayer(OctreeConvBase, nn.Module):
    """A convolution that owns its weights and bias."""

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
        """Applies the convolution.

        Args:
            data: Features of shape (rows, in_channels).
            octree: The octree that the features belong to.
            depth: The depth of the input features.

        Returns:
            Features of shape (rows at the output depth, out_channels).
        """
        return self._convolve(data, self.weights, self.bias, octree, depth, self._pads_parents())

    def _pads_parents(self) -> bool:
        return self.stride == 2 and not self.nempty

    def extra_repr(self) -> str:
        dilation = "" if self._dilation == (1, 1, 1) else f", dilation={list(self._dilation)}"
        return (
            f"in_channels={self.in_channels}, out_channels={self.out_channels}, "
            f"kernel_size={self.kernel_size}, stride={self.stride}, nempty={self.nempty}, "
            f"bias={self.use_bias}, method={self.method}{dilation}"
        )


class OctreeConv(_ConvLayer):
    """Sparse convolution: `y[i] = bias + sum_k x[neighbour k of i] @ weights[k]`.

    Missing neighbours count as zeros.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or the sizes along x, y and z, each up to 15. A size k has the
            offsets `-((k - 1) // 2)` to `k // 2`. For 1x1x1, `OctreeConvK1` is faster.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`. Nodes that are empty there get zeros.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        method: "triton" uses the Triton kernels wherever they can run, and PyTorch elsewhere.
            "block_gemm" and "explicit_gemm" always use PyTorch.
        use_bias: If True, adds a learnable bias.
        max_buffer: The largest number of elements that the PyTorch backend gathers at once.
        direct_method: The older form of `method`. True means "explicit_gemm".
        dilation: The factor on the kernel's offsets: one, or one for each of x, y and z.

    Attributes:
        weights: The weights, of shape (taps, in_channels, out_channels). The taps, one for each
            offset of the kernel, are in the order of `torch.nn.functional.conv3d`.
        bias: The bias, of shape (out_channels,), or None.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).

    Example:
        >>> octree = ocnn.octree.Octree.from_points(torch.rand(100, 3), depth=5)
        >>> data = octree.get_input_feature("L", nempty=True)
        >>> conv = ocnn.nn.OctreeConv(3, 16, kernel_size=2, stride=2, nempty=True)
        >>> conv(data, octree, 5).shape == (octree.nnum_nempty[4], 16)
        True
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
        dilation: int | Sequence[int] = 1,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, nempty, max_buffer, dilation=dilation
        )
        if method not in _METHODS:
            raise ValueError(f"method must be one of {_METHODS}, not {method!r}.")
        if direct_method:
            method = "explicit_gemm"
        elif DISABLE_TRITON and method == "triton":
            method = "block_gemm"
        self.method = "triton" if self._always_triton else method
        self._create_parameters(use_bias)


class OctreeDeconv(OctreeConv):
    """Sparse transposed convolution: the transpose of `OctreeConv`.

    The weights have the shape (taps, out_channels, in_channels). With stride 2, the octree must
    already have the finer level.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth + 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        method: "triton", "block_gemm" or "explicit_gemm", as for `OctreeConv`.
        use_bias: If True, adds a learnable bias.
        max_buffer: The largest number of elements that the PyTorch backend gathers at once.
        direct_method: The older form of `method`. True means "explicit_gemm".
        dilation: The factor on the kernel's offsets: one, or one for each of x, y and z.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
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
    *,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """The functional form of `OctreeConv`, without a bias.

    Args:
        data: Features of shape (rows, in_channels).
        weights: Weights of shape (taps, in_channels, out_channels).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        max_buffer: The largest number of elements that the PyTorch backend gathers at once.
        dilation: The factor on the kernel's offsets: one, or one for each of x, y and z.

    Returns:
        Features of shape (rows at the output depth, out_channels). With stride 2, only the
        non-empty nodes have rows, whatever `nempty` is.
    """
    check_tensors(weights=weights)
    shape = OctreeConvBase(
        in_channels, out_channels, kernel_size, stride, nempty, max_buffer, dilation=dilation
    )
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
    *,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """The functional form of `OctreeDeconv`, without a bias.

    Args:
        data: Features of shape (rows, in_channels). With stride 2, only the non-empty nodes have
            rows, whatever `nempty` is.
        weights: Weights of shape (taps, out_channels, in_channels).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth + 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        max_buffer: The largest number of elements that the PyTorch backend gathers at once.
        dilation: The factor on the kernel's offsets: one, or one for each of x, y and z.

    Returns:
        Features of shape (rows at the output depth, out_channels).
    """
    check_tensors(weights=weights)
    shape = _DeconvShape(
        in_channels, out_channels, kernel_size, stride, nempty, max_buffer, dilation=dilation
    )
    return shape._convolve(data, weights, None, octree, depth, pad_parents=False)
