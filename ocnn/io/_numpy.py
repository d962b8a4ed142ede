"""NPY and NPZ. Pickled arrays are never loaded."""

import contextlib
import math
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ocnn._atomic import replacing
from ocnn.io._files import check_size, damaged
from ocnn.io._names import NORMALS, RGB, XYZ, canonical
from ocnn.io._table import (
    Fields,
    Labelling,
    Request,
    Table,
    column_names,
    from_records,
    label_column,
    named_fields,
    to_records,
)

_POINT_ARRAYS = ("points", "xyz", "coord", "coords", "pos", "positions", "vertices")
_TRIPLES = {
    **dict.fromkeys(("normals", "normal"), NORMALS),
    **dict.fromkeys(("colors", "color", "colours", "colour", "rgb"), RGB),
}
_MESH_ARRAYS = ("faces", "mesh", "triangles")
_BLOCK_BYTES = 1 << 24


def read_npy(path: Path, request: Request) -> Table:
    with path.open("rb") as stream:
        array = _load(stream, path.stat().st_size)
    return Table(named_fields(_columns(array, request.columns).items()))


def write_npy(path: Path, table: Table) -> None:
    """Bare coordinates make a plain (N, 3) array; more fields make a structured one."""
    fields = _without_objects(table.fields)
    plain = tuple(fields) == XYZ
    with replacing(path) as stream:
        np.save(stream, np.stack(list(fields.values()), axis=1) if plain else to_records(fields))


def relabel_npy(source: Path, destination: Path, labelling: Labelling) -> None:
    with source.open("rb") as stream:
        array = _load(stream, source.stat().st_size)
    with replacing(destination) as copy:
        np.save(copy, to_records(labelling.set_in(_columns(array, labelling.columns))))


def read_npz(path: Path, request: Request) -> Table:
    with _archive(path) as archive:
        return Table(_archive_fields(_arrays(archive), request.columns))


def write_npz(path: Path, table: Table) -> None:
    """Uses the array names of `Points.save` and of the public training recipes."""
    fields = _without_objects(table.fields)
    arrays = {}
    for key, names in (("points", XYZ), ("normals", NORMALS), ("colors", RGB)):
        if all(name in fields for name in names):
            arrays[key] = np.stack([fields.pop(name) for name in names], axis=1)
    arrays |= {"labels" if name == "label" else name: values for name, values in fields.items()}
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for key, array in arrays.items():
            _add(archive, key, array)


def relabel_npz(source: Path, destination: Path, labelling: Labelling) -> None:
    with (
        replacing(destination) as stream,
        _archive(source) as archive,
        zipfile.ZipFile(stream, "w") as copy,
    ):
        arrays = _arrays(archive)
        labelling.check_count(len(next(iter(_archive_fields(arrays, labelling.columns).values()))))
        key, array = _labelled_array(arrays, labelling)
        for member in archive.infolist():
            if member.filename != f"{key}.npy":
                entry = zipfile.ZipInfo(member.filename)
                entry.compress_type = member.compress_type
                with archive.open(member) as old, copy.open(entry, "w", force_zip64=True) as new:
                    shutil.copyfileobj(old, new)
        _add(copy, key, array)


def _labelled_array(arrays: Fields, labelling: Labelling) -> tuple[str, np.ndarray]:
    """The one array of an archive that changes or is added, and its key."""
    labels, field = labelling.labels, labelling.field
    if (key := _points_key(arrays)) is not None:
        columns = _columns(arrays[key], labelling.columns)
        if labelling.position(list(columns)) < len(columns):
            return key, to_records(labelling.set_in(columns))
    if (position := labelling.position(list(arrays))) < len(arrays):
        key = list(arrays)[position]
        if arrays[key].shape not in ((len(labels),), (len(labels), 1)):
            raise ValueError(f"its array {key!r} is not one value a point. Name another field.")
        return key, label_column(labels, arrays[key].dtype).reshape(arrays[key].shape)
    return "labels" if field == "label" else field, label_column(labels)


def _without_objects(fields: Fields) -> Fields:
    return {name: v.astype(str) if v.dtype.hasobject else v for name, v in fields.items()}


def _add(archive: zipfile.ZipFile, key: str, array: np.ndarray) -> None:
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        npy.write_array(member, array, allow_pickle=False)


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                if any(member.header_offset < 0 for member in archive.infolist()):
                    raise zipfile.BadZipFile("a member starts before the file")
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
            raise damaged(f"it is not a readable NPZ archive ({error})") from error


def _arrays(archive: zipfile.ZipFile) -> Fields:
    """The arrays that can be read without unpickling."""
    arrays = {}
    for member in archive.infolist():
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise damaged(f"{member.filename!r} is not compressed as NumPy does it")
        if member.filename.endswith(".npy"):
            with archive.open(member) as stream, contextlib.suppress(_PickledError):
                arrays[member.filename.removesuffix(".npy")] = _load(stream, member.file_size)
    return arrays


class _PickledError(ValueError):
    """Fatal for an NPY file, while an archive is read without that array."""


def _load(stream: IO[bytes], size: int) -> np.ndarray:
    """`np.load`, except that memory is taken as the bytes arrive and not on the header's word."""
    try:
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise damaged(f"it has no valid NPY header ({error})") from error
    if dtype.hasobject:
        raise _PickledError(
            "it holds pickled Python objects, which are not safe to load. Save an array of numbers."
        )
    if any(type(n) is not int or not 0 <= n < 2**48 for n in shape) or not dtype.itemsize:
        raise damaged(f"its header gives the shape {shape} and the type {dtype}")
    count = math.prod(shape)
    needed = count * dtype.itemsize
    check_size(count, "values", needed, size - stream.tell())
    data = bytearray()
    while block := stream.read(min(_BLOCK_BYTES, needed - len(data))):
        data += block
    check_size(count, "values", needed, len(data))
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")


def _columns(array: np.ndarray, columns: Sequence[str] | None) -> Fields:
    """The columns of the array that holds the coordinates, by name."""
    if array.dtype.names:
        fields = from_records(array.reshape(-1))
        values = list(fields.values())
        if columns is None:
            return fields
    else:
        if array.ndim != 2 or array.dtype.kind not in "fiu":
            raise ValueError(
                f"its array has shape {array.shape} and type {array.dtype}. "
                "Save one row of numbers for each point, starting with x, y and z."
            )
        # Nobody stores four points with dozens of fields; many store the transpose of a cloud.
        if columns is None and len(array) < 10 and array.shape[1] > 32:
            raise ValueError(
                f"its array has shape {array.shape}, which looks like a column for each point. "
                "Save its transpose."
            )
        values = list(array.T)
    return named_fields(zip(column_names(values, columns), values, strict=True))


def _points_key(arrays: Fields) -> str | None:
    """The array that holds the coordinates; None if x, y and z are arrays of their own."""
    keys = {canonical(key): key for key in arrays}
    if all(axis in keys for axis in XYZ):
        return None
    for name in _POINT_ARRAYS:
        if name in keys:
            return keys[name]
    if len(arrays) == 1:
        return next(iter(arrays))
    raise ValueError(
        f"none of its arrays ({', '.join(arrays)}) is clearly the coordinates. "
        "Save them as 'points', or as 'x', 'y' and 'z'."
    )


def _archive_fields(arrays: Fields, columns: Sequence[str] | None) -> Fields:
    points_key = _points_key(arrays)
    if points_key is None:
        found = [(axis, arrays[key]) for axis in XYZ for key in arrays if canonical(key) == axis]
        if any(values.ndim != 1 or len(values) != len(found[0][1]) for _, values in found):
            raise ValueError(
                "its arrays x, y and z differ in shape. Save one value a point in each."
            )
    else:
        found = list(_columns(arrays[points_key], columns).items())
    count = len(found[0][1])
    for key, array in arrays.items():
        name = canonical(key)
        if key == points_key or name in (*XYZ, *_MESH_ARRAYS) or array.shape[:1] != (count,):
            continue
        if name in _TRIPLES and array.shape[1:] in ((3,), (4,)):
            found += zip((*_TRIPLES[name], f"{name}_3"), array.T, strict=False)
        elif array.dtype.names:
            found += from_records(array).items()
        elif array.size or array.ndim == 1:
            found.append((key, array))
    return named_fields(found)
