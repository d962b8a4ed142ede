"""Names for the columns of a table or an array that has no header."""

from collections.abc import Sequence

import numpy as np

from ocnn._conventions import NORMALS, RGB, XYZ
from ocnn.io._errors import NAME_THE_COLUMNS
from ocnn.io._fields import fits


def column_names(columns: Sequence[np.ndarray], given: Sequence[str] | None) -> list[str]:
    """The `given` names, or else x, y, z and what the values of the other columns suggest.

    Raises:
        ValueError: The names do not suit the columns, or the first column may be an id.
    """
    if given is not None:
        if len(given) != len(columns):
            raise ValueError(
                f"it has {len(columns)} columns, but columns= has {len(given)} names. "
                "Give one name for each column."
            )
        return list(given)
    if len(columns) < 3:
        raise ValueError(f"it has {len(columns)} column(s), and points need three: x, y and z.")
    names = [*XYZ, *(f"column_{i + 1}" for i in range(3, len(columns)))]
    for start in (3, 6):
        triple = columns[start : start + 3]
        if len(triple) < 3 or any(column.dtype.kind not in "fiu" for column in triple):
            continue
        with np.errstate(invalid="ignore", over="ignore"):
            values = np.stack(triple).astype(np.float64)
        if "nx" not in names and _are_unit_vectors(values):
            names[start : start + 3] = NORMALS
        elif "red" not in names and len(columns) in (6, 9) and _are_bytes(values):
            names[start : start + 3] = RGB
    # A z is no part of a unit vector, so normals in columns 4 to 6 rule out an id.
    if len(columns) > 3 and names[3] != "nx" and _may_be_point_numbers(*columns[:3]):
        raise ValueError(
            "its first column of numbers may be x, or point numbers that stand before x, y and z. "
            f"To say which, {NAME_THE_COLUMNS}."
        )
    return names


def _may_be_point_numbers(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> bool:
    """Whether three columns could be id, x and y as well as x, y and z."""
    if not _are_whole(first):
        return False
    rows = np.isfinite(first) & np.isfinite(second) & np.isfinite(third)
    first, second, third = (values[rows].astype(np.float64) for values in (first, second, third))
    if not (count := len(first)):
        return False
    # Numbers may start again for each scan. The x of a grid counts up too, but its y then stays.
    steps = np.diff(first)
    if ((steps == 1) & (np.diff(second) != 0)).sum() > count / 2:
        return True
    repeats = count - len(np.unique(first))
    if repeats > count / 10:  # The x of a grid repeats, but so does its y.
        return not _are_whole(second) and len(np.unique(second)) > 0.9 * count
    if count < 10 or not _are_whole(second):
        return True

    # What is left may be millimetres, whose x is scattered: it repeats about as often as chance
    # has it, is in no order, and is of a size with y.
    spans = np.array([np.ptp(values) + 1 for values in (first, second, third)])
    chance = count**2 / (2 * spans[0])
    to_second, second_to_third = abs(np.diff(np.log2(spans)))
    return repeats <= chance / 10 and bool(
        chance > min(7, count / 20)
        or abs(np.sign(steps).mean()) > 0.8
        or to_second > max(2, 2 * second_to_third)
        or abs(third).min() > 10 * abs(first).max()
    )


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" or np.array_equal(values, np.rint(values), equal_nan=True)


def _are_unit_vectors(values: np.ndarray) -> bool:
    lengths = np.linalg.norm(values.clip(-2, 2), axis=0)
    # Where no normal could be estimated, programs leave a zero vector or NaN.
    lengths = lengths[lengths > 0]
    return bool(len(lengths) and (abs(lengths - 1) < 0.02).all())


def _are_bytes(values: np.ndarray) -> bool:
    """Whether `values` are whole numbers from 0 to 255, apart from a few that are missing."""
    known = values[~np.isnan(values)]
    return 2 * known.size > values.size and fits(np.dtype("u1"), known)
