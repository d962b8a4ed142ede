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

from ocnn._conventions import usual_label_field
from ocnn._support import printable, suggest
from ocnn.octree import Points, merge_points
from ocnn.train._config import DataConfig
from ocnn.train._data import (
    IGNORED,
    Labels,
    Scan,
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
from ocnn.train._tasks import Classification, Segmentation, graphed_network, load_task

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
    ) -> None:
        for name, value in (("votes", votes), ("max_points", max_points)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be 1 or more, not {value}.")
        self.task = load_task(checkpoint, team.device(str(device)))
        self.config, self.votes, self._has_bar = self.task.config, votes, shows_bars(team)
        self.config.tiles.max_points = max_points or self.config.tiles.max_points
        self.names = list(self.config.data.classes)
        self.is_classifier = isinstance(self.task, Classification)
        self.keep = _labels_to_keep(keep, self.config.data)
        self.check_unused_by_classifier(keep=self.keep)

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
        scan = read_scan(source, self.config, "none")
        if scan.notice:
            warnings.warn(f"{scan.notice}, and are left out.", stacklevel=2)
        probability, index = self.task.predict(scan.cloud, self.votes).max(0)
        truth = self.class_of(source)
        pairs = [] if truth is None else [(truth, int(index), 1)]
        return Outcome(pairs, choice=(int(index), float(probability)))

    def class_of(self, source: Path) -> int | None:
        """As in training, an object's class is the name of its folder, or of the one above."""
        folders = (folder.name for folder in source.absolute().parents[:2])
        return next((self.names.index(name) for name in folders if name in self.names), None)

    def read(self, source: Path, labels: Labels) -> Scan:
        """The file's own rows, which in a mesh are its vertices."""
        return read_scan(source, self.config, labels, sample=False)

    def segment(self, source: Path, scan: Scan) -> Labelled:
        data, cloud = self.config.data, scan.cloud
        keeps_label = torch.zeros_like(scan.kept)
        if self.keep and scan.labels is None:
            field = data.label_field or usual_label_field(source)
            warnings.warn(f"{source} has no labels in {field!r}, so none are kept.", stacklevel=2)
        elif self.keep and scan.labels is not None:
            keeps_label = torch.isin(scan.labels[:, 0], torch.tensor(self.keep))
            cloud = cloud[~keeps_label[scan.kept]]
        predicted, confidence = self._label(source, cloud)
        truth, outcome = None, Outcome()
        if cloud.labels is not None and not self.lacks_truth(source, scan):
            outcome.unlisted = list(unlisted_labels(cloud.labels, data).items())
            indices = to_indices(cloud.labels, data)
            if (indices != IGNORED).any():
                truth, outcome.pairs = indices, count_pairs(predicted, indices, len(self.names))
        seen = scan.kept & ~keeps_label
        return Labelled(
            scan, seen, keeps_label, cloud.points, predicted, confidence, truth, outcome
        )

    def lacks_truth(self, source: Path, scan: Scan) -> bool:
        """Whether the file has no labels, or apart from those to keep is still unclassified."""
        if (labels := scan.cloud.labels) is None:
            return True
        others = labels[~torch.isin(labels, labels.new_tensor(self.keep))] if self.keep else labels
        return len(others) > 0 and is_unclassified(source, others, self.config.data)

    def _label(self, source: Path, cloud: Points) -> tuple[Tensor, Tensor]:
        assert isinstance(self.task, Segmentation)
        count = cloud.npt
        if count == 0:
            return torch.empty(0, dtype=torch.int64), torch.empty(0)
        if self.config.data.mesh_samples and is_mesh_format(source):
            # The network has learnt surfaces, so the vertices are labelled among points on them.
            surface = read_scan(source, self.config, "none")
            if surface.is_sampled:
                cloud = _joined(cloud, surface.cloud)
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
