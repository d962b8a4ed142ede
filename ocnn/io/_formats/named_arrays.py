"""A cloud as several named arrays: an NPZ archive, or a folder of NPY files.

A folder is one scene, as Pointcept has them: coord.npy, color.npy, ... Pickled objects are never
loaded.
"""

import contextlib
import dataclasses
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.lib.npyio import NpzFile

from ocnn._conventions import NORMALS, RGB, XYZ, canonical
from ocnn._support import replacing
from ocnn.io._errors import damaged, naming_errors
from ocnn.io._fields import Fields, from_records, label_column, named_fields, row_count, to_records
from ocnn.io._formats import npy
from ocnn.io._tables import Header, LabelStream, NewLabels, Request, Table

_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")
# Memory does not run out on an array of this size, unless its header overstates its shape.
_SMALL_BYTES = 1 << 28

_SCENE_COORDINATES = "coord"
_SCENE_LABELS = "segment"

_POINT_ARRAYS = ("points", "xyz", "coord", "coords", "pos", "positions", "vertices")
_TRIPLES = {
    **dict.fromkeys(("normals", "normal"), NORMALS),
    **dict.fromkeys(("colors", "color", "colours", "colour", "rgb"), RGB),
}
_MESH_ARRAYS = ("faces", "mesh", "triangles")
_PER_POINT = (*_TRIPLES, "label", "segment")

_GEOMETRY = (*_POINT_ARRAYS, *XYZ, "normals", "normal")
"""The arrays that are used without being asked for."""


def read_archive(path: Path, request: Request) -> Table:
    with _opened(path) as archive:
        arrays = _archive_arrays(archive)
        blanks = {key: _blank(archive, key) for key in archive.files if key not in arrays}
        pickled = {key: len(v) for key, v in blanks.items() if v is not None and v.ndim}
        for key in pickled:
            if canonical(key) in _GEOMETRY:
                _pickled(key)
        fields = _fields_of(path, arrays, request.columns)
        rows = row_count(fields)
        per_point = [key for key in pickled if pickled[key] == rows]
    return Table(fields, deferred={canonical(key): partial(_pickled, key) for key in per_point})


def read_archive_header(path: Path) -> Header:
    with _opened(path) as archive:
        shapes = {key: _blank(archive, key) for key in archive.files}
    arrays = {k: v for k, v in shapes.items() if v is not None and not v.dtype.hasobject}
    return Header() if (key := _points_key(arrays)) is None else npy.header_of(arrays[key])


def write_archive(path: Path, table: Table) -> None:
    """Uses the array names of `Points.save` and of the public training recipes."""
    fields = npy.without_objects(table.fields)
    arrays = {}
    for key, names in (("points", XYZ), ("normals", NORMALS), ("colors", RGB)):
        if all(name in fields for name in names):
            arrays[key] = np.stack([fields.pop(name) for name in names], axis=1)
    arrays |= {"labels" if name == "label" else name: values for name, values in fields.items()}
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for key, array in arrays.items():
            _add(archive, key, array)


def relabel_archive(source: Path, destination: Path, labels: LabelStream) -> None:
    with (
        replacing(destination) as stream,
        _opened(source) as archive,
        zipfile.ZipFile(stream, "w") as copy,
    ):
        arrays = _archive_arrays(archive)
        fields = _fields_of(source, arrays, labels.sample.columns)
        changed = _labelled_arrays(arrays, labels.whole(row_count(fields)))
        for member in _zip(archive).infolist():
            if member.filename.removesuffix(".npy") not in changed:
                entry = zipfile.ZipInfo(member.filename)
                entry.compress_type = member.compress_type
                with (
                    _zip(archive).open(member) as old,
                    copy.open(entry, "w", force_zip64=True) as out,
                ):
                    shutil.copyfileobj(old, out)
        for key, array in changed.items():
            _add(copy, key, array)


def _add(archive: zipfile.ZipFile, key: str, array: np.ndarray) -> None:
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        np.save(member, array, allow_pickle=False)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[NpzFile]:
    """The archive, with whatever its damage raises turned into one error."""
    with path.open("rb") as stream:
        if stream.read(4) not in _ZIP_SIGNATURES:
            raise ValueError("not an NPZ archive. Check its suffix, or save it with np.savez.")
        stream.seek(0)
        try:
            with np.load(stream, allow_pickle=False) as archive:
                if any(member.header_offset < 0 for member in _zip(archive).infolist()):
                    raise zipfile.BadZipFile("a member starts before the file")
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
            raise damaged(f"it is not a readable NPZ archive ({error})") from error


def _zip(archive: NpzFile) -> zipfile.ZipFile:
    assert archive.zip is not None  # It is None only once the archive is closed.
    return archive.zip


def _pickled(key: str) -> NoReturn:
    raise ValueError(
        f"its array {key!r} holds pickled Python objects, which are not safe to load. "
        "Save it as numbers or strings, with astype(float) or astype(str)."
    )


def _blank(archive: NpzFile, key: str) -> np.ndarray | None:
    """An array of the shape and type in a member's header, which takes no memory."""
    if f"{key}.npy" not in _zip(archive).namelist():
        return None
    with _zip(archive).open(f"{key}.npy") as member:
        is_first = np.lib.format.read_magic(member) == (1, 0)
        read = getattr(np.lib.format, f"read_array_header_{1 if is_first else 2}_0")
        shape, _, dtype = read(member)
    return np.broadcast_to(np.zeros((), dtype), shape)


def _archive_arrays(archive: NpzFile) -> Fields:
    """The arrays that can be loaded without unpickling."""
    arrays = {}
    for member in _zip(archive).infolist():
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise damaged(f"{member.filename!r} is not compressed as NumPy does it")
        try:
            content = archive[member.filename]
        except (*npy.LOAD_ERRORS, MemoryError) as error:
            if isinstance(error, MemoryError) and member.file_size > _SMALL_BYTES:
                raise
            if "allow_pickle" in str(error):
                continue
            raise damaged(f"NumPy cannot load {member.filename!r} ({error})") from error
        if isinstance(content, np.ndarray):
            arrays[member.filename.removesuffix(".npy")] = content
    return arrays


def is_scene(path: Path) -> bool:
    return (path / f"{_SCENE_COORDINATES}.npy").is_file()


def read_folder(path: Path, request: Request) -> Table:
    """The array "segment" is also offered as "label", the usual name in other formats."""
    fields = _fields_of(path, _folder_arrays(path), None)
    if _SCENE_LABELS in fields:
        fields.setdefault("label", fields[_SCENE_LABELS])
    return Table({name: np.array(values) for name, values in fields.items()})


def relabel_folder(source: Path, destination: Path, labels: LabelStream) -> None:
    """Copies the folder's files one by one, each completely or not at all."""
    arrays = _folder_arrays(source)
    new = labels.whole(len(_fields_of(source, arrays, None)["x"]))
    if canonical(new.field) == "label" and "label" not in map(canonical, arrays):
        new = dataclasses.replace(new, field=_SCENE_LABELS)
    changed = {f"{key}.npy": array for key, array in _labelled_arrays(arrays, new).items()}
    files = {file.name: file for file in _files(source)}
    if destination.is_dir():
        _check_replaceable(destination, {*files, *changed})

    for name, array in changed.items():
        with replacing(destination / name) as stream:
            npy.save(stream, array)
        files.pop(name, None)
    # The coordinates come last, so that a new folder is not taken for a scene until it is whole.
    for file in sorted(files.values(), key=lambda file: file.stem == _SCENE_COORDINATES):
        with replacing(destination / file.name) as stream, file.open("rb") as original:
            shutil.copyfileobj(original, stream)


def _files(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))


def _folder_arrays(folder: Path) -> Fields:
    arrays = {}
    for file in _files(folder):
        if file.suffix == ".npy":
            with naming_errors(Path(file.name)):
                arrays[file.stem] = npy.load(file)
    return arrays


def _check_replaceable(folder: Path, written: set[str]) -> None:
    if others := [f.name for f in _files(folder) if f.suffix == ".npy" and f.name not in written]:
        raise ValueError(
            f"{folder} already holds {', '.join(others)}, which would be read as part of the "
            "copy. Delete that folder, or write somewhere else."
        )


def _fields_of(path: Path, arrays: Fields, columns: Sequence[str] | None) -> Fields:
    """The coordinates, and every other array that has a row for each point."""
    main = _points_key(arrays)
    if main is None:
        found = [(key, arrays[key]) for axis in XYZ for key in arrays if canonical(key) == axis]
        if any(values.ndim != 1 or len(values) != len(found[0][1]) for _, values in found):
            raise ValueError(
                "its arrays x, y and z differ in shape. Save one value a point in each."
            )
    else:
        found = list(npy.columns_of(arrays[main], columns).items())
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


def _labelled_arrays(arrays: Fields, new: NewLabels) -> Fields:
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
    if (key := _points_key(arrays)) is not None:
        columns = npy.columns_of(arrays[key], new.columns)
        if new.position(list(columns)) < len(columns):
            return key, to_records(new.set_in(columns))
    if (position := new.position(list(arrays))) < len(arrays):
        key = list(arrays)[position]
        if arrays[key].shape not in ((len(labels),), (len(labels), 1)):
            raise ValueError(f"its array {key!r} is not one value a point. Name another field.")
        return key, label_column(labels, arrays[key].dtype).reshape(arrays[key].shape)
    return "labels" if field == "label" else field, label_column(labels)


def _points_key(arrays: Fields) -> str | None:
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
