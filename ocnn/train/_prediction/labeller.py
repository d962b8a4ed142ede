"""A trained model with the options of a job, which prediction and evaluation share."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ocnn._conventions import is_same_length, parse_unit, parse_units, unit_name
from ocnn._support import suggest
from ocnn.octree import Points
from ocnn.train._config import DataConfig
from ocnn.train._data import FileReader, Kinds, Scales, UnsuitableError, read_whole
from ocnn.train._prediction.batch import Outcome, Progress, Work
from ocnn.train._prediction.team import Team, size_of
from ocnn.train._survey import Neighbours
from ocnn.train._tasks import (
    Classification,
    NetworkType,
    TaskType,
    graphed_network,
    invented_cloud,
    load_labelling_task,
)

_LARGE_BYTES = 20 * 2**20

Keep = Iterable[int | str] | int | str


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
        task_type: TaskType,
        network: NetworkType,
        probabilities: bool = False,
        only_from: Keep = (),
        only_to: Keep = (),
    ) -> None:
        """A `file_unit` of None stands for what the run said of its own files."""
        for name, value in (("votes", votes), ("max_points", max_points)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be 1 or more, not {value}.")
        self.task = load_labelling_task(checkpoint, team.device(str(device)), task_type, network)
        self.config, self.votes, self._team = self.task.config, votes, team
        self.config.tiles.max_points = max_points or self.config.tiles.max_points
        self.names, self.probabilities = list(self.config.data.classes), probabilities
        self.is_classifier = isinstance(self.task, Classification)
        self.keep = _named_labels("keep", keep, self.config.data)
        self.only_from = _named_labels("only_from", only_from, self.config.data)
        targets = _named_labels("only_to", only_to, self.config.data)
        self.check_unused_by_classifier(keep=self.keep, only_from=self.only_from, only_to=targets)
        self.only_to = _classes_to_give(targets, self.config.data)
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
    def running(self, cuda_graphs: bool | None, deterministic: bool | None) -> Iterator[None]:
        settings = self.config.train
        repeats = settings.deterministic if deterministic is None else deterministic
        enabled = settings.cuda_graphs if cuda_graphs is None else cuda_graphs
        before = torch.are_deterministic_algorithms_enabled()
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        try:
            if repeats:
                torch.use_deterministic_algorithms(True)
            with graphed_network(self.task, enabled, repeats):
                yield
        finally:
            if repeats:
                torch.use_deterministic_algorithms(before, warn_only=warns)

    def warm_up(self, first: Path) -> None:
        """Loads the kernels, which takes a second, while a large `first` file is being read."""
        if self.task.on_gpu and not self.is_classifier and size_of(first) > _LARGE_BYTES:
            # A fault of the model's shows again with the file, and is then reported with its name.
            with contextlib.suppress(ValueError, RuntimeError):
                self.task.predict(invented_cloud(self.task))

    def find_neighbours(self, sources: Sequence[Path], lends: bool) -> Neighbours:
        """Every process must call this."""
        lends = lends and not self.is_classifier
        return Neighbours(sources, self.config, self.task.scales.unit, lends, self._team.map)

    def classify(self, source: Path, progress: Progress) -> Work:
        whole = read_whole(FileReader(source, self.config, "none", self.task.scales))
        progress.expect(source, whole.tally.rows)
        progress.read(source, whole.tally.rows)
        if whole.tally.notice:
            warnings.warn(f"{whole.tally.notice}, and are left out.", stacklevel=2)
        cloud = whole.cloud if self.relabel_all else whole.without_noise()
        self.check_likeness(source, cloud, whole.scales)

        def steps() -> Iterator[Outcome]:
            probabilities = self.task.predict(cloud, self.votes)
            probability, index = probabilities.max(0)
            truth = self.class_of(source)
            pairs = [] if truth is None else [(truth, int(index), 1)]
            of_all = probabilities.tolist() if self.probabilities else []
            yield Outcome(pairs, choice=(int(index), float(probability)), probabilities=of_all)

        return Work(steps(), next)

    def class_of(self, source: Path) -> int | None:
        """As in training, an object's class is the name of its folder, or of the one above."""
        folders = (folder.name for folder in source.absolute().parents[:2])
        return next((self.names.index(name) for name in folders if name in self.names), None)

    def keeps_label(self, kinds: Kinds) -> Tensor:
        """The mask of those that have one of the labels to `keep`."""
        if kinds.labels is None:
            return torch.zeros_like(kinds.kept)
        return torch.isin(kinds.labels, kinds.labels.new_tensor(self.keep))

    def check_likeness(
        self, source: Path, cloud: Points, own: Scales, patch: Tensor | None = None
    ) -> None:
        has_unit = own.unit is not None
        if not self._allow_unlike and (faults := self.task.unlike_training(cloud, has_unit, patch)):
            raise UnsuitableError(
                f"{source} is unlike the training files: {faults}. Convert it to the units of "
                "training, name the units of length with --file-unit and --model-unit, or train "
                "on such files. To label it as it is, give --allow-unlike."
            )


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


def _named_labels(option: str, given: Keep, data: DataConfig) -> list[int]:
    """Each item is a label, or the name of a class for its labels."""
    labels: set[int] = set()
    items = [given] if isinstance(given, int | str) else list(given)
    for item in items:
        for word in [item] if item in data.classes else str(item).split(","):
            word = str(word).strip()
            if word.removeprefix("-").isdecimal() and abs(int(word)) < 2**63:
                labels.add(int(word))
            elif word in data.classes:
                labels.update(data.classes[word])
            elif word:
                raise ValueError(
                    f"{option} takes labels, such as 7, or names of the model's classes, not "
                    f"{word!r}. {suggest(word, data.classes)}"
                )
    # An empty variable in a script must not lift a limit on what changes.
    if items and not labels and option != "keep":
        raise ValueError(f"{option} names no label. Name some, or leave it out.")
    return sorted(labels)


def _classes_to_give(labels: list[int], data: DataConfig) -> list[int]:
    """The indices of the classes that have these labels."""
    if unknown := set(labels).difference(*data.classes.values()):
        classes = ", ".join(f"{name} ({group[0]})" for name, group in data.classes.items())
        raise ValueError(
            f"only_to has the label {min(unknown)}, which is of no class of the model. "
            f"Choose among {classes}."
        )
    return [i for i, group in enumerate(data.classes.values()) if set(group) & set(labels)]
