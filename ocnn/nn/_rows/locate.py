"""Finds the nodes around query points, for interpolation.

Positions are in cells, from 0 to 2^depth. A row of -1 means that there is no node.
"""

import torch
from torch import Tensor

from ocnn.octree import Octree, xyz2key
from ocnn.octree._cells import Z_BITS, sample_bits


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
