"""A picture of a labelled cloud."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from ocnn._extras import require
from ocnn._text import printable
from ocnn.train._labels import IGNORED

_MAX_POINTS = 100_000
_PANEL_INCHES = 6
_AZIMUTH, _ELEVATION = np.radians(25), np.radians(40)


def save_preview(
    path: Path, xyz: torch.Tensor, panels: Mapping[str, torch.Tensor], names: Sequence[str]
) -> None:
    """Draws the cloud from above at a slant, once for each titled vector of class indices."""
    matplotlib = require("matplotlib", "plot")
    figures, patches = require("matplotlib.figure", "plot"), require("matplotlib.patches", "plot")
    rows = np.random.default_rng(0).choice(len(xyz), min(len(xyz), _MAX_POINTS), replace=False)
    across, up, toward, shade = _project(xyz.numpy()[rows])
    order = toward.argsort()
    palette = _palette(matplotlib.colormaps, len(names))

    # Class names are text: `$` must not start a formula, nor a missing glyph raise a warning.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = figures.Figure((_PANEL_INCHES * len(panels), _PANEL_INCHES * 0.7), dpi=130)
        all_axes = figure.subplots(1, len(panels), squeeze=False, gridspec_kw={"wspace": 0})[0]
        shown: set[int] = set()
        for axes, (title, classes) in zip(all_axes, panels.items(), strict=True):
            indices = classes.flatten().numpy()[rows]
            shown.update(np.unique(indices).tolist())
            colors = palette[indices] * shade[:, None]
            size = np.clip(9e4 / len(rows), 1, 30)
            axes.scatter(across[order], up[order], size, colors[order], linewidths=0)
            axes.set(title=title, aspect="equal")
            axes.set_axis_off()
        figure.legend(
            [patches.Patch(color=palette[i]) for i in sorted(shown)],
            ["(ignored)" if i == IGNORED else printable(names[i]) for i in sorted(shown)],
            loc="upper center",
            bbox_to_anchor=(0.5, 0.12),
            ncols=3 * len(panels),
            frameon=False,
        )
        figure.savefig(path, bbox_inches="tight")


def _project(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Picture coordinates, nearness to the eye, and a brightness that grows with height."""
    # A few stray points far away would shrink the scene to a dot.
    low, high = np.quantile(xyz, [0.001, 0.999], axis=0)
    x, y, z = (xyz.clip(1.2 * low - 0.2 * high, 1.2 * high - 0.2 * low) - low).T
    across = x * np.cos(_AZIMUTH) - y * np.sin(_AZIMUTH)
    away = x * np.sin(_AZIMUTH) + y * np.cos(_AZIMUTH)
    up = away * np.sin(_ELEVATION) + z * np.cos(_ELEVATION)
    toward = z * np.sin(_ELEVATION) - away * np.cos(_ELEVATION)
    return across, up, toward, 0.65 + 0.35 * (z / (high[2] - low[2] or 1)).clip(0, 1)


def _palette(colormaps: Mapping, count: int) -> np.ndarray:
    """(count + 1, 3) colours. The last, which IGNORED indexes, is a light grey."""
    if count <= 20:
        colors = np.array(colormaps["tab10" if count <= 10 else "tab20"].colors[:count])
    else:
        colors = colormaps["turbo"](np.linspace(0, 1, count))[:, :3]
    return np.vstack([colors, [0.9, 0.9, 0.9]])
