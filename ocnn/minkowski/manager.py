"""The coordinate manager, which names voxel sets by keys.

A set holds its coordinates divided by the tensor stride, and with the axes in reverse order. The
taps of its maps, whose last axis runs fastest, are then in the order of MinkowskiEngine's weights.
"""

import enum
import itertools
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ocnn._geometry import Geometry, PerAxis, per_axis
from ocnn._runtime import unwatched
from ocnn._support import check_tensors, is_exporting
from ocnn._voxels import (
    Repeats,
    VoxelSet,
    coordinates_of,
    distinct_samples,
    reached,
    voxelize,
    whole_samples,
)
from ocnn.minkowski.kernel import KernelGenerator, RegionType


class MinkowskiAlgorithm(enum.IntEnum):
    """Accepted and ignored, since the tuner picks the kernels."""

    DEFAULT, MEMORY_EFFICIENT, SPEED_OPTIMIZED = range(3)


class SparseTensorOperationMode(enum.IntEnum):
    """Whether a tensor that is made from coordinates gets a new manager, or a shared one."""

    SEPARATE_COORDINATE_MANAGER, SHARE_COORDINATE_MANAGER = range(2)


class CoordinateMapKey:
    """A tensor stride and a name. Within a manager, equal keys stand for the same rows."""

    # A key that a manager gave out also holds its voxels, and knows that manager.
    _voxels: Any = None
    _owner: object = None

    def __init__(self, tensor_stride: Sequence[int], string_id: str = "") -> None:
        self._value = tuple(map(int, tensor_stride)), string_id

    def get_key(self) -> tuple[list[int], str]:
        """The tensor stride and the name."""
        return list(self._value[0]), self._value[1]

    def get_tensor_stride(self) -> list[int]:
        """One for each axis."""
        return list(self._value[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"CoordinateMapKey{self.get_key()}"


class CoordinateManager:
    """Holds the coordinates of tensors that can be combined, and the maps between them."""

    def __init__(self, D: int, **ignored: Any) -> None:
        self.D, self._token, self._numbers = D, object(), itertools.count()
        self._named: dict[tuple, VoxelSet] = {}
        # Nobody can ask for a name that we made up, so those sets go with their last key.
        self._unnamed: weakref.WeakValueDictionary[tuple, VoxelSet] = weakref.WeakValueDictionary()
        self._samples: set[int] = set()
        self._unread_samples: Tensor | None = None

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """A new key, each voxel's first row and each row's voxel. A taken name is replaced."""
        key, repeats = self._insert(coordinates, tensor_stride, string_id)
        return key, repeats or Repeats.none(key._voxels)

    def stride(self, coordinate_map_key: CoordinateMapKey, stride: PerAxis) -> CoordinateMapKey:
        """The key of the coarser cells that hold the voxels of a key."""
        factors = per_axis(stride, "stride", self.D)[::-1]
        return self._coarser(self._own(coordinate_map_key), factors)

    def get_coordinates(self, coordinate_map_key: CoordinateMapKey) -> Tensor:
        """A new int32 tensor (rows, 1 + D)."""
        return flipped(coordinates_of(self._own(coordinate_map_key)._voxels))

    def kernel_map(
        self,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: int = RegionType.HYPER_CUBE,
    ) -> dict[int, Tensor]:
        """For each tap that joins any rows, int32 (2, pairs): input rows, then output rows."""
        shape = kernel_size, stride, dilation
        kernel = KernelGenerator(*shape, region_type=region_type, dimension=self.D)
        ends = self._own(in_key)._voxels, self._own(out_key)._voxels
        table: Any = kernel._map(*ends).built().table
        taps, outputs = (table.t() >= 0).nonzero().unbind(1)
        pairs = torch.stack([table[outputs, taps], outputs.int()])
        parts = pairs.split(taps.bincount().tolist(), dim=1) if len(taps) else ()
        return {tap: part for tap, part in enumerate(parts) if part.numel()}

    def _own(self, key: CoordinateMapKey) -> CoordinateMapKey:
        """The key as this manager gives it out."""
        if not isinstance(key, CoordinateMapKey):
            raise TypeError(f"Expected a CoordinateMapKey, not {type(key).__name__}.")
        found = key if key._owner is not None else self._find(key._value[0][::-1], key._value[1])
        if found is None or found._owner is not self._token:
            raise ValueError(
                f"{key} is a key of another coordinate manager. Pass the manager that it came "
                "from, or make both tensors with one coordinate_manager."
            )
        return found

    def _find(self, stride: tuple[int, ...], name: str) -> CoordinateMapKey | None:
        voxels = self._sets(name).get((stride, name))
        return None if voxels is None else self._key(voxels, name)

    def _add(self, voxels: VoxelSet, name: str | None = None) -> CoordinateMapKey:
        if name is None or (voxels.stride, name) in self._sets(name):
            name = f"#{next(self._numbers)}"
        self._sets(name)[voxels.stride, name] = voxels
        return self._key(voxels, name)

    def _sets(self, name: str) -> Any:
        return self._unnamed if name.startswith("#") else self._named

    def _key(self, voxels: VoxelSet, name: str) -> CoordinateMapKey:
        key = CoordinateMapKey(voxels.stride[::-1], name)
        key._voxels, key._owner = voxels, self._token
        return key

    @unwatched
    def _insert(
        self, coordinates: Tensor, tensor_stride: PerAxis, name: str | None, floors: bool = False
    ) -> tuple[CoordinateMapKey, Repeats | None]:
        check_coordinates(coordinates, self.D)
        stride = per_axis(tensor_stride, "tensor_stride", self.D)[::-1]
        voxels, repeats = voxelize(flipped(coordinates), stride, floors)
        self._note_samples(voxels.cells[:, 0])
        return self._add(voxels, name), repeats

    def _coarser(self, key: CoordinateMapKey, factors: tuple[int, ...]) -> CoordinateMapKey:
        if max(factors) == 1:
            return key
        voxels, name = key._voxels, key._value[1]
        stride = tuple(a * b for a, b in zip(voxels.stride, factors, strict=True))
        known = self._find(stride, name)
        return known or self._add(reached(voxels, Geometry.of_blocks(factors), False, stride), name)

    def _note_samples(self, column: Tensor) -> None:
        """Reading them is a wait for the GPU, which most networks never need."""
        self._sorted_samples()
        self._unread_samples = column

    def _sorted_samples(self) -> list[int]:
        """Those that any inserted coordinates had, so that pruning cannot make one vanish."""
        if (column := self._unread_samples) is not None:
            self._samples.update(distinct_samples(column))
            self._unread_samples = None
        return sorted(self._samples)

    def _origin(self, device: torch.device) -> CoordinateMapKey:
        """The key of globally pooled tensors."""
        samples = self._sorted_samples()
        name = f"{len(samples)} samples"
        known = self._find((0,) * self.D, name)
        return known or self._add(whole_samples(samples, self.D, device), name)


_shared = SimpleNamespace(is_on=False, manager=None)


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Says whether tensors that are given no manager share one. By default they do not."""
    _shared.is_on = bool(SparseTensorOperationMode(operation_mode))


def clear_global_coordinate_manager() -> None:
    """Makes the next tensor start a new shared manager."""
    _shared.manager = None


def manager_for(coordinates: Tensor) -> CoordinateManager:
    check_coordinates(coordinates)
    if not _shared.is_on:
        return CoordinateManager(coordinates.shape[1] - 1)
    _shared.manager = _shared.manager or CoordinateManager(coordinates.shape[1] - 1)
    return _shared.manager


def check_coordinates(coordinates: Tensor, axes: int | None = None) -> None:
    if is_exporting():
        raise ValueError("the layers of ocnn.minkowski have no exported form; use an octree's")
    check_tensors(coordinates=coordinates)
    if coordinates.dtype == torch.bool or coordinates.is_complex():
        raise TypeError(f"coordinates must be integers or floats, not {coordinates.dtype}.")
    width = coordinates.shape[1] if coordinates.dim() == 2 else 0
    if width < 2 or axes not in (None, width - 1):
        raise ValueError(
            f"coordinates must have the shape (rows, 1 + {axes or 'axes'}), with the sample first, "
            f"not {tuple(coordinates.shape)}. Use utils.batched_coordinates."
        )


def flipped(rows: Tensor) -> Tensor:
    """With the axes in reverse order, and the sample still first."""
    return rows.roll(-1, 1).flip(1)
