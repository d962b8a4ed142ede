"""Rows that a file holds, but that are no points."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

# Programs that cannot write NaN mark a missing value with the largest float32, 3.4e38.
HUGE = 1e30
# A site's own grid may start at one of its corners, but not this far from all of its points.
_MAP_DISTANCE, _MAP_EXTENTS = 500, 2


class Extent(NamedTuple):
    """Where the points of a file lie."""

    rows: int
    bounds: np.ndarray
    """The (2, 3) least and greatest coordinates, which are NaN without a point."""
    is_on_a_map: bool
    """If so, its records of 0, 0, 0 are shots without an echo, and are not within `bounds`."""

    @classmethod
    def of(cls, batches: Iterable[Mapping[str, np.ndarray]]) -> "Extent":
        rows, has_zeros, ends = 0, False, []
        for batch in batches:
            with np.errstate(over="ignore", invalid="ignore"):
                xyz = np.stack([batch[axis] for axis in "xyz"], dtype=np.float64)
            is_zero = ~xyz.any(0)
            rows, has_zeros = rows + xyz.shape[1], has_zeros or bool(is_zero.any())
            is_point = (abs(xyz) < HUGE).all(0) & ~is_zero
            if is_point.any():
                xyz = xyz if is_point.all() else xyz[:, is_point]
                ends += [xyz.min(1), xyz.max(1)]
        is_mapped = is_on_a_map(np.reshape(ends, (-1, 3))[:, :2])
        ends = ends + [np.zeros(3)] * (has_zeros and not is_mapped) or [np.full(3, np.nan)]
        return cls(rows, np.array([np.min(ends, 0), np.max(ends, 0)]), is_mapped)


def is_on_a_map(plan: np.ndarray) -> bool:
    """Whether these (N, 2) places lie far from the origin, for their extent."""
    if not len(plan):
        return False
    low, high = plan.min(0), plan.max(0)
    distance = np.maximum(low, -high).max()
    return bool(distance > max(_MAP_DISTANCE, _MAP_EXTENTS * (high - low).max()))
