"""From `Points` to a new file, and from a file and labels to a labelled copy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ocnn.io._files import PathLike, check_distinct, errors_name
from ocnn.io._formats import FORMATS, format_of, labelled_path
from ocnn.io._names import NORMALS, XYZ, canonical, check_writable
from ocnn.io._read import name_list, optional_names, read_table, source_format
from ocnn.io._table import Fields, Labelling, Request, Table, holds, label_column, named_fields
from ocnn.octree import Points


def write_points(
    path: PathLike,
    points: Points,
    *,
    features: Sequence[str] | None = None,
    labels: str | None = None,
) -> None:
    """Writes a cloud with its normals, features and labels, in the format of `path`'s suffix.

    The file appears complete or not at all. `read_points` with the same `features` and `labels`
    reads it back.

    Args:
        path: The file to create or replace. Missing folders are made.
        points: The cloud, on any device. A batch of several gets the field `batch_id`.
        features: A name for each column of `points.features`; by default `features_0` onwards.
        labels: The name of the label field; by default "classification" in LAS and LAZ, and
            "label" elsewhere.
    """
    path = Path(path)
    with errors_name(path):
        file_format = format_of(path)
        if file_format.write is None:
            writable = [suffix for suffix, other in FORMATS.items() if other.write]
            raise ValueError(f"this format is only read. Write one of {', '.join(writable)}.")
        fields = _fields_of(points, features, labels or file_format.label_field)
        file_format.write(path, Table(fields))


def write_labels(
    source: PathLike,
    destination: PathLike,
    labels: torch.Tensor | np.ndarray | Sequence[int],
    field: str | None = None,
    *,
    columns: Sequence[str] | None = None,
) -> Path:
    """Copies a point file with one field set to `labels`, and returns the path of the copy.

    Everything else in the file is kept: other fields, row order, faces, and a LAS header with its
    coordinate system. The copy appears complete or not at all, and never replaces the source.

    Args:
        source: The file that was read.
        destination: The copy. Another suffix than the source's converts the points and their
            fields. OFF, OBJ, STL and PTS have no place for labels, so ".ply" is appended to such
            a name. A `.bin` scan gets a `.label` file beside it.
        labels: A whole number for each row of `source`, of shape (N,) or (N, 1).
        field: The field to set, which is added if missing; by default "classification" in LAS
            and LAZ, and "label" elsewhere.
        columns: What `read_points` was given for `source`.
    """
    source, destination = Path(source), Path(destination)
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Name the file to write in it.")
    destination = labelled_path(destination)
    with errors_name(destination):
        target = format_of(destination)
    with errors_name(source):
        labelling = Labelling(
            _whole_numbers(labels), field or target.label_field, optional_names(columns)
        )
        is_same_format = source_format(source, labelling.columns) is target
        check_distinct(source, destination)
        assert target.relabel is not None and target.write is not None
        if is_same_format:
            target.relabel(source, destination, labelling)
        else:
            table = read_table(source, Request(columns=labelling.columns, triangles=True))
            fields = named_fields(labelling.set_in(table.fields).items())
            target.write(destination, Table(fields, table.triangles))
    return destination


def _array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    # No file format here has the 16-bit floats.
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).numpy()


def _whole_numbers(labels: torch.Tensor | np.ndarray | Sequence[int]) -> np.ndarray:
    values = _array(labels) if isinstance(labels, torch.Tensor) else np.asarray(labels)
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise ValueError(f"labels must have shape (N,) or (N, 1), not {values.shape}.")
    if values.dtype.kind not in "fiub" or not holds(np.dtype(np.int64), values):
        raise ValueError("labels must be whole numbers. For scores, take the argmax first.")
    return values.astype(np.int64, copy=False).reshape(-1)


def _fields_of(points: Points, features: Sequence[str] | None, labels: str) -> Fields:
    width = 0 if points.features is None else points.features.shape[1]
    names = [f"features_{i}" for i in range(width)] if features is None else name_list(features)
    if len(names) != width:
        raise ValueError(f"the cloud has {width} feature column(s), but {len(names)} are named.")
    columns: list[tuple[str, np.ndarray]] = []
    for group, matrix in (
        (XYZ, points.points),
        (NORMALS, points.normals),
        (names, points.features),
    ):
        if matrix is not None:
            columns += zip(group, _array(matrix).T, strict=True)
    if points.labels is not None:
        columns.append((labels, label_column(_whole_numbers(points.labels))))
    if points.batch_id is not None and points.batch_size > 1:
        columns.append(("batch_id", label_column(_whole_numbers(points.batch_id))))

    fields: Fields = {}
    for name, values in columns:
        check_writable(name)
        if canonical(name) in fields:
            raise ValueError(f"two fields would be named {canonical(name)!r}. Rename one.")
        fields[canonical(name)] = values
    return fields
