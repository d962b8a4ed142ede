"""The copy of a segmented file, with the network's label where the network knows better."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import ocnn.io
from ocnn._conventions import canonical, is_las, snake_case, usual_label_field
from ocnn._support import read_ahead
from ocnn.train._config import DataConfig
from ocnn.train._data import (
    IGNORED,
    NO_LABEL,
    UNCLASSIFIED,
    FileReader,
    Kinds,
    add_up,
    to_indices,
    to_labels,
)
from ocnn.train._prediction.batch import Outcome
from ocnn.train._prediction.labeller import Labeller
from ocnn.train._prediction.scenes import Labelled
from ocnn.train._reports import save_preview

_LAS_CODES = 256

_LAS_CLASS = "classification"
_LONGEST_FIELD = 32


class Delivery(NamedTuple):
    """The labels of all rows, and the masks of those that do not have the network's."""

    labels: Tensor
    kept: Tensor
    unlabelled: Tensor


def deliver(
    predicted: Tensor,
    had: Tensor | None,
    data: DataConfig,
    *,
    protects: bool,
    is_las_class: bool,
    only_from: Sequence[int] = (),
    only_to: Sequence[int] = (),
) -> Delivery:
    """Merges the network's classes with the labels that the rows had.

    Args:
        predicted: The class index of each row, or IGNORED if the network did not see it.
        had: The label of each row in the source, or NO_LABEL.
        data: Has the classes.
        protects: Whether `had` are LAS classes, which stay unless the model has them.
        is_las_class: Whether the labels go to the field `classification` of a LAS file.
        only_from: The labels in `had` that may change, even protected ones; by default all.
        only_to: The class indices that may be given; by default all.
    """
    if only_to:
        predicted = predicted.where(torch.isin(predicted, predicted.new_tensor(only_to)), IGNORED)
    if only_from and had is not None:
        predicted = predicted.where(torch.isin(had, had.new_tensor(only_from)), IGNORED)
    labels, unchosen = to_labels(predicted, data), predicted == IGNORED
    if is_las_class:
        labels[unchosen] = UNCLASSIFIED[0]
    if had is None:
        return Delivery(labels, torch.zeros_like(unchosen), unchosen)
    is_label = (had >= 0) & (had < _LAS_CODES) if is_las_class else had != NO_LABEL
    kept = unchosen & is_label
    if protects:
        is_classified = is_label & ~torch.isin(had, had.new_tensor(UNCLASSIFIED))
        indices = to_indices(had, data)
        if not only_from:
            kept |= is_classified & (indices == IGNORED)
        # Of a class with several labels, the file's is the more exact: 5, and not "3, 4 or 5".
        labels = had.where(is_classified & (indices == predicted), labels)
    return Delivery(had.where(kept, labels), kept, unchosen & ~kept)


def preview_path(destination: Path) -> Path:
    return Path(f"{destination}.png")


def probability_fields(data: DataConfig) -> list[str]:
    """A field for each class, whose name every format holds and reads back as it is."""

    def field(name: str, ending: str = "") -> str:
        letters = unicodedata.normalize("NFKD", snake_case(name).casefold())
        start = snake_case(f"probability_{letters.encode('ascii', 'ignore').decode()}")
        return snake_case(start[: _LONGEST_FIELD - len(ending)] + ending)

    plain = [field(name) for name in data.classes]
    labels = [f"_{group[0]}".replace("-", "m") for group in data.classes.values()]
    fields = [
        own if own != "probability" and plain.count(own) == 1 else field(name, label)
        for own, name, label in zip(plain, data.classes, labels, strict=True)
    ]
    # A name with a label may be another class's name, but no two classes share a label.
    return fields if len(set(fields)) == len(fields) else [field("", label) for label in labels]


@dataclass(frozen=True)
class Copier:
    """Writes the copies of one job, with the options of `predict`."""

    labeller: Labeller
    label_field: str | None
    confidence: bool
    preview: bool
    has_format: bool
    """Whether a format was asked for."""

    @property
    def float_fields(self) -> list[str]:
        """The fields that a copy gets besides its labels."""
        data, has_all = self.labeller.config.data, self.labeller.probabilities
        return ["confidence"] * self.confidence + (probability_fields(data) if has_all else [])

    def adapt(self, reader: FileReader, destination: Path) -> None:
        """Has a file read with the labels that its copy may have to keep."""
        field = self._field(reader, destination)
        if is_las(destination) and canonical(field) == _LAS_CLASS and not is_las(reader.path):
            reader.code_field = reader.labels_in(_LAS_CLASS)
        if reader.label_field is None and canonical(field) != self._learnt(reader):
            # They may be in the field that is about to be replaced.
            reader.label_field = reader.labels_in(field)

    def write(self, labelled: Labelled, tiles_done: Iterator[int], destination: Path) -> Outcome:
        reader, outcome = labelled.file.reader, labelled.outcome
        kept, sample_kept = Counter[int](), list[np.ndarray]()

        def batches() -> Iterator[np.ndarray | tuple[np.ndarray, ...]]:
            for groups in labelled.batches(tiles_done):
                delivery = self._deliver(reader, destination, groups.kinds, groups.predicted)
                counts = groups.kinds.counts
                kept.update(add_up(delivery.labels[delivery.kept], counts[delivery.kept]))
                outcome.unlabelled += int(counts[delivery.unlabelled].sum())
                is_passed_over = (delivery.kept | delivery.unlabelled).numpy()
                sample_kept.append(is_passed_over.take(groups.of_sample))
                labels = delivery.labels.numpy().take(groups.of_row)
                floats = [*groups.probabilities.T] if self.labeller.probabilities else []
                if self.confidence:
                    confidence = groups.probabilities.max(1) if floats else groups.probabilities
                    confidence[is_passed_over.take(groups.of_row)] = np.nan
                    floats.insert(0, confidence)
                yield (labels, *floats) if floats else labels

        ocnn.io.write_label_batches(
            reader.file,
            destination,
            read_ahead(batches()),
            self._field(reader, destination),
            possible=self._possible(labelled, destination),
            floats=self.float_fields,
            drop_nonfinite=True,
        )
        outcome.kept = sorted(kept.items())
        if self.preview and len(labelled.sample):
            xyz, truth, predicted = labelled.sampled()
            panels = {} if truth is None else {"truth": truth}
            predicted.numpy()[np.concatenate(sample_kept)] = IGNORED
            panels["prediction"] = predicted
            save_preview(preview_path(destination), xyz, panels, self.labeller.names)
            outcome.has_picture = True
        return outcome

    def _deliver(
        self, reader: FileReader, destination: Path, kinds: Kinds, predicted: Tensor
    ) -> Delivery:
        field = canonical(self._field(reader, destination))
        is_las_class = is_las(destination) and field == _LAS_CLASS
        has_codes = kinds.codes is not None and (is_las_class or self._learnt(reader) == _LAS_CLASS)
        had = kinds.codes if has_codes else kinds.labels
        if had is not None and kinds.labels is not None:
            had = kinds.labels.where(self.labeller.keeps_label(kinds), had)
        protects = has_codes and not self.labeller.relabel_all
        self._check_limits(reader, kinds, had, protects)
        return deliver(
            predicted,
            had,
            self.labeller.config.data,
            protects=protects,
            is_las_class=is_las_class,
            only_from=self.labeller.only_from,
            only_to=self.labeller.only_to,
        )

    def _check_limits(
        self, reader: FileReader, kinds: Kinds, had: Tensor | None, protects: bool
    ) -> None:
        """Refuses a file in which `only_from` or `only_to` cannot do what they say."""
        labeller = self.labeller
        if had is None and (labeller.only_from or labeller.only_to):
            raise ValueError(
                f"{reader.path} has no labels in {self._learnt(reader)!r} for the points that may "
                "not change. Name their field with --label-field, or leave out --only-from and "
                "--only-to."
            )
        if had is not None and protects and labeller.only_from:
            noise = had[kinds.kept & kinds.noise(labeller.config)].tolist()
            if named := set(noise) & set(labeller.only_from):
                raise ValueError(
                    f"{reader.path}: --only-from has {min(named)}, which is noise in LAS and is "
                    "not given to the network. Add --relabel-all to label it."
                )

    def _possible(self, labelled: Labelled, destination: Path) -> Tensor:
        """Every label that the copy may get, whatever the network says."""
        file = labelled.file
        kinds = Kinds.joined(file.tally.kinds)
        seen = file.sees(kinds)
        guesses = (torch.where(seen, i, IGNORED) for i in range(len(self.labeller.names)))
        found = (self._deliver(file.reader, destination, kinds, guess).labels for guess in guesses)
        return torch.cat([labels.unique() for labels in found])

    def _learnt(self, reader: FileReader) -> str:
        return canonical(self.labeller.config.data.label_field or usual_label_field(reader.path))

    def _field(self, reader: FileReader, destination: Path) -> str:
        """The field of training, except that programs look for the classes of LAS in one place."""
        if self.label_field:
            return self.label_field
        if (
            self.has_format
            and is_las(destination)
            and not (reader.has_truth and is_las(reader.path))
        ):
            return _LAS_CLASS
        return self.labeller.config.data.label_field or usual_label_field(destination)
