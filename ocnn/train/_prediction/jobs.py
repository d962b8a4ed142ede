"""What `predict` makes of its inputs: a copy of each, or one table.

Both kinds of job have the same members. `refused` gives the inputs that cannot succeed, with the
reason, and `record_name` is the name of an input's record in the journal.
"""

from pathlib import Path

from ocnn._conventions import labelled_path
from ocnn.train._prediction.copies import Copier, preview_path
from ocnn.train._prediction.labeller import Labeller
from ocnn.train._prediction.outcome import Outcome
from ocnn.train._prediction.places import copy_name, refused_copies
from ocnn.train._prediction.table import PredictionTable


class Segmenting:
    """A job that writes a copy of each input."""

    def __init__(
        self, copier: Copier, folder: Path, names: dict[Path, Path], suffix: str | None
    ) -> None:
        self._copier, self._folder = copier, folder
        self._destinations = {s: folder / copy_name(name, suffix) for s, name in names.items()}
        self.refused = refused_copies(self._destinations)
        # Writing would refuse these too, but only after the network has run on each.
        for source, destination in self._destinations.items():
            if copier.confidence and destination.suffix.lower() == ".bin":
                self.refused[source] = (
                    f"{source}: a .bin scan has no place for a confidence. Choose another format, "
                    "as with --format ply."
                )

    def run(self, source: Path) -> Outcome:
        return self._copier.write(source, self._destinations[source])

    def result(self, source: Path) -> Path:
        return labelled_path(self._destinations[source])

    def record_name(self, source: Path) -> Path:
        return self.result(source).relative_to(self._folder)

    def has_result(self, source: Path) -> bool:
        return self.result(source).exists()

    def is_complete(self, source: Path, outcome: Outcome) -> bool:
        has_picture = outcome.has_picture and preview_path(self._destinations[source]).exists()
        return self.has_result(source) and (has_picture or not self._copier.preview)

    def finish(self, outcomes: dict[Path, Outcome]) -> None:
        """Does nothing, as each copy was written when it was ready."""


class Classifying:
    """A job that writes one table for all inputs."""

    def __init__(self, labeller: Labeller, folder: Path, names: dict[Path, Path]) -> None:
        self._labeller, self._table = labeller, PredictionTable(folder, names)
        self.refused: dict[Path, str] = {}

    def run(self, source: Path) -> Outcome:
        return self._labeller.classify(source)

    def result(self, source: Path) -> Path:
        return self._table.path

    def record_name(self, source: Path) -> Path:
        return source

    def has_result(self, source: Path) -> bool:
        return False

    def is_complete(self, source: Path, outcome: Outcome) -> bool:
        return True

    def finish(self, outcomes: dict[Path, Outcome]) -> None:
        for source, outcome in outcomes.items():
            if outcome.choice:
                index, probability = outcome.choice
                self._table.add(source, self._labeller.names[index], probability)
        self._table.write()


Job = Segmenting | Classifying
