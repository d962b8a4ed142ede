"""Where files lie, which of them lend each other points, and an order that reads each only once."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ocnn.io
from ocnn._conventions import HUGE, XYZ
from ocnn._support import map_ahead
from ocnn.train._config import Config, DataConfig
from ocnn.train._data import Grid, columns_for, factors

_FEWEST_CELLS, _CELLS_PER_ROOT_OF_POINTS = 128, 3
_FINEST_SHARE = 2.0**-7
_ROWS_OF_A_BATCH = 100_000
_AROUND = [complex(x, y) for x, y in itertools.product((-1, 0, 1), repeat=2)]

# More boxes than this over one file are a stack, such as sweeps in a sensor's frame.
_MOST_OVERLAPS = 32
_THREADS, _BOXES_AT_ONCE = 2, 512

Share = Callable[[Callable[[Path], Any], Sequence[Path]], dict[Path, Any]]
"""Runs a function on each path, perhaps in other processes, and gives all the results."""


class Outline(NamedTuple):
    """Lengths are in the file's own units."""

    box: np.ndarray
    """The (2, 2) least and greatest x and y."""
    rows: int
    metadata: ocnn.io.Metadata
    factors: tuple[float, ...]
    """What brings its coordinates to the model's unit."""
    cells: np.ndarray | None = None
    """The occupied cells of a grid, as x + iy. None if the box is that of the file's header."""
    cell_size: float = 0.0
    """A power of two, so that the cells of any two files are nested."""


def outline_of(path: Path, data: DataConfig, unit: float | None, measure: bool) -> Outline | None:
    """From the header, unless it has no bounds or the caller asks to `measure`.

    It is None for a file without points, or one that cannot be read. Reading it will say why.
    """
    try:
        file = ocnn.io.open_points(path, columns=columns_for(path, data))
        known = file.stated_count, file.metadata, factors(file, data, unit)
        if file.states_bounds and not measure:
            return Outline(file.bounds[:, :2], *known)
        box, cells, cell_size = _measure(file)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError):
        return None
    return Outline(box, *known, cells, cell_size) if len(cells) else None


def _measure(file: ocnn.io.PointFile) -> tuple[np.ndarray, np.ndarray, float]:
    most = max(_FEWEST_CELLS, _CELLS_PER_ROOT_OF_POINTS * math.sqrt(file.stated_count))
    ends, cells, size = [], np.empty(0, complex), 0.0
    for batch in file.batches(XYZ):
        x, y = (batch[axis].astype(np.float64) for axis in "xy")
        is_point = (abs(x) < HUGE) & (abs(y) < HUGE) & ~file.no_returns(batch)
        if not is_point.any():
            continue
        x, y = x[is_point], y[is_point]
        ends += [(x.min(), y.min()), (x.max(), y.max())]
        some = slice(None, None, len(x) // _ROWS_OF_A_BATCH + 1)
        places = x[some] + 1j * y[some]
        # The usual distance from the middle, which stray points do not change.
        reach = np.median(abs(places - complex(np.median(x[some]), np.median(y[some]))))
        size = size or 2.0 ** math.floor(math.log2((reach or 1) * _FINEST_SHARE))
        cells = np.union1d(cells, _coarser(places, size))
        while len(cells) > most:
            cells, size = _coarser(cells, 2), 2 * size
    box = np.array([np.min(ends, 0), np.max(ends, 0)]) if ends else np.empty((2, 2))
    return box, cells, size


def _coarser(cells: np.ndarray, factor: float) -> np.ndarray:
    return np.unique(np.floor(cells.real / factor) + 1j * np.floor(cells.imag / factor))


def boxes_overlap(box: np.ndarray, others: np.ndarray, tolerance: float) -> np.ndarray:
    """Which of the (N, 2, 2) `others` reach more than `tolerance` into `box`."""
    shared = np.minimum(box[1], others[:, 1]) - np.maximum(box[0], others[:, 0])
    # Two files that are both thinner than the tolerance can still lie in one place.
    wider = np.maximum(box[1] - box[0], others[:, 1] - others[:, 0])
    return (shared >= np.minimum(tolerance, wider / 2)).all(1)


def cover_the_same_ground(first: Outline, second: Outline) -> bool:
    """For files whose boxes overlap. They may still only meet, along a slanted or bent line."""
    if first.cells is None or second.cells is None:
        return True
    size = max(first.cell_size, second.cell_size)
    low = np.floor(np.maximum(first.box[0], second.box[0]) / size)
    high = np.floor(np.minimum(first.box[1], second.box[1]) / size)

    def within_both_boxes(cells: np.ndarray) -> np.ndarray:
        places = np.stack([cells.real, cells.imag], 1)
        return cells[((places >= low) & (places <= high)).all(1)]

    a = within_both_boxes(_coarser(first.cells, size / first.cell_size))
    b = within_both_boxes(_coarser(second.cells, size / second.cell_size))
    shared = np.intersect1d(a, b)
    is_inner = np.logical_and.reduce([np.isin(shared + step, shared) for step in _AROUND])
    # A line has no inner cells. Nor has a narrow strip, but that fills the space between the boxes.
    return bool(is_inner.any()) or 2 * len(shared) > len(np.union1d(a, b))


def share_with_threads(function: Callable[[Path], Any], paths: Sequence[Path]) -> dict[Path, Any]:
    return dict(zip(paths, map_ahead(function, paths, _THREADS), strict=True))


class Block(NamedTuple):
    """A file with those that lend to it, in the order of the job."""

    files: list[Path]
    is_one_tile: bool = False
    """Whether they are so small together that the network sees them at once."""


class Neighbours:
    """The places of the files of a job. Without `lends`, each file stands alone.

    Attributes:
        outlines: Those of the files that can be read, if any were needed.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        config: Config,
        unit: float | None,
        lends: bool = True,
        share: Share = share_with_threads,
    ) -> None:
        self._grid, self._voxel_size = Grid.of(config), config.octree.voxel_size or 0.0
        self._blocks: dict[Path, Block | None] = {}
        self.outlines: dict[Path, Outline] = {}
        if not (lends and self._voxel_size and len(paths) > 1):
            return

        read = functools.partial(outline_of, data=config.data, unit=unit)
        self._place(paths, share(functools.partial(read, measure=False), paths))
        # Boxes may overlap where the points do not, and a header may be stale.
        stated = (i for i, outline in enumerate(self._all) if outline.cells is None)
        doubtful = [self._paths[i] for i in stated if self._overlapping_boxes(i)]
        measured = share(functools.partial(read, measure=True), doubtful)
        self._place(self._paths, self.outlines | measured)
        self._overlaps = functools.cache(self._find_overlaps)
        self._blocks = {path: self._find_block(i) for i, path in enumerate(self._paths)}

    def block(self, path: Path) -> Block:
        return self._blocks.get(path) or Block([path])

    def lenders(self, path: Path) -> list[Path]:
        return [other for other in self.block(path).files if other != path]

    def runs(self, paths: Sequence[Path], count: int) -> list[list[Path]]:
        """The `paths` in lists that are best kept together. Those that adjoin make `count`."""
        linked = [path for path in paths if self.lenders(path)]
        boxes = {p: self.outlines[p].box * self.outlines[p].factors[:2] for p in linked}
        widths = [box[1, 0] - box[0, 0] for box in boxes.values()]
        band = max(float(np.median(widths or [0])), self._grid.size)
        linked.sort(key=lambda p: (boxes[p][:, 0].mean() // band, boxes[p][:, 1].mean()))
        ends = [len(linked) * part // count for part in range(count + 1)]
        runs = [linked[start:end] for start, end in itertools.pairwise(ends) if end > start]
        return [[path] for path in paths if path not in boxes] + runs

    def _place(self, paths: Sequence[Path], found: dict[Path, Any]) -> None:
        self.outlines = {path: found[path] for path in paths if found[path] is not None}
        self._paths, self._all = list(self.outlines), list(self.outlines.values())
        self._boxes = np.array([outline.box for outline in self._all]).reshape(-1, 2, 2)
        self._from_west = self._boxes[:, 0, 0].argsort()
        self._lefts = self._boxes[self._from_west, 0, 0]
        self._rights_so_far = np.maximum.accumulate(self._boxes[self._from_west, 1, 0])

    def _meeting(self, index: int, box: np.ndarray, depth: float | None = None) -> Iterator[int]:
        """The other files of its system whose boxes touch `box`, or reach that `depth` into it."""
        first = int(self._rights_so_far.searchsorted(box[0, 0]))
        last = int(self._lefts.searchsorted(box[1, 0], "right"))
        # They are taken in parts, so that a stack shows without a look at all of its files.
        for start in range(first, last, _BOXES_AT_ONCE):
            some = self._from_west[start : min(start + _BOXES_AT_ONCE, last)]
            boxes = self._boxes[some]
            if depth is None:
                found = ((boxes[:, 1] >= box[0]) & (boxes[:, 0] <= box[1])).all(1)
            else:
                found = boxes_overlap(box, boxes, depth)
            for other in some[found].tolist():
                if other != index and self._all[other].metadata.has_system_of(
                    self._all[index].metadata
                ):
                    yield other

    def _overlapping_boxes(self, index: int) -> list[int]:
        depth = self._voxel_size / self._all[index].factors[0]
        others = self._meeting(index, self._boxes[index], depth)
        return list(itertools.islice(others, _MOST_OVERLAPS + 1))

    def _find_overlaps(self, index: int) -> set[int] | None:
        """The files that cover the same ground, or None in a stack."""
        if len(others := self._overlapping_boxes(index)) > _MOST_OVERLAPS:
            return None
        return {i for i in others if cover_the_same_ground(self._all[index], self._all[i])}

    def _find_block(self, index: int) -> Block | None:
        if (own_overlaps := self._overlaps(index)) is None:
            return None
        grid, scale, outward = self._grid, self._all[index].factors[0], np.array([[-1], [1]])
        near = list(self._meeting(index, self._boxes[index] + outward * grid.width / scale))
        folder, rivals = self._paths[index].parent, {index, *near}

        def lends(other: int) -> bool:
            """Of rivals for the same ground, such as two epochs, only one from this folder does."""
            if other in own_overlaps or (overlaps := self._overlaps(other)) is None:
                return False
            is_local = self._paths[other].parent == folder
            return all(is_local and self._paths[i].parent != folder for i in overlaps & rivals)

        chosen = sorted([index, *filter(lends, near)])
        extents = scale * (self._boxes[chosen, 1].max(0) - self._boxes[chosen, 0].min(0))
        if not (is_one_tile := grid.holds(extents.tolist())):
            middles = grid.origin + grid.size * (grid.tile_at(scale * self._boxes[index]) + 0.5)
            seen = {index, *self._meeting(index, (middles + outward * grid.width / 2) / scale)}
            chosen = [i for i in chosen if i in seen]
        return Block([self._paths[i] for i in chosen], is_one_tile)
