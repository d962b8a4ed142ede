"""Small blocks: a convolution without bias, a norm, and perhaps an in-place ReLU."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ocnn.modules._block import OctreeBlock, RowBlock
from ocnn.nn import OctreeConv, OctreeDeconv, OctreeGroupNorm
from ocnn.nn._arguments import KernelSize
from ocnn.octree import Octree


def ckpt_conv_wrapper(
    conv_op: Callable[[Tensor, Octree, int], Tensor], data: Tensor, octree: Octree, depth: int
) -> Tensor:
    """`conv_op(data, octree, depth)`, recomputed in the backward pass to save memory."""
    return checkpoint(conv_op, data, octree, depth, use_reentrant=False)


class InputFeature(nn.Module):
    """`Octree.get_input_feature` as a layer."""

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


class OctreeConvBn(_OctreeBnBlock):
    """Octree convolution and batch norm."""

    _steps = ("conv", "bn")


class OctreeConvBnRelu(_OctreeBnBlock):
    """Octree convolution, batch norm and ReLU."""

    _steps = ("conv", "bn", "relu")


class OctreeDeconvBnRelu(_OctreeBnBlock):
    """Octree deconvolution, batch norm and ReLU."""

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


class OctreeConvGn(_OctreeGnBlock):
    """Octree convolution and group norm."""

    _steps = ("conv", "gn")


class OctreeConvGnRelu(_OctreeGnBlock):
    """Octree convolution, group norm and ReLU."""

    _steps = ("conv", "gn", "relu")


class OctreeDeconvGnRelu(_OctreeGnBlock):
    """Octree deconvolution, group norm and ReLU."""

    _steps = ("deconv", "gn", "relu")


class Conv1x1(nn.Module):
    """A linear layer on each row: (rows, in_channels) -> (rows, out_channels)."""

    def __init__(self, in_channels: int, out_channels: int, use_bias: bool = False) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, use_bias)

    def forward(self, data: Tensor) -> Tensor:
        return self.linear(data)


class _Conv1x1BnBlock(RowBlock):
    _pointwise = Conv1x1

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(Conv1x1(in_channels, out_channels), nn.BatchNorm1d(out_channels))


class Conv1x1Bn(_Conv1x1BnBlock):
    """Conv1x1 and batch norm."""

    _steps = ("conv", "bn")


class Conv1x1BnRelu(_Conv1x1BnBlock):
    """Conv1x1, batch norm and ReLU."""

    _steps = ("conv", "bn", "relu")


class _Conv1x1GnBlock(OctreeBlock):
    _pointwise = Conv1x1

    def __init__(
        self, in_channels: int, out_channels: int, group: int, nempty: bool = False
    ) -> None:
        norm = OctreeGroupNorm(out_channels, group, nempty)
        super().__init__(Conv1x1(in_channels, out_channels), norm)


class Conv1x1Gn(_Conv1x1GnBlock):
    """Conv1x1 and group norm."""

    _steps = ("conv", "gn")


class Conv1x1GnRelu(_Conv1x1GnBlock):
    """Conv1x1, group norm and ReLU."""

    _steps = ("conv", "gn", "relu")


class FcBnRelu(nn.Module):
    """Flattens each sample; then a linear layer, batch norm and ReLU. -> (B, out_channels)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.flatten = nn.Flatten()
        self.fc = nn.Linear(in_channels, out_channels, bias=False)
        self.bn = nn.BatchNorm1d(out_channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, data: Tensor) -> Tensor:
        return self.relu(self.bn(self.fc(self.flatten(data))))
