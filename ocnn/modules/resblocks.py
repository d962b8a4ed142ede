"""Residual blocks: relu(main(x) + shortcut(x))."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ocnn.modules._block import RowBlock
from ocnn.modules._fusion import Link, fuse, plain_state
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
from ocnn.nn._arguments import check_stride
from ocnn.octree import Octree

_Branch = tuple[tuple[str, type[nn.Module]], ...]


class _ResidualBlock(nn.Module):
    """The pooling, the sum and the last ReLU. A subclass names the two branches' children."""

    relu: nn.Module
    # Each child's name, and the class that it is made with.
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
        if not torch.compiler.is_compiling():
            fused = fuse([self._link()], data, octree, depth)
            if fused is not None:
                return fused
        main = self._call(self._main, data, octree, depth)
        if self.in_channels != self.out_channels:
            data = self._call(self._shortcut, data, octree, depth)
        return self.relu(main + data)

    def _link(self) -> Link:
        children = self._modules
        if not plain_state(children.get("relu"), nn.ReLU):
            return [None], None

        def plain(branch: _Branch) -> list[nn.Module | None]:
            return [
                children[name] if plain_state(children.get(name), kind) else None
                for name, kind in branch
            ]

        return (
            plain(self._main),
            plain(self._shortcut) if self.in_channels != self.out_channels else [],
        )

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


class OctreeResBlock(_ResidualBlock):
    """Convolutions of size 1, 3 and 1 with batch norm, `bottleneck` times narrower inside."""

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


class OctreeResBlock2(_ResidualBlock):
    """Two convolutions of size 3 with batch norm."""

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
    """Two convolutions of size 3 with group norm."""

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


class OctreeResBlocks(nn.Module):
    """`resblk_num` residual blocks at one depth; the first changes the channel count.

    Each is made by `resblk(in_channels, out_channels, 1, bottleneck, nempty)`. With
    `use_checkpoint`, each is recomputed in the backward pass to save memory.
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
        if not (self.use_checkpoint or torch.compiler.is_compiling()):
            fused = fuse([_link_of(block) for block in self.resblks], data, octree, depth)
            if fused is not None:
                return fused
        for block in self.resblks:
            if self.use_checkpoint:
                data = ckpt_conv_wrapper(block, data, octree, depth)
            else:
                data = block(data, octree, depth)
        return data


def _link_of(block: Any) -> Link:
    is_plain = plain_state(block, OctreeResBlock, OctreeResBlock2)
    return block._link() if is_plain and block.stride == 1 else ([None], None)
