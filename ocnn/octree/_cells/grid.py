"""The cube that an octree divides, and how points fall into its cells."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ocnn._runtime import Mode, current_mode
from ocnn._support import as_tensor, float64_device, upload

# The lowest corner (x, y, z) and the side of the cube that an octree divides.
Box = tuple[float, float, float, float]
UNIT_BOX: Box = (-1.0, -1.0, -1.0, 2.0)
# The same corner, and the side of a cell.
Grid = tuple[float, float, float, float]
CELL_UNITS: Grid = (0.0, 0.0, 0.0, 1.0)
# The usual augmentations, such as a scaling by 1.25 after a shift by 0.125, stay within this share
# of the cube's side. Pointcept scales scenes by a constant and does not clip them, so the rim of a
# large one lies further out. More than a rim is a cloud in other units.
_STRAY_MARGIN, _STRAY_SHARE = 0.25, 0.1


def grid_of(box: Box, depth: int) -> Grid:
    return box[0], box[1], box[2], box[3] / 2**depth


def in_cells(xyz: Tensor, grid: Grid) -> Tensor:
    """Coordinates (N, 3) in cell units, as float64 and on the `float64_device`.

    Queries are converted in the same way as points, and so find their own leaves.
    """
    xyz = xyz.to(float64_device(xyz.device))
    # float64 puts a point of any narrower type in the cell that its exact value names. The cell
    # size is a tensor because CUDA turns division by a number into an inexact multiplication.
    if current_mode() is Mode.CAPTURED:  # A graph cannot hold a copy from the host.
        numbers = torch.stack([xyz.new_full((), number, dtype=torch.float64) for number in grid])
    else:
        numbers = upload(grid, torch.float64, xyz.device)
    return xyz.to(torch.float64, copy=True).sub_(numbers[:3]).div_(numbers[3:])


def from_cells(position: Tensor, sample: Tensor, boxes: list[Box], depth: int) -> Tensor:
    """Positions (N, 3) in cell units as float64 coordinates, each in the box of its sample."""
    device = float64_device(position.device)
    box = upload(boxes, torch.float64, device).index_select(0, sample.to(device))
    return box[:, :3] + position.to(device).double() * (box[:, 3:] / 2**depth)


def kept_in_cell(position: Tensor, cell: Tensor) -> Tensor:
    """Steps back what lies on its cell's upper face, or was rounded onto it. Gradients are kept."""
    return position - (position.detach() - (cell + 1).nextafter(cell)).clamp_(min=0)


def as_box(bbmin: Any, bbmax: Any) -> Box:
    low, high = _corner(bbmin, "bbmin"), _corner(bbmax, "bbmax")
    sides = [upper - lower for lower, upper in zip(low, high, strict=True)]
    if not all(0 <= side < math.inf for side in sides) or max(sides) == 0:
        raise ValueError(f"the box must be finite with bbmax above bbmin, got {low} to {high}")
    return low[0], low[1], low[2], max(sides)


def _corner(value: Any, name: str) -> list[float]:
    if isinstance(value, int | float):
        return [float(value)] * 3
    # Python floats must not pass through float32: map coordinates would move by decimetres.
    is_plain = isinstance(value, list | tuple)
    tensor = torch.tensor(value, dtype=torch.float64) if is_plain else as_tensor(value, name)
    if tensor.numel() not in (1, 3):
        raise ValueError(f"{name} must be 1 or 3 numbers, got shape {tuple(tensor.shape)}")
    return [float(number) for number in tensor.flatten().expand(3).tolist()]


def would_be_flattened(xyz: Tensor, box: Box) -> bool:
    """Whether too many of the points lie too far outside the box to be moved to its faces."""
    is_far = (in_cells(xyz.detach(), box) - 0.5).abs().amax(1) > 0.5 + _STRAY_MARGIN
    return int(is_far.sum()) > _STRAY_SHARE * len(xyz)


def report_strays(xyz: Tensor, non_finite: int, outside: int, box: Box, stacklevel: int) -> None:
    """Warns of some points outside the box, and refuses a cloud that it would distort."""
    if non_finite:
        raise ValueError(
            f"{non_finite} of {len(xyz)} points have a NaN or infinite coordinate; "
            "drop them with cloud = cloud[cloud.points.isfinite().all(1)]"
        )
    if not outside:
        return
    found = f"{outside} of {len(xyz)} points are outside the box (corner {box[:3]}, side {box[3]})"
    if would_be_flattened(xyz, box):
        raise ValueError(
            f"{found}, and would be flattened onto its faces; use "
            "Octree.from_points, which takes any units, pass bbmin and bbmax to build_octree, or "
            "first rescale, clip or clamp the points"
        )
    warnings.warn(
        f"{found} and were moved to its faces; rescale or clip the points, or pass bbmin and "
        "bbmax to build_octree",
        stacklevel=stacklevel,
    )
