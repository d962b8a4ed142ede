"""predictions.csv, the result of a classifier."""

import csv
import io
import itertools
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from ocnn._support import is_replaceable, replacing, sparing_others

_HEADER = ["file", "class", "probability"]


class PredictionTable:
    """Collects a row for each file, and writes all of them in one atomic step.

    Each of `classes` gets a column for its probability.
    """

    def __init__(self, folder: Path, sources: Iterable[Path], classes: Iterable[str]) -> None:
        self.path = folder / "predictions.csv"
        if os.path.realpath(self.path) in map(os.path.realpath, sources):
            raise ValueError(
                f"{self.path} is an input, and is never overwritten. Choose another folder."
            )
        self._header = [*_HEADER, *(_as_text(f"probability_{name}") for name in classes)]
        self._rows: list[list[str]] = []

    def add(self, source: Path, name: str, probabilities: Iterable[float]) -> None:
        numbers = (f"{probability:.4f}" for probability in probabilities)
        self._rows.append([_as_text(str(source)), _as_text(name), *numbers])

    def write(self) -> None:
        """Replaces our own table of the same files. Any other is kept under another name."""
        if self.path.is_file():
            if not self._rows:
                return
            if not (is_replaceable(self.path) and self._covers(self.path.read_bytes())):
                self._set_aside()
        text = io.StringIO()
        csv.writer(text).writerows([self._header, *self._rows])
        with sparing_others(overwrite=True), replacing(self.path) as stream:
            stream.write(text.getvalue().encode())

    def _covers(self, old: bytes) -> bool:
        rows = list(csv.reader(io.StringIO(old.decode(), newline="")))
        return {row[0] for row in rows[1:]} <= {row[0] for row in self._rows}

    def _set_aside(self) -> None:
        names = (self.path.with_suffix(f".{number}.csv") for number in itertools.count(1))
        kept = next(path for path in names if not os.path.lexists(path))
        with replacing(kept) as stream:
            stream.write(self.path.read_bytes())
        warnings.warn(f"{self.path} held other results, which are now in {kept}.", stacklevel=2)


def _as_text(cell: str) -> str:
    # A file's name may hold bytes that are not UTF-8.
    cell = cell.encode(errors="backslashreplace").decode()
    # The apostrophe keeps a spreadsheet from running a name as a formula.
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell
