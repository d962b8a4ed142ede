"""Segmenting the files of a job, in the same way for prediction and for evaluation.

A file's labels come tile by tile, and leave in the file's order.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocnn._conventions import is_mesh_format, usual_label_field
from ocnn._support import map_ahead, read_ahead
from ocnn.octree import Points
from ocnn.train._data import (
    IGNORED,
    BadLabelsError,
    FileReader,
    Grid,
    Kinds,
    as_points,
    combinations,
    is_unclassified,
    to_indices,
    unlisted_labels,
)
from ocnn.train._prediction.batch import Outcome, Progress
from ocnn.train._prediction.labeller import Labeller
from ocnn.train._reports import count_pairs
from ocnn.train._survey import Buckets, Factors, Neighbours, Site, Survey, Tiled, Window

# Small files share each tile with many others, so its results are kept for them.
_REMEMBERED_BYTES = 160_000_000


class Groups(NamedTuple):
    """The rows of one batch, in groups that are of one kind and have got the same class."""

    of_row: np.ndarray
    kinds: Kinds
    predicted: Tensor
    """Each group's class index, or IGNORED if the network did not see it."""
    probabilities: np.ndarray
    """For each row, that of its class or those of all. They are NaN if it was not seen."""
    of_sample: np.ndarray
    """The groups of those of `Labelled.sample` that lie in this batch."""


class Labelled:
    """Holds the results until their batch is complete, and scores them.

    Args:
        all_classes: Whether a row has the probability of every class, and not only of its own.

    Attributes:
        is_scored: Whether the file's labels are compared with the network's.
        sample: Records from all over the file, for its pictures.
        outcome: Has the scores once all `batches` have been taken.
    """

    def __init__(self, file: Tiled, is_scored: bool, all_classes: bool) -> None:
        self.file, self.is_scored, self.outcome = file, is_scored, Outcome()
        self._starts = np.array([*(start for start, _ in file.batches), file.tally.rows])
        self._results = Buckets()
        shape = (len(file.reader.config.data.classes),) if all_classes else ()
        self._dtype = np.dtype([("row", "i4"), ("class", "i4"), ("probabilities", "f4", shape)])
        sample = file.sample()
        self.sample = sample[sample["row"] >= 0]
        self._sample_predicted: list[np.ndarray] = []

    def add(self, rows: np.ndarray, classes: np.ndarray, probabilities: np.ndarray) -> None:
        """Takes the results of some rows of the file, which must ascend."""
        counts = np.diff(rows.searchsorted(self._starts))
        results = np.empty(len(rows), self._dtype)
        results["row"] = rows - self._starts[:-1].repeat(counts)
        results["class"], results["probabilities"] = classes, probabilities
        self._results.assign(self._results.store(results), range(len(counts)), counts.tolist())

    def batches(self, tiles_done: Iterator[int]) -> Iterator[Groups]:
        """Yields each batch as soon as `tiles_done` has reached the last tile that it needs."""
        data, classes = self.file.reader.config.data, len(self.file.reader.config.data.classes)
        done, pairs, unlisted = 0, Counter[tuple[int, int]](), Counter[int]()
        for number, (_, needed) in enumerate(self.file.batches):
            while done < needed:
                done = next(tiles_done, needed)
            groups = self._groups(number, classes)
            self._sample_predicted.append(groups.predicted.numpy().take(groups.of_sample))
            is_seen = groups.predicted != IGNORED
            counts, _, labels, _ = groups.kinds.take(is_seen)
            if self.is_scored and labels is not None:
                unlisted.update(unlisted_labels(labels, counts, data))
                pairs.update(
                    count_pairs(groups.predicted[is_seen], to_indices(labels, data), counts)
                )
            yield groups
        self.outcome.pairs = [(*pair, count) for pair, count in sorted(pairs.items())]
        self.outcome.unlisted = sorted(unlisted.items())

    def sampled(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """The coordinates of `sample`, its true classes if any are scored, and the network's."""
        truth = torch.from_numpy(self.sample["class"].astype(np.int64))
        xyz = torch.from_numpy(self.sample["xyz"].copy())
        predicted = torch.from_numpy(np.concatenate(self._sample_predicted))
        return xyz, truth if self.outcome.pairs else None, predicted

    def _groups(self, number: int, classes: int) -> Groups:
        kind, kinds = self.file.kind(number), self.file.tally.kinds[number]
        results = self._results.read(number, self._dtype)
        rows = results["row"].astype(np.intp)
        predicted = np.zeros(len(kind), np.int32)
        probabilities = np.full((len(kind), *self._dtype["probabilities"].shape), np.nan, "f4")
        predicted[rows], probabilities[rows] = results["class"] - IGNORED, results["probabilities"]
        columns = [(kind, len(kinds.counts)), (predicted, classes + 1)]
        (which, shifted), of_row, counts = combinations(columns)
        grouped = kinds.take(which)._replace(counts=counts)
        if not torch.equal(shifted > 0, self.file.sees(grouped)):
            raise RuntimeError("some points were left without a label, which is a fault in ocnn.")
        first, last = self.sample["row"].searchsorted(self._starts[number : number + 2])
        of_sample = of_row[self.sample["row"][first:last] - self._starts[number]]
        return Groups(of_row, grouped, shifted + IGNORED, probabilities, of_sample)


class Segmenter:
    """Labels `sources`, among all the files that `neighbours` knows.

    Args:
        adapt: May choose other fields of a file than those of training, before it is read.
    """

    def __init__(
        self,
        labeller: Labeller,
        sources: Sequence[Path],
        neighbours: Neighbours,
        progress: Progress,
        adapt: Callable[[FileReader], None],
    ) -> None:
        self._labeller, self._progress, self._adapt = labeller, progress, adapt
        self._survey = Survey(sources, neighbours, self._read)
        self._remembered: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
        self.bad_labels: dict[Path, BadLabelsError] = {}
        """For each file whose labels had to be passed over, the reason."""

    def begin(self, source: Path) -> tuple[Labelled, Iterator[int]]:
        """Reads a file and its neighbours. Returns its results, and the steps that fill them in."""
        try:
            site = self._survey.site(source)
        finally:
            self.skip(source)
        reader, keep, config = site.own.reader, self._labeller.keep, self._labeller.config
        if keep and reader.label_field is None:
            field = config.data.label_field or usual_label_field(source)
            warnings.warn(f"{source} has no labels in {field!r}, so none are kept.", stacklevel=2)
        labels = site.own.tally.kept.labels
        if is_scored := reader.has_truth and labels is not None:
            others = labels[~torch.isin(labels, labels.new_tensor(keep))]
            is_scored = not (len(others) and is_unclassified(source, others, config))
        labelled = Labelled(site.own, is_scored, self._labeller.probabilities)
        return labelled, self._steps(site, labelled)

    def skip(self, source: Path) -> None:
        """Says that `begin` will not be called for this file."""
        self._survey.release(source)

    def _read(self, path: Path, factors: Factors | None) -> Tiled:
        labeller, config = self._labeller, self._labeller.config
        reader = FileReader(path, config, "any", labeller.task.scales, sample=False)
        reader.factors = factors or reader.factors
        self._adapt(reader)
        self._progress.expect(path, reader.file.stated_count)
        surface = None
        if config.data.mesh_samples and is_mesh_format(path):
            # The network has learnt surfaces, so the vertices are labelled among points on them.
            surface = FileReader(path, config, "none", labeller.task.scales)
            surface.factors = reader.factors
        context = surface if surface and surface.is_sampled else None
        on_rows = functools.partial(self._progress.read, path)
        while True:
            try:
                file = Tiled(reader, Grid.of(config), self._sees, context, on_rows)
                break
            except BadLabelsError as error:
                if error.field == reader.code_field:
                    reader.code_field = None
                if error.field == reader.label_field:
                    if reader.has_truth:
                        self.bad_labels[path] = error.with_traceback(None)
                    reader.label_field, reader.has_truth = None, False
        if file.tiles:
            _, sample, patch, _ = file.specimen()
            labeller.check_likeness(path, sample, file.scales, patch)
        return file

    def _sees(self, kinds: Kinds) -> Tensor:
        labeller, seen = self._labeller, kinds.kept
        if not labeller.relabel_all:
            seen = seen & ~kinds.noise(labeller.config)
        return seen & ~labeller.keeps_label(kinds)

    def _steps(self, site: Site, labelled: Labelled) -> Iterator[int]:
        """Yields the number of the file's tiles that are done. Other threads move the data."""

        def prepared(window: Window) -> tuple[Window, Points]:
            return window, as_points(window.records, pinned=self._labeller.task.on_gpu)

        def stored(item: tuple[Window, tuple[np.ndarray, np.ndarray]]) -> int:
            window, results = item
            own = np.flatnonzero(window.own)
            labelled.add(window.records["row"].take(own), *(part.take(own, 0) for part in results))
            self._progress.label(site.own.reader.path, len(own))
            return window.tiles_done

        windows = map_ahead(prepared, read_ahead(site.windows()), 2)
        results = ((window, self._label(window, cloud)) for window, cloud in windows)
        return map_ahead(stored, results, 1)

    def _label(self, window: Window, cloud: Points) -> tuple[np.ndarray, np.ndarray]:
        """Each point's class, and the probability of that class or of all."""
        if window.shared_as in self._remembered:
            return self._remembered[window.shared_as]
        labeller = self._labeller
        if labeller.probabilities:
            probabilities = labeller.task.probabilities(cloud, labeller.votes)
            classes = probabilities.argmax(1)
        else:
            classes, probabilities = labeller.task.predict_with_confidence(cloud, labeller.votes)
        if window.shared_as is None:
            return classes.numpy(), probabilities.numpy()
        found = self._remembered[window.shared_as] = classes.int().numpy(), probabilities.numpy()
        while sum(a.nbytes + b.nbytes for a, b in self._remembered.values()) > _REMEMBERED_BYTES:
            del self._remembered[next(iter(self._remembered))]
        return found
