"""Point clouds, alone or in a batch."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ocnn._support import ShapeError, as_tensor, float_dtype, resolve_device, upload, widened
from ocnn.octree._cells import (
    FORMAT_VERSION,
    as_batch_size,
    batch_id_error,
    check_format,
    invalid_batch_ids,
)

__all__ = ["Points", "merge_points"]

# The tensors that have one row per point, keyed by their letter in `Points.save`.
_FIELDS = {"P": "points", "N": "normals", "F": "features", "L": "labels", "B": "batch_id"}
_COLUMNS = {"points": 3, "normals": 3, "batch_id": 1}

_Vector = Tensor | np.ndarray | Sequence[float] | float


class Points:
    """A point cloud, or a batch of them.

    Tensors are stored without a copy, and NumPy arrays are converted. Methods that move the points
    assign new tensors to the attributes, and never write into those that were passed in. Indexing
    with a mask, a slice or indices gives a new cloud with the selected points and their fields.

    Args:
        points: Coordinates of shape (N, 3).
        normals: Normals of shape (N, 3).
        features: Features of shape (N, C), or (N,) for one channel.
        labels: Labels of shape (N, K), or (N,), which is stored as (N, 1).
        batch_id: The sample index of each point, of shape (N, 1) or (N,). It need not be sorted.
        batch_size: The number of samples. A sample may have no points.

    Attributes:
        device: The device of the tensors.
        batch_npt: The number of points in each sample, as CPU int64 (batch_size,). It is set by
            `merge_points`, and is otherwise None.

    Example:
        >>> cloud = ocnn.octree.Points(torch.eye(3), labels=torch.tensor([4, 5, 6]))
        >>> cloud[cloud.points[:, 0] == 0].labels.tolist()
        [[5], [6]]
    """

    def __init__(
        self,
        points: Tensor | np.ndarray,
        normals: Tensor | np.ndarray | None = None,
        features: Tensor | np.ndarray | None = None,
        labels: Tensor | np.ndarray | None = None,
        batch_id: Tensor | np.ndarray | None = None,
        batch_size: int = 1,
    ) -> None:
        if isinstance(points, list | tuple):  # Keep float64, which georeferenced coordinates need.
            points = np.array(points)
        self.points = as_tensor(points, "points")
        self.device = self.points.device
        self.normals = _as_field(normals, "normals", self.device)
        self.features = _as_field(features, "features", self.device)
        self.labels = _as_field(labels, "labels", self.device)
        self.batch_id = _as_field(batch_id, "batch_id", self.device)
        self.batch_size = as_batch_size(batch_size)
        self.batch_npt: Tensor | None = None
        # Checking the batch ids on a GPU would synchronise with the host. `build_octree` checks
        # them later, when it has to synchronise anyway.
        if self.points.is_cpu:
            self.check_input()
        else:
            self._check_shapes()

    @property
    def npt(self) -> int:
        """The number of points."""
        return self.points.shape[0]

    def check_input(self) -> None:
        """Raises a ValueError if the fields' shapes, devices or batch ids are inconsistent."""
        self._check_shapes()
        if self.batch_id is not None:
            invalid = int(invalid_batch_ids(self.batch_id, self.batch_size))
            if invalid:
                raise batch_id_error(invalid, self.batch_size)

    def orient_normal(self, axis: str = "x") -> None:
        """Gives the normals a consistent sign. Does nothing if the cloud has none.

        Args:
            axis: 'x', 'y' or 'z' negates each normal whose component along that axis is not
                positive. 'xyz' takes the absolute value of every component.
        """
        if axis not in ("x", "y", "z", "xyz"):
            raise ValueError(f"axis must be 'x', 'y', 'z' or 'xyz', got {axis!r}")
        if self.normals is None:
            return
        if axis == "xyz":
            self.normals = self.normals.abs()
        else:
            forward = self.normals[:, "xyz".index(axis), None] > 0
            self.normals = torch.where(forward, self.normals, -self.normals)

    def scale(self, factor: _Vector) -> None:
        """Scales the points about the origin, and keeps the normals perpendicular to the surface.

        Args:
            factor: One non-zero number, or one for each axis.
        """
        factor = self._vector(factor, "factor")
        factors = factor.expand(3).tolist()
        if 0 in factors:
            raise ValueError(f"factor must not contain 0, got {factors}")
        self.points = self._result(self._overflow_safe_points() * factor)
        if self.normals is not None and len(set(factors)) > 1:
            self.normals = normalize(widened(self.normals) / factor).to(float_dtype(self.normals))
        elif self.normals is not None and factors[0] < 0:
            self.normals = -self.normals

    def rotate(self, angle: _Vector) -> None:
        """Rotates the points and normals about the x axis, then about y, then about z.

        Args:
            angle: The three angles in radians, by the right-hand rule.
        """
        angle = self._vector(angle, "angle")
        if angle.numel() != 3:
            raise ValueError("angle must be three numbers, the radians about x, y and z")
        self.points = _rotated(self.points, angle)
        if self.normals is not None:
            self.normals = _rotated(self.normals, angle)

    def translate(self, dis: _Vector) -> None:
        """Moves the points.

        Args:
            dis: The displacement: a number, a vector (3,), or (N, 3) for one vector per point.
        """
        self.points = self._result(
            self._overflow_safe_points() + self._vector(dis, "dis", per_point=True)
        )

    def flip(self, axis: str) -> None:
        """Mirrors the points and normals.

        Args:
            axis: The axes whose coordinates are negated, as a string such as 'xz'.
        """
        if not set(axis) <= set("xyz"):
            raise ValueError(f"axis must be made of the letters x, y and z, got {axis!r}")
        if axis:
            signs = [(-1) ** axis.count(name) for name in "xyz"]
            sign = upload(signs, torch.int32, self.points.device)
            self.points = self.points * sign
            if self.normals is not None:
                self.normals = self.normals * sign

    def inbox_mask(self, bbmin: _Vector = -1.0, bbmax: _Vector = 1.0) -> Tensor:
        """Returns which points are strictly inside a box, as bool (N,).

        Args:
            bbmin: The lower corner of the box: one number or three.
            bbmax: The upper corner of the box.
        """
        low, high = self._box(bbmin, bbmax)
        points = self.points.to(self._working_dtype())
        return ((points > low) & (points < high)).all(1)

    def clip(self, min: float = -1.0, max: float = 1.0, esp: float = 0.01) -> Tensor:
        """Keeps the points whose coordinates are strictly between `min + esp` and `max - esp`.

        Args:
            min: The lower bound.
            max: The upper bound.
            esp: The margin inside both bounds.

        Returns:
            A bool mask over the original points, True for those that were kept.
        """
        mask = self.inbox_mask(_shifted(min, esp), _shifted(max, -esp))
        was_counted = self.batch_npt is not None
        self.copy_from(self[mask])
        if was_counted and self.batch_id is not None:
            self.batch_npt = self._sample_ids().bincount(minlength=self.batch_size).cpu()
        return mask

    def bbox(self) -> tuple[Tensor, Tensor]:
        """Returns the lower and the upper corner of the bounding box, each of shape (3,)."""
        if not self.npt:
            raise ValueError("an empty point cloud has no bounding box; check npt first")
        return self.points.amin(0), self.points.amax(0)

    def centralize_scale(self, bbmin: _Vector, bbmax: _Vector, scale: float = 1.0) -> None:
        """Moves a box's centre to the origin, and scales its longest side to [-scale, scale].

        Args:
            bbmin: The lower corner of the box: one number or three.
            bbmax: The upper corner of the box.
            scale: Half the length of the longest side afterwards.

        Example:
            >>> cloud = ocnn.octree.Points(torch.tensor([[0.0, 0.0, 0.0], [4.0, 2.0, 2.0]]))
            >>> cloud.centralize_scale(*cloud.bbox())
            >>> cloud.points
            tensor([[-1.0000, -0.5000, -0.5000],
                    [ 1.0000,  0.5000,  0.5000]])
        """
        low, high = self._box(bbmin, bbmax)
        factor = 2 * scale / ((high - low).max() + 1e-6)
        self.points = self._rescaled((low + high) / 2, factor)

    def normalize(
        self,
        bbmin: _Vector,
        bbmax: _Vector,
        scale: float | None = None,
        inplace: bool | None = None,
    ) -> Tensor:
        """Moves a box's lower corner to the origin, and scales its longest side to [0, scale].

        Up to ocnn 2.3.1, this method did what `centralize_scale` does. A call with `scale` and
        without `inplace` could mean either, and is a TypeError. With neither, it warns and calls
        `centralize_scale`.

        Args:
            bbmin: The lower corner of the box: one number or three.
            bbmax: The upper corner of the box.
            scale: The length of the longest side afterwards.
            inplace: If True, the result also replaces the cloud's points.

        Returns:
            The new coordinates, of shape (N, 3).
        """
        if inplace is None:
            advice = (
                "Call centralize_scale to centre it in [-scale, scale], as normalize did up to "
                "ocnn 2.3.1, or pass scale and inplace to map to [0, scale]"
            )
            if scale is not None:
                raise TypeError(f"Points.normalize cannot tell how to move the cloud. {advice}")
            warnings.warn(f"Points.normalize centred the cloud. {advice}", stacklevel=2)
            self.centralize_scale(bbmin, bbmax)
            return self.points
        if scale is None:
            raise TypeError("normalize needs scale, the length that the longest side is given")
        low, high = self._box(bbmin, bbmax)
        side = (high - low).max()
        # The box of a single point has no extent, and the point belongs at the origin.
        points = self._rescaled(low, scale / side.where(side != 0, 1))
        if inplace:
            self.points = points
        return points

    def __getitem__(self, idx: Any) -> Points:
        """The points that a mask, a slice or indices select, with all their fields."""
        if isinstance(idx, int | np.integer) or (isinstance(idx, Tensor) and not idx.dim()):
            idx = [int(idx)]
        if isinstance(idx, tuple) and len(idx) > 1:
            raise TypeError("Points is indexed by point only; for columns, index its `points`")
        if isinstance(idx, Tensor) and idx.dtype == torch.bool and idx.shape == (self.npt,):
            # The mask is searched once for all fields, and selecting rows is faster than indexing.
            rows = idx.nonzero().squeeze(1).to(self.points.device)
            selection = self._map(lambda field: field.index_select(0, rows))
        else:
            selection = self._map(lambda field: field[idx])
        selection.batch_npt = None
        return selection

    def copy_from(self, points: Points) -> None:
        """Replaces every field of this cloud with that of another. The tensors are shared.

        Args:
            points: The cloud to take the fields from.
        """
        for name in (*_FIELDS.values(), "batch_size", "batch_npt", "device"):
            setattr(self, name, getattr(points, name))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Returns this cloud if it is already on a device, and otherwise a copy on that device.

        Args:
            device: The target device.
            non_blocking: Passed to `torch.Tensor.to`.
        """
        if resolve_device(device) == self.points.device:
            return self
        return self._map(lambda field: field.to(device, non_blocking=non_blocking))

    def cuda(self, non_blocking: bool = False) -> Self:
        """Returns `self.to("cuda")`.

        Args:
            non_blocking: Passed to `torch.Tensor.to`.
        """
        return self.to("cuda", non_blocking)

    def cpu(self) -> Self:
        """Returns `self.to("cpu")`."""
        return self.to("cpu")

    def pin_memory(self) -> Self:
        """Returns a copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._map(lambda field: field.pin_memory())

    def save(self, filename: str | os.PathLike, info: str = "PNFL") -> None:
        """Writes an `.npz` archive, or an `.xyz` text file with a line for each point.

        Args:
            filename: The path, whose suffix selects the format.
            info: The fields to write, in order: P for points, N for normals, F for features, L for
                labels and B for batch_id. Those that the cloud lacks are skipped.
        """
        path, fields = Path(filename), self._fields()
        if path.suffix not in (".npz", ".xyz"):
            raise ValueError(f"filename must end in .npz or .xyz, got {path.name!r}")
        if not set(info.upper()) <= set(_FIELDS):
            raise ValueError(f"info must be made of the letters P, N, F, L and B, got {info!r}")
        names = [_FIELDS[letter] for letter in info.upper() if _FIELDS[letter] in fields]
        if not names:
            raise ValueError(f"info={info!r} selects no field; the cloud has {list(fields)}")
        arrays: dict[str, Any] = {name: _to_numpy(fields[name]) for name in names}
        if path.suffix == ".npz":
            np.savez(path, **arrays)
        else:
            np.savetxt(path, np.column_stack(list(arrays.values())), fmt="%.6f")

    def merge_points(self, points: Iterable[Points], update_batch_info: bool = True) -> Self:
        """Replaces this cloud with the concatenation of several clouds.

        Args:
            points: The clouds. Those that have any points must all have the same fields.
            update_batch_info: If True, each cloud becomes one sample. If False, `batch_size` is
                unchanged, and the caller has to assign `batch_id`.

        Returns:
            This cloud.
        """
        clouds = _as_clouds(points)
        sizes = [cloud.npt for cloud in clouds]
        if update_batch_info and any(cloud.batch_size != 1 for cloud in clouds):
            raise ValueError("a cloud to merge is already a batch; call split_points on it first")
        parts = [cloud._fields() for cloud in clouds]
        fields = {
            name: _concatenate(name, [part.get(name) for part in parts], sizes)
            for name in ("points", "normals", "features", "labels")
        }
        vars(self).update(fields)
        self.device = self.points.device
        if update_batch_info:
            self.batch_size = as_batch_size(len(clouds))
            self.batch_npt = torch.tensor(sizes, device="cpu")
            ids = upload(sizes, torch.int64, self.device)
            ids = torch.repeat_interleave(ids, output_size=self.npt)
            self.batch_id = ids.to(_batch_id_dtype(self.points.dtype, len(clouds)))[:, None]
        elif self.batch_id is not None and len(self.batch_id) != self.npt:
            self.batch_id = self.batch_npt = None
        return self

    def split_points(self) -> list[Points]:
        """Returns one cloud for each sample. The points of a sample keep their order."""
        self.check_input()
        ids = self._sample_ids()
        sizes = ids.bincount(minlength=self.batch_size).tolist()
        samples = [self[rows] for rows in ids.argsort(stable=True).split(sizes)]
        for sample in samples:
            sample.batch_id, sample.batch_size = None, 1
        return samples

    @classmethod
    def init_points(cls, device: torch.device | str | None = None, batch_size: int = 1) -> Self:
        """Returns a batch with one point at the origin in each sample.

        Args:
            device: The device of the tensors.
            batch_size: The number of samples.
        """
        batch_size = as_batch_size(batch_size)
        ids = torch.arange(batch_size, device=device) if batch_size > 1 else None
        return cls(torch.zeros(batch_size, 3, device=device), batch_id=ids, batch_size=batch_size)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={tuple(f.shape)}" for name, f in self._fields().items())
        return (
            f"{type(self).__name__}({fields}, batch_size={self.batch_size}, "
            f"dtype={self.points.dtype}, device='{self.points.device}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_format": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"batch_npt": None} | state
        check_format(state.pop("_format", 0), "point cloud")
        vars(self).update(state)
        # The `map_location` of torch.load moves all tensors, even `batch_npt`, but not `device`.
        self.device = self.points.device
        if self.batch_npt is not None:
            self.batch_npt = self.batch_npt.cpu()

    def _fields(self) -> dict[str, Tensor]:
        """The fields that are not None, converted as in the constructor even if assigned later."""
        device = as_tensor(self.points, "points").device
        fields = {name: _as_field(getattr(self, name), name, device) for name in _FIELDS.values()}
        return {name: field for name, field in fields.items() if field is not None}

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        result = copy.copy(self)
        vars(result).update({name: function(field) for name, field in self._fields().items()})
        result.device = result.points.device
        return result

    def _check_shapes(self) -> None:
        fields = self._fields()
        points = fields["points"]
        for name, field in fields.items():
            columns = _COLUMNS.get(name)
            if (
                field.dim() != 2
                or field.shape[0] != points.shape[0]
                or columns not in (None, field.size(1))
            ):
                rows = "N" if name == "points" else len(points)
                raise ShapeError(
                    f"{name} must have shape ({rows}, {columns or 'C'}), one row for each point, "
                    f"got {tuple(field.shape)}"
                )
            if field.is_complex():
                raise TypeError(f"{name} must be real numbers, got dtype {field.dtype}")
            if field.device != points.device:
                raise ValueError(
                    f"{name} is on device {field.device} but points is on {points.device}; "
                    "move them to one device"
                )

    def _check_has_ids(self) -> None:
        if self.batch_id is None and self.batch_size > 1:
            raise ValueError(
                f"the cloud has batch_size={self.batch_size} but no batch_id; give the sample of "
                "each point, or make the batch with merge_points"
            )

    def _sample_ids(self) -> Tensor:
        self._check_has_ids()
        if self.batch_id is None:
            return self.points.new_zeros(self.npt, dtype=torch.int64)
        return self.batch_id.flatten().long()

    def _vector(self, value: _Vector, name: str, per_point: bool = False) -> Tensor:
        """Converts an argument to a tensor of shape () or (3,) on the points' device."""
        if not isinstance(value, Tensor):
            value = torch.tensor(np.array(value, dtype=np.float64), dtype=self._working_dtype())
        elif not self.points.is_floating_point():
            value = value.double() if value.is_floating_point() else value.long()
        value = value.to(self.points.device)
        if per_point and value.shape == self.points.shape:
            return value
        if value.numel() not in (1, 3):
            raise ValueError(f"{name} must be 1 or 3 numbers, got shape {tuple(value.shape)}")
        return value.squeeze()

    def _box(self, bbmin: _Vector, bbmax: _Vector) -> tuple[Tensor, Tensor]:
        low, high = self._vector(bbmin, "bbmin"), self._vector(bbmax, "bbmax")
        dtype = torch.promote_types(low.dtype, self._working_dtype())
        return low.to(dtype), high.to(dtype)

    def _working_dtype(self) -> torch.dtype:
        """The dtype for arithmetic. Integers get float64, as raw LiDAR coordinates need it."""
        is_narrow = self.points.is_floating_point() and self.points.dtype != torch.float64
        return torch.float32 if is_narrow else torch.float64

    def _overflow_safe_points(self) -> Tensor:
        """The points, with integers as int64 so that arithmetic does not overflow.

        Type promotion would not do this when the other operand is a 0-dim tensor.
        """
        return self.points if self.points.is_floating_point() else self.points.long()

    def _rescaled(self, origin: Tensor, factor: Tensor) -> Tensor:
        """(points - origin) * factor, with no rounding or overflow of a half type in between."""
        points = (self.points.to(origin.dtype) - origin) * factor
        return self._result(points.to(torch.result_type(self.points, origin)))

    def _result(self, points: Tensor) -> Tensor:
        """Casts new coordinates to float32 if integer points have become floating point."""
        was_integer = points.is_floating_point() and not self.points.is_floating_point()
        return points.float() if was_integer else points


def merge_points(points: Iterable[Points], update_batch_info: bool = True) -> Points:
    """Merges point clouds into a batch.

    Args:
        points: The clouds. Those that have any points must all have the same fields.
        update_batch_info: If True, sets `batch_id` and `batch_npt` so that each cloud is one
            sample. If False, leaves both as None.

    Returns:
        A new cloud whose `batch_size` is the number of clouds.

    Example:
        >>> clouds = [ocnn.octree.Points(torch.rand(n, 3)) for n in (2, 5)]
        >>> ocnn.octree.merge_points(clouds).batch_npt
        tensor([2, 5])
    """
    clouds = _as_clouds(points)
    batch = Points(torch.zeros(0, 3), batch_size=len(clouds))
    return batch.merge_points(clouds, update_batch_info)


def _shifted(corner: Any, by: float) -> Any:
    return (np.array(corner) if isinstance(corner, list | tuple) else corner) + by


def _as_field(value: Any, name: str, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    field = as_tensor(value, name, device)
    return field[:, None] if field.dim() == 1 and _COLUMNS.get(name) != 3 else field


def _as_clouds(points: Iterable[Points]) -> list[Points]:
    clouds = None if isinstance(points, Points) else list(points)
    if clouds is None or not all(isinstance(cloud, Points) for cloud in clouds):
        raise TypeError("merge_points takes a list of Points")
    if not clouds:
        raise ValueError("merge_points needs at least one cloud, got an empty list")
    return clouds


def _concatenate(name: str, parts: Sequence[Tensor | None], rows: Sequence[int]) -> Tensor | None:
    """Joins one field of several samples. Only a sample without rows may lack it."""
    present = [part for part in parts if part is not None]
    if not present:
        return None
    # Ignore empty tensors, so that they do not affect the dtype or the width of the result.
    present = [part for part in present if len(part)] or present[:1]
    for i, (part, count) in enumerate(zip(parts, rows, strict=True)):
        if part is None and count:
            raise ValueError(f"sample {i} has no {name} but others do; give them to all or none")
        if part is not None and len(part) != count:
            raise ShapeError(f"sample {i} has {len(part)} rows of {name}, expected {count}")
    layouts = {f"{tuple(part.shape[1:])} on device {part.device}" for part in present}
    if len(layouts) > 1:
        raise ShapeError(f"the rows of {name} must be alike in all samples, got {sorted(layouts)}")
    return torch.cat(present)


def _batch_id_dtype(coordinates: torch.dtype, batch_size: int) -> torch.dtype:
    """The coordinates' dtype, so that `torch.cat` joins the two, if it holds every id exactly."""
    if coordinates.is_floating_point:
        return coordinates if batch_size <= 2 / torch.finfo(coordinates).eps else torch.float32
    return coordinates if batch_size <= torch.iinfo(coordinates).max else torch.int64


def _rotated(vectors: Tensor, angle: Tensor) -> Tensor:
    # Avoid a matrix product, which autocast or TF32 would reduce to a few significant digits.
    axes = list(widened(vectors).unbind(1))
    angle = angle.to(axes[0].dtype)
    for about, (cos, sin) in enumerate(zip(angle.cos(), angle.sin(), strict=True)):
        u, v = (about + 1) % 3, (about + 2) % 3
        axes[u], axes[v] = cos * axes[u] - sin * axes[v], sin * axes[u] + cos * axes[v]
    return torch.stack(axes, 1).to(float_dtype(vectors))


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


torch.serialization.add_safe_globals([Points])
