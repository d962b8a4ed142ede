"""A cloud as it is seen from above: its grid of cells, and the ceiling that would hide a room."""

from typing import NamedTuple

import numpy as np

_POINTS_A_CELL, _FEWEST_CELLS, _MOST_CELLS = 6, 8, 550
# This many points fill the finest grid, so more would not change a choice that is made here.
_ENOUGH_POINTS = 2_000_000
# A room is cut at this share of its height, which is above its furniture and below its lamps.
_CUT = 0.75


class Grid(NamedTuple):
    """Nearly square cells that fill a rectangle exactly."""

    low: np.ndarray
    high: np.ndarray
    shape: tuple[int, int]
    """The rows and the columns."""

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def cells(self, xy: np.ndarray) -> np.ndarray:
        """The cell of each point, counted row by row. Points outside go to the border cells."""
        column, row = (
            ((xy[:, axis] - low) * (count / (high - low))).clip(0, count - 1).astype(np.int64)
            for axis, low, high, count in zip(
                (0, 1), self.low, self.high, self.shape[::-1], strict=True
            )
        )
        return row * self.shape[1] + column


def fit_grid(xy: np.ndarray, points_a_cell: int = _POINTS_A_CELL) -> Grid:
    """The finest grid in which half of the occupied cells have `points_a_cell` points."""
    xy = _thinned(xy, _ENOUGH_POINTS).astype(np.float64)
    # A few stray points far away would shrink the scene to a dot.
    near, far = np.quantile(_thinned(xy, 100_000), [0.001, 0.999], axis=0)
    slack = 0.2 * (far - near).max()
    is_near = ((xy >= near - slack) & (xy <= far + slack)).all(1)
    low, high = (xy[is_near].min(0), xy[is_near].max(0)) if is_near.any() else (near, far)
    longest = (high - low).max() or 1.0
    high = np.maximum(high, low + longest / _MOST_CELLS)
    for count in np.geomspace(_MOST_CELLS, _FEWEST_CELLS, 30):
        columns, rows = ((high - low) * count / longest).round().clip(min=1).astype(int).tolist()
        grid = Grid(low, high, (rows, columns))
        counts = np.bincount(grid.cells(xy))
        if np.median(counts[counts > 0]) >= points_a_cell:
            break
    return grid


def highest_rows(cells: np.ndarray, z: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` cells, the row of its highest point, or -1 if it has none."""
    heights = np.full(count, -np.inf, z.dtype)
    np.maximum.at(heights, cells, z)
    rows, top = np.flatnonzero(z == heights[cells]), np.full(count, -1)
    top[cells[rows]] = rows
    return top


def below_ceiling(xyz: np.ndarray) -> np.ndarray:
    """The mask of the points to draw: all of them, or the lower part of a room.

    In a room, much of the plan has a level top, a floor, and nothing in the space under the top.
    A canopy is not level, and a roof that was scanned from the air has no floor below it.
    """
    sample = _thinned(xyz, 200_000)
    grid = fit_grid(sample[:, :2], points_a_cell=30)
    cells, z = grid.cells(sample[:, :2]), sample[:, 2]
    occupied = np.unique(cells)
    tops, bottoms = (z[highest_rows(cells, sign * z, grid.size)[occupied]] for sign in (1, -1))
    floor, ceiling = np.quantile(bottoms, 0.25), np.median(tops)
    height = ceiling - floor
    cut = floor + _CUT * height
    is_blocked = np.isin(occupied, cells[abs(z - cut) < 0.1 * height])
    is_covered = (abs(tops - ceiling) < 0.05 * height) & (bottoms < floor + 0.5 * height)
    is_room = (is_covered & ~is_blocked).mean() > 1 / 3
    return xyz[:, 2] < cut if is_room else np.ones(len(xyz), bool)


def _thinned(values: np.ndarray, most: int) -> np.ndarray:
    return values[:: 1 + len(values) // most]
