"""python projects/part_segmentation.py CONFIG data.root=FOLDER [key=value ...] [--only NAME ...]"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
from layouts.shapenet_part import CATEGORIES
from torchmetrics import SumMetric

from ocnn._support import exit_on_error
from ocnn.octree import Points
from ocnn.train import Config, Segmentation, load_config, train


def shape_iou(predicted: torch.Tensor, truth: torch.Tensor) -> float:
    """The mean IoU, in per cent, of the parts that one shape has."""
    parts = truth.unique()[:, None]
    found, wanted = predicted == parts, truth == parts
    return float(100 * ((found & wanted).sum(1) / (found | wanted).sum(1)).mean())


class PartSegmentation(Segmentation):
    """Segmentation that also scores shape by shape. `ocnn predict` takes its checkpoints."""

    ranked_by = "shape_miou"
    predicts_as_base = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.iou_sum, self.shape_count = SumMetric(), SumMetric()

    def evaluate(self, batch: Points) -> None:
        assert batch.labels is not None
        predicted = self.predict(batch)
        self.confusion.add(predicted, batch.labels)
        truth = batch.labels.squeeze(1)
        # A point whose label is ignored or NaN has the index -1, which is no part.
        if (scored := truth >= 0).any():
            self.iou_sum.update(shape_iou(predicted[scored], truth[scored]))
            self.shape_count.update(1)

    def scores(self) -> dict[str, float]:
        totals = []
        for metric in (self.iou_sum, self.shape_count):
            metric.update(0)  # A process that got no shape takes part in the sum too.
            totals.append(float(metric.compute()))
            metric.reset()
        return {"shape_miou": totals[0] / totals[1], "shapes": totals[1], **super().scores()}


def category_config(path: str, overrides: Sequence[str], name: str) -> Config:
    """The config with one category's folder, parts and length of training."""
    category = CATEGORIES[name]
    config = load_config(path, [f"train.epochs={category.epochs}", *overrides])
    if not config.data.root:
        raise ValueError("data.root is not set. Add data.root=FOLDER to the command.")
    config.data.root = str(Path(config.data.root, name))
    config.output = str(Path(config.output, name))
    config.data.classes = {f"part {i}": [i] for i in range(len(category.labels))}
    if not any(override.startswith("optimizer.schedule=") for override in overrides):
        config.optimizer.schedule = "step"
        config.optimizer.milestones = [max(config.train.epochs // share, 1) for share in (4, 2)]
    return config


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a network for each ShapeNetPart category.")
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.epochs=5")
    parser.add_argument("--only", nargs="+", choices=CATEGORIES, metavar="NAME", help="categories")
    args = parser.parse_args(argv)
    scores = {}
    with exit_on_error(parser.prog):
        for name in args.only or CATEGORIES:
            task = train(category_config(args.config, args.overrides, name), PartSegmentation)
            scores[name] = task.last_scores
    if task.global_rank == 0 and all(scores.values()):
        means = {name: found["shape_miou"] for name, found in scores.items()}
        ious, shapes = list(means.values()), [found["shapes"] for found in scores.values()]
        means["category mIoU"] = statistics.fmean(ious)
        means["instance mIoU"] = statistics.fmean(ious, shapes)
        print("\n".join(f"{name:<14} {value:6.2f}" for name, value in means.items()))


if __name__ == "__main__":
    main()
