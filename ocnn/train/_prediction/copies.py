"""The labelled copy of a segmented file, and its picture."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import ocnn.io
from ocnn._conventions import canonical, is_las, snake_case, usual_label_field
from ocnn._support import read_ahead
from ocnn.train._config import DataConfig
from ocnn.train._data import IGNORED, Kinds, Scan, add_up
from ocnn.train._prediction.keeping import Delivery, deliver
from ocnn.train._prediction.labelled import Labelled
from ocnn.train._prediction.labeller import Labeller
from ocnn.train._prediction.outcome import Outcome
from ocnn.train._reports import save_preview

_LAS_CLASS = "classification"
_LONGEST_FIELD = 32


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

    def adapt(self, scan: Scan, destination: Path) -> None:
        """Has a file read with the labels that its copy may have to keep."""
        field = self._field(scan, destination)
        if is_las(destination) and canonical(field) == _LAS_CLASS and not is_las(scan.path):
            scan.code_field = scan.labels_in(_LAS_CLASS)
        if scan.label_field is None and canonical(field) != self._learnt(scan):
            # They may be in the field that is about to be replaced.
            scan.label_field = scan.labels_in(field)

    def write(self, labelled: Labelled, tiles_done: Iterator[int], destination: Path) -> Outcome:
        scan, outcome = labelled.file.scan, labelled.outcome
        kept, sample_kept = Counter[int](), list[np.ndarray]()

        def batches() -> Iterator[np.ndarray | tuple[np.ndarray, ...]]:
            for groups in labelled.batches(tiles_done):
                delivery = self._deliver(scan, destination, groups.kinds, groups.predicted)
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
            scan.file,
            destination,
            read_ahead(batches()),
            self._field(scan, destination),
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

    def _deliver(self, scan: Scan, destination: Path, kinds: Kinds, predicted: Tensor) -> Delivery:
        field = canonical(self._field(scan, destination))
        is_las_class = is_las(destination) and field == _LAS_CLASS
        has_codes = kinds.codes is not None and (is_las_class or self._learnt(scan) == _LAS_CLASS)
        had = kinds.codes if has_codes else kinds.labels
        if had is not None and kinds.labels is not None:
            had = kinds.labels.where(self.labeller.keeps_label(kinds), had)
        protects = has_codes and not self.labeller.relabel_all
        self._check_limits(scan, kinds, had, protects)
        return deliver(
            predicted,
            had,
            self.labeller.config.data,
            protects=protects,
            is_las_class=is_las_class,
            only_from=self.labeller.only_from,
            only_to=self.labeller.only_to,
        )

    def _check_limits(self, scan: Scan, kinds: Kinds, had: Tensor | None, protects: bool) -> None:
        """Refuses a file in which `only_from` or `only_to` cannot do what they say."""
        labeller = self.labeller
        if had is None and (labeller.only_from or labeller.only_to):
            raise ValueError(
                f"{scan.path} has no labels in {self._learnt(scan)!r} for the points that may not "
                "change. Name their field with --label-field, or leave out --only-from and "
                "--only-to."
            )
        if had is not None and protects and labeller.only_from:
            noise = had[kinds.kept & kinds.noise(labeller.config)].tolist()
            if named := set(noise) & set(labeller.only_from):
                raise ValueError(
                    f"{scan.path}: --only-from has {min(named)}, which is noise in LAS and is not "
                    "given to the network. Add --relabel-all to label it."
                )

    def _possible(self, labelled: Labelled, destination: Path) -> Tensor:
        """Every label that the copy may get, whatever the network says."""
        file = labelled.file
        kinds = Kinds.joined(file.tally.kinds)
        seen = file.sees(kinds)
        guesses = (torch.where(seen, i, IGNORED) for i in range(len(self.labeller.names)))
        found = (self._deliver(file.scan, destination, kinds, guess).labels for guess in guesses)
        return torch.cat([labels.unique() for labels in found])

    def _learnt(self, scan: Scan) -> str:
        return canonical(self.labeller.config.data.label_field or usual_label_field(scan.path))

    def _field(self, scan: Scan, destination: Path) -> str:
        """The field of training, except that programs look for the classes of LAS in one place."""
        if self.label_field:
            return self.label_field
        if self.has_format and is_las(destination) and not (scan.has_truth and is_las(scan.path)):
            return _LAS_CLASS
        return self.labeller.config.data.label_field or usual_label_field(destination)
