"""From a cloud in its file's units to the network's input in the cube [-1, 1]."""

import torch
import torch.nn.functional as F

from ocnn.octree import Points
from ocnn.train._config import Config

_CELLS_PER_WINDOW = 5
_MAX_CELLS = 1024
# Heights are linear below this share of the window and logarithmic above it: decimetres matter
# near the ground, and only metres in a tree's crown.
_HEIGHT_KNEE = 0.05


def feature_names(config: Config) -> list[str]:
    """The columns of `features` after `to_cube`."""
    return [*config.data.fields, *(f"height in {w:g}" for w in config.data.height_windows)]


def input_channels(config: Config) -> int:
    widths = {"N": 3, "D": 1, "L": 3, "P": 3, "F": len(feature_names(config))}
    return sum(widths[letter] for letter in set(config.octree.features))


def to_cube(cloud: Points, config: Config) -> Points:
    """A float32 copy of one cloud, centred and scaled, with its heights added to the features.

    With `octree.voxel_size`, a large cloud reaches beyond the cube.
    """
    xyz = cloud.points.double()
    low, high = xyz.amin(0), xyz.amax(0)
    xyz = (xyz - (low + high) / 2).float()
    columns = [cloud.features.float()] if config.data.fields and cloud.features is not None else []
    columns += [_height(xyz, window) for window in config.data.height_windows]
    if config.octree.voxel_size is None:
        xyz = xyz * (2 * config.octree.fill / (float((high - low).max()) or 1.0))
    else:
        xyz = xyz * (2 / config.octree.side)
    normals = None if cloud.normals is None else cloud.normals.float()
    return Points(xyz, normals, torch.cat(columns, 1) if columns else None, cloud.labels)


def clip_to_cube(cloud: Points, config: Config) -> tuple[Points, torch.Tensor]:
    """The last step before batching: the points inside with oriented normals, and their mask."""
    # The slack keeps a point that only rounding has moved off a wall.
    inside = (cloud.points.abs() <= 1 + 1e-5).all(1)
    cloud = cloud[inside]
    cloud.points = cloud.points.clamp(-1, 1)
    if config.octree.orient_normals:
        cloud.orient_normal(config.octree.orient_normals)
    return cloud, inside


def _height(xyz: torch.Tensor, window: float) -> torch.Tensor:
    """(N, 1): the height above the lowest point of a square `window` wide in the ground plan."""
    plan = xyz[:, :2] - xyz[:, :2].amin(0)
    extent = float(plan.max())
    cell_size = max(window / _CELLS_PER_WINDOW, extent / _MAX_CELLS)
    side = int(extent / cell_size) + 1
    x, y = (plan / cell_size).long().clamp_(max=side - 1).unbind(1)
    cell, depth = x * side + y, -xyz[:, 2]
    deepest = xyz.new_full((side * side,), -torch.inf).scatter_reduce_(0, cell, depth, "amax")
    deepest = F.max_pool2d(
        deepest.view(1, side, side), _CELLS_PER_WINDOW, stride=1, padding=_CELLS_PER_WINDOW // 2
    )
    return torch.log1p((deepest.view(-1)[cell] - depth) / (_HEIGHT_KNEE * window))[:, None]
