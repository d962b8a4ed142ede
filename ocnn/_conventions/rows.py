"""Rows that a file holds, but that are no points."""

import numpy as np

# Programs that cannot write NaN mark a missing value with the largest float32, 3.4e38.
HUGE = 1e30
# A site's own grid may start at one of its corners, but not this far from all of its points.
_MAP_DISTANCE, _MAP_EXTENTS = 500, 2


def no_returns(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The mask of the records of 0, 0, 0 in a scan on a map, which are shots without an echo."""
    zeros = (x == 0) & (y == 0) & (z == 0)
    if zeros.any():
        with np.errstate(over="ignore"):
            plan = np.stack([x, y], 1, dtype=np.float64)[~zeros]
        if not is_on_a_map(plan[(abs(plan) < HUGE).all(1)]):
            zeros[:] = False
    return zeros


def is_on_a_map(plan: np.ndarray) -> bool:
    """Whether these (N, 2) places lie far from the origin, for their extent."""
    if not len(plan):
        return False
    low, high = plan.min(0), plan.max(0)
    distance = np.maximum(low, -high).max()
    return bool(distance > max(_MAP_DISTANCE, _MAP_EXTENTS * (high - low).max()))
