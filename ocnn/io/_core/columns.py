"""Names for the columns of a table or an array that has no header."""

from collections.abc import Sequence

import numpy as np

from ocnn._conventions import NORMALS, RGB, XYZ
from ocnn.io._core.errors import NAME_THE_COLUMNS
from ocnn.io._core.table import fits

POINT_NUMBERS = (
    "its first column is read as x, but looks like a point number. "
    f"If it is one, {NAME_THE_COLUMNS}."
)
"""The warning for a table that `starts_with_point_numbers`."""


def column_names(columns: Sequence[np.ndarray], given: Sequence[str] | None) -> list[str]:
    """The `given` names, or else x, y, z and what the values of the other columns suggest."""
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
    return names


def starts_with_point_numbers(columns: Sequence[np.ndarray]) -> bool:
    """Whether the first column looks like an id, with the coordinates in the next three."""
    if len(columns) < 4 or len(columns[0]) < 3 or not fits(np.dtype(np.int64), columns[0]):
        return False
    ids, *coordinates = columns[:4]
    if len(ids) >= 10 and (np.diff(ids) == 1).all():
        return True
    # The x of a grid is whole too, but repeats.
    return len(np.unique(ids)) > 0.9 * len(ids) and all(
        values.dtype.kind == "f" and not fits(np.dtype(np.int64), values)
        for values in coordinates[:2]
    )


def _are_unit_vectors(values: np.ndarray) -> bool:
    lengths = np.linalg.norm(values.clip(-2, 2), axis=0)
    # Where no normal could be estimated, programs leave a zero vector or NaN.
    lengths = lengths[lengths > 0]
    return bool(len(lengths) and (abs(lengths - 1) < 0.02).all())


def _are_bytes(values: np.ndarray) -> bool:
    """Whether `values` are whole numbers from 0 to 255, apart from a few that are missing."""
    known = values[~np.isnan(values)]
    return 2 * known.size > values.size and fits(np.dtype("u1"), known)
