"""The fields of a point file: matching their names, and choosing types that keep their values."""

import difflib
import re
from collections.abc import Iterable, Sequence

import numpy as np

from ocnn._conventions import RGB, XYZ, canonical, snake_case
from ocnn.io._errors import NAME_THE_COLUMNS

Fields = dict[str, np.ndarray]


def canonical_names(names: Sequence[str]) -> list[str]:
    """A distinct name for each of a file's fields.

    That is its canonical name, unless another field has it: beside "z", "elevation" stays as it is.
    """
    literal = {snake_case(name) for name in names}
    distinct: dict[str, None] = {}
    for position, name in enumerate(names, start=1):
        usual = canonical(name)
        if usual in literal or usual in distinct or not usual:
            usual = snake_case(name) or f"column_{position}"
        distinct[usual if usual not in distinct else f"{usual}_{position}"] = None
    if len(distinct) != len(names):
        raise ValueError(f"its field names cannot be told apart: {', '.join(names)}. Rename them.")
    return list(distinct)


def match_field(name: str, present: Iterable[str]) -> str | None:
    """The field that a caller's `name` means, if any. "column_4" means the fourth of any file."""
    present = list(present)
    for spelling in (snake_case(name), canonical(name)):
        if spelling in present:
            return spelling
    return {f"column_{i}": field for i, field in enumerate(present, start=1)}.get(snake_case(name))


def find_field(name: str, present: Iterable[str]) -> str:
    """Like `match_field`, but a missing field is an error that lists those present."""
    present = list(present)
    if (field := match_field(name, present)) is not None:
        return field
    message = f"no field {name!r}. Its fields are: {', '.join(present)}."
    if close := difflib.get_close_matches(canonical(name), present, n=1):
        message += f" Did you mean {close[0]!r}?"
    elif name in XYZ or any(field.startswith("column_") for field in present):
        message += f" In a table or an array, {NAME_THE_COLUMNS}."
    raise ValueError(message)


def check_new_name(name: str) -> None:
    """Refuses a name that some header could not hold, or that a spreadsheet would evaluate."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,31}", name):
        raise ValueError(
            f"{name!r} cannot name a new field. "
            "Use up to 32 ASCII letters, digits and underscores, starting with a letter."
        )


def row_count(fields: Fields) -> int:
    return len(next(iter(fields.values())))


def named_fields(arrays: Iterable[tuple[str, np.ndarray]]) -> Fields:
    """Gives the arrays canonical names, and splits one of shape (N, C) into name_0, name_1, ..."""
    names, values = [], []
    for name, array in arrays:
        columns = array.reshape(len(array), int(np.prod(array.shape[1:]))).T
        names += [name] if len(columns) == 1 else [f"{name}_{i}" for i in range(len(columns))]
        values += list(columns)
    return dict(zip(canonical_names(names), values, strict=True))


def from_records(records: np.ndarray) -> Fields:
    """The fields of a structured array, under its own names."""
    return {name: records[name] for name in records.dtype.names or ()}


def to_records(arrays: Fields) -> np.ndarray:
    """A packed structured array with a field for each of `arrays`."""
    layout = [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]
    records = np.empty(row_count(arrays), layout)
    for name, array in arrays.items():
        records[name] = array
    return records


def fits(dtype: np.dtype, values: np.ndarray) -> bool:
    """Whether `values` can be stored as `dtype` without any change."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.array_equal(values.astype(dtype), values, equal_nan=True)


def label_column(labels: np.ndarray, replaced: np.dtype | None = None) -> np.ndarray:
    """`labels` in the first type that holds them: that of the `replaced` field, int32 or int64.

    Floats, which are no labels, stay as they are.
    """
    if labels.dtype.kind == "f":
        return labels
    for dtype in (replaced, np.dtype(np.int32)):
        if dtype is not None and dtype.kind in "fiu" and fits(dtype, labels):
            return labels.astype(dtype)
    return labels


def storable(name: str, values: np.ndarray) -> np.ndarray:
    """`values` in a little-endian type of number that PLY, PCD and LAS all have."""
    if values.dtype.kind not in "fiub":
        raise ValueError(
            f"the field {name!r} is not numbers, and would be lost in this format. "
            "Write CSV or NPZ."
        )
    if values.dtype.kind == "b" or (name in (*RGB, "alpha") and fits(np.dtype("u1"), values)):
        return values.astype("u1")
    if values.dtype.kind == "f":
        return values.astype("<f4" if values.itemsize <= 4 else "<f8", copy=False)
    if values.itemsize <= 4:
        return values.astype(values.dtype.newbyteorder("<"), copy=False)
    for dtype in (np.dtype("<i4"), np.dtype("<f8")):
        if (values.astype(dtype).astype(values.dtype) == values).all():
            return values.astype(dtype)
    raise ValueError(f"the field {name!r} needs 64-bit integers. Write NPY or NPZ.")


def exceeds_float64(values: np.ndarray) -> bool:
    """Whether numbers parsed as float64 are so large that integers may have lost digits."""
    return bool(((abs(values) >= 2**53) & (abs(values) <= 2**64)).any())


def exact_integers(words: Iterable[str | bytes], rounded: np.ndarray) -> np.ndarray:
    """`words` as 64-bit integers if they all are, and otherwise their `rounded` values."""
    try:
        integers = [int(word) for word in words]
        return np.array(integers, np.int64 if max(integers) < 2**63 else np.uint64)
    except (ValueError, OverflowError):
        return rounded
