"""What passes to and from the formats: a file's rows, whole or in batches, and its new labels."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ocnn._conventions import XYZ
from ocnn.io._fields import (
    Fields,
    canonical_names,
    check_new_name,
    label_column,
    match_field,
    row_count,
)

BATCH_POINTS = 1_000_000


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
class Selection:
    """What the batches of one pass over a file hold."""

    names: Sequence[str]
    size: int
    """The most rows in a batch."""
    is_everything: bool = False
    """Whether the caller counts on every field and every digit of the file."""
    label_field: str | None = None
    """The field that becomes integer labels. It keeps its no-data value, as NaN is no integer."""


@dataclasses.dataclass(frozen=True)
class Stream:
    """A file that has passed the checks of its format."""

    names: list[str]
    rows: int
    """The number of its records. With `drops_rows`, some may turn out not to be points."""
    batches: Callable[[Selection], Iterator[Fields]]
    """Gives at least one batch, so that a file without points still shows its fields' types."""
    drops_rows: bool = False
    bounds: np.ndarray | None = None
    """The (2, 3) least and greatest coordinates, if its header states them."""
    on_request: Sequence[str] = ()
    """Fields that are computed, and only when they are asked for by name."""
    table: Table | None = None
    """Its content, in a format that is read whole."""


def stream_of(table: Table) -> Stream:
    rows = row_count(table.fields)

    def batches(selection: Selection) -> Iterator[Fields]:
        if selection.is_everything and table.left_out:
            table.left_out()
        fields = {name: table.column(name) for name in selection.names}
        for start in range(0, max(rows, 1), selection.size):
            yield {name: values[start : start + selection.size] for name, values in fields.items()}

    return Stream([*table.fields, *table.deferred], rows, batches, table=table)


def joined(batches: Iterable[Fields]) -> Fields:
    """All rows. They grow a batch at a time, since only decoding proves that they are there."""
    parts: dict[str, list[np.ndarray]] = {}
    for batch in batches:
        for name, values in batch.items():
            parts.setdefault(name, []).append(values)
    return {
        name: np.concatenate(parts.pop(name)) if len(parts[name]) > 1 else parts[name][0]
        for name in list(parts)
    }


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
            check_new_name(self.field)
            return len(names)
        return names.index(existing)

    def set_in(self, arrays: Fields) -> Fields:
        """A copy of `arrays`, which may have a file's own names, with the fields set."""
        for new in self.each():
            name = [*arrays, new.field][new.position(list(arrays))]
            replaced = arrays[name].dtype if name in arrays else None
            arrays = arrays | {name: label_column(new.labels, replaced)}
        return arrays


class LabelStream:
    """The labels for a copy, which a writer takes in batches of its own size.

    Attributes:
        sample: Every label that may occur, from which the types of the fields are chosen.
        sound_fields: Those of the source that the caller has read to their end without an error.
    """

    def __init__(
        self, sample: NewLabels, batches: Iterable[NewLabels], sound_fields: set[str]
    ) -> None:
        self.sample, self.sound_fields = sample, sound_fields
        self._batches, self._taken = iter(batches), 0
        self._rest = sample.rows(slice(0))

    def take(self, count: int, total: int) -> NewLabels:
        """The labels of the next `count` of the file's `total` rows."""
        parts, held = [self._rest], len(self._rest.labels)
        while held < count and (batch := next(self._batches, None)):
            parts.append(batch)
            held += len(batch.labels)
        if held < count:
            raise _wrong_count(total, self._taken + held)
        both = NewLabels.joined(parts) if parts[1:] else self._rest
        self._rest, self._taken = both.rows(slice(count, None)), self._taken + count
        return both.rows(slice(count))

    def finish(self) -> None:
        """Refuses labels beyond those that were taken."""
        if surplus := sum(len(batch.labels) for batch in (self._rest, *self._batches)):
            raise _wrong_count(self._taken, self._taken + surplus)

    def whole(self, rows: int) -> NewLabels:
        labels = self.take(rows, rows)
        self.finish()
        return labels


def _wrong_count(rows: int, labels: int) -> ValueError:
    return ValueError(
        f"it has {rows:,} points, but {labels:,} labels were given. "
        "Give one for each row, non-finite rows included."
    )
