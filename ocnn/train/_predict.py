"""From a checkpoint and point files to labelled files."""

import csv
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from tqdm.auto import tqdm

import ocnn.io
from ocnn._text import printable
from ocnn.io._formats import labelled_path
from ocnn.octree import Points
from ocnn.train._builtin import load_task
from ocnn.train._classification import Classification
from ocnn.train._files import finite_part, point_files, read_cloud
from ocnn.train._labels import IGNORED, to_indices, to_labels
from ocnn.train._preview import save_preview
from ocnn.train._segmentation import Segmentation

_TABLE_NAME = "predictions.csv"


@dataclass
class Report:
    """What `predict` did."""

    written: dict[Path, Path] = field(default_factory=dict)
    """For each input that succeeded, the file that holds its result."""
    failed: dict[Path, str] = field(default_factory=dict)
    """For each other input, the reason."""
    scores: dict[str, float] = field(default_factory=dict)
    """Over all points that had a label of one of the classes; empty if none had."""


def predict(
    checkpoint: str | os.PathLike[str],
    files: Iterable[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    votes: int = 1,
    device: str | torch.device = "auto",
    max_points: int | None = None,
    label_field: str | None = None,
    preview: bool = True,
) -> Report:
    """Labels each file, or each point file in a folder, and writes the results to `output`.

    Segmentation writes a labelled copy and a picture of each; classification writes one table.
    A file that fails is entered in the report, and does not stop the others.

    Args:
        votes: How many differently augmented views are averaged.
        max_points: Replaces the config's `tiles.max_points`, which bounds the GPU's memory.
        label_field: The field of the copies that takes the labels; by default that of training.
    """
    for name, value in (("votes", votes), ("max_points", max_points)):
        if value is not None and value < 1:
            raise ValueError(f"{name} must be 1 or more, not {value}.")
    report, folder = Report(), Path(output)
    places = [files] if isinstance(files, str | os.PathLike) else files
    destinations = _destinations([Path(place) for place in places], folder, report)
    task = load_task(checkpoint, device)
    task.config.tiles.max_points = max_points or task.config.tiles.max_points
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(task, Classification):
        job = partial(_classify, task, votes, _start_table(folder / _TABLE_NAME, destinations))
    else:
        job = partial(_segment, task, votes, label_field, preview, _Guard(destinations))
    # Segmentation shows a bar for each file instead.
    quiet = not isinstance(task, Classification)
    for source, destination in tqdm(destinations.items(), unit=" files", disable=quiet):
        try:
            report.written[source] = job(source, destination)
        except Exception as error:
            report.failed[source] = _reason(source, error)
    report.scores = task.scores()
    return report


def _reason(source: Path, error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return f"{source}: out of GPU memory. Lower --max-points, or use --device cpu."
    if str(source) in str(error):
        return str(error)
    return f"{source}: {type(error).__name__}: {error}"


def _destinations(places: list[Path], output: Path, report: Report) -> dict[Path, Path]:
    """Each input, with the path of its copy. A folder's files keep their place within it."""
    destinations = {}
    for place in places:
        if not place.is_dir():
            destinations[place] = output / place.name
            continue
        sources = point_files(place)
        if output.resolve() != place.resolve() and output.resolve().is_relative_to(place.resolve()):
            # These are the results of an earlier call.
            sources = [s for s in sources if not s.resolve().is_relative_to(output.resolve())]
        if not sources:
            report.failed[place] = f"{place} holds no point files."
        destinations |= {source: output / source.relative_to(place) for source in sources}
    return destinations


class _Guard:
    """Keeps a copy from replacing an input, or the copy of another input."""

    def __init__(self, sources: Iterable[Path]) -> None:
        # Whole folders, because some formats keep their labels in a second file.
        self._folders = {f for s in sources for f in (s.parent.resolve(), s.resolve().parent)}
        self._owners: dict[Path, Path] = {}

    def check(self, source: Path, destination: Path) -> None:
        if destination.parent.resolve() in self._folders:
            raise ValueError(
                f"{source}: {destination.parent} holds input files, which are never overwritten. "
                "Choose another output folder."
            )
        if (owner := self._owners.setdefault(labelled_path(destination), source)) != source:
            raise ValueError(
                f"{source}: its copy would replace that of {owner}. Name a folder that holds "
                "both, or give it another output folder."
            )


def _segment(
    task: Segmentation,
    votes: int,
    label_field: str | None,
    preview: bool,
    guard: _Guard,
    source: Path,
    destination: Path,
) -> Path:
    guard.check(source, destination)
    data = task.config.data
    cloud, finite = finite_part(_read_with_any_labels(source, task), source)
    name = printable(source.name)
    with tqdm(total=cloud.npt, desc=name, unit=" points", unit_scale=True) as bar:
        predicted = task.predict(cloud, votes, bar.update)
    every_row = torch.full((len(finite),), IGNORED).masked_scatter_(finite, predicted)
    written = ocnn.io.write_labels(
        source,
        destination,
        to_labels(every_row, data),
        label_field or data.label_field,
        columns=data.columns or None,
    )
    panels = {"prediction": predicted}
    if cloud.labels is not None and ((truth := to_indices(cloud.labels, data)) != IGNORED).any():
        task.confusion.add(predicted, truth)
        panels = {"truth": truth, **panels}
    if preview:
        save_preview(Path(f"{destination}.png"), cloud.points, panels, list(data.classes))
    return written


def _read_with_any_labels(source: Path, task: Segmentation) -> Points:
    try:
        return read_cloud(source, task.config, labelled=True)
    except ValueError:
        # If the fault is not in the labels, this raises it again.
        return read_cloud(source, task.config)


def _start_table(table: Path, sources: Iterable[Path]) -> Path:
    if table.resolve() in {source.resolve() for source in sources}:
        raise ValueError(f"{table} is an input, and is never overwritten. Choose another folder.")
    table.unlink(missing_ok=True)
    _append_row(table, "file", "class", "probability")
    return table


def _classify(task: Classification, votes: int, table: Path, source: Path, _: Path) -> Path:
    cloud = finite_part(read_cloud(source, task.config), source)[0]
    probability, index = task.predict(cloud, votes).max(0)
    names = list(task.config.data.classes)
    _append_row(table, str(source), names[index], f"{probability:.4f}")
    # As in training, an object's class is the name of its folder, or of the one above.
    if truth := [names.index(f.name) for f in source.absolute().parents[:2] if f.name in names]:
        task.confusion.add(index[None], torch.tensor(truth[:1]))
    return table


def _append_row(table: Path, *cells: str) -> None:
    with table.open("a", newline="", encoding="utf-8", errors="backslashreplace") as file:
        # The apostrophe keeps a spreadsheet from running a name as a formula.
        csv.writer(file).writerow(f"'{c}" if c.startswith(tuple("=+-@\t\r")) else c for c in cells)
