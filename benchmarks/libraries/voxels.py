"""Libraries with spconv's API, on the same cells as the octree's non-empty nodes."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.libraries import DTYPES, Layer, Widths
from benchmarks.scenes import CHANNELS, CLASSES, Batch

# Multiplying an int64 by an odd number scrambles it, and multiplying by the inverse restores it.
_SCRAMBLE = 0x2545F4914F6CDD1D
_UNSCRAMBLE = (pow(_SCRAMBLE, -1, 2**64) + 2**63) % 2**64 - 2**63


class VoxelLibrary:
    def __init__(self, spconv: Any) -> None:
        self.spconv = spconv

    def layer(self, case: Case, batch: Batch) -> Layer:
        grid = Grid(batch, batch.depth - case.level, case.is_for_spconv)
        indices, _, _ = grid.voxelize(batch)
        device, dtype = batch.points.device, DTYPES[case.precision]
        size = 5 if case.kind == "wide" else 3
        conv = self.spconv.SubMConv3d(case.c_in, case.c_out, size, bias=False, indice_key="layer")
        conv.to(device, dtype)
        x = torch.randn(len(indices), case.c_in, device=device, dtype=dtype)
        # The output carries the index pairs, so later calls do not build them again.
        indexed = conv(self.spconv.SparseConvTensor(x, indices, grid.shape, batch.size))
        return Layer(lambda x: conv(indexed.replace_feature(x)).features, conv.weight, x, indices)

    def network(self, case: Case, batch: Batch, widths: Widths) -> nn.Module:
        grid = Grid(batch, batch.depth, case.is_for_spconv)
        if case.kind == "backbone":
            return Backbone(self.spconv, grid)
        stem_size = 5 if case.is_for_spconv else 3
        return UNet(self.spconv, grid, widths, stem_size, is_minkunet=case.kind == "minkunet")


class Grid:
    """The box of cells around a scene. Users fix theirs in a config, so it is found untimed.

    It is tight because spconv hashes a small grid with narrower keys, and aligned so that four
    steps of stride 2 group the same cells as the octree does. The voxels are sorted by their
    indices, or with `is_unsorted` in a random order.
    """

    def __init__(self, batch: Batch, depth: int, is_unsorted: bool = False) -> None:
        self.is_unsorted = is_unsorted
        self.half_side = 2 ** (depth - 1)
        cells = self._cells(batch.points)
        self.origin = cells.amin(0) // 16 * 16
        self.shape: list[int] = ((cells.amax(0) - self.origin) // 16 * 16 + 16).tolist()
        self.shifts = cells.new_tensor([48, 32, 16, 0])

    def voxelize(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The int32 (sample, x, y, z) of each voxel, its mean features, and each point's voxel."""
        cells = torch.cat([batch.batch_id, self._cells(batch.points) - self.origin], 1)
        keys = (cells << self.shifts).sum(1)
        keys = keys * _SCRAMBLE if self.is_unsorted else keys
        keys, voxel_of_point, counts = keys.unique(return_inverse=True, return_counts=True)
        keys = keys * _UNSCRAMBLE if self.is_unsorted else keys
        sums = batch.features.new_zeros(len(keys), CHANNELS)
        sums.index_add_(0, voxel_of_point, batch.features)
        return (keys[:, None] >> self.shifts & 0xFFFF).int(), sums / counts[:, None], voxel_of_point

    def _cells(self, points: Tensor) -> Tensor:
        return ((points + 1) * self.half_side).long()


class UNet(nn.Module):
    """`ocnn.models.UNet`, layer for layer. All layers of a level share their index pairs.

    A MinkUNet widens in the block after each step down, and its head is one layer on the voxels.
    """

    def __init__(
        self, spconv: Any, grid: Grid, widths: Widths, stem_size: int, is_minkunet: bool
    ) -> None:
        super().__init__()
        self.sparse_tensor, self.grid, self.is_minkunet = spconv.SparseConvTensor, grid, is_minkunet
        enc, dec = widths.encoder_channel, widths.decoder_channel

        def blocks(c_in: int, c_out: int, count: int, level: int) -> list[nn.Module]:
            return [_ResBlock(spconv, c_out if i else c_in, c_out, level) for i in range(count)]

        stem_key = "level0" if stem_size == 3 else "stem"
        stem = spconv.SubMConv3d(CHANNELS, enc[0], stem_size, bias=False, indice_key=stem_key)
        self.stem = _ConvBn(stem)
        self.encoder, self.upsample, self.decoder = (nn.ModuleList() for _ in range(3))
        for i, count in enumerate(widths.encoder_blocks):
            width = enc[i] if is_minkunet else enc[i + 1]
            down = spconv.SparseConv3d(enc[i], width, 2, 2, bias=False, indice_key=f"down{i}")
            stage = blocks(width, enc[i + 1], count, i + 1)
            self.encoder.append(nn.Sequential(_ConvBn(down), *stage))
        for i, count in enumerate(widths.decoder_blocks):
            level = len(self.encoder) - 1 - i
            up = spconv.SparseInverseConv3d(dec[i], dec[i + 1], 2, f"down{level}", bias=False)
            self.upsample.append(_ConvBn(up))
            stage = blocks(dec[i + 1] + enc[level], dec[i + 1], count, level)
            self.decoder.append(nn.Sequential(*stage))
        width = dec[-1] if is_minkunet else widths.head_channel
        hidden = [] if is_minkunet else [_linear_bn(dec[-1], width), nn.ReLU(inplace=True)]
        self.head = nn.Sequential(*hidden, nn.Linear(width, CLASSES))

    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        indices, features, voxel_of_point = self.grid.voxelize(batch)
        x = self.stem(self.sparse_tensor(features.to(dtype), indices, self.grid.shape, batch.size))
        skips = []
        for stage in self.encoder:
            skips.append(x.features)
            x = stage(x)
        for up, stage in zip(self.upsample, self.decoder, strict=True):
            x = up(x)
            x = stage(x.replace_feature(torch.cat([skips.pop(), x.features], 1)))
        if self.is_minkunet:
            return self.head(x.features).index_select(0, voxel_of_point)
        return self.head(x.features.index_select(0, voxel_of_point))


class Backbone(nn.Module):
    """As SECOND's: three layers of stride 2 that widen the set, and one along the height alone.

    A linear layer on the last voxels takes the place of the dense head, which is no sparse work.
    """

    def __init__(self, spconv: Any, grid: Grid) -> None:
        super().__init__()
        self.sparse_tensor, self.grid = spconv.SparseConvTensor, grid
        convs: list[Any] = [_submanifold(spconv, CHANNELS, 16, 0), _submanifold(spconv, 16, 16, 0)]
        for level, (c_in, c_out) in enumerate([(16, 32), (32, 64), (64, 64)], 1):
            convs.append(spconv.SparseConv3d(c_in, c_out, 3, 2, 1, bias=False))
            convs += [_submanifold(spconv, c_out, c_out, level) for _ in range(2)]
        convs.append(spconv.SparseConv3d(64, 128, (1, 1, 3), (1, 1, 2), (0, 0, 1), bias=False))
        norms = [nn.BatchNorm1d(conv.out_channels, eps=1e-3, momentum=0.01) for conv in convs]
        pairs = zip(convs, norms, strict=True)
        self.body = nn.Sequential(*(spconv.SparseSequential(*pair, nn.ReLU()) for pair in pairs))
        self.head = nn.Linear(128, CLASSES)

    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        indices, features, _ = self.grid.voxelize(batch)
        x = self.sparse_tensor(features.to(dtype), indices, self.grid.shape, batch.size)
        return self.head(self.body(x).features)


class _ConvBn(nn.Module):
    def __init__(self, conv: Any, relu: bool = True) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = conv, nn.BatchNorm1d(conv.out_channels), relu

    def forward(self, x: Any) -> Any:
        x = self.conv(x)
        features = self.norm(x.features)
        return x.replace_feature(features.relu_() if self.relu else features)


class _ResBlock(nn.Module):
    def __init__(self, spconv: Any, c_in: int, c_out: int, level: int) -> None:
        super().__init__()
        self.first = _ConvBn(_submanifold(spconv, c_in, c_out, level))
        self.second = _ConvBn(_submanifold(spconv, c_out, c_out, level), relu=False)
        self.shortcut = nn.Identity() if c_in == c_out else _linear_bn(c_in, c_out)

    def forward(self, x: Any) -> Any:
        y = self.second(self.first(x))
        return y.replace_feature((y.features + self.shortcut(x.features)).relu_())


def _submanifold(spconv: Any, c_in: int, c_out: int, level: int) -> nn.Module:
    return spconv.SubMConv3d(c_in, c_out, 3, bias=False, indice_key=f"level{level}")


def _linear_bn(c_in: int, c_out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(c_in, c_out, bias=False), nn.BatchNorm1d(c_out))
