"""Placing one cloud in the octree's cube, as `Octree.from_points` and `build_octree` do.

They read the cloud's bounds as Python numbers. Here, all that depends on the cloud stays a tensor.
"""

import torch
from torch import Tensor

from ocnn._export.octree import Placed, below
from ocnn._export.refusal import refusing
from ocnn.octree._cells import Box, grid_of, in_cells

# The spacing of float32 just below 2, where a query lands when it is shifted from [-1, 1].
_QUERY_STEP = 2.0**-23
# A point that rounding has moved this share of the cube's side out of it still counts as inside.
_ROUNDING = 5e-6


def on_lattice(xyz: Tensor, depth: int, voxel_size: float) -> Placed:
    """With the leaves' faces on multiples of `voxel_size`. A cloud that is too wide is refused."""
    size = torch.tensor(voxel_size, dtype=torch.float64)
    scaled = xyz / size
    first = scaled.floor().amin(0)
    cells = scaled.floor() - first
    reason = f"the cloud spans more than {2**depth} cells of {voxel_size:g}: cut it into tiles"
    position = refusing(below(scaled - first, cells + 1), (cells >= 2**depth).any(), reason)
    return Placed(position, first * size, size)


def filling_cube(xyz: Tensor, depth: int) -> Placed:
    """Centred, and spanning the cube along its longest side."""
    low, high = xyz.amin(0), xyz.amax(0)
    side = (high - low).amax(0)
    side = side.where(side > 0, 1.0)
    margin = (side - (high - low)) / 2
    position = ((xyz - low + margin) / side).clamp(0, 1) * 2**depth
    return Placed(position, low - margin, side / 2**depth)


def in_box(xyz: Tensor, depth: int, box: Box, reason: str) -> Placed:
    """In a cube that is fixed. A cloud with a point outside it is refused for this `reason`."""
    grid = grid_of(box, depth)
    position = in_cells(xyz, grid)
    is_outside = ((position / 2**depth - 0.5).abs() > 0.5 + _ROUNDING).any()
    numbers = torch.tensor(grid, dtype=torch.float64)
    position = refusing(position.clamp(0, 2**depth), is_outside, reason)
    return Placed(position, numbers[:3], numbers[3])


def query_points(position: Tensor, depth: int) -> Tensor:
    """`Octree.query_points` for positions in cell units."""
    cell_size = 2.0 ** (1 - depth)
    upper_face = (position.floor() + 1).clamp(max=2**depth) * cell_size - 1
    xyz = torch.minimum(position * cell_size - 1, upper_face - _QUERY_STEP).float()
    return torch.nn.functional.pad(xyz, (0, 1))
