"""Small blocks, most of them a convolution without bias, a norm and an optional in-place ReLU."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ocnn._fusion import fusable
from ocnn._geometry import KernelSize
from ocnn.modules._block import OctreeBlock, RowBlock
from ocnn.nn import OctreeConv, OctreeDeconv, OctreeGroupNorm
from ocnn.octree import Octree


def ckpt_conv_wrapper(
    conv_op: Callable[[Tensor, Octree, int], Tensor], data: Tensor, octree: Octree, depth: int
) -> Tensor:
    """Calls a layer with activation checkpointing, which recomputes it in the backward pass.

    Args:
        conv_op: The layer or function to call.
        data: Features of shape (rows, C).
        octree: The octree that the features belong to.
        depth: The depth of the input features.

    Returns:
        The result of `conv_op(data, octree, depth)`.
    """
    return checkpoint(conv_op, data, octree, depth, use_reentrant=False)


class InputFeature(nn.Module):
    """Assembles a network's input features from an octree. See `Octree.get_input_feature`.

    Args:
        feature: The letters that select the channels, out of N, D, L, P and F.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: An octree.
        - Output: (rows of the finest level, channels).
    """

    def __init__(self, feature: str = "NDF", nempty: bool = False) -> None:
        super().__init__()
        self.feature = feature
        self.nempty = nempty

    def forward(self, octree: Octree) -> Tensor:
        return octree.get_input_feature(self.feature, self.nempty)

    def extra_repr(self) -> str:
        return f"feature={self.feature}, nempty={self.nempty}"


class _OctreeBnBlock(OctreeBlock):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize = [3],
        stride: int = 1,
        nempty: bool = False,
    ) -> None:
        layer = OctreeDeconv if "deconv" in self._steps else OctreeConv
        conv = layer(in_channels, out_channels, kernel_size, stride, nempty)
        super().__init__(conv, nn.BatchNorm1d(out_channels))


@fusable
class OctreeConvBn(_OctreeBnBlock):
    """An `OctreeConv` without bias, followed by batch norm.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    _steps = ("conv", "bn")


@fusable
class OctreeConvBnRelu(_OctreeBnBlock):
    """An `OctreeConv` without bias, followed by batch norm and ReLU.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).

    Example:
        >>> octree = ocnn.octree.Octree.from_points(torch.rand(100, 3), depth=5)
        >>> block = ocnn.modules.OctreeConvBnRelu(3, 16)
        >>> block(octree.get_input_feature("L"), octree, 5).shape == (octree.nnum[5], 16)
        True
    """

    _steps = ("conv", "bn", "relu")


@fusable
class OctreeDeconvBnRelu(_OctreeBnBlock):
    """An `OctreeDeconv` without bias, followed by batch norm and ReLU.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth + 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    _steps = ("deconv", "bn", "relu")


class _OctreeGnBlock(OctreeBlock):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        group: int,
        kernel_size: KernelSize = [3],
        stride: int = 1,
        nempty: bool = False,
    ) -> None:
        layer = OctreeDeconv if "deconv" in self._steps else OctreeConv
        conv = layer(in_channels, out_channels, kernel_size, stride, nempty)
        super().__init__(conv, OctreeGroupNorm(out_channels, group, nempty))
        self.stride = stride


@fusable
class OctreeConvGn(_OctreeGnBlock):
    """An `OctreeConv` without bias, followed by group norm.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        group: The number of groups of the norm, as for `OctreeGroupNorm`.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    _steps = ("conv", "gn")


@fusable
class OctreeConvGnRelu(_OctreeGnBlock):
    """An `OctreeConv` without bias, followed by group norm and ReLU.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        group: The number of groups of the norm, as for `OctreeGroupNorm`.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    _steps = ("conv", "gn", "relu")


class OctreeDeconvGnRelu(_OctreeGnBlock):
    """An `OctreeDeconv` without bias, followed by group norm and ReLU.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        group: The number of groups of the norm, as for `OctreeGroupNorm`.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth + 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    _steps = ("deconv", "gn", "relu")


@fusable
class Conv1x1(nn.Module):
    """A 1x1x1 convolution: the same linear layer applied to every row.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        use_bias: If True, adds a learnable bias.

    Shape:
        - Input: (rows, in_channels).
        - Output: (rows, out_channels).
    """

    def __init__(self, in_channels: int, out_channels: int, use_bias: bool = False) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, use_bias)

    def forward(self, data: Tensor) -> Tensor:
        return self.linear(data)


class _Conv1x1BnBlock(RowBlock):
    _pointwise = Conv1x1

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(Conv1x1(in_channels, out_channels), nn.BatchNorm1d(out_channels))


@fusable
class Conv1x1Bn(_Conv1x1BnBlock):
    """A `Conv1x1` without bias, followed by batch norm.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.

    Shape:
        - Input: (rows, in_channels).
        - Output: (rows, out_channels).
    """

    _steps = ("conv", "bn")


@fusable
class Conv1x1BnRelu(_Conv1x1BnBlock):
    """A `Conv1x1` without bias, followed by batch norm and ReLU.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.

    Shape:
        - Input: (rows, in_channels).
        - Output: (rows, out_channels).
    """

    _steps = ("conv", "bn", "relu")


class _Conv1x1GnBlock(OctreeBlock):
    _pointwise = Conv1x1

    def __init__(
        self, in_channels: int, out_channels: int, group: int, nempty: bool = False
    ) -> None:
        norm = OctreeGroupNorm(out_channels, group, nempty)
        super().__init__(Conv1x1(in_channels, out_channels), norm)


@fusable
class Conv1x1Gn(_Conv1x1GnBlock):
    """A `Conv1x1` without bias, followed by group norm.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        group: The number of groups of the norm, as for `OctreeGroupNorm`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows, out_channels).
    """

    _steps = ("conv", "gn")


class Conv1x1GnRelu(_Conv1x1GnBlock):
    """A `Conv1x1` without bias, followed by group norm and ReLU.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        group: The number of groups of the norm, as for `OctreeGroupNorm`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows, out_channels).
    """

    _steps = ("conv", "gn", "relu")


@fusable
class FcBnRelu(nn.Module):
    """Flattens each sample, and applies a linear layer without bias, batch norm and ReLU.

    Args:
        in_channels: The number of values in each sample.
        out_channels: The number of output channels.

    Shape:
        - Input: (batch_size, ...), with in_channels values in each sample.
        - Output: (batch_size, out_channels).
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.flatten = nn.Flatten()
        self.fc = nn.Linear(in_channels, out_channels, bias=False)
        self.bn = nn.BatchNorm1d(out_channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, data: Tensor) -> Tensor:
        return self.relu(self.bn(self.fc(self.flatten(data))))
