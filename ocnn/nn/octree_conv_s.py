"""Convolutions of size 1, and of size 2 with stride 2."""

from typing import Any

from torch import Tensor, nn

from ocnn._support import positive_int
from ocnn.nn.octree_conv import _ConvLayer

__all__ = ["OctreeConvK1", "OctreeConvK2", "OctreeDeconvK2"]


class OctreeConvK1(nn.Module):
    """A 1x1x1 convolution: the same linear layer, `linear`, applied to every row.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        use_bias: If True, adds a learnable bias.
        **kwargs: Ignored.

    Shape:
        - Input: (rows, in_channels).
        - Output: (rows, out_channels).
    """

    def __init__(
        self, in_channels: int, out_channels: int, use_bias: bool = False, **kwargs: Any
    ) -> None:
        super().__init__()
        self.in_channels = positive_int(in_channels, "in_channels")
        self.out_channels = positive_int(out_channels, "out_channels")
        self.use_bias = use_bias
        self.linear = nn.Linear(self.in_channels, self.out_channels, bias=use_bias)

    def forward(self, data: Tensor) -> Tensor:
        """(rows, in_channels) -> (rows, out_channels)."""
        return self.linear(data)


class OctreeConvK2(_ConvLayer):
    """An `OctreeConv` with kernel size 2 and stride 2, which goes to `depth - 1`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        use_bias: If True, adds a learnable bias.
        **kwargs: Ignored.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at `depth - 1`, out_channels).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        nempty: bool = False,
        use_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size=2, stride=2, nempty=nempty)
        self._create_parameters(use_bias)


class OctreeDeconvK2(OctreeConvK2):
    """An `OctreeDeconv` with kernel size 2 and stride 2, which goes to `depth + 1`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        use_bias: If True, adds a learnable bias.
        **kwargs: Ignored.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at `depth + 1`, out_channels).
    """

    _transposed = True
