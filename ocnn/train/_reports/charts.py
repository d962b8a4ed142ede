"""Pictures of scores: a run's curves over the epochs, and a confusion matrix."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ocnn._support import printable
from ocnn.train._reports.drawing import class_colours, picture, shortened

Curve = Mapping[int, float]

_TITLES = {"accuracy": "accuracy", "mean_accuracy": "mean recall", "miou": "mIoU"}
_CLASS_PREFIX = "val/iou/"
_PANEL_INCHES, _MOST_CLASSES = 4.4, 20

# With more classes, a cell has no room for its count, and then none for its share.
_MOST_WITH_COUNTS, _MOST_WITH_SHARES, _MOST_WITH_NAMES = 12, 45, 150


def save_curves(
    path: Path, curves: Mapping[str, Curve], classes: Sequence[str], best_epoch: int | None
) -> None:
    """Draws the `curves`, each a logged name with its value in some epochs."""
    ious = {name: curves[key] for name in classes if (key := _CLASS_PREFIX + name) in curves}
    scores = {
        name.removeprefix("val/"): curve
        for name, curve in curves.items()
        if name.startswith("val/") and not name.startswith(_CLASS_PREFIX)
    }
    panels = {"Training loss": {"loss": curves.get("train/loss", {})}}
    if shared := {title: scores.pop(name) for name, title in _TITLES.items() if name in scores}:
        panels["Validation (%)"] = shared
    # The scores of a task's own may be in any units, so each gets a panel.
    panels |= {f"Validation: {name}": {name: scores[name]} for name in list(scores)[:3]}
    colours = {}
    if ious:
        title = "Validation IoU (%)"
        if len(ious) > _MOST_CLASSES:
            title += f", {_MOST_CLASSES} worst classes"
            worst = sorted(ious, key=lambda name: ious[name][max(ious[name])])[:_MOST_CLASSES]
            ious = {name: ious[name] for name in worst}
        panels[title], colours = ious, dict(zip(classes, class_colours(classes), strict=False))
    last_epoch = max((max(curve) for curve in curves.values() if curve), default=1)

    with picture(path, _PANEL_INCHES * len(panels), 3.6) as figure:
        all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, lines) in zip(all_axes, panels.items(), strict=True):
            is_by_class = lines is ious
            handles = [
                _plot(axes, curve, colours[name] if is_by_class else None)
                for name, curve in lines.items()
            ]
            labels = list(map(shortened, lines))
            axes.set(title=printable(title), xlabel="epoch", xlim=(0.5, last_epoch + 0.5))
            axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)
            if best_epoch and axes is not all_axes[0]:
                mark = axes.axvline(best_epoch, color="0.3", linestyle=":", linewidth=1)
                if not is_by_class:
                    handles, labels = [*handles, mark], [*labels, f"best.ckpt (epoch {best_epoch})"]
            if is_by_class:
                place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
                axes.legend(handles, labels, fontsize="small", ncols=1 + len(lines) // 13, **place)
            elif len(handles) > 1:
                axes.legend(handles, labels, fontsize="small")


def _plot(axes: Any, curve: Curve, colour: Any) -> Any:
    marker = "." if len(curve) <= 40 else None
    return axes.plot(list(curve), list(curve.values()), color=colour, marker=marker)[0]


def save_confusion(path: Path, counts: np.ndarray, names: Sequence[str]) -> None:
    """Draws (truth, prediction) `counts` as shares of each row, so that rare classes show too."""
    size = len(names)
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(min=1)
    inches = min(max(3.5, (0.8 if size <= _MOST_WITH_COUNTS else 0.33) * size), 20)
    with picture(path, 1.2 * inches, inches) as figure:
        axes = figure.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
        figure.colorbar(image, label="% of the true class", fraction=0.04, pad=0.03)
        axes.set(xlabel="prediction", ylabel="truth")
        if size <= _MOST_WITH_NAMES:
            labels = list(map(shortened, names))
            font = 10 if size <= _MOST_WITH_SHARES else 6
            slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
            axes.set_xticks(range(size), labels, fontsize=font, **slant)
            axes.set_yticks(range(size), labels, fontsize=font)
        for row, column in np.argwhere(counts) if size <= _MOST_WITH_SHARES else ():
            share = shares[row, column]
            if size <= _MOST_WITH_COUNTS:
                text = f"{share:.1f} %\n{counts[row, column]:,}"
            else:
                text = f"{share:.0f}" if share >= 0.5 else "·"
            colour = "white" if share > 55 else "black"
            axes.text(column, row, text, ha="center", va="center", fontsize=7.5, color=colour)
