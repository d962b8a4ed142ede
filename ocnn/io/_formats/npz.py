"""NPZ: an archive of NumPy arrays. Pickled objects are never loaded."""

import contextlib
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from ocnn._support import replacing
from ocnn.io._core import NORMALS, RGB, XYZ, Fields, NewLabels, Request, Table, canonical, damaged
from ocnn.io._formats.named_arrays import GEOMETRY, fields_of, labelled_arrays
from ocnn.io._formats.npy import LOAD_ERRORS, without_objects

_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")
# Memory does not run out on an array of this size, unless its header overstates its shape.
_SMALL_BYTES = 1 << 28


def read(path: Path, request: Request) -> Table:
    with _opened(path) as archive:
        arrays = _arrays(archive)
        pickled = [key for key in archive.files if key not in arrays and _shape(archive, key)]
        _refuse_pickled([key for key in pickled if canonical(key) in GEOMETRY])
        fields = fields_of(path, arrays, request.columns)
        rows = len(next(iter(fields.values())))
        asked = [key for key in pickled if request.fields is None or request.names(canonical(key))]
        _refuse_pickled([key for key in asked if _shape(archive, key)[0] == rows])
    return Table(fields)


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


def relabel(source: Path, destination: Path, new: NewLabels) -> None:
    with (
        replacing(destination) as stream,
        _opened(source) as archive,
        zipfile.ZipFile(stream, "w") as copy,
    ):
        arrays = _arrays(archive)
        new.check_count(len(next(iter(fields_of(source, arrays, new.columns).values()))))
        changed = labelled_arrays(arrays, new)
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


def _refuse_pickled(keys: list[str]) -> None:
    if keys:
        raise ValueError(
            f"its array {keys[0]!r} holds pickled Python objects, which are not safe to load. "
            "Save it as numbers or strings, with astype(float) or astype(str)."
        )


def _shape(archive: NpzFile, key: str) -> tuple[int, ...]:
    """The shape in the header of an array that is not loaded; () for a member that is no array."""
    if f"{key}.npy" not in _zip(archive).namelist():
        return ()
    with _zip(archive).open(f"{key}.npy") as member:
        if np.lib.format.read_magic(member) == (1, 0):
            return np.lib.format.read_array_header_1_0(member)[0]
        return np.lib.format.read_array_header_2_0(member)[0]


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
