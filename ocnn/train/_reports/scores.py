"""Accuracy, IoU, precision and recall, in per cent, from a confusion matrix."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torchmetrics.classification import MulticlassConfusionMatrix

from ocnn._support import table
from ocnn.train._data import IGNORED

_CHUNK = 2**16

Pairs = list[tuple[int, int, int]]
"""The cells of a confusion matrix that are not 0, as (truth, prediction, count)."""


class Confusion(MulticlassConfusionMatrix):
    """Counts (truth, prediction) pairs of class indices, from any device, over all processes."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        super().__init__(len(names), ignore_index=IGNORED, validate_args=False)
        self.names = names

    def add(self, predicted: torch.Tensor, truth: torch.Tensor) -> None:
        # Chunks keep the memory on the device independent of the size of a scene.
        for pair in zip(predicted.split(_CHUNK), truth.flatten().split(_CHUNK), strict=True):
            self.update(*(part.to(self.device) for part in pair))

    def scores(self) -> dict[str, float]:
        """The `summary_scores` of all that was added."""
        # A process that got no sample must still take part in the sum.
        self.add(*torch.empty(2, 0, dtype=torch.int64))
        return summary_scores(self.compute(), self.names)


def count_pairs(
    predicted: torch.Tensor, truth: torch.Tensor, counts: torch.Tensor
) -> Counter[tuple[int, int]]:
    """Adds up the `counts` of each (truth, prediction), without those whose truth is IGNORED."""
    pairs = Counter[tuple[int, int]]()
    for true, found, count in zip(truth.tolist(), predicted.tolist(), counts.tolist(), strict=True):
        if true != IGNORED:
            pairs[true, found] += count
    return pairs


def confusion_matrix(files: Iterable[Pairs], classes: int) -> torch.Tensor:
    """The int64 (truth, prediction) counts over all `files`."""
    entries = torch.tensor([entry for pairs in files for entry in pairs], dtype=torch.int64)
    rows, columns, values = entries.view(-1, 3).T
    return values.new_zeros(classes, classes).index_put_((rows, columns), values, accumulate=True)


def summary_scores(counts: torch.Tensor, names: Sequence[str]) -> dict[str, float]:
    """Means are over the classes that occur in the truth. Empty if none does."""
    counts = counts.cpu().double()
    hits, truths = counts.diagonal(), counts.sum(1)
    present = truths > 0
    if not present.any():
        return {}
    iou = 100 * hits / (truths + counts.sum(0) - hits)
    return {
        "accuracy": float(100 * hits.sum() / truths.sum()),
        "mean_accuracy": float(100 * (hits / truths)[present].mean()),
        "miou": float(iou[present].mean()),
        **{f"iou/{name}": float(iou[i]) for i, name in enumerate(names) if present[i]},
    }


def class_scores(counts: torch.Tensor, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The scores of each class, which are None where they are 0 / 0, and its count in the truth."""
    totals = torch.stack([counts.diagonal(), counts.sum(1), counts.sum(0)], 1).tolist()
    return {
        name: {
            "iou": _per_cent(hits, true + predicted - hits),
            "precision": _per_cent(hits, predicted),
            "recall": _per_cent(hits, true),
            "f1": _per_cent(2 * hits, true + predicted),
            "count": true,
        }
        for name, (hits, true, predicted) in zip(names, totals, strict=True)
    }


def _per_cent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None


def format_scores(scores: Mapping[str, float]) -> str:
    rows = [[name, f"{value:7.2f}"] for name, value in scores.items()]
    return "\n".join(f"  {line}" for line in table(rows, "<>"))
