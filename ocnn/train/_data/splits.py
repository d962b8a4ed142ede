"""Finding the point files of a data set, and dividing them by their folders or `data.val_share`."""

import hashlib
import os
import warnings
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import ocnn.io
from ocnn._support import suggest
from ocnn.train._config import DataConfig, shareable_name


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


def find_files(data: DataConfig, split: str) -> list[Path]:
    """Lists the point files of one split of a data set.

    Args:
        data: The `data` section of a config.
        split: "train" or "val". With `val_share`, they divide the files of `data.train`.

    Returns:
        The files in and below each entry of that split, each once, whatever links lead to it. A
        folder of arrays counts as one file. Hidden files, and notes such as a README, are left out.
        So are E57 files among files of other formats, with a warning, unless they are entries too.

    Raises:
        FileNotFoundError: An entry is not in `data.root`, or holds no point files.
        ValueError: `val_share` has only one file, which `Segmentation` alone divides by area.
    """
    return _share([_listed(data, "train" if data.val_share else split)], data, split)


def find_scenes(data: DataConfig) -> tuple[list[Path], list[Path]]:
    """Both splits. If `val_share` has only one file to divide, that is in both."""
    if not data.val_share:
        return _listed(data, "train"), _listed(data, "val")
    if len(files := _listed(data, "train")) == 1:
        return files, files
    return _share([files], data, "train"), _share([files], data, "val")


def find_named(data: DataConfig, names: Sequence[str]) -> list[Path]:
    """The training files that `name_in_root` gave these names, or where they were."""
    named = {name_in_root(path, data): path for path in _listed(data, "train")}
    return [named.get(name, data_root(data) / name) for name in names]


def _listed(data: DataConfig, key: str) -> list[Path]:
    root, files, skipped = data_root(data), [], set()
    for entry in _entries(data, key):
        if not (root / entry).exists():
            folders = subfolders(root)
            hint = suggest(entry, folders) if folders else "It has no folders."
            raise FileNotFoundError(
                f"data.{key} names {entry!r}, which is not in {root}. {hint}{_share_hint(data)}"
            )
        found = point_files(root / entry)
        if not found:
            raise FileNotFoundError(
                f"data.{key}: {root / entry} holds no point files "
                f"({', '.join(sorted(ocnn.io.SUFFIXES))})."
            )
        scans = e57_among_others(found)
        files += [path for path in found if path not in scans]
        skipped |= scans
    _warn_of_e57(skipped - set(files), f"name them, or a folder of only them, in data.{key} too")
    first_names: dict[Hashable, Path] = {}
    for path in files:
        first_names.setdefault(identity(path), path)
    return list(first_names.values())


def find_objects(data: DataConfig, split: str) -> dict[Path, int]:
    """The files of one split of a classification data set, each with the index of its class."""
    root, objects = data_root(data), dict[Hashable, tuple[Path, int]]()
    key = "train" if data.val_share else split
    for entry in _entries(data, key):
        found = [
            (path, index)
            for index, name in enumerate(data.classes)
            for folder in dict.fromkeys((root / name / entry, root / entry / name))
            for path in point_files(folder)
        ]
        if not found:
            raise FileNotFoundError(
                f"data.{key} names {entry!r}, but {root} has no point files in <class>/{entry}/ or "
                f"{entry}/<class>/. Set data.{key} to the name of that split's folders."
                + _share_hint(data)
            )
        scans = e57_among_others(path for path, _ in found)
        _warn_of_e57(scans, f"give them a split folder of their own, and add it to data.{key}")
        for path, index in found:
            if path in scans:
                continue
            twin, twin_index = objects.setdefault(identity(path), (path, index))
            if twin_index != index:
                raise ValueError(
                    f"{path} is the same file as {twin}, which is of another class. "
                    "Remove the link that leads to it twice."
                )
    indices = dict(objects.values())
    classes = [[p for p in indices if indices[p] == index] for index in range(len(data.classes))]
    chosen = set(_share(classes, data, split))
    return {path: index for path, index in indices.items() if path in chosen}


def class_folders(data: DataConfig) -> list[str]:
    """The names of the classes of a classification data set, sorted."""
    root, names = data_root(data), set()
    # Validation folders count too, so that a misspelt one is not just left out of the scores.
    for entry in (*_entries(data, "train"), *([] if data.val_share else data.val)):
        if (root / entry).is_dir():
            names.update(subfolders(root / entry))
        else:
            names.update(name for name in subfolders(root) if (root / name / entry).is_dir())
    if len(names) < 2:
        raise FileNotFoundError(
            f"{root} should hold at least two classes, as <class>/<split>/ or <split>/<class>/, "
            f"where the splits are data.train {data.train} and data.val {data.val}."
            + _share_hint(data)
        )
    return sorted(names)


def check_splits(train: Sequence[Path], val: Sequence[Path]) -> None:
    if not train:
        raise ValueError("data.train is empty. Name the folder with the training files.")
    trained_on = {identity(path): path for path in train}
    for path in val:
        if twin := trained_on.get(identity(path)):
            alias = "" if twin == path else f", which is the same file as {twin},"
            raise ValueError(
                f"{path}{alias} is in both data.train and data.val, so the scores would mean "
                "nothing. Separate them, or set data.val=[] to train without validation."
            )


def name_in_root(path: Path, data: DataConfig) -> str:
    """A name for a file of the data set that stays the same when `data.root` is moved."""
    return shareable_name(_path_from_root(path, data))


def _path_from_root(path: Path, data: DataConfig) -> str:
    root = Path(data.root).expanduser()
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _entries(data: DataConfig, key: str) -> list[str]:
    """The value of `data.train` or `data.val`. A folder that has no splits stands for itself."""
    if not data.val_share:
        return getattr(data, key)
    root, default = data_root(data), DataConfig()

    def exists(name: str) -> bool:
        return any((root / folder / name).exists() for folder in (".", *subfolders(root)))

    if data.val and (data.val != default.val or exists(data.val[0])):
        raise ValueError(
            f"Both data.val_share and data.val {data.val} give validation files. Unset "
            "data.val_share, or set data.val=[]."
        )
    return ["."] if data.train == default.train and not exists(data.train[0]) else data.train


def _share(groups: list[list[Path]], data: DataConfig, split: str) -> list[Path]:
    """The files of `split`, if `data.val_share` of each group is held out for validation."""
    files = [path for group in groups for path in group]
    if not data.val_share:
        return files
    held_out = set()
    for group in groups:
        # Unlike a shuffle, this order depends neither on the seed nor on the other files.
        group = sorted(
            group,
            key=lambda path: hashlib.sha256(os.fsencode(_path_from_root(path, data))).digest(),
        )
        held_out.update(group[: min(max(round(data.val_share * len(group)), 1), len(group) - 1)])
    if files and not held_out:
        raise ValueError(
            "data.val_share holds out whole files, and there are too few to spare one. Add files, "
            "or unset it and set data.val=[] to train without validation."
        )
    return [path for path in files if (path in held_out) == (split == "val")]


def _warn_of_e57(skipped: Collection[Path], remedy: str) -> None:
    if skipped:
        more = f" and {len(skipped) - 1:,} more" if len(skipped) > 1 else ""
        warnings.warn(
            f"Skipped, as E57 among files of other formats: {min(skipped)}{more}. To use such "
            f"files, {remedy}.",
            stacklevel=2,
        )


def _share_hint(data: DataConfig) -> str:
    return "" if data.val_share else " To split the files for validation, set data.val_share=0.2."
