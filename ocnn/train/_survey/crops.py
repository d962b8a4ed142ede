"""Training crops around labelled points, each read in a time that does not depend on its file."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from ocnn._support import read_ahead
from ocnn.octree import Points
from ocnn.train._config import Config
from ocnn.train._data import (
    IGNORED,
    Area,
    Census,
    FileReader,
    Grid,
    Scales,
    Specimen,
    as_points,
    check_labels_are_not_input,
    crop_box,
    in_column,
    sample_indices,
    thinned_column,
    training_sample,
    warn_of_lacking_rows,
)
from ocnn.train._survey.buckets import Buckets, concatenated
from ocnn.train._survey.tiled import Specimens, Tiled

# A file is first sorted into squares of this many crops a side. Sorted into crops at once, a
# shuffled file would leave a few rows of every batch in each.
_CROPS_IN_A_SQUARE = 8
_PIECE_ROWS = 2_000_000
# A few stray points of a class would otherwise be learnt by heart.
_GREATEST_BOOST = 500
_MEASURED_CROPS = 64

Cell = tuple[int, float, float]
"""The number of a file, and a column and a row of the grid."""


class LabelledCrops(Dataset[Points]):
    """Random, augmented crops, each around a labelled point.

    All files are read once, into cells as wide as a crop. Beyond `data.cache_mb`, those lie in a
    scratch file.

    Each index stands for an equally likely stretch of the cells. So the crops of a batch come from
    different places, whereas independent draws would often take a small batch from a single one.
    There is a stretch for each file, which sets the default epoch, but at least a batch of them.
    """

    def __init__(
        self, files: Sequence[Path], config: Config, scales: Scales, left_out: Area | None = None
    ) -> None:
        check_labels_are_not_input(config.data)
        self.files, self.config = list(files), config
        self._grid = Grid(config.tiles.crop or config.octree.side)
        self._buckets, self._bounds = Buckets(config.data.cache_mb * 2**20), list[np.ndarray]()
        self._census, self._specimens = Census.empty(config), Specimens()

        def read(path: Path) -> Tiled:
            reader = FileReader(path, config, "required", scales)
            reader.left_out = left_out
            return Tiled(
                reader, Grid(_CROPS_IN_A_SQUARE * self._grid.size), lambda kinds: kinds.kept
            )

        cells: dict[Cell, np.ndarray] = {}
        sampled, notices = set(sample_indices(files)), list[str]()
        is_hidden = None if config.train.progress_bar else True
        paths = tqdm(files, "Reading", unit=" files", leave=False, disable=is_hidden)
        for number, file in enumerate(read_ahead(map(read, paths))):
            self._census.add(file.reader.path, file.tally.kept, config)
            self._bounds.append(file.bounds)
            self._sort_into_cells(number, file, cells)
            notices += filter(None, [file.tally.notice])
            if number in sampled:
                self._specimens.add(file)
        if notices:
            warn_of_lacking_rows(notices[0])
        self._cells = list(cells)
        self._counts = np.reshape(list(cells.values()), (-1, len(config.data.classes)))
        self._ends = _weights(self._counts, config.tiles.rare_share).cumsum()
        """For each cell and each class in it, the weight of all points up to its last."""

    def __len__(self) -> int:
        return max(len(self.files), self.config.train.batch_size)

    def __getitem__(self, index: int) -> Points:
        return training_sample(*self._draw(range(len(self))[index], len(self)), self.config)

    def census(self) -> Census:
        return self._census

    def specimens(self) -> Iterator[Specimen]:
        return iter(self._specimens)

    def some_crops(self) -> Iterator[tuple[Points, Tensor | None]]:
        return (self._draw(stretch, _MEASURED_CROPS) for stretch in range(_MEASURED_CROPS))

    def _sort_into_cells(self, number: int, file: Tiled, cells: dict[Cell, np.ndarray]) -> None:
        classes = len(self.config.data.classes)
        for piece in (part for tile in file.tiles for part in file.pieces(tile, _PIECE_ROWS)):
            split = self._grid.split(*piece["xyz"].T[:2])
            piece, keys = piece.take(split.rows), [(number, *cell) for cell in split.tiles]
            self._buckets.assign(self._buckets.store(piece), keys, split.counts)
            groups = np.split(piece["class"] - IGNORED, np.cumsum(split.counts)[:-1])
            for key, labels in zip(keys, groups, strict=True):
                cells[key] = cells.get(key, 0) + np.bincount(labels, minlength=classes + 1)[1:]

    def _draw(self, stretch: int, stretches: int) -> tuple[Points, Tensor | None]:
        """A column around a labelled point of that stretch, and the mask of its slab."""
        within = float(torch.rand((), dtype=torch.float64))
        number, centre = self._labelled_point((stretch + (1 - within)) / stretches)
        box = crop_box(centre, self._bounds[number], self.config)
        (left, bottom), (right, top) = self._grid.tile_at(box[:, :2]).tolist()
        # Rounding can put the two sides of a crop two cells apart.
        xs, ys = (sorted({a, (a + b) // 2, b}) for a, b in ((left, right), (bottom, top)))
        keys = [(number, x, y) for x in xs for y in ys]
        # The cells hold up to four crops. Very full ones are thinned as they are read.
        share = 8 * self.config.tiles.max_points / sum(map(self._buckets.count, keys))
        parts = []
        for piece in itertools.chain(*(self._buckets.pieces(key, _PIECE_ROWS) for key in keys)):
            rows = np.flatnonzero(in_column(piece["xyz"], box))
            if share < 1:
                rows = rows[torch.randperm(len(rows))[: int(np.ceil(share * len(rows)))].numpy()]
            parts.append(piece.take(rows))
        column = concatenated(parts)
        rows, slab = thinned_column(column["xyz"][:, 2], box, self.config)
        column = column.take(rows) if len(rows) < len(column) else column
        return as_points(column, torch.from_numpy(column["class"].astype(np.int64))), slab

    def _labelled_point(self, quantile: float) -> tuple[int, np.ndarray]:
        """The number of its file, and its coordinates. `quantile` is above 0, and at most 1."""
        found = int(self._ends.searchsorted(quantile * self._ends[-1]))
        cell, index = divmod(found, self._counts.shape[1])
        rank = int(torch.randint(int(self._counts[cell, index]), ()))
        for piece in self._buckets.pieces(self._cells[cell], _PIECE_ROWS):
            if rank < len(rows := np.flatnonzero(piece["class"] == index)):
                break
            rank -= len(rows)
        return self._cells[cell][0], piece["xyz"][rows[rank]]


def _weights(counts: np.ndarray, rare_share: float) -> np.ndarray:
    """How often a crop is centred on each class in each cell, up to a common factor.

    A class's part of `rare_share` goes evenly to the cells that have it. By points, one lake would
    take the crops of all the ditches.
    """
    cells = np.count_nonzero(counts, 0)
    even = counts.sum() / np.maximum(np.count_nonzero(cells) * cells, 1)
    return (1 - rare_share) * counts + rare_share * np.minimum(even, _GREATEST_BOOST * counts)
