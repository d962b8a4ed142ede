"""Placing one cloud in the octree's cube, as `Octree.from_points` and `build_octree` do.

They read the cloud's bounds as Python numbers. Here, all that depends on the cloud stays a tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ocnn.octree._cells import Box, grid_of, in_cells
from ocnn.octree._levels import queries_at

# A point that rounding has moved this share of the cube's side out of it still counts as inside.
_ROUNDING = 5e-6


class SymbolicPlacement(NamedTuple):
    """Where the points lie in the octree's cube, and where the cube lies. All are float64."""

    position: Tensor  # (N, 3), in cell units, from 0 to 2^depth
    corner: Tensor  # (3,), in the cloud's units
    cell_size: Tensor  # ()


def on_lattice(xyz: Tensor, depth: int, voxel_size: float) -> SymbolicPlacement:
    """With the leaves' faces on multiples of `voxel_size`. A cloud that is too wide is refused."""
    size = torch.tensor(voxel_size, dtype=torch.float64)
    scaled = xyz / size
    first = scaled.floor().amin(0)
    cells = scaled.floor() - first
    reason = f"the cloud spans more than {2**depth} cells of {voxel_size:g}: cut it into tiles"
    position = refusing(below(scaled - first, cells + 1), (cells >= 2**depth).any(), reason)
    return SymbolicPlacement(position, first * size, size)


def filling_cube(xyz: Tensor, depth: int) -> SymbolicPlacement:
    """Centred, and spanning the cube along its longest side."""
    low, high = xyz.amin(0), xyz.amax(0)
    side = (high - low).amax(0)
    side = side.where(side > 0, 1.0)
    margin = (side - (high - low)) / 2
    position = ((xyz - low + margin) / side).clamp(0, 1) * 2**depth
    return SymbolicPlacement(position, low - margin, side / 2**depth)


def in_box(xyz: Tensor, depth: int, box: Box, reason: str) -> SymbolicPlacement:
    """In a cube that is fixed. A cloud with a point outside it is refused for this `reason`."""
    grid = grid_of(box, depth)
    position = in_cells(xyz, grid)
    is_outside = ((position / 2**depth - 0.5).abs() > 0.5 + _ROUNDING).any()
    numbers = torch.tensor(grid, dtype=torch.float64)
    position = refusing(position.clamp(0, 2**depth), is_outside, reason)
    return SymbolicPlacement(position, numbers[:3], numbers[3])


def query_points(position: Tensor, depth: int) -> Tensor:
    """`Octree.query_points` for positions in cell units."""
    return torch.nn.functional.pad(queries_at(position, depth), (0, 1))


def below(position: Tensor, face: Tensor) -> Tensor:
    """Steps back what lies on its cell's upper `face`, as `kept_in_cell` does."""
    # ONNX has no nextafter, but for a positive number this difference rounds to the one before it.
    # As a single product it would be lost, since onnxruntime takes the factor for 1.
    return torch.minimum(position, face - face * (torch.finfo(face.dtype).eps / 2))


@torch.library.custom_op("ocnn::refusing", mutates_args=())
def refusing(value: Tensor, condition: Tensor, reason: str) -> Tensor:
    """`value`, unless the scalar `condition` is true. Then it raises an error with the `reason`.

    Neither PyTorch nor ONNX has an operator that makes an exported graph fail.
    """
    if condition:
        raise ValueError(reason)
    return value.clone()


@refusing.register_fake
def _(value: Tensor, condition: Tensor, reason: str) -> Tensor:
    return torch.empty_like(value)
