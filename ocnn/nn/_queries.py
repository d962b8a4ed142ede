"""Query points, for interpolation: checking them, and finding the nodes around them.

Positions are in cells, from 0 to 2^depth. A row of -1 means that there is no node.
"""

import torch
from torch import Tensor

from ocnn._runtime import Mode, current_mode
from ocnn._support import ShapeError, as_tensor, float64_device
from ocnn.octree import Octree, xyz2key
from ocnn.octree._cells import Z_BITS, Grid, sample_bits, would_be_flattened

# Rounding a coordinate by this share of a cell moves about one point in a hundred to another cell.
_MAX_ROUNDING_IN_CELLS = 2.0**-8


def as_query(pts: Tensor, device: torch.device, depth: int) -> Tensor:
    """`pts` as a tensor (N, 4) of x, y, z and the sample."""
    if isinstance(pts, list | tuple):  # Use float64, since georeferenced coordinates need it.
        dtype = torch.float64 if float64_device(device) == device else torch.float32
        pts = torch.tensor(pts, dtype=dtype, device=device)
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
    # In [-1, 1], numbers are up to eps / 2 apart and a cell is 2^(1 - depth) wide. Other boxes are
    # no better.
    spacing = torch.finfo(pts.dtype).eps * 2.0 ** (depth - 2) if pts.is_floating_point() else 0
    if spacing > _MAX_ROUNDING_IN_CELLS:
        raise ValueError(
            f"Query points in {pts.dtype} have too little precision for depth {depth}: rounding "
            "moves some to other cells. Keep them in float32, even if the model runs in half "
            "precision. If the octree was built from these very values, pass pts.float()."
        )
    return pts


def host_can_check(pts: Tensor) -> bool:
    """On a GPU the host would have to wait, and a recorded graph cannot branch on data."""
    return pts.is_cpu and current_mode() is Mode.EAGER


def check_queries(pts: Tensor, grid: Grid, depth: int, bound_check: bool) -> None:
    """Refuses what `lost_queries` would find, and points in other units than the octree's."""
    if not pts.isfinite().all():
        raise ValueError(
            "Some query points have a NaN or infinite coordinate. "
            "Drop them with pts[pts.isfinite().all(1)]."
        )
    box = *grid[:3], grid[3] * 2**depth
    if not bound_check and would_be_flattened(pts[:, :3], box):
        raise ValueError(
            f"Many query points are far outside the box (corner {box[:3]}, side {box[3]}). Use "
            "octree.query_points or the box that the octree was built in, clamp the points, or "
            "set bound_check=True to get zeros for them."
        )


def lost_queries(pts: Tensor) -> Tensor:
    """The mask (N, 1) of the points that are not finite."""
    return ~pts.detach()[:, :3].isfinite().all(1, keepdim=True)


def trilinear_stencil(
    octree: Octree, depth: int, position: Tensor, sample: Tensor, nempty: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The rows (N, 8) of the nodes around each position, and their weights (N, 8) in `dtype`."""
    from_centre = position - 0.5
    low = from_centre.detach().floor()
    # `position` may be float64 on the CPU, for a device that has no such type.
    fraction = (from_centre - low).to(dtype).to(sample.device)
    if fraction.requires_grad:  # A position that is not finite then has a gradient of zero.
        fraction = fraction.nan_to_num(0)
    low = low.float().to(sample.device)
    # The axes are independent, so two cells are encoded for each position and not eight.
    cells = torch.stack([low, low + 1], dim=2)
    bits = xyz2key(cells[:, 0], cells[:, 1], cells[:, 2], depth=depth)
    outside = cells.clamp(0, 2**depth - 1) != cells
    axis_keys = torch.stack([bits & Z_BITS << shift for shift in (2, 1, 0)], dim=1)
    # A coordinate outside the cube becomes -1. ORed into a key, it gives -1, which no node has.
    x, y, z = _crossed(axis_keys.masked_fill_(outside, -1))
    keys = (x | y | z).flatten(1) | sample_bits(sample).unsqueeze(1)
    rows = octree.search_key(keys, depth, nempty)

    x, y, z = _crossed(torch.stack([1 - fraction, fraction], dim=2))
    weights = torch.where(rows >= 0, (x * y * z).flatten(1), 0)
    return rows.int(), weights / (weights.sum(1, keepdim=True) + 1e-12)


def _crossed(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(N, 3, 2) -> the pair of each axis, shaped to broadcast to (N, 2, 2, 2)."""
    x, y, z = pairs.unbind(1)
    return x[:, :, None, None], y[:, None, :, None], z[:, None, None, :]
