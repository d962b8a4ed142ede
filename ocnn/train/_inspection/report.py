"""The tables that an inspection prints."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from ocnn._conventions import usual_label_field
from ocnn._support import printable, table
from ocnn.train._inspection.dataset import SPLITS, Dataset
from ocnn.train._inspection.summary import Summary, joint_range

_MOST_ROWS = 60


def format_report(data: Dataset, findings: Sequence[str]) -> str:
    splits = {name: files for name in SPLITS if (files := data.split(name))}
    if list(splits) == ["train"] and not data.layout.levels:
        splits = {"all": data.files}
    purpose = f"for {data.task}" if data.task else "without labels"
    parts = [
        [f"{data.layout.root}: {purpose}. {_unit(data.reading.unit)}"],
        _table(list(_sizes(splits))),
        _table(list(_fields(data.files))),
        _labels(data, splits),
        ["Worth a look:", *(f"- {text}" for text in findings)] if findings else [],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)


def _unit(unit: str) -> str:
    return f"Unit of length: {unit}." if unit else "Lengths are in the files' units."


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is aligned on the left, and the others on the right."""
    return table(rows, "<".ljust(len(rows[0]), ">"))


def _number(value: float, digits: int = 3) -> str:
    """`value` with that many significant digits, but with all of those before the point."""
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return f"{value:,.{digits}g}"


def _sizes(splits: Mapping[str, Sequence[Summary]]) -> Iterator[list[str]]:
    yield ["Split", "Files", "Points", "Median extent", "Spacing"]
    for name, files in splits.items():
        extent = np.median([file.high - file.low for file in files], axis=0)
        spacings = [file.spacing for file in files if file.spacing]
        yield [
            name,
            f"{len(files):,}",
            f"{sum(file.points for file in files):,}",
            " x ".join(map(_number, extent)),
            _number(median(spacings)) if spacings else "-",
        ]


def _fields(files: Sequence[Summary]) -> Iterator[list[str]]:
    yield ["Field", "Least", "Greatest", "Files", "No value"]
    low, high = np.min([f.low for f in files], 0), np.max([f.high for f in files], 0)
    for axis, least, greatest in zip("xyz", low, high, strict=True):
        yield [axis, _number(least, 6), _number(greatest, 6), f"{len(files):,}", ""]
    names = Counter(name for file in files for name in file.columns if name not in ("x", "y", "z"))
    for name, count in names.items():
        ends, missing = ["text", "text"], 0
        if any(name in file.fields for file in files):
            found = joint_range(files, name)
            ends = [_number(end, 6) if np.isfinite(end) else "-" for end in (found.low, found.high)]
            missing = found.missing
        yield [name, *ends, f"{count:,}", f"{missing:,}" if missing else ""]


def _labels(data: Dataset, splits: Mapping[str, Sequence[Summary]]) -> list[str]:
    counts: list[Counter[Any]]
    if data.task == "classification":
        title, counts = "Objects of each class", list(map(data.class_counts, splits.values()))
    else:
        fields = {data.label_field or usual_label_field(file.path) for file in data.files}
        title = f"Points by {' or '.join(sorted(fields))}"
        counts = list(map(data.counts, splits.values()))
    if not (labels := sorted(set().union(*counts))):
        return []
    rows = [[title, *(cell for name in splits for cell in (name, ""))]]
    for label in labels[:_MOST_ROWS]:
        rows.append([f"{label} {data.convention.names.get(label, '')}".rstrip()])
        for count in counts:
            rows[-1] += [f"{count[label]:,}", f"{count[label] / max(count.total(), 1):.1%}"]
    more = [f"and {len(labels) - _MOST_ROWS:,} more"] if labels[_MOST_ROWS:] else []
    return _table(rows) + more
