"""The `.labels` file beside a table, as Semantic3D has it: one whole number on each line."""

import re
from pathlib import Path

import numpy as np

from ocnn._conventions import label_places
from ocnn._support import replacing
from ocnn.io._core import Lines, encoding_of, excerpt, fits, naming_errors

_BATCH_SIZE = 1 << 20
_LABEL = re.compile(rb"\s*[-+]?\d{1,18}(\.0*)?\s*")


def path_for(table: Path) -> Path:
    return table.with_suffix(".labels")


def find(table: Path) -> Path | None:
    return next((place for place in label_places(table) if place.is_file()), None)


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
    if len(labels) != count:
        raise ValueError(
            f"it has {count:,} points, but {path} has {len(labels):,} labels. "
            "Check that the two files belong together, and that both are whole."
        )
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
