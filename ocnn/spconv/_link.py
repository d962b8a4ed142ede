"""What an `indice_key` stands for."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._geometry import Geometry
from ocnn._voxels import VoxelMap, kernel_map
from ocnn.spconv._rows import Rows


class Link(NamedTuple):
    """A layer's way from some rows to others. Its properties are those of spconv's `IndiceData`.

    With `transposed`, the kernel map leads from the outputs to the inputs.
    """

    inputs: Rows
    outputs: Rows
    geometry: Geometry
    transposed: bool = False

    def inverse(self) -> "Link":
        return Link(self.outputs, self.inputs, self.geometry, not self.transposed)

    def voxel_map(self) -> VoxelMap:
        ends = self.inputs.voxels, self.outputs.voxels
        return VoxelMap(*(ends[::-1] if self.transposed else ends), self.geometry, kernel_map)

    @property
    def is_subm(self) -> bool:
        return self.inputs is self.outputs

    @property
    def indices(self) -> Tensor:
        return self.inputs.indices()

    @property
    def out_indices(self) -> Tensor:
        return self.outputs.indices()

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.inputs.extent[1:])

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self.outputs.extent[1:])

    @property
    def indice_pairs(self) -> Tensor:
        """Int32 (2, taps, input rows): each tap's input rows and their output rows, then -1."""
        outputs = self._output_of_each_row().t()
        inputs = (outputs < 0).argsort(dim=1, stable=True)
        outputs = outputs.gather(1, inputs)
        return torch.stack([inputs.int().where(outputs >= 0, -1), outputs])

    @property
    def indice_pair_num(self) -> Tensor:
        """Int32 (taps,): how many pairs each tap has."""
        return (self._output_of_each_row() >= 0).sum(0, dtype=torch.int32)

    def _output_of_each_row(self) -> Tensor:
        """(input rows, taps). Of an output's duplicates, the first is named."""
        table = self.voxel_map().built().table
        assert table is not None
        if not self.transposed:
            inverse = table.new_full((len(self.inputs.voxels) + 1, table.shape[1]), -1)
            outputs = _numbers(len(table), table)[:, None].expand_as(table)
            table = inverse.scatter_(0, table.long() + 1, outputs)[1:]
        if (duplicates := self.outputs.duplicates) is not None:
            rows = _numbers(len(duplicates.of_row), table)
            first = rows.new_empty(duplicates.count)
            first.scatter_reduce_(0, duplicates.of_row, rows, "amin", include_self=False)
            table = pad(first, (1, 0), value=-1)[table + 1]
        return self.inputs.spread(table)


def _numbers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)
