"""Names for the columns of tables without a header, guessed from their values."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import ocnn.io
from ocnn._conventions import RGB, takes_columns
from ocnn.train._inspection.geometry import spread
from ocnn.train._inspection.summary import MOST_GUESSED_LABELS, count_values

_FILES, _ENOUGH_POINTS = 16, 200_000
# Return numbers and flags also lie within 0 and 255, but stay below this.
_DARKEST_PEAK = 32


def guess_columns(paths: Sequence[Path]) -> list[str] | None:
    """All columns, if the labels or the colours can be told among those without a name."""
    samples = _sample(paths)
    if len({tuple(fields) for fields in samples.values()}) != 1:
        return None
    tables = list(samples.values())
    unnamed = [name for name in tables[0] if name.startswith("column_")]
    unnamed = [name for name in unnamed if all(t[name].dtype.kind in "fiu" for t in tables)]
    values = {name: np.concatenate([table[name] for table in tables]) for name in unnamed}
    guesses = {}
    for start in reversed(range(len(unnamed) - 2) if "red" not in tables[0] else ()):
        if all(_is_colour(values[name]) for name in unnamed[start : start + 3]):
            guesses = dict(zip(unnamed[start:], RGB, strict=False))
            break
    # Here, a field of this name comes from a file beside the table, and is no column.
    if "label" not in tables[0]:
        few = [n for n in unnamed[-2:] if 1 < len(count_values(values[n])) <= MOST_GUESSED_LABELS]
        few = [name for name in few if name not in guesses]
        if few[1:] and all(_subdivides(table[few[1]], table[few[0]]) for table in tables):
            few.pop()
        guesses |= dict.fromkeys(few[-1:], "label")
    columns = [guesses.get(name, name) for name in tables[0] if name != "label"]
    if guesses:
        # An archive of arrays can have more fields than its table has columns.
        with contextlib.suppress(ValueError):
            ocnn.io.read_fields(next(iter(samples)), columns=columns)
            return columns
    return None


def _sample(paths: Sequence[Path]) -> dict[Path, dict[str, np.ndarray]]:
    samples, points = {}, 0
    for path in spread(paths, _FILES):
        if not takes_columns(path):
            return {}
        try:
            fields = ocnn.io.read_fields(path)
        except (ValueError, OSError, MemoryError, ModuleNotFoundError):
            continue  # It is reported when all files are read.
        if not any(name.startswith("column_") for name in fields):
            return {}
        samples[path] = fields
        if (points := points + len(fields["x"])) >= _ENOUGH_POINTS:
            break
    return samples


def _is_colour(values: np.ndarray) -> bool:
    levels = count_values(values)
    return (
        len(levels) > _DARKEST_PEAK / 2 and min(levels) >= 0 and _DARKEST_PEAK <= max(levels) < 256
    )


def _subdivides(instances: np.ndarray, classes: np.ndarray) -> bool:
    """Whether each of `instances` lies within one of `classes`, as the numbers of objects do."""
    return len(np.unique([instances, classes], axis=1).T) == len(np.unique(instances))
