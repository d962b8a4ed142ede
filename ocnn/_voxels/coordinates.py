"""Between cells and coordinates, which are in the finest units: cells times the tensor stride."""

import functools

import torch
from torch import Tensor

from ocnn._geometry import Geometry
from ocnn._runtime import outside_compiled_graphs, outside_inference_mode
from ocnn._support import upload
from ocnn._voxels.box import Box
from ocnn._voxels.maps import rows_at, search_table
from ocnn._voxels.voxel_set import Repeats, VoxelSet


def whole(coordinates: Tensor) -> Tensor:
    """Floored, as int32. Checking any other dtype is one wait for the GPU."""
    if coordinates.dtype == torch.int32:
        return coordinates
    floored = coordinates.detach().floor()
    low, high = torch.stack(floored.aminmax()).tolist() if floored.numel() else (0, 0)
    if not -(2**31) <= low <= high < 2**31:
        raise ValueError(
            f"The coordinates run from {low} to {high}, but must be finite and fit in int32. Drop "
            "such rows, subtract an origin or use larger voxels."
        )
    return floored.int()


@outside_compiled_graphs
def voxelize(
    coordinates: Tensor, stride: tuple[int, ...], floors: bool = False
) -> tuple[VoxelSet, Repeats | None]:
    """The voxels of some coordinates (rows, 1 + axes), in the order of their first rows.

    Args:
        floors: If True, a coordinate goes to the cell that holds it. Otherwise it must be a
            multiple of the stride.
    """
    cells = whole(coordinates)
    if max(stride) > 1:
        steps = upload((1, *stride), torch.int32, cells.device)
        if not floors and (is_between := cells % steps != 0).any():
            raise ValueError(
                f"The tensor stride {steps[is_between.any(0)][0]} does not divide all coordinates. "
                "They are in the finest units, so multiply cells by the stride."
            )
        cells = cells // steps
    box = Box.around(cells)
    _check_sample(box.origin[0])
    return VoxelSet.of_rows(cells, box, stride)


def distinct_samples(column: Tensor) -> list[int]:
    """Those in the first column of some coordinates, sorted. It is a wait for the GPU."""
    samples = whole(column).unique().tolist()
    _check_sample(min(samples, default=0))
    return samples


def _check_sample(lowest: int) -> None:
    if lowest < 0:
        raise ValueError(
            f"The first column of the coordinates must be the sample, but holds {lowest}."
        )


@outside_inference_mode
def whole_samples(samples: list[int], axes: int, device: torch.device) -> VoxelSet:
    """For each of some sorted samples one voxel, of stride 0, that holds all its points."""
    box = Box((0,) * (1 + axes), (max(samples, default=0) + 1, *(1,) * axes))
    return VoxelSet.of_keys(upload(samples, box.key_dtype, device), box, (0,) * axes)


def coordinates_of(voxels: VoxelSet) -> Tensor:
    """A new int32 tensor (voxels, 1 + axes)."""
    return voxels.cells * upload((1, *voxels.stride), torch.int32, voxels.device)


@functools.cache
def stride_ratio(coarse: tuple[int, ...], fine: tuple[int, ...]) -> tuple[int, ...]:
    for whole_side, part in zip(coarse, fine, strict=True):
        if not (whole_side and part):
            raise ValueError("A globally pooled tensor has no neighbours. Use a linear layer.")
        if whole_side % part:
            raise ValueError(
                f"The stride {part} does not divide the tensor stride {whole_side}. A transposed "
                "layer divides its input's, and any other multiplies it. Check the layer's stride, "
                "and the tensor stride of what it is given."
            )
    return tuple(a // b for a, b in zip(coarse, fine, strict=True))


@outside_compiled_graphs
def voxels_holding(points: Tensor, voxels: VoxelSet) -> Tensor:
    """Int32 (points,): the voxel whose cell holds each point, or -1."""
    return rows_at(voxels, _in_cells(points, voxels)[0])


@outside_compiled_graphs
def corners_around(points: Tensor, voxels: VoxelSet, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The voxels (points, 2^axes) around each point, or -1, and their multilinear weights."""
    cells, fractions = _in_cells(points, voxels)
    weights = fractions.new_ones(len(cells), 1, dtype=dtype)
    for fraction in fractions.to(dtype).split(1, dim=1):
        weights = torch.stack([weights * (1 - fraction), weights * fraction], 2).flatten(1)
    return search_table(voxels, cells, Geometry.centred((2,) * len(voxels.stride))), weights


def _in_cells(points: Tensor, voxels: VoxelSet) -> tuple[Tensor, Tensor]:
    """The int32 cell that holds each point, and how far into it the point is along each axis."""
    sides = [1, *(side or torch.inf for side in voxels.stride)]
    position = points.double() / upload(sides, torch.float64, points.device)
    cells = position.detach().floor()
    # The sample -1 has no voxels.
    is_near = (cells.abs() < 2**31).all(1, keepdim=True)
    return cells.where(is_near, -1).int(), (position - cells)[:, 1:]
