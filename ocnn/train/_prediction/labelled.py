"""The network's labels for one file: they come tile by tile, and leave in the file's order."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocnn.train._data import IGNORED, Kinds, combinations, to_indices, unlisted_labels
from ocnn.train._prediction.outcome import Outcome
from ocnn.train._reports import count_pairs
from ocnn.train._survey import Buckets, Tiled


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
        shape = (len(file.scan.config.data.classes),) if all_classes else ()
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
        data, classes = self.file.scan.config.data, len(self.file.scan.config.data.classes)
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
