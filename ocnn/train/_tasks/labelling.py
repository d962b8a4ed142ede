"""What classification and segmentation share: inputs, loss, scores and voting."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ocnn.octree import Octree, Points, merge_points
from ocnn.train._config import Config
from ocnn.train._data import (
    Clouds,
    clip_to_cube,
    concerning,
    feature_names,
    name_in_root,
    random_crop,
    random_transform,
    sample_files,
    sample_indices,
    to_cube,
)
from ocnn.train._reports import Confusion
from ocnn.train._tasks.divergence import check_scores
from ocnn.train._tasks.field_ranges import FieldRanges
from ocnn.train._tasks.losses import cross_entropy, lovasz_softmax
from ocnn.train._tasks.spacing import check_spacing, depends_on_units, point_spacing
from ocnn.train._tasks.task import Task


class LabellingTask(Task):
    """A task whose network gives one score for each of `data.classes`."""

    model: torch.nn.Module
    feature_mean: torch.Tensor
    feature_std: torch.Tensor
    class_weights: torch.Tensor
    _spacing: list[float] | None = None
    """The least and the greatest `point_spacing` of the training files."""
    held_out: list[str] | None = None
    """The files that `data.val_share` chose for validation, by their names in `data.root`."""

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
        self._ranges = FieldRanges(config.data.fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_ranges"):
            self._ranges = FieldRanges(self.config.data.fields)

    def scores(self) -> dict[str, float]:
        """Computes and resets the scores of all that was evaluated since the last call.

        Returns:
            "accuracy", "mean_accuracy", "miou" and "iou/<class>", in per cent. Means are over the
            classes that occur in the truth. It is empty if none does.
        """
        scores = self.confusion.scores()
        self.confusion.reset()
        return scores

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook: also stores the ranges of the inputs in the training files."""
        super().on_save_checkpoint(checkpoint)
        bounds = None if self._ranges.bounds is None else self._ranges.bounds.tolist()
        checkpoint["ocnn"]["inputs"] = {"fields": bounds, "spacing": self._spacing}
        checkpoint["ocnn"]["held_out"] = self.held_out

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook: restores those ranges, which a checkpoint of version 1 lacks."""
        inputs = checkpoint.get("ocnn", {}).get("inputs", {})
        bounds, self._spacing = inputs.get("fields"), inputs.get("spacing")
        self._ranges.bounds = None if bounds is None else self.feature_mean.new_tensor(bounds)
        held_out = checkpoint.get("ocnn", {}).get("held_out")
        if held_out and (others := sorted(set(self.held_out or ()) - set(held_out))):
            warnings.warn(
                f"The files have changed since the run began, and data.val_share now holds out "
                f"{len(others):,} others, such as {others[0]}. If they were trained on, the scores "
                "are too high: restore the files, or start a new run.",
                stacklevel=2,
            )
        self.held_out = held_out

    def _measure_ranges(self, clouds: Clouds) -> None:
        if self.config.data.fields:
            tables = (cloud.features for cloud in sample_files(clouds))
            self._ranges.measure(table for table in tables if table is not None)
        if depends_on_units(self.config):
            spacings = [s for cloud in sample_files(clouds) if (s := point_spacing(cloud.points))]
            self._spacing = [min(spacings), max(spacings)] if spacings else None

    def _set_feature_statistics(self, clouds: Clouds) -> None:
        self._measure_ranges(clouds)
        names = feature_names(self.config)
        moments = []
        for cloud in sample_files(clouds):
            features = to_cube(cloud[random_crop(cloud.points, self.config)], self.config).features
            if features is not None:
                moments.append(self._ranges.moments(features))
        if not moments:
            return
        variances, means = torch.stack(moments).unbind(1)
        mean = means.nanmean(0).nan_to_num()
        std = (variances + (means - mean).square()).nanmean(0).nan_to_num().sqrt()
        if constant := [name for name, spread in zip(names, std, strict=True) if spread == 0]:
            warnings.warn(
                f"These inputs never vary in the training files: {constant}.", stacklevel=2
            )
        self.feature_mean.copy_(mean)
        self.feature_std.copy_(torch.where(std > 0, std, 1))

    def _set_class_weights(self, counts: torch.Tensor) -> None:
        if not counts.any():
            raise ValueError("No training point has a label of data.classes. Check that map.")
        names = self.config.data.classes
        if absent := [name for name, count in zip(names, counts, strict=True) if count == 0]:
            warnings.warn(f"Found no training example of the classes {absent}.", stacklevel=2)
        # A class that was not counted gets the weight of the rarest one that was.
        shares = counts.clamp(min=counts[counts > 0].min()) / counts.sum()
        weights = shares**-self.config.train.class_balance
        self.class_weights.copy_(weights / (weights * shares).sum())

    def _model_inputs(self, batch: Points) -> tuple[torch.Tensor, Octree, int]:
        """The arguments that every model starts with."""
        letters, features = self.config.octree.features, batch.features
        if features is None:
            letters = letters.replace("F", "")
        else:
            features = self._ranges.standardise(features, self.feature_mean, self.feature_std)
        octree = self.build_octree(
            Points(batch.points, batch.normals, features, None, batch.batch_id, batch.batch_size)
        )
        return octree.get_input_feature(letters, self.config.octree.nempty), octree, octree.depth

    def _labelling_loss(self, logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        settings, logits = self.config.train, logits.float()
        loss = cross_entropy(logits, truth, self.class_weights, settings.label_smoothing)
        if settings.lovasz_weight:
            loss = loss.add(lovasz_softmax(logits, truth), alpha=settings.lovasz_weight)
        return loss

    def _check_cloud(self, cloud: Points, votes: int) -> None:
        """Refuses a cloud that cannot be labelled, and warns of one unlike those of training."""
        if votes < 1:
            raise ValueError(f"votes must be 1 or more, not {votes}.")
        fields = self.config.data.fields
        width = 0 if cloud.features is None else cloud.features.shape[1]
        if fields and width != len(fields):
            raise ValueError(
                f"The cloud has {width} feature column(s), and the model takes {fields}. "
                "Read it with features=task.config.data.fields."
            )
        if cloud.npt == 0:
            raise ValueError("The cloud has no points.")
        if not cloud.points.isfinite().all():
            raise ValueError(
                "The cloud has coordinates that are not finite. Read it with drop_nonfinite=True."
            )
        # The validation files were compared before training, when their names were known.
        if self._trainer is None or not self._trainer.validating:
            self._compare_with_training(cloud)

    def _check_validation_files(self, clouds: Clouds) -> None:
        """Finds a bad file, or one unlike the training files, before any time is spent."""
        if self.config.data.val_share:
            self.held_out = [name_in_root(path, self.config.data) for path in clouds.files]
        for index in sample_indices(clouds):
            with concerning(clouds.files[index]):
                self._compare_with_training(clouds[index])

    def _compare_with_training(self, cloud: Points) -> None:
        if self.config.data.fields and cloud.features is not None:
            self._ranges.check(cloud.features.float(), self.feature_mean, self.feature_std)
        if depends_on_units(self.config):
            check_spacing(cloud.points, self._spacing, self.config.octree.voxel_size)

    def _view_probabilities(
        self, cloud: Points, votes: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields the probabilities of each view of one cloud, and the mask of the points in it.

        The first view is the cloud as it is; the others are transformed as in training.
        """
        kind, precision = self.device.type, self.config.train.precision
        mixed = kind == "cuda" and precision != "float32"
        cloud = to_cube(cloud.to(self.device), self.config)
        for vote in range(votes):
            with torch.autocast(kind, enabled=False), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(vote)
                view = random_transform(cloud, self.config.augment) if vote else cloud
                view, inside = clip_to_cube(view, self.config)
            with torch.autocast(kind, getattr(torch, precision) if mixed else None, mixed):
                logits = self(merge_points([view]))
            yield check_scores(logits.float()).softmax(1), inside
