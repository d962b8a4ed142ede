"""Heights above the ground, for which the lowest point nearby stands in. z is up.

An exported model traces this code, so whatever depends on the cloud stays a tensor or a size.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ocnn._runtime import private

_CELLS_PER_WINDOW = 5
_MAX_CELLS = 1024
# Heights are linear below this share of the window and logarithmic above it: decimetres matter
# near the ground, and only metres in a tree's crown.
_KNEE = 0.05

# The search for outliers has a grid of its own, whose cells are large enough to hold a ground
# return under most canopies. It looks at a square block of cells around each cell.
_POINTS_PER_CELL, _BLOCK = 50, 7
_FEWEST_CELLS, _MOST_CELLS = 8, 256
# A clump of noise on a corner lowers four cells, so it takes five to make a surface.
_SURFACE_CELLS = 5
# More points than this below a block's surface are a pit or a courtyard.
_OUTLIER_SHARE, _OUTLIER_COUNT = 0.03, 4


def height_features(xyz: Tensor, windows: list[float], robust: bool) -> list[Tensor]:
    """An (N, 1) column for each window. With `robust`, low outliers are not taken for ground."""
    if not windows:
        return []
    axes = xyz.T.contiguous()  # A CPU takes several times longer over rows of three.
    plan, z = axes[:2] - axes[:2].amin(1, keepdim=True), axes[2]
    spans = plan.amax(1).cpu().double()
    extent = spans.amax(0)
    candidates = z.masked_fill(_low_outliers(plan, spans, z), torch.inf) if robust else z
    columns = []
    for window in windows:
        cell_size = extent.new_tensor(window / _CELLS_PER_WINDOW).maximum(extent / _MAX_CELLS)
        cell, side = _cells(plan, extent, cell_size)
        floor = _lowest_in_window(_lowest(cell, side, candidates))
        height = (z - floor.view(-1).index_select(0, cell)).clamp(min=0)
        columns.append(torch.log1p(height / (_KNEE * window))[:, None])
    return columns


def _low_outliers(plan: Tensor, spans: Tensor, z: Tensor) -> Tensor:
    """The mask of the few points that lie well below the lowest surface around them."""
    extent = spans.amax(0)
    cell_size = (_POINTS_PER_CELL * spans[0] * spans[1] / z.shape[0]).sqrt()
    cell_size = cell_size.clamp(extent / _MOST_CELLS, extent / _FEWEST_CELLS).where(extent > 0, 1)
    cell, side = _cells(plan, extent, cell_size)
    tolerance, block_width = (cell_size / 2).to(z.dtype), (_BLOCK * cell_size).to(z.dtype)

    # A surface is a height that the lowest points of several cells share.
    lows = _blocks(_lowest(cell, side, z), torch.inf).sort(1).values
    start, end = lows[:, : 1 - _SURFACE_CELLS], lows[:, _SURFACE_CELLS - 1 :]
    surface = start.where(end - start <= tolerance, torch.inf).amin(1)
    # A steep slope has no level surface, or only a roof uphill. There, outliers still lie further
    # below most cells than the block is wide.
    quartile = lows.gather(1, lows.isfinite().sum(1, keepdim=True) // 4)[:, 0]
    limits = surface.nan_to_num(posinf=-torch.inf) - tolerance, quartile - block_width

    def per_block(counted: Tensor) -> Tensor:
        counts = cell.new_zeros(side * side).scatter_add_(0, cell, counted.long())
        return _blocks(counts.view(side, side), 0).sum(1)

    allowed = (_OUTLIER_SHARE * per_block(torch.ones_like(cell))).clamp(min=_OUTLIER_COUNT)
    outliers = torch.zeros_like(z, dtype=torch.bool)
    for limit in limits:
        below = z < limit.index_select(0, cell)
        outliers |= below & (per_block(below) <= allowed).index_select(0, cell)
    return outliers


def _cells(plan: Tensor, extent: Tensor, cell_size: Tensor) -> tuple[Tensor, int]:
    """Each point's cell in a square grid, and the number of cells along its side."""
    side: Any = ((extent / cell_size).long() + 1).item()
    private.check(side >= 1)
    # Given a divisor on the CPU, a GPU multiplies by its inverse. That puts points on the side of a
    # cell, which are common in files of whole centimetres, into another cell than training does.
    divisor = cell_size.to(plan.dtype).to(plan.device, non_blocking=plan.is_cuda)
    x, y = (plan / divisor).long().clamp_(max=side - 1).unbind(0)
    return x * side + y, side


def _lowest(cell: Tensor, side: int, z: Tensor) -> Tensor:
    """(side, side): the lowest z in each cell, which is infinite in an empty one."""
    lowest = z.new_full((side * side,), torch.inf).scatter_reduce_(0, cell, z, "amin")
    return lowest.view(side, side)


def _lowest_in_window(grid: Tensor) -> Tensor:
    """A minimum filter, along one axis and then the other. `max_pool2d` is slow on a CPU."""
    if grid.is_cuda:
        return -F.max_pool2d(-grid[None], _CELLS_PER_WINDOW, 1, _CELLS_PER_WINDOW // 2)[0]
    side, grid = grid.shape[0], F.pad(grid, [_CELLS_PER_WINDOW // 2] * 4, value=torch.inf)
    for axis in (0, 1):
        shifted = (grid.narrow(axis, start, side) for start in range(_CELLS_PER_WINDOW))
        grid = functools.reduce(torch.minimum, shifted)
    return grid


def _blocks(grid: Tensor, outside: float) -> Tensor:
    """(cells, _BLOCK^2): the values in the block around each cell."""
    padded = F.pad(grid, [_BLOCK // 2] * 4, value=outside)
    return padded.unfold(0, _BLOCK, 1).unfold(1, _BLOCK, 1).reshape(grid.numel(), _BLOCK**2)
