"""Libraries with spconv's API, on the same cells as the octree's non-empty nodes."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.libraries import DTYPES, Layer, Widths
from benchmarks.libraries.spconv_models import Backbone, UNet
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

    def network(self, case: Case, batch: Batch, widths: Widths) -> "FromPoints":
        grid = Grid(batch, batch.depth, case.is_for_spconv)
        if case.kind == "backbone":
            return FromPoints(Backbone(self.spconv, grid.shape), grid)
        stem_size = 5 if case.is_for_spconv else 3
        return FromPoints(UNet(self.spconv, widths, stem_size, case.kind == "minkunet"), grid)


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


class FromPoints(nn.Module):
    """Does a loader's work for a model that takes a dict of voxels."""

    def __init__(self, model: nn.Module, grid: Grid) -> None:
        super().__init__()
        self.model, self.grid = model, grid
        # It takes the place of a detector's dense head, which is no sparse work.
        self.head = nn.Linear(model.out_channels, CLASSES) if isinstance(model, Backbone) else None

    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        indices, features, voxel_of_point = self.grid.voxelize(batch)
        inputs = {"indices": indices, "features": features.to(dtype), "batch_size": batch.size}
        result = self.model(inputs | {"voxel_of_point": voxel_of_point})
        return result if self.head is None else self.head(result["encoded"].features)
