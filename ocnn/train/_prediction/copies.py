"""The labelled copy of a segmented file, and its picture."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import ocnn.io
from ocnn._conventions import canonical, is_las, usual_label_field
from ocnn.train._data import IGNORED, Scan
from ocnn.train._prediction.keeping import deliver
from ocnn.train._prediction.labeller import Labeller
from ocnn.train._prediction.outcome import Outcome
from ocnn.train._reports import save_preview

_LAS_CLASS = "classification"


def preview_path(destination: Path) -> Path:
    return Path(f"{destination}.png")


@dataclass(frozen=True)
class Copier:
    """Writes the copies of one job, with the options of `predict`."""

    labeller: Labeller
    label_field: str | None
    confidence: bool
    preview: bool
    has_format: bool
    """Whether a format was asked for."""

    def write(self, source: Path, destination: Path) -> Outcome:
        data, scan = self.labeller.config.data, self.labeller.read(source, "any")
        field = self._field(source, destination, scan)
        learnt = canonical(data.label_field or usual_label_field(source))
        is_las_class = is_las(destination) and canonical(field) == _LAS_CLASS
        if is_las_class and not is_las(source):
            scan.codes = _labels_in(source, _LAS_CLASS, scan)
        has_codes = scan.codes is not None and (is_las_class or learnt == _LAS_CLASS)
        is_complete = scan.kept.all() and scan.codes is None and not self.labeller.keep
        if scan.labels is None and canonical(field) != learnt and not is_complete:
            # The labels to keep may be in the field that is about to be replaced.
            scan.labels = _labels_in(source, field, scan)

        result = self.labeller.segment(source, scan)
        had = scan.codes if has_codes else scan.labels
        if had is not None and scan.labels is not None:
            had = scan.labels.where(result.keeps_label, had)
        delivery = deliver(
            _every_row(result.predicted, result.seen, IGNORED),
            had,
            data,
            protects=has_codes and not self.labeller.relabel_all,
            is_las_class=is_las_class,
        )
        confidence = None
        if self.confidence:
            confidence = _every_row(result.confidence, result.seen, torch.nan)
            confidence[delivery.kept] = torch.nan
        ocnn.io.write_labels(
            source,
            destination,
            delivery.labels,
            field,
            columns=scan.columns,
            confidence=confidence,
            drop_nonfinite=True,
        )
        labels, counts = delivery.labels[delivery.kept].unique(return_counts=True)
        result.outcome.kept = list(zip(labels.tolist(), counts.tolist(), strict=True))
        result.outcome.unlabelled = int(delivery.unlabelled.sum())
        if self.preview and len(result.xyz):
            panels = {} if result.truth is None else {"truth": result.truth}
            panels["prediction"] = result.predicted.masked_fill(delivery.kept[result.seen], IGNORED)
            save_preview(preview_path(destination), result.xyz, panels, self.labeller.names)
            result.outcome.has_picture = True
        return result.outcome

    def _field(self, source: Path, destination: Path, scan: Scan) -> str:
        """The field of training, except that programs look for the classes of LAS in one place."""
        if self.label_field:
            return self.label_field
        if self.has_format and is_las(destination) and (scan.labels is None or not is_las(source)):
            return _LAS_CLASS
        return self.labeller.config.data.label_field or usual_label_field(destination)


def _every_row(values: Tensor, seen: Tensor, filler: float) -> Tensor:
    return values.new_full(seen.shape, filler).masked_scatter_(seen, values)


def _labels_in(source: Path, field: str, scan: Scan) -> Tensor | None:
    """The (N,) labels in that field, if the file has it and they are whole numbers."""
    with contextlib.suppress(ValueError):
        labels = ocnn.io.read_points(source, labels=field, columns=scan.columns).labels
        return None if labels is None else labels[:, 0]
    return None
