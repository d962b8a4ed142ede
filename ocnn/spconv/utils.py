"""From points to voxels and back, and from old checkpoints to new ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ocnn._support import as_tensor, positive_int
from ocnn.spconv.conv import SparseConvolution

__all__ = [
    "Point2VoxelCPU1d",
    "Point2VoxelCPU2d",
    "Point2VoxelCPU3d",
    "Point2VoxelCPU4d",
    "PointToVoxel",
    "convert_spconv1",
    "gather_features_by_pc_voxel_id",
]


class PointToVoxel:
    """Groups the points of one cloud by voxel.

    Voxels come in the order of their first points. Points outside the range or with a NaN are
    dropped, as are those beyond either limit.

    Args:
        vsize_xyz: The sides of a voxel.
        coors_range_xyz: The lower corner of the grid, then its upper corner.
        num_point_features: The columns of a cloud, of which the coordinates are the first.
        max_num_voxels: The most voxels to keep.
        max_num_points_per_voxel: The most points to keep in each.
        device: Kept, and not used. The results are on the device of the points.

    Attributes:
        grid_size: The number of voxels along z, y and x.
        grid_stride: The strides of a dense array of that shape.
        vsize: The sides along z, y and x.
        coors_range: The two corners, each as z, y and x.

    Example:
        >>> to_voxels = ocnn.spconv.utils.PointToVoxel([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 100, 5)
        >>> points, cells, counts = to_voxels(torch.tensor([[3.5, 1.5, 0.5], [3.1, 1.1, 0.1]]))
        >>> cells.tolist(), counts.tolist()
        ([[0, 1, 3]], [2])
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        # In float32, as spconv's are, so that a point on a face falls into the same voxel.
        sides, corners = (
            torch.from_numpy(np.array(v, np.float32)) for v in (vsize_xyz, coors_range_xyz)
        )
        self.ndim = axes = len(sides)
        if len(corners) != 2 * axes or not (sides > 0).all():
            raise ValueError(
                "Give a positive side for each axis in vsize_xyz, and two corners in "
                f"coors_range_xyz, not {vsize_xyz} and {coors_range_xyz}."
            )
        self._sides, self._corner = sides, corners[:axes]
        lengths = ((corners[axes:] - self._corner) / sides + 0.5).floor()
        if not ((lengths >= 1) & (lengths < 2**31)).all() or math.prod(lengths.tolist()) >= 2**63:
            raise ValueError(
                f"coors_range_xyz spans {lengths.tolist()} voxels. Give the lower corner first, "
                "and a grid of 1 to 2^31 voxels along each axis and under 2^63 in all."
            )
        self.grid_size: list[int] = lengths.long().tolist()[::-1]
        self.grid_stride = [math.prod(self.grid_size[axis + 1 :]) for axis in range(axes)]
        self.vsize, self.device = sides.flip(0).tolist(), torch.device(device)
        self.coors_range = corners.view(2, axes).flip(1).flatten().tolist()
        self.num_point_features = positive_int(num_point_features, "num_point_features")
        self.max_num_voxels = positive_int(max_num_voxels, "max_num_voxels")
        self.max_num_points_per_voxel = positive_int(
            max_num_points_per_voxel, "max_num_points_per_voxel"
        )

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Groups a cloud.

        Args:
            pc: Of shape (points, num_point_features).
            clear_voxels: Ignored. Each call gives new tensors.
            empty_mean: If True, a voxel's unused slots hold the mean of its points, and not zeros.

        Returns:
            The points as (voxels, max_num_points_per_voxel, num_point_features), each voxel's int32
            cell in the order z, y, x, and its int32 number of points.
        """
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As a call, but also gives each point's voxel, or -1 if that voxel was not kept.

        Args:
            pc: Of shape (points, num_point_features).
            clear_voxels: Ignored.
            empty_mean: As in a call.
        """
        pc = as_tensor(pc, "pc")
        if pc.dim() != 2 or not self.ndim <= pc.shape[1] == self.num_point_features:
            raise ValueError(
                f"Expected points of shape (points, {self.num_point_features}), to match "
                f"num_point_features, with {self.ndim} coordinates first, not {tuple(pc.shape)}."
            )
        position = (pc[:, : self.ndim] - self._corner.to(pc.device)) / self._sides.to(pc.device)
        cells = position.detach().floor().flip(1)
        rows = ((cells >= 0) & (cells < cells.new_tensor(self.grid_size))).all(1).nonzero()[:, 0]
        cells = cells[rows].long()
        voxel, slot, first_rows, counts = _group(cells, self.grid_size)

        most, room = self.max_num_voxels, self.max_num_points_per_voxel
        counts = counts[:most].clamp(max=room)
        fits = (voxel < most) & (slot < room)
        points = pc.new_zeros(len(counts), room, pc.shape[1])
        points[voxel[fits], slot[fits]] = pc[rows[fits]]
        if empty_mean:
            is_used = torch.arange(room, device=pc.device) < counts[:, None]
            points = points.where(is_used[..., None], (points.sum(1) / counts[:, None])[:, None])
        voxel_of_point = rows.new_full((len(pc),), -1)
        voxel_of_point[rows] = voxel.where(voxel < most, -1)
        return points, cells[first_rows[:most]].int(), counts.int(), voxel_of_point


class _Array(Tensor):
    """A result, which also has the method by which cumm's tensors are read."""

    numpy_view = Tensor.numpy
    # What is computed from it is a plain tensor, which the kernels take.
    __torch_function__ = nn.Parameter.__torch_function__

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone().as_subclass(_Array)


class Point2VoxelCPU3d(PointToVoxel):
    """`PointToVoxel` for data loaders that hold arrays. For the arguments, see `PointToVoxel`."""

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        """The results of a call. Their methods `numpy` and `numpy_view` give arrays.

        Args:
            points: An array, or what `cumm.tensorview.from_numpy` makes of one.
            clear_voxels: Ignored.
        """
        return self._arrays(points, empty_mean=False)

    def point_to_voxel_empty_mean(
        self, points: Any, clear_voxels: bool = True
    ) -> tuple[Tensor, ...]:
        """`point_to_voxel`, with the mean of a voxel's points in its unused slots.

        Args:
            points: As for `point_to_voxel`.
            clear_voxels: Ignored.
        """
        return self._arrays(points, empty_mean=True)

    def _arrays(self, points: Any, empty_mean: bool) -> tuple[Tensor, ...]:
        cloud = as_tensor(points.numpy() if hasattr(points, "numpy") else points, "points")
        return tuple(result.as_subclass(_Array) for result in self(cloud, empty_mean=empty_mean))


Point2VoxelCPU1d = Point2VoxelCPU2d = Point2VoxelCPU4d = Point2VoxelCPU3d


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Gives each point the row of its voxel.

    Args:
        seg_res_features: A row for each voxel.
        pc_voxel_id: The last result of `PointToVoxel.generate_voxel_with_id`.
        invalid_value: The value for points that have no voxel.
    """
    fallback = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, fallback])[pc_voxel_id.to(fallback.device)]


def convert_spconv1(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A state of spconv 1.x, whose weights are (*kernel_size, in, out), in today's layout.

    Args:
        model: The model that is to load the result.
        state_dict: The old state, which is left as it is.
    """
    converted = dict(state_dict)
    for path, layer in model.named_modules(remove_duplicate=False):
        name = f"{path}.weight".lstrip(".")
        if not isinstance(layer, SparseConvolution) or name not in converted:
            continue
        weight = converted[name]
        if weight.shape != layer._shape_in_spconv1():
            raise ValueError(
                f"{name} has the shape {tuple(weight.shape)}, where spconv 1.x has "
                f"{layer._shape_in_spconv1()}. Convert only states of that version, and only once."
            )
        # Both versions read a lone tap's memory as (in, out).
        moved = weight.reshape(layer.weight_shape) if layer.conv1x1 else weight.movedim(-1, 0)
        converted[name] = moved.contiguous()
    return converted


def _group(cells: Tensor, shape: list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's voxel and its place within it, and each voxel's first row and count of rows."""
    keys = cells[:, 0]
    for column, length in zip(cells.unbind(1)[1:], shape[1:], strict=True):
        keys = keys * length + column
    keys, order = keys.sort(stable=True)
    _, run, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    starts = counts.cumsum(0) - counts
    first_rows, run_of_voxel = order[starts].sort()
    voxel, slot = torch.empty_like(order), torch.empty_like(order)
    voxel[order] = run_of_voxel.argsort()[run]
    slot[order] = torch.arange(len(order), device=order.device) - starts[run]
    return voxel, slot, first_rows, counts[run_of_voxel]
