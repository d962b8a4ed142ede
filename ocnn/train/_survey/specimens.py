"""Keeps what training measures of some files, without keeping the files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ocnn.train._data import Specimen, as_points
from ocnn.train._survey.buckets import Buckets
from ocnn.train._survey.tiled import Tiled

_MOST_ROWS = 200_000


class Specimens:
    def __init__(self) -> None:
        self._buckets, self._files = Buckets(64 * 2**20), list[tuple[Path, int]]()

    def add(self, file: Tiled) -> None:
        specimen, sample = file.specimen(), file.sample()
        if len(sample):
            rows = np.random.default_rng(0).permutation(len(sample))[:_MOST_ROWS]
            self._buckets.add(("sample", len(self._files)), sample.take(np.sort(rows)))
            self._buckets.add(("patch", len(self._files)), specimen.patch.numpy().ravel())
            self._files.append((specimen.path, specimen.points))

    def __iter__(self) -> Iterator[Specimen]:
        for number, (path, count) in enumerate(self._files):
            patch = torch.from_numpy(self._buckets.read(("patch", number))).view(-1, 3)
            yield Specimen(path, as_points(self._buckets.read(("sample", number))), patch, count)
