"""Segmentation by pooling and unpooling."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ocnn.models._parts import check_depth, doubling_widths, head
from ocnn.modules import OctreeConvBnRelu
from ocnn.nn import OctreeInterp, OctreeMaxPool, OctreeMaxUnpool
from ocnn.octree import Octree


class SegNet(nn.Module):
    """An encoder and a decoder that share only the positions of the pooled maxima.

    `interp` is 'linear' or 'nearest'. Extra keywords are ignored.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stages: int,
        interp: str = "linear",
        nempty: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.stages = stages
        self.nempty = nempty
        widths = doubling_widths(stages, last=128)

        def convs(channels: list[int]) -> nn.ModuleList:
            return nn.ModuleList(
                OctreeConvBnRelu(a, b, nempty=nempty) for a, b in pairwise(channels)
            )

        self.convs = convs([in_channels, *widths])
        self.pools = nn.ModuleList(OctreeMaxPool(nempty, return_indices=True) for _ in widths)
        self.bottleneck = OctreeConvBnRelu(widths[-1], widths[-1], nempty=nempty)
        self.deconvs = convs([*reversed(widths), widths[0]])
        self.unpools = nn.ModuleList(OctreeMaxUnpool(nempty) for _ in widths)
        self.octree_interp = OctreeInterp(interp, nempty)
        self.header = head(widths[0], out_channels)

    def forward(self, data: Tensor, octree: Octree, depth: int, query_pts: Tensor) -> Tensor:
        """(rows, in_channels) -> logits (N, out_channels).

        `query_pts` is (N, 4): x, y and z in [-1, 1], and the index of the sample.
        """
        check_depth(self, depth, self.stages)
        winners = []
        for conv, pool in zip(self.convs, self.pools, strict=True):
            data, indices = pool(conv(data, octree, depth), octree, depth)
            winners.append(indices)
            depth = depth - 1
        data = self.bottleneck(data, octree, depth)
        for unpool, conv in zip(self.unpools, self.deconvs, strict=True):
            data = conv(unpool(data, winners.pop(), octree, depth), octree, depth + 1)
            depth = depth + 1
        return self.header(self.octree_interp(data, octree, depth, query_pts))
