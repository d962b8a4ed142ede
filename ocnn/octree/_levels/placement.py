"""Placing clouds of any units in an octree's cube.

Each cloud is turned into float64 cell units here, so that one build serves a batch whose samples
lie in different places and have different sizes.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._support import float64_device, upload
from ocnn.octree._cells import MAX_DEPTH, Box, as_depth, kept_in_cell
from ocnn.octree.points import Points, merge_points

Cloud = Points | Tensor | np.ndarray

# The times that a UNet halves the resolution.
_LEVELS_BELOW_FULL = 4
# The spacing of float32 just below 2, where a query lands when it is shifted from [-1, 1].
_QUERY_STEP = 2.0**-23


class PlacedCloud(NamedTuple):
    cloud: Points  # In float64 cell units, from 0 to 2^depth.
    depth: int
    boxes: list[Box]


def place(
    cloud: Points, voxel_size: float | None, depth: int | None, full_depth: int
) -> PlacedCloud:
    """Places a batch from `as_batch`, which it changes."""
    if voxel_size is not None and not 0 < float(voxel_size) < math.inf:
        raise ValueError(f"voxel_size must be a positive number, got {voxel_size}")
    if voxel_size is not None:
        return _on_lattice(cloud, float(voxel_size), depth, full_depth)
    if depth is not None:
        return _filling_cube(cloud, as_depth(depth))
    raise ValueError(
        "give voxel_size, the side of a leaf in the points' units, "
        "or depth, to span each cloud with 2^depth leaves"
    )


def place_voxels(
    voxels: Tensor,
    features: Tensor | None,
    batch_size: int | None,
    depth: int | None,
    full_depth: int,
) -> PlacedCloud:
    """Places voxels without moving them, so that a coarser level halves their coordinates."""
    if voxels.is_floating_point() or voxels.dim() != 2 or voxels.shape[1] not in (3, 4):
        raise ValueError(
            f"coordinates must be integers of shape (N, 3) or (N, 4), got {voxels.dtype} of shape "
            f"{tuple(voxels.shape)}; for points, use Octree.from_points"
        )
    voxels = pad(voxels.long(), (4 - voxels.shape[1], 0))
    lowest, highest = (bound.tolist() for bound in pad(voxels, (0, 0, 0, 1)).aminmax(dim=0))
    depth = _depth_for(max(highest[1:]) + 1, full_depth) if depth is None else as_depth(depth)
    if min(lowest) < 0 or max(highest[1:]) >= 2**depth:
        raise ValueError(
            f"coordinates run from {min(lowest)} to {max(highest[1:])}, and depth {depth} has 0 to "
            f"{2**depth - 1}; shift the voxels, or raise depth to at most {MAX_DEPTH}"
        )
    batch_size = highest[0] + 1 if batch_size is None else batch_size
    cloud, _ = as_batch(
        Points(
            voxels[:, 1:].float() + 0.5,
            None,
            features,
            batch_id=voxels[:, :1],
            batch_size=batch_size,
        )
    )
    return PlacedCloud(cloud, depth, [(0.0, 0.0, 0.0, 2.0**depth)] * cloud.batch_size)


def _depth_for(cells: int, full_depth: int) -> int:
    least = as_depth(full_depth) + _LEVELS_BELOW_FULL
    return min(max((cells - 1).bit_length(), least), MAX_DEPTH)


def as_batch(clouds: Cloud | Iterable[Cloud]) -> tuple[Points, torch.device]:
    """A `Points` of our own with finite float64 coordinates, and the device that it came from."""
    if isinstance(clouds, Points) or (isinstance(clouds, Tensor | np.ndarray) and clouds.ndim != 3):
        given = [_as_points(clouds)]
        batch = _in_float64(given[0])
    elif isinstance(clouds, Iterable) and not isinstance(clouds, str):
        given = [_as_points(cloud) for cloud in clouds]
        batch = merge_points([_in_float64(cloud) for cloud in given])
    else:
        raise TypeError(
            f"clouds must be Points, (N, 3) coordinates or a list of them, got {clouds!r}; "
            "read a file with ocnn.io.read_points"
        )
    batch.check_input()
    batch._check_has_ids()
    if bad := int((~batch.points.isfinite().all(1)).sum()):
        raise ValueError(
            f"{bad} of {batch.npt} points have a NaN or infinite coordinate; read the file with "
            "drop_nonfinite=True, or keep cloud[cloud.points.isfinite().all(1)]"
        )
    return batch, given[0].points.device


def _as_points(cloud: Cloud) -> Points:
    return cloud if isinstance(cloud, Points) else Points(cloud)


def _in_float64(cloud: Points) -> Points:
    if (device := float64_device(cloud.points.device)) != cloud.points.device:
        cloud = cloud.to(device)
    return Points(
        cloud.points.double(),
        cloud.normals,
        cloud.features,
        batch_id=cloud.batch_id,
        batch_size=cloud.batch_size,
    )


def _bounds(values: Tensor, samples: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    """The lowest and the highest (B, 3) of each sample's values; zeros for an empty sample."""
    index, zeros = samples[:, None].expand(-1, 3), values.new_zeros(batch_size, 3)
    low = zeros.scatter_reduce(0, index, values.detach(), "amin", include_self=False)
    return low, zeros.scatter_reduce(0, index, values.detach(), "amax", include_self=False)


def _on_lattice(
    cloud: Points, voxel_size: float, depth: int | None, full_depth: int
) -> PlacedCloud:
    samples = cloud._sample_ids()
    # A tensor, because CUDA turns division by a number into an inexact multiplication.
    scaled = cloud.points / upload([voxel_size], torch.float64, cloud.points.device)
    cells = scaled.detach().floor()
    first, last = _bounds(cells, samples, cloud.batch_size)
    span = float((last - first).max()) + 1

    deepest = MAX_DEPTH if depth is None else as_depth(depth)
    if not span <= 2**deepest:
        raise ValueError(
            f"a cloud spans {span:,.0f} cells of {voxel_size:g}, and depth {deepest} has "
            f"{2**deepest:,}; use a larger voxel_size, or cut the cloud into tiles"
        )
    if depth is None:
        depth = _depth_for(int(span), full_depth)

    corner = first[samples]
    # The subtraction can round a point that is just below a face onto it.
    cloud.points = kept_in_cell(scaled - corner, cells - corner)
    side = voxel_size * 2 ** int(depth)
    boxes = [(x, y, z, side) for x, y, z in (first * voxel_size).tolist()]
    return PlacedCloud(cloud, int(depth), boxes)


def _filling_cube(cloud: Points, depth: int) -> PlacedCloud:
    samples = cloud._sample_ids()
    low, high = _bounds(cloud.points, samples, cloud.batch_size)
    side = (high - low).amax(1, keepdim=True)
    side = side.where(side > 0, 1.0)  # Any cube holds a single point.
    margin = (side - (high - low)) / 2
    # From the lowest point and not from the corner, which would be rounded far from the origin.
    position = (cloud.points - low[samples] + margin[samples]) / side[samples]
    cloud.points = position.clamp(0, 1) * 2**depth
    boxes = [(x, y, z, size) for x, y, z, size in torch.cat([low - margin, side], 1).tolist()]
    return PlacedCloud(cloud, depth, boxes)


def query_points(placed: PlacedCloud) -> Tensor:
    """Float32 (N, 4): `queries_at` the points, and their samples."""
    xyz = queries_at(placed.cloud.points.detach(), placed.depth)
    return torch.cat([xyz, placed.cloud._sample_ids()[:, None].float()], 1)


def queries_at(position: Tensor, depth: int) -> Tensor:
    """From cell units to float32 in [-1, 1], each kept inside its own leaf through the rounding."""
    cell_size = 2.0 ** (1 - depth)
    upper_face = (position.floor() + 1).clamp_(max=2**depth) * cell_size - 1
    return torch.minimum(position * cell_size - 1, upper_face - _QUERY_STEP).float()
