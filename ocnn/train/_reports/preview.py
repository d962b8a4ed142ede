"""A picture of a labelled cloud."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from ocnn.train._reports.colours import add_legend, class_colours
from ocnn.train._reports.drawing import picture
from ocnn.train._reports.plan import below_ceiling

_MAX_POINTS = 100_000
_PANEL_INCHES, _PANEL_PIXELS, _ASPECT = 6, 600, 0.7
# The radius of a dot is this over the root of their number, so that they about close the gaps.
_DOT_PIXELS = 360
_AZIMUTH, _ELEVATION = np.radians(25), np.radians(40)
# From higher up, the near walls hide less of a room.
_ROOM_ELEVATION = np.radians(65)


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
