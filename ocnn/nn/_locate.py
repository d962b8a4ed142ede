"""Finds the nodes around query points, for interpolation.

Positions are in cells, from 0 to 2^depth. A row of -1 means that there is no node.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ocnn.octree import Octree, xyz2key
from ocnn.octree._build import as_box
from ocnn.octree._checks import MAX_BATCH_SIZE, ShapeError, as_tensor
from ocnn.octree._tensors import upload
from ocnn.octree.shuffled_key import _BATCH_SHIFT

Corner = float | Sequence[float] | Tensor

_Z_BITS = int("001" * 16, 2)


def split_query(pts: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """(N, 4) -> float64 coordinates (N, 3) and int64 samples (N,).

    float64 is what `build_octree` computes in, so that every point finds the leaf it was put in.
    """
    pts = as_tensor(pts, "pts", device)
    if pts.dim() != 2 or pts.shape[1] != 4:
        raise ShapeError(
            f"Query points must have shape (N, 4), not {tuple(pts.shape)}: x, y, z and the "
            "sample. Use torch.cat([points.points, points.batch_id], 1)."
        )
    if pts.device != device:
        raise ValueError(
            f"The query points are on {pts.device} but the features are on {device}. "
            "Move them with .to(device)."
        )
    # On a GPU the check would make the host wait.
    eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    if pts.is_cpu and eager and not pts.isfinite().all():
        raise ValueError(
            "Some query points have a NaN or infinite coordinate. "
            "Drop them with pts[pts.isfinite().all(1)]."
        )
    return pts[:, :3].double(), pts[:, 3].long()


def in_cells(xyz: Tensor, depth: int, bbmin: Corner, bbmax: Corner) -> Tensor:
    """From the coordinates of the cloud to positions."""
    numbers = isinstance(bbmin, int | float) and isinstance(bbmax, int | float)
    if numbers and bbmin == -1 and bbmax == 1:
        return (xyz + 1) * 2.0 ** (depth - 1)
    *corner, side = as_box(bbmin, bbmax)
    grid = upload([*corner, side / 2**depth], torch.float64, xyz.device)
    return (xyz - grid[:3]) / grid[3:]


def containing_rows(
    octree: Octree, depth: int, position: Tensor, sample: Tensor, nempty: bool
) -> Tensor:
    """(N,): the row of the node that holds each position. The upper wall counts as inside."""
    position = position.detach()
    inside = (position.clamp(0, 2**depth) == position).all(1)
    x, y, z = position.long().clamp_(0, 2**depth - 1).unbind(1)
    keys = xyz2key(x, y, z, depth=depth) | _sample_bits(sample)
    return octree.search_key(torch.where(inside, keys, -1), depth, nempty)


def trilinear_stencil(
    octree: Octree, depth: int, position: Tensor, sample: Tensor, nempty: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The rows (N, 8) of the nodes around each position, and their weights (N, 8) in `dtype`."""
    from_centre = position - 0.5
    low = from_centre.detach().floor()
    fraction = (from_centre - low).to(dtype)
    # The axes are independent, so two cells are encoded for each position and not eight.
    cells = torch.stack([low, low + 1], dim=2)
    bits = xyz2key(cells[:, 0], cells[:, 1], cells[:, 2], depth=depth)
    beyond_wall = cells.clamp(0, 2**depth - 1) != cells
    axis_keys = torch.stack([bits & _Z_BITS << shift for shift in (2, 1, 0)], dim=1)
    # A key with a part of -1 is -1, which no node has.
    x, y, z = _crossed(axis_keys.masked_fill_(beyond_wall, -1))
    keys = (x | y | z).flatten(1) | _sample_bits(sample).unsqueeze(1)
    rows = octree.search_key(keys, depth, nempty)

    x, y, z = _crossed(torch.stack([1 - fraction, fraction], dim=2))
    weights = torch.where(rows >= 0, (x * y * z).flatten(1), 0)
    return rows.int(), weights / (weights.sum(1, keepdim=True) + 1e-12)


def _crossed(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(N, 3, 2) -> the pair of each axis, shaped to broadcast to (N, 2, 2, 2)."""
    x, y, z = pairs.unbind(1)
    return x[:, :, None, None], y[:, None, :, None], z[:, None, None, :]


def _sample_bits(sample: Tensor) -> Tensor:
    # Both ends of the clamp set the sign bit, so a sample out of range matches no key.
    return sample.clamp(-1, MAX_BATCH_SIZE) << _BATCH_SHIFT
