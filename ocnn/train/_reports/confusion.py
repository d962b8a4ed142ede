"""A picture of a confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ocnn.train._reports.drawing import picture, shortened

# With more classes, a cell has no room for its count, and then none for its share.
_MOST_WITH_COUNTS, _MOST_WITH_SHARES, _MOST_WITH_NAMES = 12, 45, 150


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
