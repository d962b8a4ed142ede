"""A residual classifier."""

from itertools import pairwise

from torch import Tensor, nn

from ocnn.models._parts import check_depth, doubling_widths
from ocnn.modules import FcBnRelu, OctreeConvBnRelu, OctreeResBlocks
from ocnn.nn import OctreeGlobalPool, OctreeMaxPool
from ocnn.octree import Octree


class ResNet(nn.Module):
    """A shape classifier made of residual blocks.

    The first stage is one convolution, and each later stage is a sequence of bottleneck blocks.
    Every stage ends in max pooling, and the channels double from stage to stage, up to 256 in the
    last. The features are then averaged over each sample, and two fully connected layers classify
    them. Because of their batch norm, training needs at least two samples in a batch.

    Args:
        in_channels: The number of input features of each node.
        out_channels: The number of classes.
        resblock_num: The number of residual blocks in each stage after the first.
        stages: The number of stages, at most the depth of the input.
        nempty: If True, features have a row for each non-empty node only. If False, they have a
            row for every node.
        dropout: The dropout probability before the last layer.

    Example:
        >>> clouds = [torch.rand(100, 3), torch.rand(80, 3)]
        >>> octree = ocnn.octree.Octree.from_points(clouds, depth=4)
        >>> data = octree.get_input_feature("L", nempty=True)
        >>> model = ocnn.models.ResNet(3, 10, resblock_num=1, stages=3, nempty=True)
        >>> model(data, octree, octree.depth).shape
        torch.Size([2, 10])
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
        """Computes the class scores of each sample in the batch.

        Args:
            data: The input features, of shape (nodes, in_channels).
            octree: The octree of the batch.
            depth: The depth of the nodes in `data`, which must be at least `stages`.

        Returns:
            Logits of shape (batch_size, out_channels).
        """
        check_depth(self, depth, self.stages)
        data = self.pool1(self.conv1(data, octree, depth), octree, depth)
        for i, (blocks, pool) in enumerate(zip(self.resblocks, self.pools, strict=True), start=1):
            data = pool(blocks(data, octree, depth - i), octree, depth - i)
        return self.header(self.global_pool(data, octree, depth - self.stages))
