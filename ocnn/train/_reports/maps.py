"""Pictures of a labelled cloud: a preview, and a plan that shows where the prediction is wrong."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ocnn._support import require
from ocnn.train._data import IGNORED
from ocnn.train._reports.drawing import add_legend, add_title, class_colours, picture
from ocnn.train._reports.scores import Pairs

_POINTS_A_CELL, _FEWEST_CELLS, _MOST_CELLS = 6, 8, 550
# This many points fill the finest grid, so more would not change a choice that is made here.
_ENOUGH_POINTS = 2_000_000
# A room is cut at this share of its height, which is above its furniture and below its lamps.
_CUT = 0.75

_MAX_POINTS = 100_000
_PANEL_INCHES, _PANEL_PIXELS, _ASPECT = 6, 600, 0.7
# The radius of a dot is this over the root of their number, so that they about close the gaps.
_DOT_PIXELS = 360
_AZIMUTH, _ELEVATION = np.radians(25), np.radians(40)
# From higher up, the near walls hide less of a room.
_ROOM_ELEVATION = np.radians(65)

_MAP_INCHES = 5.8
_ERROR_COLOURS = ("#e3e3e3", "#fdae61", "#d7191c", "#67001f")


class Raster(NamedTuple):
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


def fit_grid(xy: np.ndarray, points_a_cell: int = _POINTS_A_CELL) -> Raster:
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
        grid = Raster(low, high, (rows, columns))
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


def save_preview(
    path: Path, xyz: torch.Tensor, panels: Mapping[str, torch.Tensor], names: Sequence[str]
) -> None:
    """Draws the cloud from above at a slant, once for each titled vector of class indices."""
    rows = np.flatnonzero(below_ceiling(xyz.numpy()))
    is_room = len(rows) < len(xyz)
    rows = np.random.default_rng(0).choice(rows, min(len(rows), _MAX_POINTS), replace=False)
    elevation = _ROOM_ELEVATION if is_room else _ELEVATION
    across, up, toward, heights = _project(xyz.numpy()[rows], elevation)
    nearest = _nearest_points(across, up, toward)
    palette = class_colours(names)

    with picture(path, _PANEL_INCHES * len(panels), _PANEL_INCHES * _ASPECT) as figure:
        all_axes = figure.subplots(1, len(panels), squeeze=False, gridspec_kw={"wspace": 0})[0]
        shown: set[int] = set()
        for axes, (title, classes) in zip(all_axes, panels.items(), strict=True):
            indices = classes.flatten().numpy()[rows]
            shown.update(np.unique(indices).tolist())
            colors = _shaded(palette, indices, heights)
            image = np.where(nearest[..., None] >= 0, (255 * colors).round()[nearest], 255)
            axes.imshow(image.astype(np.uint8), origin="lower", interpolation="nearest")
            axes.set(title=title + ", below the ceiling" * is_room)
            axes.set_axis_off()
        add_legend(figure, names, shown)


def _nearest_points(across: np.ndarray, up: np.ndarray, toward: np.ndarray) -> np.ndarray:
    """For each pixel, the point whose dot lies on top there, or -1.

    Matplotlib's own dots take seconds, for which they would hold up the network's thread.
    """
    radius = round(np.clip(_DOT_PIXELS / np.sqrt(len(up)), 1, 5))
    across, up = across - across.min(), up - up.min()
    scale = _PANEL_PIXELS / (max(across.max(), up.max() / _ASPECT) or 1)
    order = toward.argsort()
    column, row = ((values[order] * scale).astype(np.int64) for values in (across, up))
    top = np.full((row.max() + 2 * radius + 1, column.max() + 2 * radius + 1), -1)
    for y, x in np.ndindex(2 * radius, 2 * radius):
        if np.hypot(y + 0.5 - radius, x + 0.5 - radius) <= radius:
            np.maximum.at(top, (row + y, column + x), np.arange(len(order)))
    return np.where(top >= 0, order[top], -1)


def _shaded(palette: np.ndarray, classes: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Colours that brighten with height. At its median height, a class has that of the legend."""
    medians = np.zeros(len(palette))
    for index in np.unique(classes):
        medians[index] = np.median(heights[classes == index])
    brightness = (1 + 0.5 * (heights - medians[classes])).clip(0.8, 1.15)
    return (palette[classes] * brightness[:, None]).clip(max=1)


def _project(xyz: np.ndarray, elevation: float) -> tuple[np.ndarray, ...]:
    """Picture coordinates, nearness to the eye, and heights as shares of the scene's."""
    # A few stray points far away would shrink the scene to a dot.
    low, high = np.quantile(xyz, [0.001, 0.999], axis=0)
    x, y, z = (xyz.clip(1.2 * low - 0.2 * high, 1.2 * high - 0.2 * low) - low).T
    across = x * np.cos(_AZIMUTH) - y * np.sin(_AZIMUTH)
    away = x * np.sin(_AZIMUTH) + y * np.cos(_AZIMUTH)
    up = away * np.sin(elevation) + z * np.cos(elevation)
    toward = z * np.sin(elevation) - away * np.cos(elevation)
    return across, up, toward, z / (high[2] - low[2] or 1)


def save_error_map(
    path: Path,
    title: str,
    xyz: torch.Tensor,
    truth: torch.Tensor,
    predicted: torch.Tensor,
    names: Sequence[str],
    pairs: Pairs | None = None,
) -> None:
    """Draws the true and the predicted class of each cell's highest point, and its share of errors.

    The share counts every point of the cell, so errors under trees and in a ceiling show too. If
    the points are a sample, the `pairs` of the whole file give the totals.
    """
    points = xyz.numpy()
    is_drawn = below_ceiling(points)
    grid = fit_grid(points[is_drawn, :2])
    cells, shape, count = grid.cells(points[:, :2]), grid.shape, grid.size
    true, found = truth.flatten().numpy(), predicted.flatten().numpy()
    top = highest_rows(cells[is_drawn], points[is_drawn, 2], count)
    view = "from above" if is_drawn.all() else "below the ceiling"
    scored = true != IGNORED
    totals = np.bincount(cells[scored], minlength=count)
    errors = np.bincount(cells[scored & (true != found)], minlength=count)
    shares = np.ma.masked_array(100 * errors / totals.clip(min=1), totals == 0)

    colours = require("matplotlib.colors", "plot")
    palette, aspect = class_colours(names), float(np.clip(shape[0] / shape[1], 0.3, 1.4))
    with picture(path, 3 * _MAP_INCHES, aspect * _MAP_INCHES) as figure:
        panels = figure.subplots(1, 3, sharex=True, sharey=True, gridspec_kw={"wspace": 0.06})
        extent = grid.low[0], grid.high[0], grid.low[1], grid.high[1]
        style = {"origin": "lower", "extent": extent, "interpolation": "nearest"}
        plans = {"truth": true[is_drawn][top], "prediction": found[is_drawn][top]}
        for axes, (name, classes) in zip(panels, plans.items(), strict=False):
            image = np.where(top[:, None] >= 0, palette[classes], 1.0)
            axes.imshow(image.reshape(*shape, 3), **style)
            axes.set_title(f"{name}, {view}")
        ramp = colours.LinearSegmentedColormap.from_list("errors", _ERROR_COLOURS)
        heat = panels[2].imshow(shares.reshape(shape), cmap=ramp, vmin=0, vmax=100, **style)
        wrong = sum(n for true, found, n in pairs if true != found) if pairs else errors.sum()
        total = sum(n for *_, n in pairs) if pairs else totals.sum()
        panels[2].set_title(f"wrong: {wrong:,} of {total:,} points, at any height")
        bar = panels[2].inset_axes((1.03, 0, 0.04, 1))
        figure.colorbar(heat, cax=bar, label="% of a cell's points")
        for axes in panels:
            axes.ticklabel_format(useOffset=False, style="plain")
            axes.locator_params(nbins=4)
            axes.tick_params(labelsize=8)
        shown = np.unique([classes[top >= 0] for classes in plans.values()]).tolist()
        add_legend(figure, names, shown)
        add_title(figure, title)
