"""A plain convolutional classifier."""

from itertools import pairwise

from torch import Tensor, nn

from ocnn.models._parts import doubling_widths
from ocnn.modules import FcBnRelu, OctreeConvBnRelu
from ocnn.nn import Octree2Voxel, OctreeMaxPool
from ocnn.octree import Octree


class LeNet(nn.Module):
    """Convolves and pools `stages` times, down to depth 2, and classifies that 4x4x4 grid."""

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
        """(rows, in_channels) at depth `stages + 2` -> logits (B, out_channels)."""
        if depth != self.stages + 2:
            raise ValueError(
                f"LeNet with {self.stages} stages needs an input at depth {self.stages + 2}, but "
                f"got depth {depth}. Set stages to the depth minus 2."
            )
        for i, (conv, pool) in enumerate(zip(self.convs, self.pools, strict=True)):
            data = pool(conv(data, octree, depth - i), octree, depth - i)
        return self.header(self.octree2voxel(data, octree, 2))
