"""The file formats, and which of them each suffix stands for."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from ocnn.io._core import Header, LabelStream, Metadata, PathLike, Request, Stream, Table, stream_of
from ocnn.io._formats import array_folder, e57, kitti, las, npy, npz, obj, off, pcd, ply, stl, text

__all__ = [
    "ARRAY_FOLDER",
    "FORMATS",
    "SUFFIXES",
    "Format",
    "format_of",
    "is_point_source",
]


@dataclasses.dataclass(frozen=True)
class Format:
    """The functions of one file format. `ocnn._conventions` has what callers need to know."""

    open: Callable[[Path, Request], Stream]
    write: Callable[[Path, Table], None] | None = None
    relabel: Callable[[Path, Path, LabelStream], None] | None = None
    """Copies a file of this format with new labels, keeping what a `Table` would lose."""
    can_relabel: Callable[[Path, Path], bool] = lambda source, destination: True
    """Whether such a copy suits the destination's suffix. If not, the file is converted."""
    writes_batches: bool = False
    """Whether `write` takes a table that has `batches`."""
    colour_range: int | None = None
    """The value that other programs take for full brightness, if the format has one."""
    metadata: Callable[[Path, Request], Metadata] = lambda path, request: Metadata()
    header: Callable[[Path], Header] = lambda path: Header()


def _whole(read: Callable[[Path, Request], Table]) -> Callable[[Path, Request], Stream]:
    return lambda path, request: stream_of(read(path, request))


_STREAMED = functools.partial(Format, writes_batches=True)
_LAS = _STREAMED(las.stream, las.write, las.relabel, colour_range=65535, metadata=las.metadata)
_ONLY_READ_TEXT = Format(_whole(text.read), metadata=text.metadata, header=text.header)
_TEXT = dataclasses.replace(
    _ONLY_READ_TEXT, write=text.write, relabel=text.relabel, can_relabel=text.can_relabel
)

FORMATS = {
    ".las": _LAS,
    ".laz": _LAS,
    ".ply": _STREAMED(ply.stream, ply.write, ply.relabel, colour_range=255, metadata=ply.metadata),
    ".pcd": Format(_whole(pcd.read), pcd.write, pcd.relabel, colour_range=255),
    ".npy": Format(_whole(npy.read), npy.write, npy.relabel, header=npy.header),
    ".npz": Format(_whole(npz.read), npz.write, npz.relabel, header=npz.header),
    ".bin": Format(_whole(kitti.read), kitti.write, kitti.relabel),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".asc", ".xyz", ".xyzn"), _TEXT),
    ".xyzrgb": dataclasses.replace(_TEXT, colour_range=1),
    ".e57": Format(e57.stream, metadata=e57.metadata),
    ".pts": _ONLY_READ_TEXT,
    ".off": Format(_whole(off.read)),
    ".obj": Format(_whole(obj.read)),
    ".stl": Format(_whole(stl.read)),
}
ARRAY_FOLDER = Format(_whole(array_folder.read), relabel=array_folder.relabel)

SUFFIXES: tuple[str, ...] = tuple(FORMATS)
"""The suffixes that can be read, in lower case and with their dot."""


def is_point_source(path: PathLike) -> bool:
    """Tells the point files of a data set from the files that lie among them.

    A damaged point file counts as one, so that reading it reports the damage.

    Args:
        path: A file or a folder.

    Returns:
        True for a file with one of `SUFFIXES` and for a folder of arrays with a `coord.npy`. False
        for the single arrays in such a folder, for hidden files, and for a `.txt`, `.csv` or `.tsv`
        file that is a README, a licence, KITTI's poses or calibration, or has no rows of three
        numbers, such as a list of classes.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("scan.txt").write_text("1.5 2 3\\n")
        >>> _ = Path("classes.txt").write_text("2 ground\\n6 building\\n")
        >>> ocnn.io.is_point_source("scan.txt"), ocnn.io.is_point_source("classes.txt")
        (True, False)
    """
    path = Path(path)
    if path.is_dir():
        return array_folder.is_scene(path)
    if path.suffix.lower() not in FORMATS or path.name.startswith("."):
        return False
    if path.suffix == ".npy":
        return not array_folder.is_scene(path.parent)
    return not text.is_note(path)


def format_of(path: Path) -> Format:
    """The format that the suffix of `path` stands for."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(
            f"the suffix {path.suffix!r} is not that of a point file. "
            f"Use one of {', '.join(SUFFIXES)}."
        )
    return FORMATS[path.suffix.lower()]
