"""The inputs of a job, and what `predict` makes of them: a copy of each, or one table.

Both kinds of job have the same members. `refused` gives the inputs that cannot succeed, with the
reason, and `record_name` is the name of an input's record in the journal. `starter` gives the
function that begins the work on each of this process's inputs.
"""

import csv
import io
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ocnn.io
from ocnn._conventions import WRITABLE_SUFFIXES, XYZ, label_places, labelled_path, without_copc
from ocnn._support import check_replaceable, is_replaceable, replacing, source_of, sparing_others
from ocnn.io import SUFFIXES
from ocnn.train._data import columns_for, e57_among_others, point_files
from ocnn.train._prediction.batch import Outcome, Progress, Work, reason
from ocnn.train._prediction.copies import Copier, preview_path
from ocnn.train._prediction.journal import Record
from ocnn.train._prediction.labeller import Labeller
from ocnn.train._prediction.scenes import Segmenter
from ocnn.train._survey import Neighbours

Places = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]

# A conversion may round coordinates, by less than this share of the cloud's extent.
_ROUNDING = 1e-4

Starter = Callable[[Path, Callable[[], str]], Work]
"""Reads an input, given a function for the digest of its content."""

_HEADER = ["file", "class", "probability"]


def as_paths(places: Places) -> list[Path]:
    return [Path(p) for p in ([places] if isinstance(places, str | os.PathLike) else places)]


class Sources(NamedTuple):
    """What the files and folders of a job stand for."""

    names: dict[Path, Path]
    """Each input, with its name within the folder that was given."""
    failed: dict[Path, str]
    """Why some folders gave none."""
    optional: set[Path]
    """The inputs that were not named, and lie as E57 among files of other formats."""


def find_sources(places: list[Path], output: Path | None) -> Sources:
    names, failed, optional = {}, {}, set()
    for place in places:
        if not place.is_dir():
            names[place] = Path(place.name)
            continue
        # What lies in the output folder is the result of an earlier call.
        try:
            sources = point_files(place, skip=output)
        except OSError as error:
            failed[place] = reason(place, error)
            continue
        if not sources:
            failed[place] = f"{place} holds no point files."
        optional |= e57_among_others(sources)
        for source in sources:
            # A folder of arrays that is itself named keeps its name, as a file does.
            is_itself = source == place
            names[source] = Path(place.resolve().name) if is_itself else source.relative_to(place)
    optional -= set(places)
    # Of two inputs whose copies would have one name, the first gets it.
    return Sources(dict(sorted(names.items(), key=lambda x: x[0] in optional)), failed, optional)


def writable_suffix(name: str) -> str:
    """The suffix of the format that a user calls `name`, such as "laz" or ".PLY"."""
    choices = [suffix[1:] for suffix in WRITABLE_SUFFIXES]
    if (plain := name.lower().removeprefix(".")) not in choices:
        raise ValueError(f"format cannot be {name!r}. Choose from: {', '.join(choices)}.")
    return f".{plain}"


def copy_name(name: Path, suffix: str | None) -> Path:
    """The name of an input's copy, which is in another format if a `suffix` is given."""
    if suffix is None or suffix == name.suffix.lower():
        return name
    if name.suffix.lower() in SUFFIXES:
        return without_copc(name).with_suffix(suffix)
    return name.with_name(name.name + suffix)


def refused_copies(destinations: dict[Path, Path]) -> dict[Path, str]:
    """The inputs whose copy could replace an input or the copy of another, with the reason."""
    # Whole folders are protected, because some formats keep their labels in a second file.
    folders = {_real(f) for s in destinations for f in (s, s.parent, _real(s).parent)}
    owners: dict[Path, Path] = {}
    refused = {}
    for source, destination in destinations.items():
        if _real(destination.parent) in folders:
            refused[source] = (
                f"{source}: {destination.parent} holds input files, which are never overwritten. "
                "Choose another output folder."
            )
        elif (owner := owners.setdefault(labelled_path(destination), source)) != source:
            remedy = (
                "Name a folder that holds both" if owner.parent != source.parent else "Rename it"
            )
            refused[source] = (
                f"{source}: its copy would replace that of {owner}. {remedy}, or give it another "
                "output folder."
            )
    return refused


def _real(path: Path) -> Path:
    # Unlike Path.resolve, this leaves a link to itself to fail when it is read.
    return Path(os.path.realpath(path))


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
        self.labeller = copier.labeller
        self._destinations = {s: folder / copy_name(name, suffix) for s, name in names.items()}
        self.refused = refused_copies(self._destinations)
        # Writing would refuse these too, but only after the network has run on each.
        floats = "a confidence" if copier.confidence else "probabilities"
        for source, destination in self._destinations.items():
            if copier.float_fields and destination.suffix.lower() == ".bin":
                self.refused[source] = (
                    f"{source}: a .bin scan has no place for {floats}. Choose another format, "
                    "as with --format ply."
                )

    def starter(self, own: list[Path], neighbours: Neighbours, progress: Progress) -> Starter:
        segmenter = Segmenter(
            self.labeller,
            own,
            neighbours,
            progress,
            lambda reader: self._copier.adapt(reader, self._destinations[reader.path]),
        )
        return partial(self._read, segmenter)

    def _read(self, segmenter: Segmenter, source: Path, content: Callable[[], str]) -> Work:
        try:
            destination = self._destinations[source]
            # An input is refused before time is spent on it, or any of its files is written.
            picture = [preview_path(destination)] * self._copier.preview
            for path in () if self._overwrite else (*self._files_of_result(source), *picture):
                if os.path.lexists(path):
                    check_replaceable(path, source_of(source, content()))
        except Exception:
            segmenter.skip(source)
            raise
        labelled, steps = segmenter.begin(source)
        if error := segmenter.bad_labels.get(source):
            warnings.warn(f"{error} Its labels are not scored.", stacklevel=2)

        def finish(tiles_done: Iterator[int]) -> Outcome:
            with sparing_others(self._overwrite, source_of(source, content())):
                return self._copier.write(labelled, tiles_done, destination)

        return Work(steps, finish)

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
        old, new = map(self._coordinates, (source, self.result(source)))
        error, ends, held = 0.0, [], np.empty((0, 3))
        try:
            for points in filter(len, old):
                while len(held) < len(points) and (more := next(new, None)) is not None:
                    held = np.concatenate([held, more])
                if len(held) < len(points):
                    return False
                error, held = (
                    max(error, abs(points - held[: len(points)]).max()),
                    held[len(points) :],
                )
                ends += [points.min(0), points.max(0)]
            if not ends or len(held) or any(map(len, new)):
                return False
        except (ValueError, OSError):
            return False
        return bool(error <= _ROUNDING * np.ptp(ends, axis=0).max())

    def _coordinates(self, path: Path) -> Iterator[np.ndarray]:
        columns = columns_for(path, self.labeller.config.data)
        file = ocnn.io.open_points(path, columns=columns)
        for batch in file.batches(XYZ):
            xyz = np.stack(list(batch.values()), 1, dtype=np.float64)
            yield xyz[np.isfinite(xyz).all(1) & ~file.no_returns(batch)]


class Classifying:
    """A job that writes one table for all inputs."""

    def __init__(self, labeller: Labeller, folder: Path, names: dict[Path, Path]) -> None:
        classes = labeller.names if labeller.probabilities else []
        self.labeller, self._table = labeller, PredictionTable(folder, names, classes)
        self.refused: dict[Path, str] = {}

    def starter(self, own: list[Path], neighbours: Neighbours, progress: Progress) -> Starter:
        """It refuses no input, since a table that is in the way is kept under another name."""
        return lambda source, content: self.labeller.classify(source, progress)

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
                self._table.add(
                    source, self.labeller.names[index], [probability, *outcome.probabilities]
                )
        self._table.write()


Job = Segmenting | Classifying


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
