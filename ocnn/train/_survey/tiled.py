"""One pass over a file of any size and order, after which each tile can be read by itself.

What training measures of a file is kept as a specimen, without the file.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocnn._support import map_ahead, read_ahead, return_free_memory
from ocnn.train._data import (
    IGNORED,
    FileReader,
    Grid,
    Kinds,
    Rows,
    Specimen,
    Tally,
    Tile,
    UnsuitableError,
    as_points,
    to_indices,
)
from ocnn.train._survey.buckets import Buckets

MARGIN, CONTEXT = -1, -2
"""The "row" of a point in another tile's margin, and that of one which is no row of the file."""

_SAMPLED_ROWS = _PATCH_ROWS = 1_000_000
_MOST_TILES = 200_000
_THREADS = 8

Sees = Callable[[Kinds], Tensor]

_MOST_ROWS = 200_000


class _Batch(NamedTuple):
    rows: Rows
    assign: Callable[[], None]
    tiles: list[Tile]
    """Those with rows of their own."""
    bounds: np.ndarray
    sample: np.ndarray


class Tiled:
    """The rows of a file that the network `sees`, in a bucket for each tile and its margin.

    Args:
        context: Further points that the network sees, and does not label.
        on_rows: Is called with the number of rows in each batch, and may raise to stop reading.

    Attributes:
        tiles: Those with points of their own, in the order in which the file first touches them.
        batches: For each batch, its first row and how many of `tiles` hold it and all before it.
        bounds: The (2, 3) least and greatest coordinates of the rows that are seen.
        scales: The file's own.
    """

    def __init__(
        self,
        reader: FileReader,
        grid: Grid,
        sees: Sees,
        context: FileReader | None = None,
        on_rows: Callable[[int], object] = lambda count: None,
    ) -> None:
        self.reader, self.grid, self.sees, self.tally = reader, grid, sees, Tally(reader.path)
        self.tiles: dict[Tile, None] = {}
        self.batches: list[tuple[int, int]] = []
        self.bounds = np.array([[np.inf] * 3, [-np.inf] * 3])
        self._buckets = Buckets()
        for batch in self._spilled(context) if context else ():
            self._add(batch)
        for batch in self._spilled(reader):
            self._add(batch)
            self._buckets.add(("kind", len(self.batches)), batch.rows.kind)
            self.batches.append((self.tally.rows, len(self.tiles)))
            self.tally.add(batch.rows)
            on_rows(len(batch.rows.kind))
        if self.batches[1:]:
            return_free_memory()
        self.tally.check()
        self.scales = reader.own_scales(self._buckets.read("sample", self.dtype))

    @property
    def nbytes(self) -> int:
        return self._buckets.nbytes

    @functools.cached_property
    def seen_rows(self) -> int:
        kinds = Kinds.joined(self.tally.kinds)
        return int(kinds.counts[self.sees(kinds)].sum())

    def count(self, tile: Tile) -> int:
        return self._buckets.count(tile)

    def pieces(self, tile: Tile, most: float = np.inf) -> Iterator[np.ndarray]:
        """The records of a tile and its margin, on the model's scales."""
        return (self.reader.convert(part, self.scales) for part in self._buckets.pieces(tile, most))

    def kind(self, batch: int) -> np.ndarray:
        """Each row's position among the batch's `tally.kinds`."""
        return self._buckets.read(("kind", batch), np.uint8)

    def sample(self) -> np.ndarray:
        """Records from all over the file, in its order. Those of a small one are all there."""
        return self.reader.convert(self._buckets.read("sample", self.dtype), self.scales)

    def specimen(self) -> Specimen:
        sample = as_points(self.sample())
        count, patch = self.seen_rows, sample.points
        if sample.npt < count:
            # Half of the points lie in fuller tiles than this one.
            tiles = sorted(self.tiles, key=self.count)
            ends = np.cumsum([self.count(tile) for tile in tiles])
            patch = as_points(
                next(self.pieces(tiles[ends.searchsorted(ends[-1] / 2)], _PATCH_ROWS))
            ).points
        return Specimen(self.reader.path, sample, patch, count)

    def _spilled(self, reader: FileReader) -> Iterator[_Batch]:
        def numbered() -> Iterator[tuple[int, dict[str, np.ndarray]]]:
            start = 0
            for batch in reader.batches():
                yield start, batch
                start += len(batch["x"])

        def spill(item: tuple[int, dict[str, np.ndarray]]) -> _Batch:
            return self._spill(reader, item[0], reader.rows(item[1]))

        return map_ahead(spill, read_ahead(numbered()), _THREADS)

    def _spill(self, reader: FileReader, start: int, rows: Rows) -> _Batch:
        numbers, classes = np.arange(start, start + len(rows.kind)), np.full(1, IGNORED, np.int32)
        if rows.kinds.labels is not None and reader.has_truth:
            classes = to_indices(rows.kinds.labels, reader.config.data).int().numpy()
        if reader is not self.reader:
            numbers[:] = CONTEXT
        integers: dict[str, np.ndarray] = {
            "row": numbers,
            "class": classes.take(rows.kind, mode="clip"),
        }
        seen, xyz = rows.where(self.sees(rows.kinds)), rows.columns["xyz"]
        if len(seen) < len(numbers):
            xyz = [values.take(seen) for values in xyz]
        split = self.grid.split(xyz[0], xyz[1])
        records = rows.records(seen.take(split.rows), **integers)
        firsts = np.cumsum([0, *split.counts])[:-1]
        records["row"][np.flatnonzero(~split.is_core)] = MARGIN
        self.dtype = records.dtype
        if (share := _SAMPLED_ROWS / max(reader.file.stated_count, 1)) < 1:
            random = np.random.default_rng(start)
            seen = np.sort(random.choice(seen, int(np.ceil(share * len(seen))), replace=False))
        return _Batch(
            rows._replace(columns={}),
            functools.partial(
                self._buckets.assign, self._buckets.store(records), split.tiles, split.counts
            ),
            list(itertools.compress(split.tiles, split.is_core[firsts])),
            np.transpose([(v.min(initial=np.inf), v.max(initial=-np.inf)) for v in xyz]),
            rows.records(seen, **integers),
        )

    def _add(self, batch: _Batch) -> None:
        self.tiles |= dict.fromkeys(batch.tiles)
        if len(self.tiles) > _MOST_TILES:
            raise UnsuitableError(
                f"{self.reader.path} is unlike the training files: its points lie in more than "
                f"{_MOST_TILES:,} tiles that are {self.grid.size:g} wide. Name its units with "
                "--file-unit, or if it is that large, cut it into several files."
            )
        batch.assign()
        self._buckets.add("sample", batch.sample)
        self.bounds = np.array(
            [
                np.minimum(self.bounds[0], batch.bounds[0]),
                np.maximum(self.bounds[1], batch.bounds[1]),
            ]
        )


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
