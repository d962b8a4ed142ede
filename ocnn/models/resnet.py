"""A residual classifier."""

from itertools import pairwise

from torch import Tensor, nn

from ocnn.models._parts import check_depth, doubling_widths
from ocnn.modules import FcBnRelu, OctreeConvBnRelu, OctreeResBlocks
from ocnn.nn import OctreeGlobalPool, OctreeMaxPool
from ocnn.octree import Octree


class ResNet(nn.Module):
    """A convolution, then `stages - 1` runs of `resblock_num` bottleneck blocks.

    Each stage ends in max pooling. The mean over each sample goes to a two-layer classifier.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        resblock_num: int,
        stages: int,
        nempty: bool = False,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.resblk_num = resblock_num
        self.stages = stages
        self.nempty = nempty
        widths = doubling_widths(stages, last=256)
        self.conv1 = OctreeConvBnRelu(in_channels, widths[0], nempty=nempty)
        self.pool1 = OctreeMaxPool(nempty)
        self.resblocks = nn.ModuleList(
            OctreeResBlocks(a, b, resblock_num, nempty=nempty) for a, b in pairwise(widths)
        )
        self.pools = nn.ModuleList(OctreeMaxPool(nempty) for _ in self.resblocks)
        self.global_pool = OctreeGlobalPool(nempty)
        self.header = nn.Sequential(
            FcBnRelu(widths[-1], 512), nn.Dropout(dropout), nn.Linear(512, out_channels)
        )

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        """(rows, in_channels) -> logits (B, out_channels)."""
        check_depth(self, depth, self.stages)
        data = self.pool1(self.conv1(data, octree, depth), octree, depth)
        for i, (blocks, pool) in enumerate(zip(self.resblocks, self.pools, strict=True), start=1):
            data = pool(blocks(data, octree, depth - i), octree, depth - i)
        return self.header(self.global_pool(data, octree, depth - self.stages))
