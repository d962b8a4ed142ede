"""The tables of fields that the formats read and write, and the types of their columns."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ocnn._conventions import RGB, XYZ
from ocnn.io._core.names import canonical_names, check_writable, match_field

Fields = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Request:
    """How the caller wants a file to be read."""

    columns: Sequence[str] | None = None
    """The caller's names for the columns of a table."""
    triangles: bool = False
    """Whether the faces of a mesh are needed."""


class Header(NamedTuple):
    """The number of columns in a table, and the names that a text file gives them."""

    width: int | None = None
    names: list[str] | None = None


@dataclasses.dataclass
class Table:
    """The content of a point file."""

    fields: Fields
    """Arrays of shape (N,), under canonical names."""
    triangles: np.ndarray | None = None
    """The (T, 3) vertex indices of a mesh."""
    first_text: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each field of text, its first cell that is not a number and that cell's line."""
    deferred: dict[str, Callable[[], np.ndarray]] = dataclasses.field(default_factory=dict)
    """Fields whose faults count only if they are used, such as the labels in another file."""
    absent: dict[str, str] = dataclasses.field(default_factory=dict)
    """For fields that the file might have had, where they were looked for."""
    left_out: Callable[[], None] | None = None
    """Warns of what the file holds beyond its fields."""
    new_labels: str | None = None
    """In a conversion, the field that the caller has set. All others come from the source."""
    wkt: str | None = None
    """In a conversion, the source's coordinate system."""
    batches: tuple[int, Iterable[Fields]] | None = None
    """In a conversion, the number of rows and the rows, if `fields` are only their extremes."""

    def column(self, name: str) -> np.ndarray:
        return self.fields[name] if name in self.fields else self.deferred[name]()

    def rows(self) -> tuple[int, Iterable[Fields]]:
        return self.batches or (len(self.fields["x"]), [self.fields])


@dataclasses.dataclass(frozen=True)
class NewLabels:
    """The int64 (N,) labels for a copy of a file, and the field that takes them."""

    labels: np.ndarray
    field: str
    columns: Sequence[str] | None = None
    floats: Fields = dataclasses.field(default_factory=dict)
    """The float32 (N,) values of further fields that are set, such as a confidence."""

    def each(self) -> list["NewLabels"]:
        """One for each field that is set. The `labels` of a field of `floats` are its values."""
        fields = {self.field: self.labels} | self.floats
        return [NewLabels(values, name, self.columns) for name, values in fields.items()]

    @staticmethod
    def joined(parts: Sequence["NewLabels"]) -> "NewLabels":
        """The rows of all `parts`, for the field of the first."""
        return dataclasses.replace(
            parts[0],
            labels=np.concatenate([part.labels for part in parts]),
            floats={n: np.concatenate([part.floats[n] for part in parts]) for n in parts[0].floats},
        )

    def rows(self, span: slice) -> "NewLabels":
        floats = {name: values[span] for name, values in self.floats.items()}
        return dataclasses.replace(self, labels=self.labels[span], floats=floats)

    def position(self, names: Sequence[str]) -> int:
        """Where the field stands among a file's `names`; `len(names)` if it has to be added."""
        names = canonical_names(names)
        existing = match_field(self.field, names)
        if existing in XYZ:
            raise ValueError(
                f"labels cannot replace the coordinate {existing}. Name another field."
            )
        if existing is None:
            check_writable(self.field)
            return len(names)
        return names.index(existing)

    def set_in(self, arrays: Fields) -> Fields:
        """A copy of `arrays`, which may have a file's own names, with the fields set."""
        for new in self.each():
            name = [*arrays, new.field][new.position(list(arrays))]
            replaced = arrays[name].dtype if name in arrays else None
            arrays = arrays | {name: label_column(new.labels, replaced)}
        return arrays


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
