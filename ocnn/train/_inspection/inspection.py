"""`inspect_data`, its result, and the tables that it prints."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from ocnn._conventions import parse_units, usual_label_field
from ocnn._support import printable, replacing, suggest, table
from ocnn.train._inspection.dataset import SPLITS, Dataset, find_layout, read_dataset
from ocnn.train._inspection.findings import find_suspicious
from ocnn.train._inspection.proposal import config_text, propose
from ocnn.train._inspection.summary import Summary, joint_range

_TASKS = ("segmentation", "classification")
_HEADING = "Chosen from the data by `ocnn inspect`."

_MOST_ROWS = 60


class Inspection:
    """What `inspect_data` found. Printing it gives the report of `ocnn inspect`.

    The splits are "train" and "val", "test" if there is one besides, and "other" for files that lie
    beside those. Without folders for the splits, all files are "train". Points that are withheld
    or not finite are not counted.

    Args:
        data: What was read. `inspect_data` passes it.

    Attributes:
        task: "segmentation" or "classification", or None if there are no labels.
        files: The files of each split that could be read.
        points: The number of points in each split.
        labels: For each split, the points with each label, or the objects in each class's folder.
        fields: The least and the greatest value of each field of numbers but x, y and z.
        spacing: The typical distance between points, or None if the files have only a few.
        findings: A sentence on each thing that is suspicious.
        failed: The files that could not be read, each with the cause.
    """

    def __init__(self, data: Dataset) -> None:
        self._data = data
        splits = {name: files for name in SPLITS if (files := data.split(name))}
        count = data.class_counts if data.task == "classification" else data.counts
        names = dict.fromkeys(name for file in data.files for name in file.fields)
        ranges = {name: joint_range(data.files, name) for name in names}
        self.task = data.task
        self.files = {name: [file.path for file in files] for name, files in splits.items()}
        self.points = {name: sum(file.points for file in files) for name, files in splits.items()}
        self.labels = {name: dict(sorted(count(files).items())) for name, files in splits.items()}
        self.fields = {name: (r.low, r.high) for name, r in ranges.items() if r.low <= r.high}
        self.spacing = data.spacing
        self.findings = find_suspicious(data)
        self.failed = data.failed

    def __str__(self) -> str:
        return format_report(self._data, self.findings)

    def write_config(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a commented config that suits the data, for `load_config` and `ocnn train`.

        Args:
            path: A new YAML file. Missing folders are made.
            overwrite: Whether to replace a file that is there.

        Raises:
            FileExistsError: Something is at `path` already. It is left as it is.
            ValueError: Nothing can be trained on these files. The message says why.
        """
        path = Path(path).expanduser()
        text = config_text(_HEADING, propose(self._data))
        with replacing(path) as file:
            file.write(text.encode())
            if not overwrite:
                check_is_new(path)


def check_is_new(path: Path) -> None:
    """A config is there to be edited, so not even an earlier one of `inspect` is replaced."""
    if os.path.lexists(path):
        raise FileExistsError(
            f"{path} exists, and is left as it is. Name a new file, or give --overwrite."
        )


def inspect_data(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    task: str | None = None,
    label_field: str | None = None,
    columns: Sequence[str] | None = None,
    file_unit: str = "",
) -> Inspection:
    """Reads point files, and tells what they hold and what is suspicious in them.

    Folders named like `train`, `val` and `test` are the splits. A file that cannot be read is
    reported, and does not stop the others.

    Args:
        paths: Point files, or folders that are searched for them.
        task: "segmentation" or "classification". By default, files with several labels each are
            for the first, and others in two or more folders are for the second.
        label_field: The field with the labels; by default the first of the usual ones that varies.
        columns: A name for each column of the files that have no header.
        file_unit: The unit of the files, such as "foot", in place of what they declare. In
            "metre,foot", the second is that of z.

    Returns:
        The figures and the findings, which can also write a config.

    Raises:
        FileNotFoundError: One of `paths` does not exist, or holds no point files.
        ValueError: No file can be read, or none has labels in `label_field`.

    Example:
        >>> from ocnn.train import inspect_data, load_config
        >>> cloud = ocnn.octree.Points(torch.rand(900, 3), labels=torch.arange(900)[:, None] % 2)
        >>> ocnn.io.write_points("scans/a.ply", cloud)
        >>> inspection = inspect_data("scans")
        >>> inspection.labels
        {'train': {0: 450, 1: 450}}
        >>> inspection.write_config("site.yaml")
        >>> load_config("site.yaml").data.classes
        {'class 0': [0], 'class 1': [1]}
    """
    if task not in (None, *_TASKS):
        raise ValueError(f"task cannot be {task!r}. {suggest(task, _TASKS)}")
    if file_unit:
        parse_units(file_unit, "file_unit")
    layout = find_layout([paths] if isinstance(paths, str | os.PathLike) else paths)
    names = list(columns) if columns else None
    return Inspection(read_dataset(layout, task, label_field, names, file_unit))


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
