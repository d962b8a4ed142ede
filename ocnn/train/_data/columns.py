"""Whether `data.columns` describes a file, since a model also meets files of other layouts."""

import re
import warnings
from pathlib import Path

import ocnn.io
from ocnn._conventions import RGB, canonical, takes_columns
from ocnn.train._config import DataConfig

_XYZ = ["x", "y", "z"]
_NEVER_LABELS = {*_XYZ, *RGB, "nx", "ny", "nz", "intensity"}
_BINARY_TABLES = (".npy", ".npz", ".bin")


def column_choices(path: Path, data: DataConfig) -> list[list[str] | None]:
    """The values of `columns=` to try for a file, best first. None leaves the naming to the file.

    A table takes the one choice that has as many names as it has columns.
    """
    suffix = path.suffix.lower()
    if not data.columns or not takes_columns(path):
        return [None]
    label, names = canonical(data.label_field or "label"), list(map(canonical, data.columns))
    if suffix not in _BINARY_TABLES and (header := _header(path)):
        if _renames(header, names, label):
            return [data.columns]
        if len(header) == len(names):
            warnings.warn(
                f"{path} is read by its header, {header}, which contradicts data.columns. "
                "If the header is wrong, correct or delete it.",
                stacklevel=2,
            )
        return [None]
    choices: list[list[str] | None] = [data.columns]
    if label in names:
        choices.append([name for name in data.columns if canonical(name) != label])
    if suffix in (".npy", ".npz") and names[:3] == _XYZ:
        # Named arrays need no columns, and a plain one starts with x, y and z either way.
        choices.append(None)
    return choices


def _header(path: Path) -> list[str] | None:
    """The names that a text file gives its own columns."""
    with path.open("rb") as file:
        # Only ASCII words are looked for, which UTF-16 pads with zero bytes.
        lines = file.read(4096).replace(b"\0", b"").splitlines()
    words = ({canonical(w.decode()) for w in re.findall(rb"[A-Za-z]\w*", line)} for line in lines)
    if not any(found >= {*_XYZ} for found in words):
        return None
    try:
        names = list(ocnn.io.read_fields(path))
    except ValueError:
        return None  # The line may be a title, and data.columns what makes the file readable.
    return None if any(name.startswith("column_") for name in names) else names


def _renames(header: list[str], names: list[str], label: str) -> bool:
    """Whether `names` are the header's own columns, in place, though some under other names."""
    return len(header) == len(names) and all(
        old == new or not (old in names or new in header or (new == label and old in _NEVER_LABELS))
        for old, new in zip(header, names, strict=True)
    )
