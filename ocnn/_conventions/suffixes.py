"""What the suffix of a point file implies."""

import re
from pathlib import Path

_LAS = (".las", ".laz")
_TABLES = (".npy", ".npz", ".bin", ".csv", ".tsv", ".txt", ".asc", ".xyz", ".xyzn", ".xyzrgb")
_ONLY_READ = (".e57", ".pts", ".off", ".obj", ".stl")

WRITABLE_SUFFIXES = (*_LAS, ".ply", ".pcd", *_TABLES)
USUAL_LABEL_FIELDS = ("classification", "label")


def is_point_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*WRITABLE_SUFFIXES, *_ONLY_READ)


def is_las(path: Path) -> bool:
    return path.suffix.lower() in _LAS and not path.is_dir()


def is_mesh_format(path: Path) -> bool:
    return path.suffix.lower() in (".ply", ".off", ".obj", ".stl")


def takes_columns(path: Path) -> bool:
    """Whether the caller may name the columns of this file."""
    return path.suffix.lower() in (*_TABLES, ".pts") and not path.is_dir()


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
    if path.suffix.lower() in _ONLY_READ:
        return path.with_name(f"{path.name}.ply")
    return without_copc(path)
