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

from ocnn.octree._checks import MAX_DEPTH, as_depth
from ocnn.octree._grid import Box, kept_in_cell
from ocnn.octree._tensors import upload
from ocnn.octree.points import Points, merge_points

Cloud = Points | Tensor | np.ndarray

# The times that a UNet halves the resolution.
_LEVELS_BELOW_FULL = 4
# The spacing of float32 just below 2, where a query lands when it is shifted from [-1, 1].
_QUERY_STEP = 2.0**-23


class Placed(NamedTuple):
    cloud: Points  # In float64 cell units, from 0 to 2^depth.
    depth: int
    boxes: list[Box]


def place(
    clouds: Cloud | Iterable[Cloud], voxel_size: float | None, depth: int | None, full_depth: int
) -> Placed:
    if voxel_size is not None and not 0 < float(voxel_size) < math.inf:
        raise ValueError(f"voxel_size must be a positive number, got {voxel_size}")
    cloud = _as_batch(clouds)
    if voxel_size is not None:
        return _on_lattice(cloud, float(voxel_size), depth, full_depth)
    if depth is not None:
        return _filling_cube(cloud, as_depth(depth))
    raise ValueError(
        "give voxel_size, the side of a leaf in the points' units, "
        "or depth, to span each cloud with 2^depth leaves"
    )


def _as_batch(clouds: Cloud | Iterable[Cloud]) -> Points:
    """A `Points` of our own with float64 coordinates, all of them finite."""
    if isinstance(clouds, Points) or (isinstance(clouds, Tensor | np.ndarray) and clouds.ndim != 3):
        batch = _in_float64(clouds)
    elif isinstance(clouds, Iterable) and not isinstance(clouds, str):
        batch = merge_points([_in_float64(cloud) for cloud in clouds])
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
    return batch


def _in_float64(cloud: Cloud) -> Points:
    if not isinstance(cloud, Points):
        cloud = Points(cloud)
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


def _on_lattice(cloud: Points, voxel_size: float, depth: int | None, full_depth: int) -> Placed:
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
        least = min(as_depth(full_depth) + _LEVELS_BELOW_FULL, MAX_DEPTH)
        depth = max((int(span) - 1).bit_length(), least)

    corner = first[samples]
    # The subtraction can round a point that is just below a face onto it.
    cloud.points = kept_in_cell(scaled - corner, cells - corner)
    side = voxel_size * 2 ** int(depth)
    boxes = [(x, y, z, side) for x, y, z in (first * voxel_size).tolist()]
    return Placed(cloud, int(depth), boxes)


def _filling_cube(cloud: Points, depth: int) -> Placed:
    samples = cloud._sample_ids()
    low, high = _bounds(cloud.points, samples, cloud.batch_size)
    side = (high - low).amax(1, keepdim=True)
    side = side.where(side > 0, 1.0)  # Any cube holds a single point.
    margin = (side - (high - low)) / 2
    # From the lowest point and not from the corner, which would be rounded far from the origin.
    position = (cloud.points - low[samples] + margin[samples]) / side[samples]
    cloud.points = position.clamp(0, 1) * 2**depth
    boxes = [(x, y, z, size) for x, y, z, size in torch.cat([low - margin, side], 1).tolist()]
    return Placed(cloud, depth, boxes)


def query_points(placed: Placed) -> Tensor:
    """Float32 (N, 4) queries, each kept inside its own leaf through the rounding."""
    position, cell_size = placed.cloud.points.detach(), 2.0 ** (1 - placed.depth)
    upper_face = (position.floor() + 1).clamp_(max=2**placed.depth) * cell_size - 1
    xyz = torch.minimum(position * cell_size - 1, upper_face - _QUERY_STEP)
    return torch.cat([xyz.float(), placed.cloud._sample_ids()[:, None].float()], 1)
