"""Finds the nodes around query points, for interpolation.

Positions are in cells, from 0 to 2^depth. A row of -1 means that there is no node.
"""

import torch
from torch import Tensor

from ocnn.octree import Octree, xyz2key
from ocnn.octree._checks import ShapeError, as_tensor
from ocnn.octree._keys import Z_BITS, sample_bits


def as_query(pts: Tensor, device: torch.device) -> Tensor:
    """`pts` as a tensor (N, 4) of x, y, z and the sample."""
    if isinstance(pts, list | tuple):  # Python floats are float64, and may be on a map.
        pts = torch.tensor(pts, dtype=torch.float64, device=device)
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
    return pts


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
    axis_keys = torch.stack([bits & Z_BITS << shift for shift in (2, 1, 0)], dim=1)
    # A key with a part of -1 is -1, which no node has.
    x, y, z = _crossed(axis_keys.masked_fill_(beyond_wall, -1))
    keys = (x | y | z).flatten(1) | sample_bits(sample).unsqueeze(1)
    rows = octree.search_key(keys, depth, nempty)

    x, y, z = _crossed(torch.stack([1 - fraction, fraction], dim=2))
    weights = torch.where(rows >= 0, (x * y * z).flatten(1), 0)
    return rows.int(), weights / (weights.sum(1, keepdim=True) + 1e-12)


def _crossed(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(N, 3, 2) -> the pair of each axis, shaped to broadcast to (N, 2, 2, 2)."""
    x, y, z = pairs.unbind(1)
    return x[:, :, None, None], y[:, None, :, None], z[:, None, None, :]
