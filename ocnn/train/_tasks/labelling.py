"""What classification and segmentation share: inputs, loss, scores and voting."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ocnn.octree import Octree, Points, merge_points
from ocnn.train._config import Config
from ocnn.train._data import (
    IGNORED,
    Area,
    FileReader,
    Scales,
    Specimen,
    TrainingFiles,
    UnsuitableError,
    check_splits,
    clip_to_cube,
    depends_on_units,
    feature_names,
    name_in_root,
    random_transform,
    read_whole,
    to_cube,
)
from ocnn.train._reports import Confusion
from ocnn.train._tasks.checkpoint import upgrade
from ocnn.train._tasks.divergence import NotFiniteError, check_scores
from ocnn.train._tasks.likeness import (
    FieldRange,
    FieldRanges,
    Spacing,
    measure_ranges,
    measure_spacing,
    spacing_fault,
)
from ocnn.train._tasks.models import is_stock_model
from ocnn.train._tasks.task import Task


class LabellingTask(Task):
    """A task whose network gives one score for each of `data.classes`."""

    model: torch.nn.Module
    feature_mean: torch.Tensor
    feature_std: torch.Tensor
    class_weights: torch.Tensor
    _spacing: Spacing | None = None
    scales = Scales()
    """What the inputs are measured in. `scales.unit` is the metres in a unit of length."""
    held_out: list[str] | None = None
    """The files that `data.val_share` chose for validation, by their names in `data.root`."""
    held_out_area: Area | None = None
    """If there was only one file, the part of it that was held out."""
    allow_unlike = False
    """Whether to label a cloud whose fields or spacing are unlike those of training."""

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

    def scores(self) -> dict[str, float]:
        """Computes and resets the scores of all that was evaluated since the last call.

        Returns:
            "accuracy", "mean_accuracy", "miou" and "iou/<class>", in per cent. Means are over the
            classes that occur in the truth. It is empty if none does.
        """
        scores = self.confusion.scores()
        self.confusion.reset()
        return scores

    def read_points(self, path: str | os.PathLike[str]) -> Points:
        """Reads a file for `predict`, converted to the unit and the colour range of the model.

        Args:
            path: A point file with the fields of `data.fields`.

        Returns:
            Its points, in their order, without rows that lack a value and withheld LAS points.
        """
        # What the run said of its own files does not hold for others.
        config = replace(self.config, data=replace(self.config.data, file_unit=""))
        return read_whole(FileReader(Path(path), config, "none", self.scales)).cloud

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook: also stores the scales and the ranges of the training files."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["ocnn"]["inputs"] = {
            "fields": [field._asdict() for field in self._ranges.ranges],
            "spacing": self._spacing and list(self._spacing),
            "scales": self.scales._asdict(),
        }
        checkpoint["ocnn"]["held_out"] = self.held_out
        checkpoint["ocnn"]["held_out_area"] = self.held_out_area and list(self.held_out_area)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook: restores those scales and ranges."""
        if "ocnn" not in checkpoint:
            return
        upgrade(checkpoint)
        inputs = checkpoint["ocnn"]["inputs"]
        self._ranges.set((FieldRange(**field) for field in inputs["fields"]), self.device)
        self._spacing = inputs["spacing"] and Spacing(*inputs["spacing"])
        # A resumed run has them already, with whatever its files add to an older checkpoint.
        if self.scales == Scales():
            self.scales = Scales(**inputs["scales"])
        self.held_out = checkpoint["ocnn"].get("held_out")
        area = checkpoint["ocnn"].get("held_out_area")
        self.held_out_area = area and Area(*area)

    def _split_as_before(self, train: list[Path], val: list[Path]) -> tuple[list[Path], list[Path]]:
        """Keeps a resumed run's split, which `data.val_share` would change if files were added."""
        data = self.config.data
        if data.val_share and self.held_out:
            held_out = set(self.held_out)
            is_held = {path: name_in_root(path, data) in held_out for path in train + val}
            if not any(is_held.values()):
                raise ValueError(
                    f"None of the files that the run held out, such as {self.held_out[0]}, is in "
                    "data.root. Restore them, or start a new run with output=FOLDER."
                )
            train = [path for path in is_held if not is_held[path]]
            val = [path for path in is_held if is_held[path]]
        check_splits(train, val)
        self.held_out = [name_in_root(path, data) for path in val] if data.val_share else None
        return train, val

    def _set_feature_statistics(self, files: TrainingFiles) -> None:
        if self.config.data.fields:
            tables = (specimen.sample.features for specimen in files.specimens())
            self._ranges.set(measure_ranges(t for t in tables if t is not None), self.device)
        if depends_on_units(self.config):
            self._spacing = measure_spacing(files.specimens())
        names = feature_names(self.config)
        moments = []
        for column, slab in files.some_crops():
            features = to_cube(column, self.config, slab).features
            if features is not None:
                values = self._ranges.limited(features).double()
                moments.append(torch.stack(torch.var_mean(values, 0, correction=0)))
        if not moments:
            return
        variances, means = torch.stack(moments).unbind(1)
        mean = means.mean(0)
        std = (variances + (means - mean).square()).mean(0).sqrt()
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

    def _standardised(self, batch: Points) -> Points:
        cloud = copy.copy(batch)
        if (features := batch.features) is not None:
            features = (self._ranges.limited(features) - self.feature_mean) / self.feature_std
        cloud.features, cloud.labels = features, None
        return cloud

    def _model_inputs(self, cloud: Points) -> tuple[torch.Tensor, Octree, int]:
        """The arguments that every model starts with, for a `_standardised` batch."""
        letters, octree = self.config.octree.features, self.build_octree(cloud)
        if cloud.features is None:
            letters = letters.replace("F", "")
        return octree.get_input_feature(letters, self.config.octree.nempty), octree, octree.depth

    def _labelling_loss(self, logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        settings, logits = self.config.train, logits.float()
        loss = cross_entropy(logits, truth, self.class_weights, settings.label_smoothing)
        if settings.lovasz_weight:
            loss = loss.add(lovasz_softmax(logits, truth), alpha=settings.lovasz_weight)
        return loss

    def _check_cloud(self, cloud: Points, votes: int) -> None:
        """Refuses a cloud that cannot be labelled, or that is unlike those of training."""
        if votes < 1:
            raise ValueError(f"votes must be 1 or more, not {votes}.")
        fields = self.config.data.fields
        width = 0 if cloud.features is None else cloud.features.shape[1]
        if fields and width != len(fields):
            raise ValueError(
                f"The cloud has {width} feature column(s), and the model takes {fields}. "
                "Read it with task.read_points, or with features=task.config.data.fields."
            )
        if cloud.npt == 0:
            raise ValueError("The cloud has no points.")
        if not cloud.points.isfinite().all():
            raise ValueError(
                "The cloud has coordinates that are not finite. Read it with drop_nonfinite=True."
            )
        # Validation delivers no label, and its scores show what such a file costs.
        is_validating = self._trainer is not None and self._trainer.validating
        if not (self.allow_unlike or is_validating) and (faults := self.unlike_training(cloud)):
            raise UnsuitableError(
                f"The cloud is unlike those of training: {faults}. Read it with task.read_points, "
                "or convert it. To label it as it is, set task.allow_unlike = True."
            )

    def unlike_training(
        self, cloud: Points, has_unit: bool = False, patch: torch.Tensor | None = None
    ) -> str:
        """Compares a cloud with the training files.

        Args:
            cloud: Finite points, with a feature for each of `data.fields`.
            has_unit: Whether its file declares a unit, from which it has been converted.
            patch: If the cloud is a thin sample, the coordinates of all points in some part.

        Returns:
            The reasons why its labels could not be trusted, or an empty string.
        """
        faults: list[str | None] = []
        if self.config.data.fields and cloud.features is not None:
            faults += self._ranges.faults(cloud.features.float())
        if self._spacing and depends_on_units(self.config):
            voxel_size, knows_unit = self.config.octree.voxel_size, bool(self.scales.unit)
            faults.append(
                spacing_fault(cloud.points, patch, self._spacing, voxel_size, has_unit, knows_unit)
            )
        return "; ".join(filter(None, faults))

    def _check_validation_files(self, specimens: Iterable[Specimen]) -> None:
        """Finds a bad file, or one unlike the training files, before any time is spent."""
        for path, sample, patch, _ in specimens:
            if faults := self.unlike_training(sample, patch=patch):
                warnings.warn(f"{path} may score badly: {faults}.", stacklevel=2)

    def _view_probabilities(
        self, cloud: Points, votes: int, slab: torch.Tensor | None = None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields the probabilities of each view of one cloud, and the mask of the points in it.

        The first view is the cloud as it is; the others are transformed as in training.
        """
        cloud = to_cube(cloud.to(self.device), self.config, slab)
        for vote in range(votes):
            with self._autocast("float32"), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(vote)
                view = random_transform(cloud, self.config.augment) if vote else cloud
                view, inside = clip_to_cube(view, self.config)
            yield self._labelling_scores(merge_points([view])).softmax(1), inside

    def _labelling_scores(self, batch: Points) -> torch.Tensor:
        """The float32 logits that labels are taken from."""
        trained, preferred = self.config.train.precision, self._labelling_precision()
        if preferred != trained:
            with contextlib.suppress(NotFiniteError), self._autocast(preferred):
                return check_scores(self(batch).float())
        with self._autocast(trained):
            return check_scores(self(batch).float())

    def _labelling_precision(self) -> str:
        # bfloat16 would change over one point's label in a thousand, and float16 changes far fewer.
        # But a user's network may have been written for the range of bfloat16.
        is_per_point = self.config.model.head == "point" and is_stock_model(self.model)
        is_coarse = self.config.train.precision == "bfloat16" and self.device.type == "cuda"
        return "float16" if is_per_point and is_coarse else self.config.train.precision

    def _autocast(self, precision: str) -> torch.autocast:
        is_mixed = self.device.type == "cuda" and precision != "float32"
        dtype = getattr(torch, precision) if is_mixed else None
        # Within Lightning's own autocast, the cache would keep weights of the other precision.
        return torch.autocast(self.device.type, dtype, is_mixed, cache_enabled=False)


# Neither loss waits for the GPU, and in both some class indices may be IGNORED.


def cross_entropy(logits: Tensor, truth: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    """The mean over the rows that are not ignored, each weighted by its class."""
    losses = F.cross_entropy(
        logits, truth, weights, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
    )
    # The built-in mean would be NaN for a batch whose points are all ignored.
    return losses.sum() / (truth != IGNORED).sum().clamp(min=1)


def lovasz_softmax(logits: Tensor, truth: Tensor) -> Tensor:
    """A differentiable stand-in for 1 - IoU, averaged over the classes that occur in `truth`.

    This is the loss of Berman, Triki and Blaschko (2018). For each class, the rows are taken from
    the greatest error to the least, and each error is weighted by the IoU that is lost if that row
    is wrong as well as all before it.
    """
    rows, classes = logits.shape
    members = truth == torch.arange(classes, device=truth.device)[:, None]
    # Ignored rows get the error 0 and so come last, since dropping them would wait for the GPU.
    errors = (logits.softmax(1).T - members.float()).abs() * (truth != IGNORED)
    errors, order = errors.contiguous().sort(dim=1, descending=True, stable=True)
    members = members.gather(1, order)
    sizes = members.sum(1, keepdim=True)
    intersection = sizes - members.cumsum(1)
    union = (intersection + torch.arange(1, rows + 1, device=truth.device)).float()
    # These are the differences between successive IoUs. Subtracting those in float32 would leave
    # mostly rounding error in a large batch. They are all 0 for a class that does not occur.
    lost = torch.where(members, 1, intersection / (union - 1).clamp(min=1)) / union
    return (errors * lost).sum() / sizes.count_nonzero().clamp(min=1)
