"""Residual blocks: `relu(main(x) + shortcut(x))`.

The shortcut is the identity, or a 1x1x1 convolution and a norm if the channel count changes.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from ocnn._fusion import ChainLayers, NotFusable, StageLayers, fusable, fuse, plain_state
from ocnn._geometry import check_stride
from ocnn._runtime import private
from ocnn.modules._block import RowBlock
from ocnn.modules.modules import (
    Conv1x1Bn,
    Conv1x1BnRelu,
    Conv1x1Gn,
    OctreeConvBn,
    OctreeConvBnRelu,
    OctreeConvGn,
    OctreeConvGnRelu,
    ckpt_conv_wrapper,
)
from ocnn.nn import OctreeMaxPool
from ocnn.octree import Octree

_Branch = tuple[tuple[str, type[nn.Module]], ...]


class _ResidualBlock(nn.Module):
    """The forward pass of a residual block. A subclass names the layers of its two branches."""

    relu: nn.Module
    # The name and the original class of each layer of a branch.
    _main: ClassVar[_Branch]
    _shortcut: ClassVar[_Branch]

    def __init__(self, in_channels: int, out_channels: int, stride: int, nempty: bool) -> None:
        super().__init__()
        check_stride(stride)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.stride = stride
        if stride == 2:
            self.max_pool = OctreeMaxPool(nempty)

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        """(rows, in_channels) -> (rows, out_channels); stride 2 max-pools to `depth - 1` first."""
        if self.stride == 2:
            data = self.max_pool(data, octree, depth)
            depth = depth - 1
        if (fused := fuse(data, self._chains, octree, depth)) is not None:
            return fused
        main = self._call(self._main, data, octree, depth)
        if self.in_channels != self.out_channels:
            data = self._call(self._shortcut, data, octree, depth)
        return self.relu(main + data)

    def _chains(self, octree: Octree, depth: int) -> list[ChainLayers]:
        """Lists the layers for fusion. The block's ReLU becomes the last stage's activation."""
        *leading, last = self._stages(self._main, octree, depth)
        if (relu := private.children_of(self).get("relu")) is None:
            raise NotFusable("its activation was removed")
        projects = self.in_channels != self.out_channels
        shortcut = self._stages(self._shortcut, octree, depth) if projects else []
        return [ChainLayers([*leading, StageLayers(last.conv, last.norm, relu)], shortcut)]

    def _stages(self, branch: _Branch, octree: Octree, depth: int) -> list[StageLayers]:
        stages = []
        for name, kind in branch:
            child: Any = private.children_of(self).get(name)
            plain_state(child, kind)
            stages.append(child._stage(octree, depth))
        return stages

    def _call(self, branch: _Branch, data: Tensor, octree: Octree, depth: int) -> Tensor:
        for name, kind in branch:
            child = getattr(self, name)
            data = child(data) if issubclass(kind, RowBlock) else child(data, octree, depth)
        return data


def _inner_channels(out_channels: int, bottleneck: float) -> int:
    if not 0 < bottleneck <= out_channels:
        raise ValueError(
            f"bottleneck={bottleneck} leaves no channels inside a block with "
            f"out_channels={out_channels}. Use a bottleneck between 1 and {out_channels}."
        )
    return int(out_channels / bottleneck)


@fusable
class OctreeResBlock(_ResidualBlock):
    """A bottleneck residual block: convolutions of size 1, 3 and 1, each with batch norm.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        stride: 1 keeps the depth, and 2 first max-pools the input to `depth - 1`.
        bottleneck: The inner layers have `out_channels / bottleneck` channels, rounded down.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    _main = ("conv1x1a", Conv1x1BnRelu), ("conv3x3", OctreeConvBnRelu), ("conv1x1b", Conv1x1Bn)
    _shortcut = (("conv1x1c", Conv1x1Bn),)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        bottleneck: int = 4,
        nempty: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, stride, nempty)
        self.bottleneck = bottleneck
        inner = _inner_channels(out_channels, bottleneck)
        self.conv1x1a = Conv1x1BnRelu(in_channels, inner)
        self.conv3x3 = OctreeConvBnRelu(inner, inner, nempty=nempty)
        self.conv1x1b = Conv1x1Bn(inner, out_channels)
        if in_channels != out_channels:
            self.conv1x1c = Conv1x1Bn(in_channels, out_channels)
        self.relu = nn.ReLU(inplace=True)


@fusable
class OctreeResBlock2(_ResidualBlock):
    """A basic residual block: two 3x3x3 convolutions, each with batch norm.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        stride: 1 keeps the depth, and 2 first max-pools the input to `depth - 1`.
        bottleneck: The first convolution has `out_channels / bottleneck` outputs, rounded down.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    _main = ("conv3x3a", OctreeConvBnRelu), ("conv3x3b", OctreeConvBn)
    _shortcut = (("conv1x1", Conv1x1Bn),)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        bottleneck: int = 1,
        nempty: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, stride, nempty)
        inner = _inner_channels(out_channels, bottleneck)
        self.conv3x3a = OctreeConvBnRelu(in_channels, inner, nempty=nempty)
        self.conv3x3b = OctreeConvBn(inner, out_channels, nempty=nempty)
        if in_channels != out_channels:
            self.conv1x1 = Conv1x1Bn(in_channels, out_channels)
        self.relu = nn.ReLU(inplace=True)


class OctreeResBlockGn(_ResidualBlock):
    """A basic residual block: two 3x3x3 convolutions, each with group norm.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        stride: 1 keeps the depth, and 2 first max-pools the input to `depth - 1`.
        bottleneck: The first convolution has `out_channels / bottleneck` outputs, rounded down.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        group: The number of groups of the norm, as for `OctreeGroupNorm`.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    _main = ("conv3x3a", OctreeConvGnRelu), ("conv3x3b", OctreeConvGn)
    _shortcut = (("conv1x1", Conv1x1Gn),)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        bottleneck: int = 4,
        nempty: bool = False,
        group: int = 32,
    ) -> None:
        super().__init__(in_channels, out_channels, stride, nempty)
        inner = _inner_channels(out_channels, bottleneck)
        self.conv3x3a = OctreeConvGnRelu(in_channels, inner, group, nempty=nempty)
        self.conv3x3b = OctreeConvGn(inner, out_channels, group, nempty=nempty)
        if in_channels != out_channels:
            self.conv1x1 = Conv1x1Gn(in_channels, out_channels, group, nempty)
        self.relu = nn.ReLU(inplace=True)


@fusable
class OctreeResBlocks(nn.Module):
    """A sequence of residual blocks at one depth. The first changes the channel count.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        resblk_num: The number of blocks.
        bottleneck: Passed to each block.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        resblk: The block's class, called as `resblk(in, out, 1, bottleneck, nempty)`.
        use_checkpoint: If True, each block is recomputed in the backward pass to save memory.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows, out_channels).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        resblk_num: int,
        bottleneck: int = 4,
        nempty: bool = False,
        resblk: Callable[..., nn.Module] = OctreeResBlock,
        use_checkpoint: bool = False,
    ) -> None:
        super().__init__()
        self.resblk_num = resblk_num
        self.use_checkpoint = use_checkpoint
        self.resblks = nn.ModuleList(
            resblk(out_channels if i else in_channels, out_channels, 1, bottleneck, nempty)
            for i in range(resblk_num)
        )

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        """(rows, in_channels) -> (rows, out_channels)."""
        if (fused := fuse(data, self._chains, octree, depth)) is not None:
            return fused
        for block in self.resblks:
            if self.use_checkpoint:
                data = ckpt_conv_wrapper(block, data, octree, depth)
            else:
                data = block(data, octree, depth)
        return data

    def _chains(self, octree: Octree, depth: int) -> list[ChainLayers]:
        """Lists the layers of all blocks for fusion."""
        chains = []
        block: Any
        for block in self.resblks:
            plain_state(block, OctreeResBlock, OctreeResBlock2)
            if self.use_checkpoint or block.stride != 1:
                raise NotFusable("its residual blocks are checkpointed, or pool their input")
            chains += block._chains(octree, depth)
        return chains
