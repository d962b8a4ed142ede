"""Labels in a file of their own, beside the points.

Semantic3D's `.labels` file has one whole number on each line. `kitti` has the binary `.label`.
"""

import re
from pathlib import Path

import numpy as np

from ocnn._conventions import label_places
from ocnn._support import replacing
from ocnn.io._errors import excerpt, naming_errors
from ocnn.io._fields import fits
from ocnn.io._formats.lines import Lines, encoding_of

_BATCH_SIZE = 1 << 20
_LABEL = re.compile(rb"\s*[-+]?\d{1,18}(\.0*)?\s*")


def path_for(table: Path) -> Path:
    return table.with_suffix(".labels")


def find(points: Path) -> Path | None:
    return next((place for place in label_places(points) if place.is_file()), None)


def check_none_beside(points: Path) -> None:
    """Refuses to write unlabelled points where they would be read with an existing label file."""
    if (label_file := find(points)) is not None:
        raise ValueError(
            f"the new points would be read with the old labels in {label_file}. "
            "Delete or move that file first, or write somewhere else."
        )


def check_count(path: Path, labels: float, points: int) -> None:
    """Refuses a file without a label for each point. A binary one may end within a label."""
    if labels != points:
        raise ValueError(
            f"it has {points:,} points, but {path} has {labels:,.10g} labels. "
            "Check that the two files belong together, and that both are whole."
        )


def read(path: Path, count: int) -> np.ndarray:
    """The int64 labels of a table of `count` points."""
    encoding, batches = encoding_of(path.read_bytes()), [np.empty(0, np.int64)]
    with path.open(encoding=encoding) as stream, naming_errors(Path(path.name)):
        first_line = 1
        while lines := stream.readlines(_BATCH_SIZE):
            text = "".join(lines).lstrip("\N{BYTE ORDER MARK}")
            batches.append(_parse(Lines.split(text.encode(), first_line)))
            first_line += len(lines)
    labels = np.concatenate(batches)
    check_count(path, len(labels), count)
    return labels


def write(path: Path, labels: np.ndarray) -> None:
    with replacing(path) as stream:
        for start in range(0, len(labels), _BATCH_SIZE):
            batch = labels[start : start + _BATCH_SIZE].tolist()
            stream.write("".join(f"{label}\n" for label in batch).encode())


def _parse(lines: Lines) -> np.ndarray:
    try:
        values = lines.matrix(1)[:, 0]
        if fits(np.dtype(np.int64), values):
            return values.astype(np.int64)
    except ValueError:
        pass  # The error below says what such a file should hold.
    row = next(row for row, text in enumerate(lines.texts) if not _LABEL.fullmatch(text))
    raise ValueError(
        f"line {lines.numbers[row]} is {excerpt(lines.texts[row])}. "
        "Save one whole number on each line."
    )
