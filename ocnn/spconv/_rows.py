"""The rows of a sparse tensor, and the link between two sets of rows that an `indice_key` names.

Rows are voxels, together with the indices that a user may edit, and with their duplicates.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._geometry import Geometry
from ocnn._ops import Groups
from ocnn._runtime import outside_inference_mode, private
from ocnn._voxels import Box, VoxelMap, VoxelSet, kernel_map


class Rows:
    """What a tensor of indices named at one time. It never changes.

    The voxels are the rows, in their order. If some rows share a voxel, `merge` and `spread` go
    between the two.
    """

    def __init__(self, voxels: VoxelSet, duplicates: Groups | None = None) -> None:
        self.voxels, self.duplicates = voxels, duplicates
        # The caller's tensor that last had our values, and its version counter at that time.
        self._seen: tuple[Tensor | None, int] = None, 0

    @classmethod
    @outside_inference_mode
    def of_indices(cls, indices: Tensor, extent: tuple[int, ...]) -> "Rows":
        """For indices that passed `check_indices`. Checking their values waits for the GPU."""
        _check_bounds(Box.around(indices), extent)
        voxels, repeats = VoxelSet.of_rows(indices, grid_of(extent), (1,) * (len(extent) - 1))
        rows = cls(voxels, repeats and Groups(repeats.voxel_of_row, len(voxels)))
        rows._remember(indices)
        return rows

    @property
    def extent(self) -> tuple[int, ...]:
        """The batch size, then the spatial shape."""
        return self.voxels.box.extent

    def describes(self, indices: Tensor, extent: tuple[int, ...]) -> bool:
        """Whether `indices` holds the values that these rows were made from."""
        if extent != self.extent:
            return False
        # Comparing would wait for a GPU. On a CPU it also finds edits made through NumPy.
        seen, version = self._seen
        if indices is seen and not indices.is_cpu and private.version_of(indices) == version:
            return True
        own = self.spread(self.voxels.cells)
        if (indices.device, indices.dtype) != (own.device, own.dtype) or not own.equal(indices):
            return False
        self._remember(indices)
        return True

    @outside_inference_mode
    def indices(self) -> Tensor:
        """The indices, as a tensor that the caller may edit."""
        seen, _ = self._seen
        if seen is None or not self.describes(seen, self.extent):
            seen = self.spread(self.voxels.cells).clone()
            self._remember(seen)
        return seen

    def merge(self, features: Tensor) -> Tensor:
        """(rows, C) to (voxels, C): the mean of each voxel's rows."""
        return features if self.duplicates is None else self.duplicates.mean(features)

    def spread(self, features: Tensor) -> Tensor:
        """(voxels, C) to (rows, C): each row gets the values of its voxel."""
        return features if self.duplicates is None else self.duplicates.spread(features)

    def _remember(self, indices: Tensor) -> None:
        if not indices.is_inference():  # Such a tensor has no version counter.
            self._seen = indices, private.version_of(indices)


def grid_of(extent: tuple[int, ...]) -> Box:
    return Box((0,) * len(extent), extent)


def check_indices(indices: Tensor, axes: int) -> None:
    if not isinstance(indices, Tensor) or indices.dtype != torch.int32:
        kind = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise TypeError(
            f"indices must be an int32 tensor, not {kind}. Use torch.as_tensor(indices).int()."
        )
    if indices.dim() != 2 or indices.shape[1] != axes + 1:
        raise ValueError(
            f"With {axes} axes in spatial_shape, indices must have shape (rows, {axes + 1}), with "
            f"the sample first, not {tuple(indices.shape)}."
        )


def _check_bounds(box: Box, extent: tuple[int, ...]) -> None:
    for column, (low, high, length) in enumerate(zip(box.origin, box.last, extent, strict=True)):
        if low < 0 or high >= length:
            limit = f"spatial_shape {list(extent[1:])}" if column else f"batch_size {length}"
            raise ValueError(
                f"Column {column} of indices runs from {low} to {high}, but {limit} allows 0 to "
                f"{length - 1}. Shift or drop the voxels outside, or enlarge that."
            )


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
