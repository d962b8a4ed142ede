"""A classifier that keeps several resolutions side by side."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from ocnn.models._parts import check_depth
from ocnn.modules import Conv1x1BnRelu, OctreeConvBnRelu, OctreeResBlocks
from ocnn.nn import OctreeGlobalPool, OctreeMaxPool, OctreeUpsample
from ocnn.octree import Octree

_HEADER_DEPTH = 2


class HRNet(nn.Module):
    """A shape classifier that processes several resolutions in parallel.

    The first stage has one branch, one level coarser than the input. Each later stage adds a
    branch that is one level coarser again. The branches have 128, 256, 512 and 512 channels.
    Between stages, each branch receives the sum of all branches, resampled to its own depth by max
    pooling or nearest-neighbour upsampling. At the end, all branches are pooled to depth 2,
    concatenated and classified.

    Args:
        in_channels: The number of input features of each node.
        out_channels: The number of classes.
        stages: The number of stages, from 1 to 4.
        interp: Has no effect, and is only stored as an attribute. Upsampling always takes the
            nearest neighbour.
        nempty: If True, features have a row for each non-empty node only. If False, they have a
            row for every node.

    Example:
        >>> clouds = [torch.rand(100, 3), torch.rand(80, 3)]
        >>> octree = ocnn.octree.Octree.from_points(clouds, depth=4)
        >>> data = octree.get_input_feature("L", nempty=True)
        >>> model = ocnn.models.HRNet(3, 10, stages=2, nempty=True)
        >>> model(data, octree, octree.depth).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stages: int = 3,
        interp: str = "linear",
        nempty: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.stages = stages
        self.interp = interp
        self.nempty = nempty
        self.resblk_num = 3
        self.channels = widths = [128, 256, 512, 512]
        if not 1 <= stages <= len(widths):
            raise ValueError(f"HRNet has 1 to {len(widths)} stages, but stages={stages}.")
        self.front = _Front([in_channels, 32, widths[0]], nempty)
        self.branches = nn.ModuleList(
            _Branches(widths[: i + 1], self.resblk_num, nempty) for i in range(stages)
        )
        self.transitions = nn.ModuleList(
            _Exchange(widths[: i + 2], nempty) for i in range(stages - 1)
        )
        self.cls_header = _Classifier(widths[:stages], out_channels, nempty)

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        """Computes the class scores of each sample in the batch.

        Args:
            data: The input features, of shape (nodes, in_channels).
            octree: The octree of the batch.
            depth: The depth of the nodes in `data`, which must be at least `stages + 2`.

        Returns:
            Logits of shape (batch_size, out_channels).
        """
        check_depth(self, depth, self.stages + _HEADER_DEPTH)
        features = self.branches[0]([self.front(data, octree, depth)], octree, depth - 1)
        for i, exchange in enumerate(self.transitions, start=1):
            features = self.branches[i](exchange(features, octree, depth - 1), octree, depth - 1)
        return self.cls_header(features, octree, depth - 1)


class _Front(nn.Module):
    """Two convolutions with max pooling between them, which make the first branch."""

    def __init__(self, widths: list[int], nempty: bool) -> None:
        super().__init__()
        self.conv = nn.ModuleList(
            OctreeConvBnRelu(a, b, nempty=nempty) for a, b in pairwise(widths)
        )
        self.maxpool = nn.ModuleList([OctreeMaxPool(nempty)])

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        data = self.maxpool[0](self.conv[0](data, octree, depth), octree, depth)
        return self.conv[1](data, octree, depth - 1)


class _Branches(nn.Module):
    """The residual blocks of one stage. Branch j works j levels coarser than branch 0."""

    def __init__(self, widths: list[int], blocks: int, nempty: bool) -> None:
        super().__init__()
        self.resblocks = nn.ModuleList(
            OctreeResBlocks(width, width, blocks, 4 if width < 256 else 8, nempty)
            for width in widths
        )

    def forward(self, features: list[Tensor], octree: Octree, depth: int) -> list[Tensor]:
        return [blocks(features[j], octree, depth - j) for j, blocks in enumerate(self.resblocks)]


class _Resample(nn.Module):
    """Converts the features of one branch to the depth and channel count of another.

    The 1x1 convolution runs after pooling and before upsampling, where there are fewest rows.
    """

    def __init__(self, in_channels: int, out_channels: int, nempty: bool) -> None:
        super().__init__()
        self.maxpool = OctreeMaxPool(nempty)
        self.upsample = OctreeUpsample("nearest", nempty)
        self.conv1x1 = (
            Conv1x1BnRelu(in_channels, out_channels) if in_channels != out_channels else None
        )

    def forward(self, data: Tensor, octree: Octree, source: int, target: int) -> Tensor:
        for depth in range(source, target, -1):
            data = self.maxpool(data, octree, depth)
        if self.conv1x1 is not None:
            data = self.conv1x1(data)
        for depth in range(source, target):
            data = self.upsample(data, octree, depth)
        return data


class _Exchange(nn.Module):
    """Turns n branches into n + 1. Each output is the sum of all inputs, resampled to its depth."""

    def __init__(self, widths: list[int], nempty: bool) -> None:
        super().__init__()
        self.trans_func = nn.ModuleList(
            _Resample(a, b, nempty) for a in widths[:-1] for b in widths
        )

    def forward(self, features: list[Tensor], octree: Octree, depth: int) -> list[Tensor]:
        targets = len(features) + 1
        sums = []
        for b in range(targets):
            first, *others = (
                self.trans_func[a * targets + b](data, octree, depth - a, depth - b)
                for a, data in enumerate(features)
            )
            sums.append(sum(others, first))
        return sums


class _Classifier(nn.Module):
    """Pools all branches to one depth, concatenates them and classifies each sample."""

    def __init__(self, widths: list[int], out_channels: int, nempty: bool) -> None:
        super().__init__()
        self.maxpool = OctreeMaxPool(nempty)
        self.conv1x1 = Conv1x1BnRelu(sum(widths), 1024)
        self.global_pool = OctreeGlobalPool(nempty)
        self.header = nn.Sequential(nn.Flatten(), nn.Linear(1024, out_channels))

    def forward(self, features: list[Tensor], octree: Octree, depth: int) -> Tensor:
        pooled = []
        for j, data in enumerate(features):
            for level in range(depth - j, _HEADER_DEPTH, -1):
                data = self.maxpool(data, octree, level)
            pooled.append(data)
        data = self.conv1x1(torch.cat(pooled, dim=1))
        return self.header(self.global_pool(data, octree, _HEADER_DEPTH))
