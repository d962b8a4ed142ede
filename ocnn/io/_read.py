"""From a file to arrays, and from arrays to `Points`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ocnn.io._files import PathLike, errors_name
from ocnn.io._formats import format_of
from ocnn.io._names import NORMALS, XYZ, find
from ocnn.io._table import Fields, Request, Table, holds
from ocnn.octree import Points


def read_points(
    path: PathLike,
    *,
    features: Sequence[str] = (),
    labels: str | None = None,
    normals: bool | None = None,
    columns: Sequence[str] | None = None,
    drop_nonfinite: bool = False,
) -> Points:
    """Reads a point file, or the vertices of a mesh, in the file's order and units.

    Coordinates are float32 if the file stores them so, and float64 otherwise.

    Args:
        path: A file with one of `SUFFIXES`, in any letter case.
        features: The fields that become the float32 columns of `features`, unscaled, such as
            `["intensity", "red"]`. Letter case does not matter.
        labels: The field that becomes the int64 `labels`, such as `"classification"`.
        normals: True requires normals, False skips them, None reads them if the file has them.
        columns: A name for each column of a text file, a plain NumPy array or a `.bin` scan.
        drop_nonfinite: Leave out the rows with a NaN or infinite coordinate.

    Raises:
        ValueError: The file is damaged or ambiguous, or lacks a field that was asked for.
    """
    path = Path(path)
    features = name_list(features)
    wanted = features if labels is None else [*features, labels]
    with errors_name(path):
        fields = read_table(path, Request(wanted, columns and name_list(columns))).fields
        if drop_nonfinite:
            finite = np.logical_and.reduce([np.isfinite(fields[axis]) for axis in XYZ])
            fields = {name: values[finite] for name, values in fields.items()}
        if normals is None:
            normals = all(name in fields for name in NORMALS)
        stored = np.result_type(np.float32, *(fields[axis] for axis in XYZ))
        return Points(
            _matrix(fields, XYZ, np.float32 if stored == np.float32 else np.float64),
            normals=_matrix(fields, NORMALS, np.float32) if normals else None,
            features=_matrix(fields, features, np.float32) if features else None,
            labels=None if labels is None else _labels(fields, labels),
        )


def read_fields(path: PathLike, *, columns: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Reads every per-point field, x, y and z included, as arrays of shape (N,).

    Names are in lower case, and values keep the file's types. `path` and `columns` are those of
    `read_points`.
    """
    path = Path(path)
    with errors_name(path):
        fields = read_table(path, Request(columns=columns and name_list(columns))).fields
    return {
        name: np.require(values, values.dtype.newbyteorder("="), "CAW")
        for name, values in fields.items()
    }


def name_list(names: Sequence[str]) -> list[str]:
    """A lone string is one name, not a sequence of letters."""
    return [names] if isinstance(names, str) else list(names)


def read_table(path: Path, request: Request) -> Table:
    """Reads a file of any format, and checks that it has coordinates."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a point file in it.")
    size = path.stat().st_size
    file_format = format_of(path)
    if size == 0:
        raise ValueError("the file is empty. Copy or export it again.")
    table = file_format.read(path, request)
    for axis in XYZ:
        _numbers(table.fields, axis)
    return table


def _numbers(fields: Fields, name: str) -> np.ndarray:
    values = fields[find(name, fields)]
    if values.dtype.kind not in "fiub":
        raise ValueError(
            f"the field {name!r} does not hold numbers: it starts with {values[:3].tolist()}. "
            "Replace its values with numbers, or choose another field."
        )
    return values


def _matrix(fields: Fields, names: Sequence[str], dtype: type) -> torch.Tensor:
    matrix: np.ndarray = np.empty((len(fields["x"]), len(names)), dtype)
    for column, name in enumerate(names):
        with np.errstate(over="ignore", invalid="ignore"):
            matrix[:, column] = _numbers(fields, name)
    return torch.from_numpy(matrix)


def _labels(fields: Fields, name: str) -> torch.Tensor:
    values = _numbers(fields, name)
    if not np.can_cast(values.dtype, np.int64) and not holds(np.dtype(np.int64), values):
        with np.errstate(invalid="ignore"):
            row = int(np.argmax(values.astype(np.int64) != values))
        raise ValueError(
            f"labels are whole numbers, but point {row + 1:,} has {values[row]} in {name!r}. "
            "Correct it, or choose another field."
        )
    return torch.from_numpy(values.astype(np.int64).reshape(-1, 1))
