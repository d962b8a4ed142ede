"""Rows that come a batch at a time: those of a file, and the labels for its copy."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ocnn.io._core.table import Fields, NewLabels, Table

BATCH_POINTS = 1_000_000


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
    rows = len(next(iter(table.fields.values())))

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
