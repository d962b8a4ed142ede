"""Depthwise convolution on an octree."""

from torch import Tensor

from ocnn.nn._arguments import KernelSize, check_tensors
from ocnn.nn.kernels._backends import DEFAULT_MAX_BUFFER
from ocnn.nn.octree_conv import OctreeConvBase, _ConvLayer
from ocnn.octree import Octree

__all__ = ["OctreeDWConv"]


class OctreeDWConv(_ConvLayer):
    """Convolves each channel alone: `y[i, c] = sum_k x[neighbour k of i, c] * weights[k, 0, c]`.

    The arguments are those of `OctreeConv`.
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
    ) -> None:
        super().__init__(in_channels, in_channels, kernel_size, stride, nempty, max_buffer)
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
) -> Tensor:
    """`OctreeDWConv` as a function, without bias. Stride 2 gives rows for non-empty nodes only."""
    check_tensors(weights=weights)
    shape = _DepthwiseShape(in_channels, in_channels, kernel_size, stride, nempty, max_buffer)
    return shape._convolve(data, weights, None, octree, depth, pad_parents=False)
