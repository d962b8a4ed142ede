"""Features at voxels, features at points, and the ways between the two."""

import enum
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ocnn._geometry import PerAxis, per_axis
from ocnn._ops import Groups, blend_repeatably, dense, gather_rows
from ocnn._runtime import outside_compiled_graphs
from ocnn._support import check_floating, check_tensors, float_dtype, sum_dtype
from ocnn._voxels import Box, Repeats, VoxelSet, corners_around, rows_at, voxels_holding
from ocnn.minkowski._features import Features, Operation
from ocnn.minkowski.manager import (
    CoordinateManager,
    CoordinateMapKey,
    check_coordinates,
    flipped,
    manager_for,
)


class SparseTensorQuantizationMode(enum.IntEnum):
    """What a voxel gets of its rows. RANDOM_SUBSAMPLE takes the first. SPLAT is refused."""

    RANDOM_SUBSAMPLE, UNWEIGHTED_AVERAGE, UNWEIGHTED_SUM = range(3)
    NO_QUANTIZATION, MAX_POOL, SPLAT_LINEAR_INTERPOLATION = range(3, 6)


_Mode = SparseTensorQuantizationMode
_MERGES = {
    _Mode.UNWEIGHTED_AVERAGE: Groups.mean,
    _Mode.UNWEIGHTED_SUM: Groups.sum,
    _Mode.MAX_POOL: Groups.max,
}


class SparseTensor(Features):
    """Features at the voxels of a batch. Give either coordinates, or a key and its manager.

    A row of `coordinates` is the sample, then multiples of `tensor_stride` that may be negative.
    Floats are floored. Rows with the same coordinates are merged by `quantization_mode`, and voxels
    come in the order of their first rows. The coordinates go to the device of the features.

    Example:
        >>> coordinates = torch.tensor([[0, -1, 2], [0, 5, 5], [0, -1, 2]])
        >>> x = ocnn.minkowski.SparseTensor(torch.tensor([[1.0], [2.0], [3.0]]), coordinates)
        >>> x.C.tolist(), x.F.tolist(), x.inverse_mapping.tolist()
        ([[0, -1, 2], [0, 5, 5]], [[1.0], [2.0]], [0, 1, 0])
    """

    _key: CoordinateMapKey
    # The key under which this tensor's coordinates were inserted, and their repeats.
    _inserted: tuple[CoordinateMapKey | None, Repeats | None] = None, None

    @outside_compiled_graphs
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = _Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        features = _prepared(features, requires_grad, device)
        self._manager = _manager(coordinates, coordinate_map_key, coordinate_manager)
        self.quantization_mode = _Mode(quantization_mode)
        if coordinate_map_key is not None:
            self._key = self._manager._own(coordinate_map_key)
            self._set_features(features, len(self._voxels), self._voxels.device)
        elif coordinates is not None:
            self._set_features(features, len(coordinates), features.device)
            self._inserted = self._key, repeats = self._manager._insert(
                coordinates.to(features.device), tensor_stride, ""
            )
            self._F = _merged(features, repeats, self.quantization_mode)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        """What the manager knows these rows by."""
        return self._key

    @property
    def tensor_stride(self) -> list[int]:
        """The side of a voxel along each axis."""
        return self._key.get_tensor_stride()

    @property
    def unique_index(self) -> Tensor:
        """For each voxel, the first of the rows that were given."""
        return self._repeats().first_rows

    @property
    def inverse_mapping(self) -> Tensor:
        """For each row that was given, its voxel."""
        return self._repeats().voxel_of_row

    def slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """Gives a field's points, or the rows that a tensor was given, their voxels' features."""
        if isinstance(X, SparseTensor):
            points = X._coordinates()[X.inverse_mapping]
            X = TensorField(X.F[X.inverse_mapping], points, coordinate_manager=X._manager)
        self._beside(X, "slice", same_rows=False)
        return X._with(X._key.groups_in(self._key).spread(self._F))

    def cat_slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """`slice`, followed by the channels of `X`."""
        field, own = self.slice(X), X.slice(X) if isinstance(X, SparseTensor) else X
        return field._with(torch.cat([field.F, own.F], 1))

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """(points, 1 + D) to (points, channels): multilinear, with absent voxels as zeros."""
        check_coordinates(query_coordinates, self.D)
        check_floating(self._F, "Interpolation")
        points = flipped(query_coordinates.to(self.device))
        stencil = corners_around(points, self._voxels, sum_dtype(self.dtype))
        return blend_repeatably(self._F, *stencil)

    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: Any = None,
        contract_stride: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """An array (batch, channels, ...), the lowest coordinates (1, D) and the tensor stride.

        Its first cell is at `min_coordinate`. Without that it is at zero, whatever the lowest are.
        """
        cells, stride = self._coordinates().long(), torch.tensor(self.tensor_stride).int()
        if min_coordinate is None:
            lowest = torch.tensor([Box.around(cells).origin[1:]], device=self.device).int()
        else:
            lowest = torch.as_tensor(min_coordinate).int().reshape(1, -1).expand(1, self.D)
            if (lowest.cpu() % stride.clamp(min=1)).any():
                raise ValueError(f"The tensor stride {stride.tolist()} must divide min_coordinate.")
            cells[:, 1:] -= lowest.to(self.device)
        if contract_stride:
            cells[:, 1:] //= stride.clamp(min=1).to(self.device)
        box = Box.around(cells)
        needed = [high + 1 for high in box.last]
        extent = needed if shape is None else [shape[0], *shape[2:]]
        fits = len(extent) == len(needed) and all(map(int.__le__, needed, map(int, extent)))
        if min(box.origin) < 0 or not fits:
            raise ValueError(
                f"The cells run from {list(box.origin)} to {list(box.last)}, with the sample "
                "first. Give a min_coordinate that makes none negative, and a shape (batch, "
                "channels, ...) that holds them."
            )
        return dense(self._F, cells, extent, channels_first=True), lowest, stride

    @property
    def _voxels(self) -> VoxelSet:
        return self._key._voxels

    # For the shortcuts of graphs.

    def _unpacked(self, layer: object) -> tuple[Tensor, VoxelSet]:
        return self._F, self._key._voxels

    def _packed(self, layer: object, features: Tensor) -> Self:
        return self._with(features)

    def _coordinates(self) -> Tensor:
        return self._manager.get_coordinates(self._key)

    def _repeats(self) -> Repeats:
        key, repeats = self._inserted
        return repeats if repeats and key == self._key else Repeats.none(self._voxels)

    def _combine(self, operation: Operation, other: Any) -> Self:
        if not isinstance(other, SparseTensor) or other._key == self._key:
            return super()._combine(operation, other)
        key, (own_rows, rows) = self._union([self, other])
        a, b = gather_rows(self._F, own_rows), gather_rows(other._F, rows)
        has_b = rows[:, None] >= 0
        return self._with(operation(a, b.where(has_b, 1)).where(has_b, a), key)

    @outside_compiled_graphs
    def _union(self, terms: Sequence["SparseTensor"]) -> tuple[CoordinateMapKey, list[Tensor]]:
        """The key of all voxels of the terms, and each term's row at each of those, or -1."""
        for term in terms:
            self._beside(term, "A union", same_rows=False)
            if term.tensor_stride != self.tensor_stride:
                raise ValueError(
                    f"A union needs one tensor stride, not {self.tensor_stride} and "
                    f"{term.tensor_stride}. Bring both to one with a strided or transposed layer."
                )
        union = VoxelSet.union([term._voxels for term in terms])
        return self._manager._add(union), [rows_at(term._voxels, union.cells) for term in terms]


class TensorField(Features):
    """Features at points, whose coordinates are floats. Layers that act on each row take it too."""

    _key: "_Points"

    @outside_compiled_graphs
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_field_map_key: Any = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = _Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        features = _prepared(features, requires_grad, device)
        self._manager = _manager(coordinates, coordinate_field_map_key, coordinate_manager)
        self.quantization_mode, self._key = _Mode(quantization_mode), coordinate_field_map_key
        if coordinates is not None:
            self._key = _Points(coordinates.to(features.device), self._manager)
        if getattr(self._key, "manager", None) is not self._manager:
            raise ValueError("coordinate_field_map_key must be that of a field of this manager.")
        self._set_features(features, len(self._key.points), self._key.points.device)

    @property
    def coordinate_field_map_key(self) -> Any:
        """What another field of the same points is made with."""
        return self._key

    def sparse(
        self,
        tensor_stride: PerAxis = 1,
        *,
        quantization_mode: SparseTensorQuantizationMode | None = None,
    ) -> SparseTensor:
        """Merges the points of each voxel, by default in the field's own mode."""
        mode = self.quantization_mode if quantization_mode is None else _Mode(quantization_mode)
        key, repeats = self._key.voxelized(per_axis(tensor_stride, "tensor_stride", self.D))
        result = SparseTensor(_merged(self._F, repeats, mode), None, 1, key, self._manager, mode)
        result._inserted = key, repeats
        return result

    def _coordinates(self) -> Tensor:
        return self._key.points.to(self._key.dtype, copy=True)


class _Points:
    """The key of a field: its points, and the voxels that were made of them."""

    def __init__(self, points: Tensor, manager: CoordinateManager) -> None:
        self.points, self.manager = points.detach().clone(), manager
        self.dtype = float_dtype(points)
        self._voxelized: dict[tuple[int, ...], tuple[CoordinateMapKey, Repeats | None]] = {}
        manager._note_samples(self.points[:, 0])

    def voxelized(self, stride: tuple[int, ...]) -> tuple[CoordinateMapKey, Repeats | None]:
        if stride not in self._voxelized:
            self._voxelized[stride] = self.manager._insert(self.points, stride, "", floors=True)
        return self._voxelized[stride]

    def groups_in(self, key: CoordinateMapKey) -> Groups:
        """The points by the voxel of a key that holds them."""
        own_key, repeats = self._voxelized.get(key._value[0], (None, None))
        voxels = key._voxels
        if key == own_key:
            return Groups((repeats or Repeats.none(voxels)).voxel_of_row, len(voxels))
        return Groups(voxels_holding(flipped(self.points), voxels), len(voxels))


def _prepared(features: Tensor, requires_grad: bool | None, device: Any) -> Tensor:
    check_tensors(features=features)
    if requires_grad is not None:
        features.requires_grad_(requires_grad)
    return features if device is None else features.to(device)


def _manager(coordinates: Any, key: Any, manager: CoordinateManager | None) -> CoordinateManager:
    if (coordinates is None) == (key is None) or (coordinates is None and manager is None):
        raise ValueError("Give either coordinates, or a key together with its coordinate_manager.")
    if coordinates is not None:
        check_coordinates(coordinates, manager.D if manager else None)
    return manager or manager_for(coordinates)


def _merged(features: Tensor, repeats: Repeats | None, mode: _Mode) -> Tensor:
    if mode is _Mode.SPLAT_LINEAR_INTERPOLATION:
        raise ValueError(f"{mode.name} is not supported. Use UNWEIGHTED_AVERAGE.")
    if repeats is None:
        return features
    if mode is _Mode.NO_QUANTIZATION:
        raise ValueError("Some rows share a voxel, which NO_QUANTIZATION rules out. Give another.")
    if mode is _Mode.RANDOM_SUBSAMPLE:
        return features.index_select(0, repeats.first_rows)
    check_floating(features, mode.name)
    return _MERGES[mode](Groups(repeats.voxel_of_row, len(repeats.first_rows)), features)
