"""Which split and which class a file is in, judged from the names of its folders."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ocnn.io
from ocnn.train._data import e57_among_others, point_files

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


@dataclass(frozen=True)
class Layout:
    """The point files that were named, and the folder that holds them all."""

    root: Path
    places: list[Path]
    """The files and folders that were named."""
    splits: dict[Path, str]
    """For each file: "train", "val", "test", or "other" beside a folder of training files."""
    levels: dict[Path, int]
    """For each file whose path names a split, which part of the path below `root` does."""

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def class_folder(self, path: Path) -> tuple[str, str] | None:
        """An object's class and its entry in `data.train` or `data.val`, if it has a class."""
        folders, level = path.relative_to(self.root).parts[:-1], self.levels.get(path)
        if level is None or level >= len(folders):
            return (folders[0], ".") if folders else None
        return (folders[1 - level], folders[level]) if level < 2 <= len(folders) else None

    def entries(self, files: Collection[Path]) -> list[str]:
        """The fewest folders and files under `root` that stand for exactly `files`."""
        mixed = {folder for path in self.splits.keys() - set(files) for folder in path.parents}
        # Above the places that were named, there may be files that were never looked at.
        places = set(self.places)
        found: dict[str, None] = {}
        for path in files:
            inside = False
            for place in (*reversed(path.parents), path):
                inside |= place in places
                if place == path or (inside and place not in mixed):
                    found[self.name(place)] = None
                    break
        # A folder with files of other formats does not stand for its E57 files.
        return list(found | dict.fromkeys(map(self.name, sorted(e57_among_others(files)))))


def find_layout(paths: Sequence[str | os.PathLike[str]]) -> Layout:
    # Links are not resolved, since their own names may be those of the splits.
    places = [Path(os.path.abspath(Path(path).expanduser())) for path in paths]  # noqa: PTH100
    if not places:
        raise ValueError("Name at least one point file or folder.")
    files = list(dict.fromkeys(_files_in(places)))
    root = Path(os.path.commonpath([p.parent if _is_cloud(p) else p for p in places]))
    found = _find_splits({p: (*p.relative_to(root).parts[:-1], p.stem) for p in files})
    named = {path: found[path][1] if path in found else None for path in files}
    present = set(named.values())
    roles = {None: "other" if "train" in present else "train", "train": "train", "val": "val"}
    roles["test"] = "test" if "val" in present else "val"
    splits = {path: roles[split] for path, split in named.items()}
    return Layout(root, places, splits, {path: level for path, (level, _) in found.items()})


def _files_in(places: Iterable[Path]) -> Iterator[Path]:
    for place in places:
        if not place.exists():
            raise FileNotFoundError(f"{place} does not exist. Name a point file or a folder.")
        if not (found := point_files(place)):
            raise FileNotFoundError(
                f"{place} holds no point files ({', '.join(sorted(ocnn.io.SUFFIXES))})."
            )
        yield from found


def _is_cloud(place: Path) -> bool:
    return not place.is_dir() or ocnn.io.is_point_source(place)


def _find_splits(parts: dict[Path, tuple[str, ...]]) -> dict[Path, tuple[int, str]]:
    """For each file whose path names a split: the position of that name, and the split."""
    exact = {path: _split_names(names, within=False) for path, names in parts.items()}
    # A level where every path names a split comes first, since a class may be called "train".
    if shared := set.intersection(*map(set, exact.values())):
        return {path: (min(shared), found[min(shared)]) for path, found in exact.items()}
    if any(exact.values()):
        return {path: min(found.items()) for path, found in exact.items() if found}
    # A word such as "test" within a name may mean anything, unless others have "train".
    loose = {path: _split_names(names, within=True) for path, names in parts.items()}
    first = {path: min(found.items()) for path, found in loose.items() if found}
    return first if {split for _, split in first.values()} > {"train"} else {}


def _split_names(names: Sequence[str], *, within: bool) -> dict[int, str]:
    """By position, the split that a name is, or with `within` the first that it has as a word."""
    return {
        level: _SPLITS[word]
        for level, name in enumerate(map(str.lower, names))
        for word in (re.findall("[a-z]+", name)[::-1] if within else [name])
        if word in _SPLITS
    }
