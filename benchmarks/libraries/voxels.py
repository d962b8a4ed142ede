"""spconv and spconv-triton, on the same cells as the octree's non-empty nodes."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.libraries import DTYPES, Layer, Widths
from benchmarks.scenes import CHANNELS, CLASSES, Batch


class VoxelLibrary:
    def __init__(self, package: str) -> None:
        self.spconv: Any = importlib.import_module(f"{package}.pytorch")
        constants: Any = importlib.import_module(f"{package}.constants")
        constants.SPCONV_ALLOW_TF32 = True

    def layer(self, case: Case, batch: Batch) -> Layer:
        grid = Grid(batch, batch.depth - case.level)
        indices, _, _ = grid.voxelize(batch)
        device, dtype = batch.points.device, DTYPES[case.precision]
        conv = self.spconv.SubMConv3d(case.c_in, case.c_out, 3, bias=False, indice_key="layer")
        conv.to(device, dtype)
        x = torch.randn(len(indices), case.c_in, device=device, dtype=dtype)
        # The output carries the index pairs, so later calls do not build them again.
        indexed = conv(self.spconv.SparseConvTensor(x, indices, grid.shape, batch.size))
        return Layer(lambda x: conv(indexed.replace_feature(x)).features, conv.weight, x)

    def network(self, case: Case, batch: Batch, widths: Widths) -> nn.Module:
        return UNet(self.spconv, Grid(batch, batch.depth), widths)


class Grid:
    """The box of cells around a scene. Users fix theirs in a config, so it is found untimed.

    It is tight because spconv hashes a small grid with narrower keys, and aligned so that four
    steps of stride 2 group the same cells as the octree does.
    """

    def __init__(self, batch: Batch, depth: int) -> None:
        self.half_side = 2 ** (depth - 1)
        cells = self._cells(batch.points)
        self.origin = cells.amin(0) // 16 * 16
        self.shape: list[int] = ((cells.amax(0) - self.origin) // 16 * 16 + 16).tolist()
        self.shifts = cells.new_tensor([48, 32, 16, 0])

    def voxelize(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The int32 (sample, x, y, z) of each voxel, its mean features, and each point's voxel."""
        cells = torch.cat([batch.batch_id, self._cells(batch.points) - self.origin], 1)
        keys = (cells << self.shifts).sum(1)
        keys, voxel_of_point, counts = keys.unique(return_inverse=True, return_counts=True)
        sums = batch.features.new_zeros(len(keys), CHANNELS)
        sums.index_add_(0, voxel_of_point, batch.features)
        return (keys[:, None] >> self.shifts & 0xFFFF).int(), sums / counts[:, None], voxel_of_point

    def _cells(self, points: Tensor) -> Tensor:
        return ((points + 1) * self.half_side).long()


class UNet(nn.Module):
    """`ocnn.models.UNet`, layer for layer. All layers of a level share their index pairs."""

    def __init__(self, spconv: Any, grid: Grid, widths: Widths) -> None:
        super().__init__()
        self.sparse_tensor, self.grid = spconv.SparseConvTensor, grid
        enc, dec = widths.encoder_channel, widths.decoder_channel

        def blocks(c_in: int, c_out: int, count: int, level: int) -> list[nn.Module]:
            return [_ResBlock(spconv, c_out if i else c_in, c_out, level) for i in range(count)]

        self.stem = _ConvBn(_submanifold(spconv, CHANNELS, enc[0], 0))
        self.encoder, self.upsample, self.decoder = (nn.ModuleList() for _ in range(3))
        for i, count in enumerate(widths.encoder_blocks):
            down = spconv.SparseConv3d(enc[i], enc[i + 1], 2, 2, bias=False, indice_key=f"down{i}")
            stage = blocks(enc[i + 1], enc[i + 1], count, i + 1)
            self.encoder.append(nn.Sequential(_ConvBn(down), *stage))
        for i, count in enumerate(widths.decoder_blocks):
            level = len(self.encoder) - 1 - i
            up = spconv.SparseInverseConv3d(dec[i], dec[i + 1], 2, f"down{level}", bias=False)
            self.upsample.append(_ConvBn(up))
            stage = blocks(dec[i + 1] + enc[level], dec[i + 1], count, level)
            self.decoder.append(nn.Sequential(*stage))
        self.head = nn.Sequential(
            _linear_bn(dec[-1], widths.head_channel),
            nn.ReLU(inplace=True),
            nn.Linear(widths.head_channel, CLASSES),
        )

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
        return self.head(x.features.index_select(0, voxel_of_point))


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
