"""NPY: one NumPy array, plain or structured. Pickled objects are never loaded."""

import tokenize
import types
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from ocnn._conventions import XYZ
from ocnn._support import replacing
from ocnn.io._errors import damaged
from ocnn.io._fields import Fields, from_records, named_fields, row_count, to_records
from ocnn.io._formats.columns import column_names
from ocnn.io._tables import Header, LabelStream, Request, Table

LOAD_ERRORS = (
    ValueError,
    TypeError,
    EOFError,
    OverflowError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
)
"""What `np.load` raises for a bad file."""


def read(path: Path, request: Request) -> Table:
    columns = columns_of(np.array(load(path)), request.columns)
    return Table(named_fields(columns.items()))


def read_header(path: Path) -> Header:
    return header_of(load(path))


def header_of(array: np.ndarray) -> Header:
    if array.dtype.names:
        return Header(len(array.dtype.names))
    return Header(array.shape[1] if array.ndim == 2 else None)


def write(path: Path, table: Table) -> None:
    """Bare coordinates make a plain (N, 3) array; more fields make a structured one."""
    fields = without_objects(table.fields)
    plain = tuple(fields) == XYZ
    with replacing(path) as stream:
        save(stream, np.stack(list(fields.values()), axis=1) if plain else to_records(fields))


def relabel(source: Path, destination: Path, labels: LabelStream) -> None:
    columns = columns_of(load(source), labels.sample.columns)
    records = to_records(labels.whole(row_count(columns)).set_in(columns))
    with replacing(destination) as stream:
        save(stream, records)


def load(path: Path) -> np.ndarray:
    """Maps the array into memory, so that a wrong shape in its header allocates nothing."""
    try:
        with np.errstate(over="ignore"):
            array = np.load(path, mmap_mode="r", allow_pickle=False)
    except LOAD_ERRORS as error:
        if "Python objects" in str(error):
            raise ValueError(
                "it holds pickled Python objects, which are not safe to load. "
                "Save an array of numbers."
            ) from error
        if "pickled" in str(error):  # NumPy takes any unknown content for a pickle.
            raise ValueError(
                "not an NPY file. Check its suffix, or save it with np.save."
            ) from error
        raise damaged(f"NumPy cannot load it ({error})") from error
    if not isinstance(array, np.memmap):
        array.close()
        raise ValueError("it is an archive of arrays. Give it the suffix .npz.")
    with path.open("rb") as stream:
        stream.seek(array.offset + array.nbytes)
        if stream.read(1 << 16).strip(b"\0\r\n\x1a"):
            raise ValueError(
                "more data follows its array, as when np.save is called twice on one file. "
                "Join the arrays, and save them once."
            )
    return array


def save(stream: IO[bytes], array: np.ndarray) -> None:
    """Calls `np.save` so that a failed write reports its cause."""
    # Given a real file, NumPy writes to its descriptor and drops the operating system's error.
    np.save(types.SimpleNamespace(write=stream.write), array, allow_pickle=False)


def without_objects(fields: Fields) -> Fields:
    """Turns columns of `str` objects into NumPy strings, which are saved without pickling."""
    return {name: v.astype(str) if v.dtype.hasobject else v for name, v in fields.items()}


def columns_of(array: np.ndarray, columns: Sequence[str] | None) -> Fields:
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
        # A few rows of dozens of values are far more likely a transposed cloud than a tiny one.
        if columns is None and len(array) < 10 and array.shape[1] > 32:
            raise ValueError(
                f"its array has shape {array.shape}, which looks like a column for each point. "
                "Save its transpose."
            )
        values = list(array.T)
    return named_fields(zip(column_names(values, columns), values, strict=True))
