"""The functions of each file format. `ocnn._conventions` says which format a suffix stands for."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from ocnn._conventions import FILE_TYPES, file_type, is_point_suffix
from ocnn.io._errors import PathLike
from ocnn.io._formats import e57, kitti, las, meshes, named_arrays, npy, pcd, ply, text
from ocnn.io._metadata import Metadata
from ocnn.io._tables import Header, LabelStream, Request, Stream, Table, stream_of


@dataclasses.dataclass(frozen=True)
class Format:
    """The functions of one file format."""

    open: Callable[[Path, Request], Stream]
    write: Callable[[Path, Table], None] | None = None
    relabel: Callable[[Path, Path, LabelStream], None] | None = None
    """Copies a file of this format with new labels, keeping what a `Table` would lose."""
    can_relabel: Callable[[Path, Path], bool] = lambda source, destination: True
    """Whether such a copy suits the destination's suffix. If not, the file is converted."""
    writes_batches: bool = False
    """Whether `write` takes a table that has `batches`."""
    metadata: Callable[[Path, Request], Metadata] = lambda path, request: Metadata()
    header: Callable[[Path], Header] = lambda path: Header()


def _whole(read: Callable[[Path, Request], Table]) -> Callable[[Path, Request], Stream]:
    return lambda path, request: stream_of(read(path, request))


_FORMATS = {
    "las": Format(
        las.open_stream, las.write, las.relabel, writes_batches=True, metadata=las.read_metadata
    ),
    "ply": Format(
        ply.open_stream, ply.write, ply.relabel, writes_batches=True, metadata=ply.read_metadata
    ),
    "pcd": Format(_whole(pcd.read), pcd.write, pcd.relabel),
    "npy": Format(_whole(npy.read), npy.write, npy.relabel, header=npy.read_header),
    "npz": Format(
        _whole(named_arrays.read_archive),
        named_arrays.write_archive,
        named_arrays.relabel_archive,
        header=named_arrays.read_archive_header,
    ),
    "kitti": Format(_whole(kitti.read), kitti.write, kitti.relabel),
    "text": Format(
        _whole(text.read),
        text.write,
        text.relabel,
        text.can_relabel,
        metadata=text.read_metadata,
        header=text.read_header,
    ),
    "e57": Format(e57.open_stream, metadata=e57.read_metadata),
    "off": Format(_whole(meshes.read_off)),
    "obj": Format(_whole(meshes.read_obj)),
    "stl": Format(_whole(meshes.read_stl)),
}
ARRAY_FOLDER = Format(_whole(named_arrays.read_folder), relabel=named_arrays.relabel_folder)

SUFFIXES: tuple[str, ...] = tuple(FILE_TYPES)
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
        return named_arrays.is_scene(path)
    if not is_point_suffix(path) or path.name.startswith("."):
        return False
    if path.suffix == ".npy":
        return not named_arrays.is_scene(path.parent)
    return not text.is_note(path)


def format_of(path: Path) -> Format:
    """The format that the suffix of `path` stands for."""
    if not is_point_suffix(path):
        raise ValueError(
            f"the suffix {path.suffix!r} is not that of a point file. "
            f"Use one of {', '.join(SUFFIXES)}."
        )
    return _FORMATS[file_type(path).format]
