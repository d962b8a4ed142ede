"""Writing `Points` to a new file, and copying a file with new labels."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ocnn._conventions import (
    NORMALS,
    WRITABLE_SUFFIXES,
    XYZ,
    canonical,
    file_type,
    is_mesh_format,
    is_point_suffix,
    labelled_path,
    usual_label_field,
    without_copc,
)
from ocnn.io._convert import colour_range, convert
from ocnn.io._errors import PathLike, check_distinct, naming_errors, warn
from ocnn.io._fields import Fields, check_new_name, fits, label_column
from ocnn.io._file import PointFile, name_list, optional_names, source_format
from ocnn.io._formats import ARRAY_FOLDER, format_of
from ocnn.io._tables import LabelStream, NewLabels, Request, Table
from ocnn.octree import Points

Values = torch.Tensor | np.ndarray | Sequence[float]


def write_points(
    path: PathLike,
    points: Points,
    *,
    features: Sequence[str] | None = None,
    labels: str | None = None,
) -> None:
    """Writes a cloud with its normals, features and labels, in the format of `path`'s suffix.

    The file appears complete or not at all. `read_points` with the same `features` and `labels`
    reads it back, so values are never rescaled: colours that are not in the format's own range
    get a warning.

    Args:
        path: The file to create or replace. Missing folders are made.
        points: The cloud, on any device. A batch of several gets the field `batch_id`.
        features: A name for each column of `points.features`; by default `features_0` onwards.
        labels: The name of the label field; by default "classification" in LAS and LAZ, and
            "label" elsewhere.

    Raises:
        ValueError: The format is only read, or cannot hold these fields or values.

    Example:
        >>> cloud = ocnn.octree.Points(torch.rand(5, 3), features=torch.ones(5, 1))
        >>> ocnn.io.write_points("scan.pcd", cloud, features=["intensity"])
        >>> ocnn.io.read_points("scan.pcd", features=["intensity"]).features.shape
        torch.Size([5, 1])
    """
    path = Path(path)
    with naming_errors(path):
        file_format = format_of(path)
        if file_format.write is None or not file_type(path).is_writable:
            writable = ", ".join(WRITABLE_SUFFIXES)
            raise ValueError(f"this format is only read. Write one of {writable}.")
        if without_copc(path) != path:
            raise ValueError(f"COPC is only read. Write {without_copc(path).name}.")
        fields = _fields_of(points, features, labels or usual_label_field(path))
        file_format.write(path, Table(fields))
    expected, found = file_type(path).colour_range, colour_range(fields)
    if expected and found and found != expected:
        warn(
            path,
            f"other programs expect its colours to run from 0 to {expected}, and these stay "
            f"within {found}. They were written as they are; for display, multiply them by "
            f"{expected} / {found} first.",
        )


def write_labels(
    source: PathLike,
    destination: PathLike,
    labels: torch.Tensor | np.ndarray | Sequence[int],
    field: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    confidence: torch.Tensor | np.ndarray | Sequence[float] | None = None,
    floats: Mapping[str, Values] | None = None,
    drop_nonfinite: bool = False,
) -> Path:
    """Copies a point file with one field set to `labels`.

    Everything else in the file is kept: other fields, row order, faces, and a LAS header with its
    coordinate system. The copy appears complete or not at all, and never replaces the source.

    Args:
        source: The file, or the folder of arrays, that was read.
        destination: The copy. Another suffix than the source's converts the points and their
            fields, with colours in the new format's range. LAS and PLY get the source's coordinate
            system, and LAS an intensity in its own range. E57, PTS, OFF, OBJ and STL are only
            read, so ".ply" is appended to such a name, and ".copc.laz" becomes ".laz".
            Labels that belong in a `.label` or `.labels` file go to one beside the copy. The copy
            of a folder of arrays is a folder.
        labels: A whole number for each row of `source`, of shape (N,) or (N, 1).
        field: The field to set, which is added if missing; by default "classification" in LAS
            and LAZ, and "label" elsewhere.
        columns: What `read_points` was given for `source`.
        confidence: A number for each row, for a float32 field "confidence" that is set as well.
        floats: Further float32 fields to set, by name, each with a number for each row.
        drop_nonfinite: In a conversion to LAS or LAZ, which cannot hold them, leave out the rows
            that `read_points` would, with a warning, instead of refusing the file.

    Returns:
        The path of the copy.

    Raises:
        ValueError: The labels do not match the rows or do not fit the field, or the copy would
            replace the source.

    Example:
        >>> ocnn.io.write_points("scan.ply", ocnn.octree.Points(torch.rand(3, 3)))
        >>> copy = ocnn.io.write_labels("scan.ply", "labelled/scan.ply", [2, 2, 6])
        >>> ocnn.io.read_fields(copy)["label"].tolist()
        [2, 2, 6]
    """
    named = [] if confidence is None else [("confidence", confidence)]
    with naming_errors(Path(source)):
        new = _batch(labels, [*named, *(floats or {}).items()])
    return _copy(source, destination, new, [new], field, optional_names(columns), drop_nonfinite)


def write_label_batches(
    source: PathLike | PointFile,
    destination: PathLike,
    batches: Iterable[Values | tuple[Values, ...]],
    field: str | None = None,
    *,
    possible: Values | None = None,
    confidence: bool = False,
    floats: Sequence[str] = (),
    drop_nonfinite: bool = False,
) -> Path:
    """Copies a point file as `write_labels` does, with labels that come a batch at a time.

    From LAS, LAZ, COPC, E57 or binary PLY to LAS, LAZ or PLY, the memory does not depend on the
    file's size. An error, also one that `batches` raises, leaves no part of the copy.

    Args:
        source: The file, or what `open_points` gave for it.
        destination: As for `write_labels`.
        batches: The labels of the rows in their order, in arrays of any length.
        field: As for `write_labels`.
        possible: Every label that may occur, from which the field's type is chosen. By default it
            is one that holds any int32.
        confidence: Whether each batch is a pair of the labels and a confidence for each.
        floats: The names of further float32 fields. Each batch is then a tuple of the labels, any
            confidence, and the values of each of these.
        drop_nonfinite: As for `write_labels`.

    Returns:
        The path of the copy.

    Raises:
        ValueError: As for `write_labels`, or a label lies beyond those that are `possible`.

    Example:
        >>> ocnn.io.write_points("scan.ply", ocnn.octree.Points(torch.eye(3)))
        >>> file = ocnn.io.open_points("scan.ply")
        >>> batches = (2 + 4 * (batch["z"] > 0.5) for batch in file.batches(["z"], size=2))
        >>> copy = ocnn.io.write_label_batches(file, "labelled/scan.ply", batches)
        >>> ocnn.io.read_fields(copy)["label"].tolist()
        [2, 2, 6]
    """
    ends = _whole_numbers([-(2**31), 2**31 - 1] if possible is None else possible)
    names = ["confidence"] * confidence + name_list(floats)
    sample = _batch(ends, [(name, np.zeros(len(ends))) for name in names])

    def checked(batch: Any) -> NewLabels:
        labels, *others = batch if names else [batch]
        if len(others) != len(names):
            raise ValueError(f"each batch must be a tuple of the labels, {', '.join(names)}.")
        new = _batch(labels, zip(names, others, strict=True))
        if len(new.labels) and not ends.min() <= new.labels.min() <= new.labels.max() <= ends.max():
            raise ValueError(
                f"its labels run from {new.labels.min()} to {new.labels.max()}, beyond "
                f"{ends.min()} to {ends.max()}. List them all in possible=."
            )
        return new

    columns = source._request.columns if isinstance(source, PointFile) else None
    return _copy(source, destination, sample, map(checked, batches), field, columns, drop_nonfinite)


def _copy(
    file: PathLike | PointFile,
    destination: PathLike,
    sample: NewLabels,
    batches: Iterable[NewLabels],
    field: str | None,
    columns: Sequence[str] | None,
    drop_nonfinite: bool,
) -> Path:
    source = file.path if isinstance(file, PointFile) else Path(file)
    destination = Path(destination)
    with naming_errors(source):
        origin = source_format(source, columns)
    if origin is ARRAY_FOLDER and not is_point_suffix(destination):
        target = ARRAY_FOLDER
    elif destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Name the file to write in it.")
    else:
        destination = labelled_path(destination)
        with naming_errors(destination):
            target = format_of(destination)

    def all_batches() -> Iterator[NewLabels]:
        yield from batches
        if isinstance(file, PointFile):
            file.check_unchanged()

    field = field or usual_label_field(destination)
    sample = dataclasses.replace(sample, field=field, columns=columns)
    sound_fields = set(file._sound_fields if isinstance(file, PointFile) else ())
    labels = LabelStream(sample, all_batches(), sound_fields)
    with naming_errors(source):
        if canonical(field) in map(canonical, sample.floats):
            raise ValueError(f"the labels cannot share the field {field!r}. Name another.")
        check_distinct(source, destination)
        if origin is target and target.relabel and target.can_relabel(source, destination):
            target.relabel(source, destination, labels)
        else:
            # Only meshes have to be opened again, for their faces.
            if not isinstance(file, PointFile) or is_mesh_format(source):
                file = PointFile(source, Request(columns, triangles=True))
            convert(file, destination, labels, target, drop_nonfinite)
    return destination


def _array(values: Values) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    tensor = values.detach().cpu()
    # Most of the formats have no 16-bit floats.
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).numpy()


def _whole_numbers(labels: Values) -> np.ndarray:
    values = _array(labels)
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise ValueError(f"labels must have shape (N,) or (N, 1), not {values.shape}.")
    is_whole = np.can_cast(values.dtype, np.int64)
    if not (is_whole or (values.dtype.kind in "fu" and fits(np.dtype(np.int64), values))):
        raise ValueError("labels must be whole numbers. For scores, take the argmax first.")
    return values.astype(np.int64, copy=False).reshape(-1)


def _batch(labels: Values, floats: Iterable[tuple[str, Values]]) -> NewLabels:
    """Labels that do not have their field yet."""
    numbers = _whole_numbers(labels)
    fields: Fields = {}
    for name, given in floats:
        values = _array(given)
        if values.shape not in (numbers.shape, (*numbers.shape, 1)):
            raise ValueError(
                f"{name} must have one number for each of the {len(numbers):,} labels, not the "
                f"shape {values.shape}."
            )
        if canonical(name) in map(canonical, fields):
            raise ValueError(f"two fields would be named {canonical(name)!r}. Rename one.")
        fields[name] = values.astype(np.float32, copy=False).reshape(-1)
    return NewLabels(numbers, "", floats=fields)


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
        check_new_name(name)
        if canonical(name) in fields:
            raise ValueError(f"two fields would be named {canonical(name)!r}. Rename one.")
        fields[canonical(name)] = values
    return fields
