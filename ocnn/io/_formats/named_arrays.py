"""A cloud as several named arrays, which is what an NPZ archive and a folder of NPY files hold."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ocnn.io._core import (
    NORMALS,
    RGB,
    XYZ,
    Fields,
    NewLabels,
    canonical,
    from_records,
    label_column,
    named_fields,
    to_records,
)
from ocnn.io._formats.npy import columns_of

_POINT_ARRAYS = ("points", "xyz", "coord", "coords", "pos", "positions", "vertices")
_TRIPLES = {
    **dict.fromkeys(("normals", "normal"), NORMALS),
    **dict.fromkeys(("colors", "color", "colours", "colour", "rgb"), RGB),
}
_MESH_ARRAYS = ("faces", "mesh", "triangles")
_PER_POINT = (*_TRIPLES, "label", "segment")

GEOMETRY = (*_POINT_ARRAYS, *XYZ, "normals", "normal")
"""The arrays that are used without being asked for."""


def fields_of(path: Path, arrays: Fields, columns: Sequence[str] | None) -> Fields:
    """The coordinates, and every other array that has a row for each point."""
    main = points_key(arrays)
    if main is None:
        found = [(key, arrays[key]) for axis in XYZ for key in arrays if canonical(key) == axis]
        if any(values.ndim != 1 or len(values) != len(found[0][1]) for _, values in found):
            raise ValueError(
                "its arrays x, y and z differ in shape. Save one value a point in each."
            )
    else:
        found = list(columns_of(arrays[main], columns).items())
    count = len(found[0][1])
    others: list[tuple[str, np.ndarray]] = []
    for key, array in arrays.items():
        name = canonical(key)
        if key == main or name in _MESH_ARRAYS or (main is None and name in XYZ):
            continue
        if array.shape[:1] != (count,):
            if name in _PER_POINT and _is_for_points(array, arrays):
                where = f"{key}.npy" if path.is_dir() else f"array {key!r}"
                raise ValueError(
                    f"it has {count:,} points, but its {where} has the shape {array.shape}. "
                    "Save it with a row for each point, or under another name."
                )
        elif name in _TRIPLES and array.shape[1:] in ((3,), (4,)):
            others += zip((*_TRIPLES[name], f"{name}_3"), array.T, strict=False)
        elif array.dtype.names:
            others += from_records(array).items()
        elif array.size or array.ndim == 1:
            others.append((key, array))
    if main is not None and columns is None and not arrays[main].dtype.names:
        # The name of an array counts for more than one that was guessed from a column's values.
        taken = {name for name, _ in others} - {*XYZ}
        found = [("" if name in taken else name, values) for name, values in found]
    return named_fields(found + others)


def labelled_arrays(arrays: Fields, new: NewLabels) -> Fields:
    """The arrays that new labels change or add."""
    changed: Fields = {}
    for one in new.each():
        key, array = _labelled_array(arrays | changed, one)
        changed[key] = array
    return changed


def _is_for_points(array: np.ndarray, arrays: Fields) -> bool:
    """False for the label or colour of a whole object, those of faces, and names of classes."""
    faces = [other.shape[:1] for key, other in arrays.items() if canonical(key) in _MESH_ARRAYS]
    return array.size > 4 and array.dtype.kind not in "US" and array.shape[:1] not in faces


def _labelled_array(arrays: Fields, new: NewLabels) -> tuple[str, np.ndarray]:
    labels, field = new.labels, new.field
    if (key := points_key(arrays)) is not None:
        columns = columns_of(arrays[key], new.columns)
        if new.position(list(columns)) < len(columns):
            return key, to_records(new.set_in(columns))
    if (position := new.position(list(arrays))) < len(arrays):
        key = list(arrays)[position]
        if arrays[key].shape not in ((len(labels),), (len(labels), 1)):
            raise ValueError(f"its array {key!r} is not one value a point. Name another field.")
        return key, label_column(labels, arrays[key].dtype).reshape(arrays[key].shape)
    return "labels" if field == "label" else field, label_column(labels)


def points_key(arrays: Fields) -> str | None:
    """The array that holds the coordinates; None if x, y and z are arrays of their own."""
    keys = {canonical(key): key for key in arrays}
    if all(axis in keys for axis in XYZ):
        return None
    for name in _POINT_ARRAYS:
        if name in keys:
            return keys[name]
    if len(arrays) == 1 and keys.keys().isdisjoint(_TRIPLES):
        return next(iter(arrays))
    # An array of any name is the coordinates if all others have one value for each of its rows.
    for key, array in arrays.items():
        shapes = {other.shape for other in arrays.values() if other is not array}
        is_table = array.dtype.names or (array.ndim == 2 and array.shape[1] >= 3)
        per_row = {array.shape[:1], (*array.shape[:1], 1)}
        if is_table and shapes <= per_row and canonical(key) not in (*_TRIPLES, *_MESH_ARRAYS):
            return key
    raise ValueError(
        f"none of its arrays ({', '.join(arrays)}) is clearly the coordinates. "
        "Save them as 'points', or as 'x', 'y' and 'z'."
    )
