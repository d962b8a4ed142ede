"""A class for every cloud."""

import dataclasses
from typing import Any

import torch

from ocnn.octree import Points
from ocnn.train._config import Config, find_processes
from ocnn.train._data import (
    Clouds,
    Objects,
    SampledFiles,
    choose_scales,
    class_folders,
    find_objects,
)
from ocnn.train._tasks.divergence import check_scores
from ocnn.train._tasks.labelling import LabellingTask
from ocnn.train._tasks.models import build_classifier
from ocnn.train._tasks.suitability import warn_if_unsuitable


class Classification(LabellingTask):
    """The task of giving each cloud one class.

    It trains on one object a file, in `<root>/<class>/<split>/` or `<root>/<split>/<class>/`.

    Args:
        config: The settings. Without `data.classes`, the folders name the classes.

    Attributes:
        model: The network that `config.model` describes.
    """

    name = "classification"
    ranked_by = "accuracy"

    def __init__(self, config: Config) -> None:
        if not config.data.classes:
            classes = {name: [i] for i, name in enumerate(class_folders(config.data))}
            data = dataclasses.replace(config.data, classes=classes)
            config = dataclasses.replace(config, data=data)
        super().__init__(config)
        self.model = build_classifier(self.config)

    def forward(self, batch: Points) -> torch.Tensor:
        """Runs the network.

        Args:
            batch: Clouds from `prepare`, merged by `merge_points`.

        Returns:
            The logits, of shape (clouds, classes).
        """
        return self.model(*self._model_inputs(self._standardised(batch)))

    def datasets(self) -> tuple[Any, Any]:
        """Finds the files, and measures the class weights and the input statistics.

        Returns:
            The training set and the validation set, of (cloud, class index) pairs.
        """
        if self.config.train.batch_size < 2 * find_processes(self.config.train).count:
            raise ValueError("Batch norm needs two clouds in each process. Raise train.batch_size.")
        self._check_batch_size()
        found = [find_objects(self.config.data, split) for split in ("train", "val")]
        indices = found[1] | found[0]
        files = self._split_as_before(list(found[0]), list(found[1]))
        self.scales = choose_scales(files[0], self.config, self.scales)
        # Validation sees what prediction would.
        train, val = (
            Objects(
                Clouds(paths, self.config, scales=self.scales, without_noise=not training),
                [indices[path] for path in paths],
                training,
            )
            for paths, training in zip(files, (True, False), strict=True)
        )
        self._set_class_weights(
            torch.tensor(train.indices).bincount(minlength=len(self.class_weights))
        )
        self._set_feature_statistics(SampledFiles(train.clouds))
        warn_if_unsuitable(SampledFiles(train.clouds), is_cropped=False)
        self._check_validation_files(SampledFiles(val.clouds).specimens())
        return train, val

    def loss(self, batch: tuple[Points, torch.Tensor]) -> torch.Tensor:
        """Computes the weighted cross-entropy, plus `train.lovasz_weight` times the Lovász loss.

        Args:
            batch: Merged clouds, and the class index of each.

        Returns:
            The mean over the clouds.
        """
        clouds, truth = batch
        return self._labelling_loss(self(clouds), truth)

    def evaluate(self, batch: tuple[Points, torch.Tensor]) -> None:
        """Adds a validation batch to the confusion matrix.

        Args:
            batch: Merged clouds, and the class index of each.
        """
        clouds, truth = batch
        self.confusion.add(check_scores(self(clouds)).argmax(1), truth)

    @torch.no_grad()
    def predict(self, cloud: Points, votes: int = 1) -> torch.Tensor:
        """Classifies one cloud.

        Args:
            cloud: Finite points in the model's units, with a feature for each of `data.fields`.
            votes: The number of views that are averaged: the cloud itself, and others that are
                flipped, rotated, scaled and shifted as in training.

        Returns:
            The probability of each of `data.classes`, of shape (classes,), on the CPU.

        Raises:
            ValueError: The cloud does not suit the model, or the scores are not finite.
        """
        self._check_cloud(cloud, votes)
        views = [p for p, inside in self._view_probabilities(cloud, votes) if inside.any()]
        if not views:
            raise ValueError(
                f"No point lies within the model's cube, which is {self.config.octree.side:g} "
                "wide. Convert x, y and z to the units of training, or remove stray points."
            )
        return torch.cat(views).mean(0).cpu()
