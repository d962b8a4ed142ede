"""The suffixes of point files, and what each implies."""

import re
from pathlib import Path
from typing import NamedTuple


class FileType(NamedTuple):
    """What a suffix stands for."""

    format: str
    """The name under which `ocnn.io` has the functions that read and write it."""
    is_writable: bool = True
    takes_columns: bool = False
    may_have_faces: bool = False
    colour_range: int | None = None
    """The value that other programs take for full brightness, if the format has one."""


_TEXT = FileType("text", takes_columns=True)
FILE_TYPES = {
    **dict.fromkeys((".las", ".laz"), FileType("las", colour_range=65535)),
    ".ply": FileType("ply", may_have_faces=True, colour_range=255),
    ".pcd": FileType("pcd", colour_range=255),
    ".npy": FileType("npy", takes_columns=True),
    ".npz": FileType("npz", takes_columns=True),
    ".bin": FileType("kitti", takes_columns=True),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".asc", ".xyz", ".xyzn"), _TEXT),
    ".xyzrgb": _TEXT._replace(colour_range=1),
    ".e57": FileType("e57", is_writable=False),
    ".pts": _TEXT._replace(is_writable=False),
    ".off": FileType("off", is_writable=False, may_have_faces=True),
    ".obj": FileType("obj", is_writable=False, may_have_faces=True),
    ".stl": FileType("stl", is_writable=False, may_have_faces=True),
}
_NO_POINT_FILE = FileType("", is_writable=False)

WRITABLE_SUFFIXES = tuple(suffix for suffix in FILE_TYPES if FILE_TYPES[suffix].is_writable)
USUAL_LABEL_FIELDS = ("classification", "label")


def file_type(path: Path) -> FileType:
    return FILE_TYPES.get(path.suffix.lower(), _NO_POINT_FILE)


def is_point_suffix(path: Path) -> bool:
    return path.suffix.lower() in FILE_TYPES


def is_las(path: Path) -> bool:
    return file_type(path).format == "las" and not path.is_dir()


def is_mesh_format(path: Path) -> bool:
    return file_type(path).may_have_faces


def takes_columns(path: Path) -> bool:
    """Whether the caller may name the columns of this file."""
    return file_type(path).takes_columns and not path.is_dir()


def usual_label_field(path: Path) -> str:
    """The field of `path` that holds labels unless another is named."""
    return "classification" if is_las(path) else "label"


def label_places(path: Path) -> list[Path]:
    """Where the labels of a `.bin` scan or of a table may lie, in a file of their own."""
    if path.suffix.lower() != ".bin":
        places = [path.with_suffix(".labels")] if takes_columns(path) else []
    else:
        places, folder = [path.with_suffix(".label")], path.absolute().parent
        if folder.name == "velodyne":
            places.append(folder.with_name("labels") / places[0].name)
    return [cased for place in places for cased in (place, place.with_suffix(place.suffix.upper()))]


def without_copc(path: Path) -> Path:
    """The path with ".laz" for ".copc.laz", a name that promises an index we do not write."""
    name = re.sub(r"(?i)(?<=.)\.copc(?=\.la[sz]$)", "", path.name)
    return path if name == path.name else path.with_name(name)


def labelled_path(path: Path) -> Path:
    """Where a labelled copy that was asked for at `path` goes, so that its suffix is true."""
    if is_point_suffix(path) and not file_type(path).is_writable:
        return path.with_name(f"{path.name}.ply")
    return without_copc(path)
