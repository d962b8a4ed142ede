"""What `predict` makes of its inputs: a copy of each, or one table.

Both kinds of job have the same members. `refused` gives the inputs that cannot succeed, with the
reason, and `record_name` is the name of an input's record in the journal.
"""

import contextlib
from functools import partial
from pathlib import Path

import torch

import ocnn.io
from ocnn._conventions import label_places, labelled_path
from ocnn._support import check_replaceable, is_replaceable, source_of, sparing_others
from ocnn.train._data import column_choices
from ocnn.train._prediction.copies import Copier, preview_path
from ocnn.train._prediction.journal import Record
from ocnn.train._prediction.labeller import Labeller
from ocnn.train._prediction.outcome import Outcome
from ocnn.train._prediction.places import copy_name, refused_copies
from ocnn.train._prediction.table import PredictionTable

# A conversion may round coordinates, by less than this share of the cloud's extent.
_ROUNDING = 1e-4


class Segmenting:
    """A job that writes a copy of each input."""

    def __init__(
        self,
        copier: Copier,
        folder: Path,
        names: dict[Path, Path],
        suffix: str | None,
        overwrite: bool,
    ) -> None:
        self._copier, self._folder, self._overwrite = copier, folder, overwrite
        self._destinations = {s: folder / copy_name(name, suffix) for s, name in names.items()}
        self.refused = refused_copies(self._destinations)
        # Writing would refuse these too, but only after the network has run on each.
        for source, destination in self._destinations.items():
            if copier.confidence and destination.suffix.lower() == ".bin":
                self.refused[source] = (
                    f"{source}: a .bin scan has no place for a confidence. Choose another format, "
                    "as with --format ply."
                )

    def check(self, source: Path, content: str) -> None:
        """Refuses an input before time is spent on it, or any of its files is written."""
        if not self._overwrite:
            picture = [preview_path(self._destinations[source])] * self._copier.preview
            for path in (*self._files_of_result(source), *picture):
                check_replaceable(path, source_of(source, content))

    def run(self, source: Path, content: str) -> Outcome:
        with sparing_others(self._overwrite, source_of(source, content)):
            return self._copier.write(source, self._destinations[source])

    def result(self, source: Path) -> Path:
        return labelled_path(self._destinations[source])

    def record_name(self, source: Path) -> Path:
        return self.result(source).relative_to(self._folder)

    def is_complete(self, source: Path, record: Record) -> bool:
        """A result that was corrected by hand counts, as long as it has the input's points."""
        has_picture = (
            record.outcome.has_picture and preview_path(self._destinations[source]).exists()
        )
        if not self.result(source).exists() or (self._copier.preview and not has_picture):
            return False
        is_as_written = all(
            is_replaceable(path) and path.stat().st_size for path in self._files_of_result(source)
        )
        return (record.knows_content and is_as_written) or self._has_the_points_of(source)

    def finish(self, outcomes: dict[Path, Outcome]) -> None:
        """Does nothing, as each copy was written when it was ready."""

    def _files_of_result(self, source: Path) -> list[Path]:
        result = self.result(source)
        if result.is_dir() and source.is_dir():
            return [p for p in result.iterdir() if p.is_file() and not p.name.startswith(".")]
        return [result, *(p for p in label_places(result)[:1] if p.exists())]

    def _has_the_points_of(self, source: Path) -> bool:
        try:
            old, new = map(self._coordinates, (source, self.result(source)))
        except (ValueError, OSError):
            return False
        if old.shape != new.shape or not len(old):
            return False
        return bool((old - new).abs().max() <= _ROUNDING * (old.amax(0) - old.amin(0)).max())

    def _coordinates(self, path: Path) -> torch.Tensor:
        *first, last = column_choices(path, self._copier.labeller.config.data)
        read = partial(ocnn.io.read_points, path, normals=False, drop_nonfinite=True)
        for columns in first:
            with contextlib.suppress(ValueError):
                return read(columns=columns).points.double()
        return read(columns=last).points.double()


class Classifying:
    """A job that writes one table for all inputs."""

    def __init__(self, labeller: Labeller, folder: Path, names: dict[Path, Path]) -> None:
        self._labeller, self._table = labeller, PredictionTable(folder, names)
        self.refused: dict[Path, str] = {}

    def check(self, source: Path, content: str) -> None:
        """Refuses nothing, since a table that is in the way is kept under another name."""

    def run(self, source: Path, content: str) -> Outcome:
        return self._labeller.classify(source)

    def result(self, source: Path) -> Path:
        return self._table.path

    def record_name(self, source: Path) -> Path:
        return source

    def is_complete(self, source: Path, record: Record) -> bool:
        return True

    def finish(self, outcomes: dict[Path, Outcome]) -> None:
        for source, outcome in outcomes.items():
            if outcome.choice:
                index, probability = outcome.choice
                self._table.add(source, self._labeller.names[index], probability)
        self._table.write()


Job = Segmenting | Classifying
