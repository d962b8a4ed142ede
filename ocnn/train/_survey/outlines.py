"""Where a file lies, seen from above, and whether two files cover the same ground."""

import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ocnn.io
from ocnn._conventions import HUGE, XYZ
from ocnn.train._config import DataConfig
from ocnn.train._data import columns_for, factors

_FEWEST_CELLS, _CELLS_PER_ROOT_OF_POINTS = 128, 3
_FINEST_SHARE = 2.0**-7
_ROWS_OF_A_BATCH = 100_000
_AROUND = [complex(x, y) for x, y in itertools.product((-1, 0, 1), repeat=2)]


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
