"""The active voxels of a sparse tensor, and the rule for rows that share one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ocnn._operands import KernelMap
from ocnn._runtime import outside_inference_mode
from ocnn._support import widened
from ocnn.spconv._voxels.window import Window


class _Duplicates(NamedTuple):
    voxel_of_row: Tensor
    first_rows: Tensor  # (voxels,)
    further_rows: Tensor  # All other rows.
    counts: Tensor  # (voxels, 1)


class VoxelSet:
    """The distinct voxels that a tensor of indices named at one time. It never changes.

    The voxels are the rows of the indices, in their order. If some rows share a voxel, the voxels
    are in the order of their keys, and `merge` and `spread` go between the two.

    Attributes:
        extent: The batch size, then the spatial shape.
        coordinates: Contiguous int32 (voxels, 1 + axes).
        keys: The sorted positions of the voxels in a dense array of the shape `extent`.
        voxel_of_key: Int32 (voxels,).
        submanifold_maps: Those that were built so far.
    """

    def __init__(self, indices: Tensor, extent: tuple[int, ...], keys: Tensor) -> None:
        """For indices that are ours alone, and whose keys are distinct and sorted."""
        self._indices = self.coordinates = indices
        self.extent, self.keys = extent, keys
        self.voxel_of_key = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
        self.submanifold_maps: dict[Window, KernelMap] = {}
        self._duplicates: _Duplicates | None = None
        # The caller's tensor that last had our values, and its version counter at that time.
        self._seen: tuple[Tensor | None, int] = None, 0

    @classmethod
    @outside_inference_mode
    def of_indices(cls, indices: Tensor, extent: tuple[int, ...]) -> "VoxelSet":
        """Checks a caller's indices, with one wait for the GPU."""
        check_indices(indices, len(extent) - 1)
        own = indices.clone(memory_format=torch.contiguous_format)
        keys, order = _keys_of(own, extent).sort(stable=True)
        voxels = cls(own, extent, keys)
        voxels._remember(indices)
        if len(keys):
            is_repeat = keys[1:] == keys[:-1]
            *bounds, repeats = torch.cat([*own.aminmax(dim=0), is_repeat.sum()[None]]).tolist()
            _check_bounds(bounds[: len(extent)], bounds[len(extent) :], extent)
            if repeats:
                voxels._merge_duplicates(order, is_repeat)
            else:
                voxels.voxel_of_key = order.int()
        return voxels

    @classmethod
    def of_keys(cls, keys: Tensor, extent: tuple[int, ...]) -> "VoxelSet":
        """The voxels at distinct, sorted keys."""
        columns, rest = [], keys
        for length in extent[:0:-1]:
            columns.append(rest % length)
            rest = rest // length
        return cls(torch.stack([rest, *reversed(columns)], 1).int(), extent, keys)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def has_duplicates(self) -> bool:
        return self._duplicates is not None

    def describes(self, indices: Tensor, extent: tuple[int, ...]) -> bool:
        """Whether `indices` holds the values that this set was made from."""
        if extent != self.extent:
            return False
        # Comparing would wait for a GPU. On a CPU it also finds edits made through NumPy.
        seen, version = self._seen
        if indices is seen and not indices.is_cpu and indices._version == version:
            return True
        own = self._indices
        if (indices.device, indices.dtype) != (own.device, own.dtype) or not own.equal(indices):
            return False
        self._remember(indices)
        return True

    @outside_inference_mode
    def indices(self) -> Tensor:
        """The indices, as a tensor that the caller may edit."""
        seen, _ = self._seen
        if seen is None or not self.describes(seen, self.extent):
            seen = self._indices.clone()
            self._remember(seen)
        return seen

    def merge(self, features: Tensor) -> Tensor:
        """(rows, C) to (voxels, C): the mean of each voxel's rows, added in a fixed order."""
        if self._duplicates is None:
            return features
        voxel_of_row, first_rows, further_rows, counts = self._duplicates
        first, further = (widened(features.index_select(0, i)) for i in (first_rows, further_rows))
        voxels = voxel_of_row[further_rows]
        # On a GPU only index_put has a fixed order, and on a CPU only index_add.
        if features.is_cuda:
            total = first.index_put((voxels,), further, accumulate=True)
        else:
            total = first.index_add(0, voxels, further)
        return (total / counts).to(features.dtype)

    def spread(self, features: Tensor) -> Tensor:
        """(voxels, C) to (rows, C): each row gets the values of its voxel."""
        if self._duplicates is None:
            return features
        voxels = self._duplicates.voxel_of_row
        # The gradients of these two are the sums that `merge` chooses between.
        return features[voxels] if features.is_cuda else features.index_select(0, voxels)

    def _remember(self, indices: Tensor) -> None:
        if not indices.is_inference():  # Such a tensor has no version counter.
            self._seen = indices, indices._version

    def _merge_duplicates(self, order: Tensor, is_repeat: Tensor) -> None:
        self.keys, voxels, counts = self.keys.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        first_rows = order[counts.cumsum(0) - counts]
        voxel_of_row = torch.empty_like(voxels).scatter_(0, order, voxels)
        further_rows = order[1:][is_repeat]
        self._duplicates = _Duplicates(voxel_of_row, first_rows, further_rows, counts[:, None])
        self.coordinates = self._indices[first_rows]
        self.voxel_of_key = self.voxel_of_key[: len(self.keys)]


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


def check_volume(extent: tuple[int, ...]) -> None:
    if math.prod(extent) >= 2**63 or max(extent) >= 2**31:
        raise ValueError(
            f"A batch of {extent[0]} grids of the shape {list(extent[1:])} is too large. Keep each "
            "axis below 2^31 cells, and all cells together below 2^63."
        )


def _keys_of(indices: Tensor, extent: tuple[int, ...]) -> Tensor:
    check_volume(extent)
    keys, *columns = indices.long().unbind(1)
    for column, length in zip(columns, extent[1:], strict=True):
        keys = torch.add(column, keys, alpha=length)
    return keys


def _check_bounds(lowest: list[int], highest: list[int], extent: tuple[int, ...]) -> None:
    for column, (low, high, length) in enumerate(zip(lowest, highest, extent, strict=True)):
        if low < 0 or high >= length:
            limit = f"spatial_shape {list(extent[1:])}" if column else f"batch_size {length}"
            raise ValueError(
                f"Column {column} of indices runs from {low} to {high}, but {limit} allows 0 to "
                f"{length - 1}. Shift or drop the voxels outside, or enlarge that."
            )
