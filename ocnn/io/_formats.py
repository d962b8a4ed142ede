"""Which code serves which suffix."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from ocnn.io import _las, _meshes, _numpy, _pcd, _ply, _scans, _text
from ocnn.io._table import Labelling, Request, Table


@dataclasses.dataclass(frozen=True)
class Format:
    read: Callable[[Path, Request], Table]
    write: Callable[[Path, Table], None] | None = None
    relabel: Callable[[Path, Path, Labelling], None] | None = None
    """Copies a file of this same format, keeping what a `Table` would lose."""
    label_field: str = "label"
    takes_columns: bool = False
    """Whether the caller may name the columns."""


_LAS = Format(_las.read, _las.write, _las.relabel, label_field="classification")
_TEXT = Format(_text.read, _text.write, _text.relabel, takes_columns=True)

FORMATS = {
    ".las": _LAS,
    ".laz": _LAS,
    ".ply": Format(_ply.read, _ply.write, _ply.relabel),
    ".pcd": Format(_pcd.read, _pcd.write, _pcd.relabel),
    ".npy": Format(_numpy.read_npy, _numpy.write_npy, _numpy.relabel_npy, takes_columns=True),
    ".npz": Format(_numpy.read_npz, _numpy.write_npz, _numpy.relabel_npz, takes_columns=True),
    ".bin": Format(_scans.read, _scans.write, _scans.relabel, takes_columns=True),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".asc", ".xyz", ".xyzn", ".xyzrgb"), _TEXT),
    ".pts": Format(_text.read, takes_columns=True),
    ".off": Format(_meshes.read_off),
    ".obj": Format(_meshes.read_obj),
    ".stl": Format(_meshes.read_stl),
}

SUFFIXES: tuple[str, ...] = tuple(FORMATS)
"""The suffixes that can be read, in lower case and with their dot."""


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(
            f"the suffix {path.suffix!r} is not that of a point file. "
            f"Use one of {', '.join(SUFFIXES)}."
        )
    return FORMATS[path.suffix.lower()]


def usual_label_field(path: Path) -> str:
    """The field of `path` that holds labels unless another is named."""
    file_format = FORMATS.get(path.suffix.lower())
    return file_format.label_field if file_format else Format.label_field


def labelled_path(path: Path) -> Path:
    """Where a labelled copy that was asked for at `path` goes: some formats are only read."""
    file_format = FORMATS.get(path.suffix.lower())
    return path.with_name(f"{path.name}.ply") if file_format and not file_format.write else path
