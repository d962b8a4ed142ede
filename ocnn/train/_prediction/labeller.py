"""Running a trained model on one file, in the same way for prediction and for evaluation."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ocnn._conventions import is_same_length, parse_unit, parse_units, unit_name, usual_label_field
from ocnn._support import printable, suggest
from ocnn.octree import Points, merge_points
from ocnn.train._config import DataConfig
from ocnn.train._data import (
    IGNORED,
    Labels,
    Scales,
    Scan,
    UnsuitableError,
    is_mesh_format,
    is_unclassified,
    read_scan,
    to_indices,
    unlisted_labels,
)
from ocnn.train._prediction.batch import shows_bars
from ocnn.train._prediction.outcome import Outcome
from ocnn.train._prediction.team import Team
from ocnn.train._reports import count_pairs
from ocnn.train._tasks import Classification, Segmentation, Task, graphed_network, load_task

Keep = Iterable[int | str] | int | str


@dataclass
class Labelled:
    """A segmented file. The tensors have a row for each point that the network saw."""

    scan: Scan
    seen: Tensor
    """The mask of those points among all rows of the file."""
    keeps_label: Tensor
    """The mask of the rows that have a label to keep."""
    xyz: Tensor
    predicted: Tensor
    confidence: Tensor
    truth: Tensor | None
    """Class indices; None if the file has no label of any class."""
    outcome: Outcome


class Labeller:
    """A trained task, with the options of one job."""

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        team: Team,
        *,
        votes: int,
        device: str | torch.device,
        max_points: int | None,
        keep: Keep,
        relabel_all: bool,
        allow_unlike: bool,
        file_unit: str | None,
        model_unit: str | None,
        task_type: type[Task] | None,
    ) -> None:
        """A `file_unit` of None stands for what the run said of its own files."""
        for name, value in (("votes", votes), ("max_points", max_points)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be 1 or more, not {value}.")
        self.task = load_task(checkpoint, team.device(str(device)), task_type)
        if not isinstance(self.task, Classification | Segmentation):
            raise ValueError("task_type must be a subclass of Classification or Segmentation.")
        self.config, self.votes, self._has_bar = self.task.config, votes, shows_bars(team)
        self.config.tiles.max_points = max_points or self.config.tiles.max_points
        self.names = list(self.config.data.classes)
        self.is_classifier = isinstance(self.task, Classification)
        self.keep = _labels_to_keep(keep, self.config.data)
        self.check_unused_by_classifier(keep=self.keep)
        self.relabel_all, self._allow_unlike = relabel_all, allow_unlike
        # The comparison is made here, where the file's name and its unit are known.
        self.task.allow_unlike = True
        if file_unit:
            parse_units(file_unit, "file_unit")
        if file_unit is not None:
            self.config.data.file_unit = file_unit
        self.task.scales = _with_unit(self.task.scales, model_unit)

    def check_unused_by_classifier(self, **options: object) -> None:
        if self.is_classifier and (given := [name for name in options if options[name]]):
            raise ValueError(
                f"{given[0]} is an option of segmentation, and this model classifies whole files. "
                "Leave it out."
            )

    @contextlib.contextmanager
    def running(self, cuda_graphs: bool | None) -> Iterator[None]:
        enabled = self.config.train.cuda_graphs if cuda_graphs is None else cuda_graphs
        with graphed_network(self.task, enabled):
            yield

    def classify(self, source: Path) -> Outcome:
        scan = read_scan(source, self.config, "none", self.task.scales)
        if scan.notice:
            warnings.warn(f"{scan.notice}, and are left out.", stacklevel=2)
        cloud = scan.cloud if self.relabel_all else scan.without_noise(self.config)
        self._check_likeness(source, scan, cloud)
        probability, index = self.task.predict(cloud, self.votes).max(0)
        truth = self.class_of(source)
        pairs = [] if truth is None else [(truth, int(index), 1)]
        return Outcome(pairs, choice=(int(index), float(probability)))

    def class_of(self, source: Path) -> int | None:
        """As in training, an object's class is the name of its folder, or of the one above."""
        folders = (folder.name for folder in source.absolute().parents[:2])
        return next((self.names.index(name) for name in folders if name in self.names), None)

    def read(self, source: Path, labels: Labels) -> Scan:
        """The file's own rows, which in a mesh are its vertices."""
        return read_scan(source, self.config, labels, self.task.scales, sample=False)

    def segment(self, source: Path, scan: Scan) -> Labelled:
        data, cloud = self.config.data, scan.cloud
        keeps_label = torch.zeros_like(scan.kept)
        if self.keep and scan.labels is None:
            field = data.label_field or usual_label_field(source)
            warnings.warn(f"{source} has no labels in {field!r}, so none are kept.", stacklevel=2)
        elif self.keep and scan.labels is not None:
            keeps_label = torch.isin(scan.labels, torch.tensor(self.keep))
        seen = scan.kept & ~keeps_label
        if not self.relabel_all:
            seen &= ~scan.noise(self.config)
        if not torch.equal(seen, scan.kept):
            cloud = cloud[seen[scan.kept]]
        predicted, confidence = self._label(source, scan, cloud)
        truth, outcome = None, Outcome()
        if cloud.labels is not None and not self.lacks_truth(source, scan):
            outcome.unlisted = list(unlisted_labels(cloud.labels, data).items())
            indices = to_indices(cloud.labels, data)
            if (indices != IGNORED).any():
                truth, outcome.pairs = indices, count_pairs(predicted, indices, len(self.names))
        return Labelled(
            scan, seen, keeps_label, cloud.points, predicted, confidence, truth, outcome
        )

    def lacks_truth(self, source: Path, scan: Scan) -> bool:
        """Whether the file has no labels, or apart from those to keep is still unclassified."""
        if (labels := scan.cloud.labels) is None:
            return True
        others = labels[~torch.isin(labels, labels.new_tensor(self.keep))] if self.keep else labels
        return len(others) > 0 and is_unclassified(source, others, self.config)

    def _check_likeness(self, source: Path, scan: Scan, cloud: Points) -> None:
        has_unit = scan.scales.unit is not None
        if not self._allow_unlike and (faults := self.task.unlike_training(cloud, has_unit)):
            raise UnsuitableError(
                f"{source} is unlike the training files: {faults}. Convert it to the units of "
                "training, name the units of length with --file-unit and --model-unit, or train "
                "on such files. To label it as it is, give --allow-unlike."
            )

    def _label(self, source: Path, scan: Scan, cloud: Points) -> tuple[Tensor, Tensor]:
        assert isinstance(self.task, Segmentation)
        count = cloud.npt
        if count == 0:
            return torch.empty(0, dtype=torch.int64), torch.empty(0)
        if self.config.data.mesh_samples and is_mesh_format(source):
            # The network has learnt surfaces, so the vertices are labelled among points on them.
            surface = read_scan(source, self.config, "none", self.task.scales)
            if surface.is_sampled:
                cloud = _joined(cloud, surface.cloud)
        self._check_likeness(source, scan, cloud)
        with tqdm(
            total=cloud.npt,
            desc=printable(source.name),
            unit=" points",
            unit_scale=True,
            leave=False,
            disable=not self._has_bar,
        ) as bar:
            predicted, confidence = self.task.predict_with_confidence(cloud, self.votes, bar.update)
        return predicted[:count], confidence[:count]


def _joined(first: Points, second: Points) -> Points:
    """One cloud with the rows of both, without labels."""
    both = merge_points([Points(c.points, c.normals, c.features) for c in (first, second)])
    return Points(both.points, both.normals, both.features)


def _with_unit(scales: Scales, model_unit: str | None) -> Scales:
    if not model_unit:
        return scales
    unit = parse_unit(model_unit, "model_unit")
    if scales.unit and not is_same_length(scales.unit, unit):
        raise ValueError(
            f"The model has learnt the unit {unit_name(scales.unit)}, not {model_unit}. Leave out "
            "--model-unit. To give the unit of the files, use --file-unit."
        )
    return scales._replace(unit=unit)


def _labels_to_keep(keep: Keep, data: DataConfig) -> list[int]:
    """Each item is a label, or the name of a class for its labels."""
    labels: set[int] = set()
    for item in [keep] if isinstance(keep, int | str) else keep:
        for word in [item] if item in data.classes else str(item).split(","):
            word = str(word).strip()
            if word.removeprefix("-").isdecimal() and abs(int(word)) < 2**63:
                labels.add(int(word))
            elif word in data.classes:
                labels.update(data.classes[word])
            elif word:
                raise ValueError(
                    f"keep takes labels, such as 7, or names of the model's classes, not {word!r}. "
                    + suggest(word, data.classes)
                )
    return sorted(labels)
