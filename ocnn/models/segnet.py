"""Segmentation by pooling and unpooling."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ocnn.models._parts import check_depth, doubling_widths, head, interp_before_head, point_scores
from ocnn.modules import OctreeConvBnRelu
from ocnn.nn import OctreeMaxPool, OctreeMaxUnpool
from ocnn.octree import Octree


class SegNet(nn.Module):
    """An encoder and decoder for semantic segmentation, without skip connections.

    The encoder alternates convolutions and max pooling, and its channels double up to 128. The
    decoder returns to the input's depth by unpooling each value to the node that its maximum came
    from. Its output is interpolated at the query points and classified.

    Args:
        in_channels: The number of input features of each node.
        out_channels: The number of classes.
        stages: The number of pooling steps, at most the depth of the input.
        interp: How the features of the nodes are read at the query points: 'linear' or
            'nearest'.
        nempty: If True, features have a row for each non-empty node only. If False, they have a
            row for every node.
        **kwargs: Ignored, so that a whole configuration can be passed.

    Example:
        >>> octree = ocnn.octree.Octree.from_points(torch.rand(100, 3), depth=4)
        >>> data = octree.get_input_feature("L", nempty=True)
        >>> model = ocnn.models.SegNet(3, 10, stages=2, nempty=True)
        >>> model(data, octree, octree.depth, octree.query_points).shape
        torch.Size([100, 10])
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
        self.octree_interp = interp_before_head(interp, nempty)
        self.header = head(widths[0], out_channels)

    def forward(self, data: Tensor, octree: Octree, depth: int, query_pts: Tensor) -> Tensor:
        """Computes the class scores of each query point.

        Args:
            data: The input features, of shape (nodes, in_channels).
            octree: The octree of the batch.
            depth: The depth of the nodes in `data`, which must be at least `stages`.
            query_pts: The points to label, of shape (N, 4): x, y and z in [-1, 1], and the index of
                the sample in the batch.

        Returns:
            Logits of shape (N, out_channels).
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
        return point_scores(self.octree_interp, self.header, data, octree, depth, query_pts)
