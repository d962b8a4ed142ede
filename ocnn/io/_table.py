"""What passes between the formats and the public functions."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from ocnn.io._names import NORMALS, RGB, XYZ, canonical, canonical_names, check_writable, match

Fields = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller needs from a file. A reader may return more."""

    fields: Sequence[str] | None = None
    """Fields that must be there besides the coordinates and any normals; None asks for all."""
    columns: Sequence[str] | None = None
    """The caller's names for the columns of a table."""
    triangles: bool = False


@dataclasses.dataclass
class Table:
    """Arrays of shape (N,) under canonical names, and a mesh's (T, 3) vertex numbers."""

    fields: Fields
    triangles: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Labelling:
    """The int64 (N,) labels for a copy of a file, and the field that takes them."""

    labels: np.ndarray
    field: str
    columns: Sequence[str] | None = None

    def check_count(self, rows: int) -> None:
        if len(self.labels) != rows:
            raise ValueError(
                f"it has {rows:,} points, but {len(self.labels):,} labels were given. "
                "Give one for each row, non-finite rows included."
            )

    def position(self, names: Sequence[str]) -> int:
        """Where the field stands among a file's `names`; `len(names)` if it has to be added."""
        names = canonical_names(names)
        existing = match(self.field, names)
        if existing in XYZ:
            raise ValueError(
                f"labels cannot replace the coordinate {existing}. Name another field."
            )
        if existing is None:
            check_writable(self.field)
            return len(names)
        return names.index(existing)

    def set_in(self, arrays: Fields) -> Fields:
        """A copy of `arrays`, which may have a file's own names, with the field set."""
        names = list(arrays)
        self.check_count(len(arrays[names[0]]))
        name = [*names, self.field][self.position(names)]
        replaced = arrays[name].dtype if name in arrays else None
        return arrays | {name: label_column(self.labels, replaced)}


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
    records = np.empty(len(next(iter(arrays.values()))), layout)
    for name, array in arrays.items():
        records[name] = array
    return records


def column_names(columns: Sequence[np.ndarray], given: Sequence[str] | None) -> list[str]:
    """Names for a table without a header: the caller's, or x y z and what the values suggest."""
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


def _are_unit_vectors(values: np.ndarray) -> bool:
    lengths = np.linalg.norm(values.clip(-2, 2), axis=0)
    # Estimators leave a zero or NaN where they found no normal.
    lengths = lengths[lengths > 0]
    return bool(len(lengths) and (abs(lengths - 1) < 0.02).all())


def _are_bytes(values: np.ndarray) -> bool:
    return bool((values == values.clip(0, 255).round()).all())


def holds(dtype: np.dtype, values: np.ndarray) -> bool:
    """Whether `values` survive being stored as `dtype`."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.array_equal(values.astype(dtype), values, equal_nan=True)


def label_column(labels: np.ndarray, replaced: np.dtype | None = None) -> np.ndarray:
    """`labels` in the type of the field that they replace if they fit it, else as int32."""
    for dtype in (replaced, np.dtype(np.int32)):
        if dtype is not None and dtype.kind in "fiu" and holds(dtype, labels):
            return labels.astype(dtype)
    return labels


def storable(name: str, values: np.ndarray) -> np.ndarray:
    """`values` in a little-endian type of number that PLY, PCD and LAS all have."""
    if values.dtype.kind not in "fiub":
        raise ValueError(
            f"the field {name!r} is not numbers, and would be lost in another format. "
            "Give the copy the suffix of its source."
        )
    if values.dtype.kind == "b" or (name in (*RGB, "alpha") and holds(np.dtype("u1"), values)):
        return values.astype("u1")
    if values.dtype.kind == "f":
        return values.astype("<f4" if values.itemsize <= 4 else "<f8", copy=False)
    if values.itemsize <= 4:
        return values.astype(values.dtype.newbyteorder("<"), copy=False)
    for dtype in (np.dtype("<i4"), np.dtype("<f8")):
        if (values.astype(dtype).astype(values.dtype) == values).all():
            return values.astype(dtype)
    raise ValueError(f"the field {name!r} needs 64-bit integers. Write NPY or NPZ.")


def from_text(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Numbers parsed as float64, in the type that a header declares for them if that is safe."""
    # Exporters declare map coordinates as "float" and then print all of their digits.
    if canonical(name) in XYZ or (dtype.kind != "f" and not holds(dtype, values)):
        return values
    with np.errstate(over="ignore"):
        return values.astype(dtype)
