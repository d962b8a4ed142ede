"""Whether `data.columns` describes a file, since a model also meets files of other layouts."""

import warnings
from pathlib import Path

import numpy as np

import ocnn.io
from ocnn._conventions import NORMALS, RGB, XYZ, canonical, takes_columns
from ocnn.train._config import DataConfig

_NEVER_LABELS = {*XYZ, *RGB, *NORMALS, "intensity"}


def columns_for(path: Path, data: DataConfig) -> list[str] | None:
    """The value of `columns=` for a file. None leaves the naming to the file.

    A table that is one column short of `data.columns` is taken to lack its labels.
    """
    if not data.columns or not takes_columns(path):
        return None
    label, names = canonical(data.label_field or "label"), list(map(canonical, data.columns))
    unlabelled = [name for name in data.columns if canonical(name) != label]
    suffix = path.suffix.lower()
    if suffix == ".bin":
        return unlabelled if label in names and _lacks_labels(path, names, label) else data.columns
    width, header = ocnn.io.read_header(path)
    if header and not any(name.startswith("column_") for name in header):
        if _renames(header, names, label):
            return data.columns
        if len(header) == len(names):
            warnings.warn(
                f"{path} is read by its header, {header}, which contradicts data.columns. "
                "If the header is wrong, correct or delete it.",
                stacklevel=2,
            )
        return None
    if width in (None, len(names)):
        return data.columns
    if width == len(unlabelled):
        return unlabelled
    # Named arrays need no columns, and a plain one starts with x, y and z either way.
    return None if suffix in (".npy", ".npz") and names[:3] == [*XYZ] else data.columns


def _lacks_labels(path: Path, names: list[str], label: str) -> bool:
    """A `.bin` scan does not store its width, which shows in its size and in whole labels."""
    values = path.stat().st_size / 4
    if not values or values % (len(names) - 1):
        return False
    if values % len(names):
        return True
    labels = np.memmap(path, "<f4", "r")[names.index(label) :: len(names)]
    return not np.array_equal(labels, labels.round(), equal_nan=True)


def _renames(header: list[str], names: list[str], label: str) -> bool:
    """Whether `names` are the header's own columns, in place, though some under other names."""
    return len(header) == len(names) and all(
        old == new or not (old in names or new in header or (new == label and old in _NEVER_LABELS))
        for old, new in zip(header, names, strict=True)
    )
