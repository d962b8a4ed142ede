"""A picture of a labelled cloud."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from ocnn.train._reports.colours import add_legend, class_colours
from ocnn.train._reports.drawing import picture
from ocnn.train._reports.plan import below_ceiling

_MAX_POINTS = 100_000
_PANEL_INCHES = 6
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
    order = toward.argsort()
    palette = class_colours(names)

    with picture(path, _PANEL_INCHES * len(panels), _PANEL_INCHES * 0.7) as figure:
        all_axes = figure.subplots(1, len(panels), squeeze=False, gridspec_kw={"wspace": 0})[0]
        shown: set[int] = set()
        for axes, (title, classes) in zip(all_axes, panels.items(), strict=True):
            indices = classes.flatten().numpy()[rows]
            shown.update(np.unique(indices).tolist())
            colors = _shaded(palette, indices, heights)
            size = np.clip(1.6e5 / len(rows), 1, 30)
            axes.scatter(across[order], up[order], size, colors[order], linewidths=0)
            axes.set(title=title + ", below the ceiling" * is_room, aspect="equal")
            axes.set_axis_off()
        add_legend(figure, names, shown)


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
