"""`inspect_data` and its result."""

import os
from collections.abc import Sequence
from pathlib import Path

from ocnn._conventions import parse_units
from ocnn._support import replacing, suggest
from ocnn.train._inspection.config_text import config_text
from ocnn.train._inspection.dataset import SPLITS, Dataset, read_dataset
from ocnn.train._inspection.findings import find_suspicious
from ocnn.train._inspection.layout import find_layout
from ocnn.train._inspection.proposal import propose
from ocnn.train._inspection.report import format_report
from ocnn.train._inspection.summary import joint_range

_TASKS = ("segmentation", "classification")
_HEADING = "Chosen from the data by `ocnn inspect`."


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
