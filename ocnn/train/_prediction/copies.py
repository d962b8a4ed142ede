"""The labelled copy of a segmented file, and its picture."""

import contextlib
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

import ocnn.io
from ocnn._conventions import is_las, usual_label_field
from ocnn.train._data import IGNORED, Scan, to_labels
from ocnn.train._prediction.labeller import Labeller
from ocnn.train._prediction.outcome import Outcome
from ocnn.train._reports import save_preview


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
        if scan.notice:
            spare = int(to_labels(torch.tensor(IGNORED), data))
            warnings.warn(f"{scan.notice}, and get the label {spare}.", stacklevel=2)
        field = self._field(source, destination, scan)
        if self.labeller.keep and scan.labels is None and field != data.label_field:
            # The labels to keep may be in the field that is about to be replaced.
            with contextlib.suppress(ValueError):
                scan.labels = ocnn.io.read_points(source, labels=field, columns=scan.columns).labels
        result = self.labeller.segment(source, scan)
        labels = to_labels(_every_row(result.predicted, result.seen, IGNORED), data)
        if scan.withheld.any():
            labels[scan.withheld] = _withheld_labels(source, field, scan)
        if scan.labels is not None:
            labels[result.keeps_label] = scan.labels[result.keeps_label, 0]
        ocnn.io.write_labels(
            source,
            destination,
            labels,
            field,
            columns=scan.columns,
            confidence=_every_row(result.confidence, result.seen, torch.nan)
            if self.confidence
            else None,
            drop_nonfinite=True,
        )
        if self.preview and len(result.xyz):
            panels = {} if result.truth is None else {"truth": result.truth}
            panels["prediction"] = result.predicted
            save_preview(preview_path(destination), result.xyz, panels, self.labeller.names)
            result.outcome.has_picture = True
        return result.outcome

    def _field(self, source: Path, destination: Path, scan: Scan) -> str | None:
        """The field of training, except that programs look for the classes of LAS in one place."""
        if self.label_field:
            return self.label_field
        if self.has_format and is_las(destination) and (scan.labels is None or not is_las(source)):
            return usual_label_field(destination)
        return self.labeller.config.data.label_field


def _every_row(values: torch.Tensor, seen: torch.Tensor, filler: float) -> torch.Tensor:
    return values.new_full(seen.shape, filler).masked_scatter_(seen, values)


def _withheld_labels(source: Path, field: str | None, scan: Scan) -> torch.Tensor:
    """What the withheld points have in `field`, or their class if the file lacks that field."""
    try:
        labels = ocnn.io.read_points(source, labels=field or "classification").labels
    except ValueError:
        labels = ocnn.io.read_points(source, labels="classification").labels
    assert labels is not None
    return labels[scan.withheld, 0]
