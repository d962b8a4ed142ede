"""Reading a point file as arrays or as `Points`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ocnn._conventions import NORMALS, XYZ
from ocnn.io._errors import PathLike, naming_errors
from ocnn.io._fields import Fields, fits
from ocnn.io._file import name_list, open_points, optional_names, source_format
from ocnn.io._metadata import Metadata
from ocnn.io._tables import Request
from ocnn.octree import Points


def read_points(
    path: PathLike,
    *,
    features: Sequence[str] = (),
    labels: str | None = None,
    normals: bool | None = None,
    columns: Sequence[str] | None = None,
    drop_nonfinite: bool = False,
    samples: int | None = None,
    seed: int = 0,
) -> Points:
    """Reads a point file, or the vertices of a mesh, in the file's order and units.

    Coordinates are float32 if the file stores them so, and float64 otherwise.

    Args:
        path: A file with one of `SUFFIXES`, in any letter case, or a folder of NumPy arrays with
            a `coord.npy`.
        features: The fields that become the float32 columns of `features`, unscaled, such as
            `["intensity", "red"]`. Letter case does not matter.
        labels: The field that becomes the int64 `labels`, such as `"classification"`.
        normals: None reads normals if the file has them, and False skips them. True requires
            them, and for a mesh that stores none computes them from its faces.
        columns: A name for each column of a text file, a plain NumPy array or a `.bin` scan.
        drop_nonfinite: Leave out the rows with a NaN or infinite coordinate, and in a scan on a map
            the records of 0, 0, 0.
        samples: Draw this many points evenly from a mesh's surface, with the normals of its
            faces, instead of reading its vertices.
        seed: Fixes which points `samples` draws.

    Returns:
        A `Points` on the CPU, with one point for each row of the file.

    Raises:
        ValueError: The file is damaged or ambiguous, or lacks a field that was asked for.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("site.csv").write_text("X,Y,Z,Intensity,Class\\n1.5,2,3,310,6\\n")
        >>> cloud = ocnn.io.read_points("site.csv", features=["intensity"], labels="class")
        >>> cloud.points.tolist(), cloud.features.tolist(), cloud.labels.tolist()
        ([[1.5, 2.0, 3.0]], [[310.0]], [[6]])
    """
    if samples is not None and samples < 1:
        raise ValueError(f"samples must be at least 1, not {samples}.")
    file = open_points(path, columns=columns, faces=bool(samples or normals))
    features = [file.numeric_field(name) for name in name_list(features)]
    label_field = None if labels is None else file.numeric_field(labels)
    # The labels of sampled points are not blended, even if their field is a feature too.
    corners = file.sampled(samples, seed)._whole([label_field]) if samples and label_field else None
    if samples:
        file = file.sampled(samples, seed, features)
    elif normals:
        file = file.with_normals()
    if normals is None:
        normals = all(name in file.fields for name in NORMALS)
    directions = [file.numeric_field(name) for name in NORMALS] if normals else []
    fields = file._whole([*XYZ, *directions, *features], label_field)
    if drop_nonfinite and samples is None:
        rows = file._has_position(fields)
        fields = {name: values[rows] for name, values in fields.items()}

    stored = np.result_type(np.float32, *(fields[axis] for axis in XYZ))
    with naming_errors(file.path):
        return Points(
            _matrix(fields, XYZ, np.float32 if stored == np.float32 else np.float64),
            normals=_matrix(fields, NORMALS, np.float32) if normals else None,
            features=_matrix(fields, features, np.float32) if features else None,
            labels=_labels((corners or fields)[label_field], labels) if label_field else None,
        )


def read_fields(path: PathLike, *, columns: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Reads every per-point field of a file, x, y and z included, in the file's own types.

    Use it to see what a file holds, and for values that float32 would round, such as GPS times.

    Args:
        path: What `read_points` takes.
        columns: A name for each column of a text file, a plain NumPy array or a `.bin` scan.

    Returns:
        An array of shape (N,) for each field, under the field's name in lower case.

    Raises:
        ValueError: The file is damaged or ambiguous.

    Example:
        >>> ocnn.io.write_points("a.ply", ocnn.octree.Points(torch.rand(5, 3), torch.rand(5, 3)))
        >>> list(ocnn.io.read_fields("a.ply"))
        ['x', 'y', 'z', 'nx', 'ny', 'nz']
    """
    fields = open_points(path, columns=columns)._whole()
    return {name: np.require(values, None, ["C", "A", "W"]) for name, values in fields.items()}


def read_metadata(path: PathLike, *, columns: Sequence[str] | None = None) -> Metadata:
    """Reads what a file declares of its coordinates, without reading its points.

    Args:
        path: What `read_points` takes.
        columns: What `read_points` is given for that file.

    Returns:
        Its coordinate system and its units, horizontal and vertical. A format without a place for
        them declares nothing.

    Raises:
        ValueError: The file is damaged.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("site.csv").write_text("X (m),Y (m),Z (ft)\\n1.5,2,3\\n")
        >>> metadata = ocnn.io.read_metadata("site.csv")
        >>> metadata.unit, metadata.vertical_unit
        (1.0, 0.3048)
    """
    path, request = Path(path), Request(optional_names(columns))
    with naming_errors(path):
        return source_format(path, request.columns).metadata(path, request)


def _matrix(fields: Fields, names: Sequence[str], dtype: type) -> torch.Tensor:
    matrix: np.ndarray = np.empty((len(fields["x"]), len(names)), dtype)
    for column, name in enumerate(names):
        with np.errstate(over="ignore", invalid="ignore"):
            matrix[:, column] = fields[name]
    return torch.from_numpy(matrix)


def _labels(values: np.ndarray, name: str | None) -> torch.Tensor:
    if not np.can_cast(values.dtype, np.int64) and not fits(np.dtype(np.int64), values):
        with np.errstate(invalid="ignore"):
            row = int(np.argmax(values.astype(np.int64) != values))
        raise ValueError(
            f"labels are whole numbers, but point {row + 1:,} has {values[row]} in {name!r}. "
            "Correct it, or choose another field."
        )
    return torch.from_numpy(values.astype(np.int64).reshape(-1, 1))
