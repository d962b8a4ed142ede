"""NPZ: an archive of NumPy arrays. Pickled objects are never loaded."""

import contextlib
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.lib.npyio import NpzFile

from ocnn._support import replacing
from ocnn.io._core import (
    NORMALS,
    RGB,
    XYZ,
    Fields,
    Header,
    LabelStream,
    Request,
    Table,
    canonical,
    damaged,
)
from ocnn.io._formats.named_arrays import GEOMETRY, fields_of, labelled_arrays, points_key
from ocnn.io._formats.npy import LOAD_ERRORS, header_of, without_objects

_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")
# Memory does not run out on an array of this size, unless its header overstates its shape.
_SMALL_BYTES = 1 << 28


def read(path: Path, request: Request) -> Table:
    with _opened(path) as archive:
        arrays = _arrays(archive)
        blanks = {key: _blank(archive, key) for key in archive.files if key not in arrays}
        pickled = {key: len(v) for key, v in blanks.items() if v is not None and v.ndim}
        for key in pickled:
            if canonical(key) in GEOMETRY:
                _pickled(key)
        fields = fields_of(path, arrays, request.columns)
        rows = len(next(iter(fields.values())))
        per_point = [key for key in pickled if pickled[key] == rows]
    return Table(fields, deferred={canonical(key): partial(_pickled, key) for key in per_point})


def header(path: Path) -> Header:
    with _opened(path) as archive:
        shapes = {key: _blank(archive, key) for key in archive.files}
    arrays = {k: v for k, v in shapes.items() if v is not None and not v.dtype.hasobject}
    return Header() if (key := points_key(arrays)) is None else header_of(arrays[key])


def write(path: Path, table: Table) -> None:
    """Uses the array names of `Points.save` and of the public training recipes."""
    fields = without_objects(table.fields)
    arrays = {}
    for key, names in (("points", XYZ), ("normals", NORMALS), ("colors", RGB)):
        if all(name in fields for name in names):
            arrays[key] = np.stack([fields.pop(name) for name in names], axis=1)
    arrays |= {"labels" if name == "label" else name: values for name, values in fields.items()}
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for key, array in arrays.items():
            _add(archive, key, array)


def relabel(source: Path, destination: Path, labels: LabelStream) -> None:
    with (
        replacing(destination) as stream,
        _opened(source) as archive,
        zipfile.ZipFile(stream, "w") as copy,
    ):
        arrays = _arrays(archive)
        fields = fields_of(source, arrays, labels.sample.columns)
        changed = labelled_arrays(arrays, labels.whole(len(next(iter(fields.values())))))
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


def _arrays(archive: NpzFile) -> Fields:
    """The arrays that can be loaded without unpickling."""
    arrays = {}
    for member in _zip(archive).infolist():
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise damaged(f"{member.filename!r} is not compressed as NumPy does it")
        try:
            content = archive[member.filename]
        except (*LOAD_ERRORS, MemoryError) as error:
            if isinstance(error, MemoryError) and member.file_size > _SMALL_BYTES:
                raise
            if "allow_pickle" in str(error):
                continue
            raise damaged(f"NumPy cannot load {member.filename!r} ({error})") from error
        if isinstance(content, np.ndarray):
            arrays[member.filename.removesuffix(".npy")] = content
    return arrays
