"""Finding the point files of a data set."""

import warnings
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

import ocnn.io
from ocnn.train._config import DataConfig


def data_root(data: DataConfig) -> Path:
    if not data.root:
        raise ValueError("data.root is not set. Add data.root=FOLDER to the command.")
    root = Path(data.root).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"data.root is {str(root)!r}, which is not a folder.")
    return root


def subfolders(folder: Path) -> list[str]:
    """The names of the folders in `folder`, sorted, without hidden ones and links back up."""
    real = folder.resolve()
    return sorted(
        path.name
        for path in folder.iterdir()
        if path.is_dir() and not _hidden(path.name) and not real.is_relative_to(path.resolve())
    )


def point_files(place: Path, skip: Path | None = None) -> list[Path]:
    """The point files and the folders of arrays in and below a folder, sorted.

    A file stands for itself. The folder `skip` is not entered.
    """
    if not place.is_dir():
        return [place] if place.is_file() else []
    found, notes = [], []
    for folder in _folders(place, skip):
        is_scene = ocnn.io.is_point_source(folder)
        found += [folder] * is_scene
        for path in folder.iterdir():
            suffix = path.suffix.lower()
            if _hidden(path.name) or suffix not in ocnn.io.SUFFIXES or path.is_dir():
                continue
            if ocnn.io.is_point_source(path):
                found.append(path)
            elif not (is_scene and suffix == ".npy"):
                notes.append(str(path.relative_to(place)))
    if notes:
        more = f" and {len(notes) - 5:,} more" if notes[5:] else ""
        warnings.warn(
            f"Skipped in {place}, as not point files: {', '.join(sorted(notes)[:5])}{more}.",
            stacklevel=2,
        )
    return sorted(found)


def e57_among_others(files: Iterable[Path]) -> set[Path]:
    """The E57 files of a folder, unless it has no other point files.

    Raw scans often lie beside the files that were made from them. Release 3.0.0 passed over them,
    so they must not stop a job on such a folder.
    """
    found = set(files)
    scans = {path for path in found if path.suffix.lower() == ".e57" and not path.is_dir()}
    return set() if scans == found else scans


def _folders(place: Path, skip: Path | None) -> Iterator[Path]:
    """Each folder in and below `place` once, however many links lead to it."""
    seen = set(place.resolve().parents) | ({skip.resolve()} - {place.resolve()} if skip else set())
    pending = deque([place])
    while pending:
        folder = pending.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        yield folder
        for name in subfolders(folder):
            # Links wait until the end, so that a folder is found under its own name if possible.
            (pending.append if (folder / name).is_symlink() else pending.appendleft)(folder / name)


def identity(path: Path) -> Hashable:
    """A value that is equal for all the names of one file, through symbolic or hard links."""
    status = path.stat()
    # Some network file systems report 0 as the inode of every file.
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
