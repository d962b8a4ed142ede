"""One pass over a file of any size and order, after which each tile can be read by itself."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ocnn._support import map_ahead, read_ahead
from ocnn.train._data import (
    IGNORED,
    Grid,
    Kinds,
    Rows,
    Scan,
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
_THREADS = 4

Sees = Callable[[Kinds], Tensor]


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
        scan: Scan,
        grid: Grid,
        sees: Sees,
        context: Scan | None = None,
        on_rows: Callable[[int], object] = lambda count: None,
    ) -> None:
        self.scan, self.grid, self.sees, self.tally = scan, grid, sees, Tally(scan.path)
        self.tiles: dict[Tile, None] = {}
        self.batches: list[tuple[int, int]] = []
        self.bounds = np.array([[np.inf] * 3, [-np.inf] * 3])
        self._buckets = Buckets()
        for batch in self._spilled(context) if context else ():
            self._add(batch)
        for batch in self._spilled(scan):
            self._add(batch)
            self._buckets.add(("kind", len(self.batches)), batch.rows.kind)
            self.batches.append((self.tally.rows, len(self.tiles)))
            self.tally.add(batch.rows)
            on_rows(len(batch.rows.kind))
        self.tally.check()
        self.scales = scan.own_scales(self._buckets.read("sample", self.dtype))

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
        return (self.scan.convert(part, self.scales) for part in self._buckets.pieces(tile, most))

    def kind(self, batch: int) -> np.ndarray:
        """Each row's position among the batch's `tally.kinds`."""
        return self._buckets.read(("kind", batch), np.uint8)

    def sample(self) -> np.ndarray:
        """Records from all over the file, in its order. Those of a small one are all there."""
        return self.scan.convert(self._buckets.read("sample", self.dtype), self.scales)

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
        return Specimen(self.scan.path, sample, patch, count)

    def _spilled(self, scan: Scan) -> Iterator[_Batch]:
        def numbered() -> Iterator[tuple[int, dict[str, np.ndarray]]]:
            start = 0
            for batch in scan.batches():
                yield start, batch
                start += len(batch["x"])

        def spill(item: tuple[int, dict[str, np.ndarray]]) -> _Batch:
            return self._spill(scan, item[0], scan.rows(item[1]))

        return map_ahead(spill, read_ahead(numbered()), _THREADS)

    def _spill(self, scan: Scan, start: int, rows: Rows) -> _Batch:
        records, labels = rows.records, rows.kinds.labels
        self.dtype = records.dtype
        records["row"] = np.arange(start, start + len(records)) if scan is self.scan else CONTEXT
        records["class"] = IGNORED
        if labels is not None and scan.has_truth:
            records["class"] = to_indices(labels, scan.config.data).numpy().take(rows.kind)
        if not (is_seen := self.sees(rows.kinds).numpy()).all():
            records = records.take(np.flatnonzero(is_seen.take(rows.kind)))
        split = self.grid.split(records["xyz"])
        ordered = records.take(split.rows)
        ordered["row"][~split.is_core] = MARGIN
        firsts = np.cumsum([0, *split.counts])[:-1]
        has_core = np.logical_or.reduceat(split.is_core, firsts) if split.tiles else split.is_core
        segment, sample = self._buckets.store(ordered), records
        if (share := _SAMPLED_ROWS / max(scan.file.stated_count, 1)) < 1:
            random = np.random.default_rng(start)
            chosen = random.choice(len(records), int(np.ceil(share * len(records))), replace=False)
            sample = records.take(np.sort(chosen))
        ends = [(x.min(initial=np.inf), x.max(initial=-np.inf)) for x in records["xyz"].T]
        return _Batch(
            rows._replace(records=records[:0].copy()),
            functools.partial(self._buckets.assign, segment, split.tiles, split.counts),
            list(itertools.compress(split.tiles, has_core)),
            np.transpose(ends),
            sample,
        )

    def _add(self, batch: _Batch) -> None:
        self.tiles |= dict.fromkeys(batch.tiles)
        if len(self.tiles) > _MOST_TILES:
            raise UnsuitableError(
                f"{self.scan.path} is unlike the training files: its points lie in more than "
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
