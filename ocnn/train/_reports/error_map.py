"""A plan of a labelled cloud in its own coordinates, which shows where the prediction is wrong."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ocnn._support import require
from ocnn.train._data import IGNORED
from ocnn.train._reports.colours import add_legend, class_colours
from ocnn.train._reports.drawing import add_title, picture
from ocnn.train._reports.plan import below_ceiling, fit_grid, highest_rows
from ocnn.train._reports.scores import Pairs

_PANEL_INCHES = 5.8
_ERROR_COLOURS = ("#e3e3e3", "#fdae61", "#d7191c", "#67001f")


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
    with picture(path, 3 * _PANEL_INCHES, aspect * _PANEL_INCHES) as figure:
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
