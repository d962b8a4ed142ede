"""A plain convolutional classifier."""

from itertools import pairwise

from torch import Tensor, nn

from ocnn.models._parts import doubling_widths
from ocnn.modules import FcBnRelu, OctreeConvBnRelu
from ocnn.nn import Octree2Voxel, OctreeMaxPool
from ocnn.octree import Octree


class LeNet(nn.Module):
    """A shape classifier made of plain convolutions and max pooling.

    Each stage is a convolution, batch norm, ReLU and max pooling. The last stage has 64 channels
    and ends at depth 2. That level is turned into a dense 4x4x4 grid, which two fully connected
    layers classify. Because of their batch norm, training needs at least two samples in a batch.

    Args:
        in_channels: The number of input features of each node.
        out_channels: The number of classes.
        stages: The number of stages, which must be the depth of the input minus 2.
        nempty: If True, features have a row for each non-empty node only. If False, they have a
            row for every node.

    Example:
        >>> clouds = [torch.rand(100, 3), torch.rand(80, 3)]
        >>> octree = ocnn.octree.Octree.from_points(clouds, depth=4)
        >>> data = octree.get_input_feature("L", nempty=True)
        >>> model = ocnn.models.LeNet(3, 10, stages=2, nempty=True)
        >>> model(data, octree, octree.depth).shape
        torch.Size([2, 10])
    """

    def __init__(
        self, in_channels: int, out_channels: int, stages: int, nempty: bool = False
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.stages = stages
        self.nempty = nempty
        widths = doubling_widths(stages, last=64)
        self.convs = nn.ModuleList(
            OctreeConvBnRelu(a, b, nempty=nempty) for a, b in pairwise([in_channels, *widths])
        )
        self.pools = nn.ModuleList(OctreeMaxPool(nempty) for _ in widths)
        self.octree2voxel = Octree2Voxel(nempty)
        self.header = nn.Sequential(
            nn.Dropout(0.5),
            FcBnRelu(4**3 * widths[-1], 128),
            nn.Dropout(0.5),
            nn.Linear(128, out_channels),
        )

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        """Computes the class scores of each sample in the batch.

        Args:
            data: The input features, of shape (nodes, in_channels).
            octree: The octree of the batch.
            depth: The depth of the nodes in `data`, which must be `stages + 2`.

        Returns:
            Logits of shape (batch_size, out_channels).
        """
        if depth != self.stages + 2:
            raise ValueError(
                f"LeNet with {self.stages} stages needs an input at depth {self.stages + 2}, but "
                f"got depth {depth}. Set stages to the depth minus 2."
            )
        for i, (conv, pool) in enumerate(zip(self.convs, self.pools, strict=True)):
            data = pool(conv(data, octree, depth - i), octree, depth - i)
        return self.header(self.octree2voxel(data, octree, 2))
