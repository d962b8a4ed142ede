"""Units of length, and the scales on which files store intensities."""

import math
import re
from collections.abc import Sequence

import numpy as np

Limits = tuple[float, float]

LAS_INTENSITY: Limits = (0.0, 65535.0)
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
# Many programs state each scan's own extremes as its limits, which differ by less than this.
_OTHER_SCALE = 8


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


def are_one_scale(stated: Sequence[Limits]) -> bool:
    """Whether the scans of a file, which state these limits, can be of the same sensor."""
    widths = [high - low for low, high in stated]
    return not widths or max(widths) <= _OTHER_SCALE * min(widths)


def intensity_scale(values: np.ndarray, stated: Sequence[Limits]) -> Limits:
    """The values that mean what 0 and 65535 mean in LAS.

    Whole numbers that LAS could hold are a sensor's counts, which programs pass on unchanged.
    """
    values = values[np.isfinite(values)]
    ends = np.ravel(stated) if stated else values
    low, high = (float(ends.min()), float(ends.max())) if len(ends) else LAS_INTENSITY
    is_whole = bool((values == values.round()).all())
    if low >= 0 and high <= 1 and (stated or not is_whole):
        return 0.0, 1.0
    if low == high or (is_whole and low >= 0 and high <= LAS_INTENSITY[1]):
        return LAS_INTENSITY
    return low, high
