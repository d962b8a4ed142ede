"""What classification and segmentation share: inputs, loss, scores and voting."""

import warnings
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from ocnn.octree import Octree, Points, merge_points
from ocnn.train._augment import move
from ocnn.train._config import Config
from ocnn.train._cube import clip_to_cube, feature_names, to_cube
from ocnn.train._datasets import Clouds
from ocnn.train._labels import IGNORED
from ocnn.train._scores import Confusion
from ocnn.train._task import Task
from ocnn.train._tiles import random_crop

_SURVEYED_FILES = 64


def survey(clouds: Clouds) -> Iterator[Points]:
    """Reads files from all over a data set, so that most faults in it show before training."""
    count = min(len(clouds), _SURVEYED_FILES)
    return (clouds[i * len(clouds) // count] for i in range(count))


class Labelling(Task):
    """A task whose network gives one score for each of `data.classes`."""

    feature_mean: torch.Tensor
    feature_std: torch.Tensor
    class_weights: torch.Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if len(config.data.classes) < 2:
            raise ValueError(
                "data.classes needs at least two classes, each a name with its label or labels "
                "in the files, as in {ground: 2, vegetation: [3, 4, 5]}."
            )
        self.confusion = Confusion(config.data.classes)
        self.register_buffer("feature_mean", torch.zeros(len(feature_names(config))))
        self.register_buffer("feature_std", torch.ones(len(feature_names(config))))
        self.register_buffer("class_weights", torch.ones(len(config.data.classes)))

    def scores(self) -> dict[str, float]:
        scores = self.confusion.scores()
        self.confusion.reset()
        return scores

    def _measure_features(self, clouds: Clouds) -> None:
        names = feature_names(self.config)
        moments = []
        for cloud in survey(clouds):
            features = to_cube(cloud[random_crop(cloud.points, self.config)], self.config).features
            if features is not None:
                moments.append(torch.stack(torch.var_mean(features.double(), 0, correction=0)))
        if not moments:
            return
        variances, means = torch.stack(moments).unbind(1)
        std = (variances.mean(0) + means.var(0, correction=0)).sqrt()
        if constant := [name for name, spread in zip(names, std, strict=True) if spread == 0]:
            warnings.warn(
                f"These inputs never vary in the training files: {constant}.", stacklevel=2
            )
        self.feature_mean.copy_(means.mean(0))
        self.feature_std.copy_(torch.where(std > 0, std, 1))

    def _weigh_classes(self, counts: torch.Tensor) -> None:
        if not counts.any():
            raise ValueError("No training point has a label of data.classes. Check that map.")
        names = self.config.data.classes
        if absent := [name for name, count in zip(names, counts, strict=True) if count == 0]:
            warnings.warn(f"Found no training example of the classes {absent}.", stacklevel=2)
        # A class that the survey missed is weighed as the rarest one that it met.
        shares = counts.clamp(min=counts[counts > 0].min()) / counts.sum()
        weights = shares**-self.config.train.class_balance
        self.class_weights.copy_(weights / (weights * shares).sum())

    def _inputs(self, batch: Points) -> tuple[torch.Tensor, Octree, int]:
        """The arguments that every model starts with."""
        letters, features = self.config.octree.features, batch.features
        if features is None:
            letters = letters.replace("F", "")
        else:
            features = (features - self.feature_mean) / self.feature_std
        octree = self.build_octree(
            Points(batch.points, batch.normals, features, None, batch.batch_id, batch.batch_size)
        )
        return octree.get_input_feature(letters, self.config.octree.nempty), octree, octree.depth

    def _cross_entropy(self, logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        losses = F.cross_entropy(
            logits.float(),
            truth,
            self.class_weights,
            ignore_index=IGNORED,
            reduction="none",
            label_smoothing=self.config.train.label_smoothing,
        )
        # Not the built-in mean, which is NaN for a batch whose points are all ignored.
        return losses.sum() / (truth != IGNORED).sum().clamp(min=1)

    def _votes(self, cloud: Points, votes: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields the probabilities of each view of one cloud, and the mask of the points in it.

        The first view is the cloud as it is; the others are moved as in training.
        """
        if votes < 1:
            raise ValueError(f"votes must be 1 or more, not {votes}.")
        fields = self.config.data.fields
        width = 0 if cloud.features is None else cloud.features.shape[1]
        if fields and width != len(fields):
            raise ValueError(
                f"The cloud has {width} feature column(s), and the model takes {fields}. "
                "Read it with features=task.config.data.fields."
            )
        kind, precision = self.device.type, self.config.train.precision
        mixed = kind == "cuda" and precision != "float32"
        cloud = to_cube(cloud.to(self.device), self.config)
        for vote in range(votes):
            with torch.autocast(kind, enabled=False), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(vote)
                view = move(cloud, self.config.augment) if vote else cloud
                view, inside = clip_to_cube(view, self.config)
            with torch.autocast(kind, getattr(torch, precision) if mixed else None, mixed):
                logits = self(merge_points([view]))
            yield logits.float().softmax(1), inside
