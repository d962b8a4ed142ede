"""The coordinates in a point file: their units, their extent, and the rows that are no points."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

# The first name of each is the one that is shown. The others are in lower case, without gaps.
_UNITS = {
    1.0: ("metre", "m", "meter"),
    0.3048: ("foot", "ft", "feet", "intlft", "ift", "internationalfoot", "internationalfeet"),
    1200 / 3937: (
        *("US survey foot", "ussurveyfeet", "surveyfoot", "surveyfeet", "sft"),
        *("usft", "ftus", "usfoot", "usfeet", "footus", "feetus"),
    ),
    0.001: ("millimetre", "mm", "millimeter"),
    0.01: ("centimetre", "cm", "centimeter"),
    1000.0: ("kilometre", "km", "kilometer"),
    0.0254: ("inch", "in", "inches"),
}
# The two feet differ by two parts in a million, which no network notices.
_SAME_LENGTH = 1e-5

# Programs that cannot write NaN mark a missing value with the largest float32, 3.4e38.
HUGE = 1e30
# A site's own grid may start at one of its corners, but not this far from all of its points.
_MAP_DISTANCE, _MAP_EXTENTS = 500, 2


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


_METRES = {_plain(name): metres for metres, names in _UNITS.items() for name in names}


def named_length(name: str) -> float | None:
    """The metres in the unit of that name, in any usual spelling."""
    return _METRES.get(_plain(name)) or _METRES.get(_plain(name).removesuffix("s"))


def parse_unit(text: str, key: str) -> float:
    """The metres in a unit that the user gave for `key`, by its name or as that number."""
    try:
        metres = named_length(text) or float(text)
    except ValueError:
        metres = math.nan
    if not 0 < metres < math.inf:
        names = ", ".join(repr(names[0]) for names in _UNITS.values())
        raise ValueError(f"{key} cannot be {text!r}. Give one of {names}, or a number of metres.")
    return metres


def parse_units(text: str, key: str) -> tuple[float, float]:
    """The metres in a unit of x and y, and in one of z, from "foot" or "metre,foot"."""
    across, _, up = text.partition(",")
    return parse_unit(across, key), parse_unit(up or across, key)


def unit_name(metres: float) -> str:
    """What `parse_unit` takes for that length."""
    known = (length for length in _UNITS if math.isclose(length, metres, rel_tol=2e-7))
    return next((_UNITS[length][0] for length in known), f"{metres:.12g}")


def is_same_length(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_SAME_LENGTH)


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
