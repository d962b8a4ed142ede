"""Depthwise convolution on an octree."""

from collections.abc import Sequence

from torch import Tensor

from ocnn._backends import DEFAULT_MAX_BUFFER
from ocnn._geometry import KernelSize
from ocnn._support import check_tensors
from ocnn.nn.octree_conv import OctreeConvBase, _ConvLayer
from ocnn.octree import Octree

__all__ = ["OctreeDWConv"]


class OctreeDWConv(_ConvLayer):
    """Depthwise convolution: `y[i, c] = sum_k x[neighbour k of i, c] * weights[k, 0, c]`.

    Args:
        in_channels: The number of channels, of both the input and the output.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        use_bias: If True, adds a learnable bias.
        max_buffer: The largest number of elements that the PyTorch backend gathers at once.
        dilation: The factor on the kernel's offsets: one, or one for each of x, y and z.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, in_channels).
    """

    _depthwise = True

    def __init__(
        self,
        in_channels: int,
        kernel_size: KernelSize = [3],
        stride: int = 1,
        nempty: bool = False,
        use_bias: bool = False,
        max_buffer: int = DEFAULT_MAX_BUFFER,
        *,
        dilation: int | Sequence[int] = 1,
    ) -> None:
        super().__init__(
            in_channels, in_channels, kernel_size, stride, nempty, max_buffer, dilation=dilation
        )
        self._create_parameters(use_bias)


class _DepthwiseShape(OctreeConvBase):
    _depthwise = True


def octree_dwconv(
    data: Tensor,
    weights: Tensor,
    octree: Octree,
    depth: int,
    in_channels: int,
    kernel_size: KernelSize = [3],
    stride: int = 1,
    nempty: bool = False,
    max_buffer: int = DEFAULT_MAX_BUFFER,
    *,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """The functional form of `OctreeDWConv`, without a bias.

    Args:
        data: Features of shape (rows, in_channels).
        weights: Weights of shape (taps, 1, in_channels).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        in_channels: The number of channels, of both the input and the output.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        max_buffer: The largest number of elements that the PyTorch backend gathers at once.
        dilation: The factor on the kernel's offsets: one, or one for each of x, y and z.

    Returns:
        Features of shape (rows at the output depth, in_channels). With stride 2, only the non-empty
        nodes have rows, whatever `nempty` is.
    """
    check_tensors(weights=weights)
    shape = _DepthwiseShape(
        in_channels, in_channels, kernel_size, stride, nempty, max_buffer, dilation=dilation
    )
    return shape._convolve(data, weights, None, octree, depth, pad_parents=False)
