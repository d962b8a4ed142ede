"""Accuracy and IoU, in per cent, from a confusion matrix."""

from collections.abc import Iterable, Mapping

import torch
from torchmetrics.classification import MulticlassConfusionMatrix

from ocnn._text import printable
from ocnn.train._labels import IGNORED

_CHUNK = 2**16


class Confusion(MulticlassConfusionMatrix):
    """Counts (truth, prediction) pairs of class indices, from any device, over all processes."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        super().__init__(len(names), ignore_index=IGNORED, validate_args=False)
        self.names = names

    def add(self, predicted: torch.Tensor, truth: torch.Tensor) -> None:
        # In chunks, so that the device's memory does not depend on the size of a scene.
        for pair in zip(predicted.split(_CHUNK), truth.flatten().split(_CHUNK), strict=True):
            self.update(*(part.to(self.device) for part in pair))

    def scores(self) -> dict[str, float]:
        """Means are over the classes that occur in the truth. Empty if none does."""
        # A process that was dealt no sample must still take part in the sum.
        self.add(*torch.empty(2, 0, dtype=torch.int64))
        counts = self.compute().cpu().double()
        hits, truths = counts.diagonal(), counts.sum(1)
        present = truths > 0
        if not present.any():
            return {}
        iou = 100 * hits / (truths + counts.sum(0) - hits)
        return {
            "accuracy": float(100 * hits.sum() / truths.sum()),
            "mean_accuracy": float(100 * (hits / truths)[present].mean()),
            "miou": float(iou[present].mean()),
            **{f"iou/{name}": float(iou[i]) for i, name in enumerate(self.names) if present[i]},
        }


def format_scores(scores: Mapping[str, float]) -> str:
    rows = {printable(name): value for name, value in scores.items()}
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:<{width}}  {value:7.2f}" for name, value in rows.items())
