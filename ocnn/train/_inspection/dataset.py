"""What follows from all files together: their splits and classes, columns, task and labels."""

import contextlib
import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

import numpy as np
from tqdm import tqdm

import ocnn.io
from ocnn._conventions import RGB, canonical, is_las, takes_columns, unit_name, usual_label_field
from ocnn._support import suggest
from ocnn.train._config import DataConfig
from ocnn.train._data import common_unit, e57_among_others, identity, point_files
from ocnn.train._inspection.classes import (
    Convention,
    choose_label_field,
    count_labels,
    find_convention,
    labels_of,
)
from ocnn.train._inspection.cloud import spread
from ocnn.train._inspection.summary import (
    MOST_GUESSED_LABELS,
    Summary,
    count_values,
    declared_unit,
    summarise,
)

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}

SPLITS = ("train", "val", "test", "other")

_FILES, _ENOUGH_POINTS = 16, 200_000
# Return numbers and flags also lie within 0 and 255, but stay below this.
_DARKEST_PEAK = 32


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


@dataclass(frozen=True)
class Dataset:
    """The files of an inspection."""

    layout: Layout
    files: list[Summary]
    failed: dict[Path, str]
    warnings: list[str]
    """What the readers had to say of files that they could read."""
    label_field: str | None
    """None stands for the usual field of each format."""
    columns: list[str] | None
    are_columns_guessed: bool
    asked_task: str | None
    reading: DataConfig
    """How the files were read. Its `unit`, if any file declares one, is that of every length."""

    def split(self, name: str) -> list[Summary]:
        return [file for file in self.files if self.layout.splits[file.path] == name]

    def usable(self, split: str) -> list[Summary]:
        return [file for file in self.split(split) if file.path not in self.unusable]

    def counts(self, files: Sequence[Summary]) -> Counter[int]:
        return count_labels(files, self.label_field)

    def class_counts(self, files: Sequence[Summary]) -> Counter[str]:
        return Counter(found[0] for f in files if (found := self.layout.class_folder(f.path)))

    @cached_property
    def task(self) -> str | None:
        if self.asked_task:
            return self.asked_task
        train = self.split("train")
        varied = sum(len(self.counts([file])) > 1 for file in train)
        if len(self.class_counts(train)) > 1 and 2 * varied < len(train):
            return "classification"
        return "segmentation" if len(self.counts(self.files)) > 1 else None

    @cached_property
    def convention(self) -> Convention:
        return find_convention(self.files, self.label_field)

    @cached_property
    def spacing(self) -> float | None:
        spacings = [file.spacing for file in self.files if file.spacing]
        return median(spacings) if spacings else None

    @cached_property
    def unusable(self) -> dict[Path, str]:
        """The readable files of both splits that cannot serve the task, each with the reason."""
        reasons, trained_on = {}, dict[Hashable, Path]()
        has_las_classes = self.convention.title == "LAS" and max(self.counts(self.files)) > 1
        for file in self.split("train") + self.split("val"):
            path, labels = file.path, labels_of(file, self.label_field)
            field = self.label_field or usual_label_field(path)
            if self.task == "classification":
                if self.layout.class_folder(path) is None:
                    reasons[path] = "in no folder of a class"
            elif self.task is None:
                continue
            elif labels is None:
                reasons[path] = f"without whole numbers in a field {field!r}"
            elif has_las_classes and is_las(path) and labels.counts.keys() <= {0, 1}:
                reasons[path] = "with only the codes 0 and 1, as if never classified"
            if path in reasons or self.task == "classification":
                continue
            if self.layout.splits[path] == "train":
                trained_on[identity(path)] = path
            elif twin := trained_on.get(identity(path)):
                reasons[path] = f"the training file {self.layout.name(twin)} under another name"
        return reasons


def read_dataset(
    layout: Layout,
    task: str | None,
    label_field: str | None,
    columns: list[str] | None,
    file_unit: str,
) -> Dataset:
    files, failed = [], {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        guessed = None
        if not (columns or label_field):
            guessed = guess_columns([path for path, s in layout.splits.items() if s == "train"])
        columns = columns or guessed
        reading = DataConfig(label_field=label_field, columns=columns or [], file_unit=file_unit)
        if unit := common_unit(declared_unit(path, reading) for path in layout.splits):
            reading.unit = unit_name(unit)
        with tqdm(
            desc="Reading", unit=" points", unit_scale=True, leave=False, disable=None
        ) as bar:
            for number, path in enumerate(layout.splits, start=1):
                bar.set_postfix_str(f"file {number:,} of {len(layout.splits):,}", refresh=False)
                try:
                    files.append(summarise(path, reading, bar.update))
                except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
                    failed[path] = str(error).removeprefix(f"{path}: ")
    if not files:
        path, cause = next(iter(failed.items()))
        raise ValueError(f"No file could be read. {path}: {cause}")
    said = list(dict.fromkeys(str(item.message) for item in caught if item.category is UserWarning))
    field = canonical(label_field) if label_field else choose_label_field(files)
    if label_field and not count_labels(files, field):
        names = dict.fromkeys(name for file in files for name in file.columns)
        if field in names:
            raise ValueError(f"The field {field!r} does not hold whole numbers. Name another.")
        raise ValueError(f"No file has the field {label_field!r}. {suggest(label_field, names)}")
    return Dataset(layout, files, failed, said, field, columns, bool(guessed), task, reading)


def guess_columns(paths: Sequence[Path]) -> list[str] | None:
    """All columns, if the labels or the colours can be told among those without a name."""
    samples = _sample(paths)
    if len({tuple(fields) for fields in samples.values()}) != 1:
        return None
    tables = list(samples.values())
    unnamed = [name for name in tables[0] if name.startswith("column_")]
    unnamed = [name for name in unnamed if all(t[name].dtype.kind in "fiu" for t in tables)]
    values = {name: np.concatenate([table[name] for table in tables]) for name in unnamed}
    guesses = {}
    for start in reversed(range(len(unnamed) - 2) if "red" not in tables[0] else ()):
        if all(_is_colour(values[name]) for name in unnamed[start : start + 3]):
            guesses = dict(zip(unnamed[start:], RGB, strict=False))
            break
    # Here, a field of this name comes from a file beside the table, and is no column.
    if "label" not in tables[0]:
        few = [n for n in unnamed[-2:] if 1 < len(count_values(values[n])) <= MOST_GUESSED_LABELS]
        few = [name for name in few if name not in guesses]
        if few[1:] and all(_subdivides(table[few[1]], table[few[0]]) for table in tables):
            few.pop()
        guesses |= dict.fromkeys(few[-1:], "label")
    columns = [guesses.get(name, name) for name in tables[0] if name != "label"]
    if guesses:
        # An archive of arrays can have more fields than its table has columns.
        with contextlib.suppress(ValueError):
            ocnn.io.read_fields(next(iter(samples)), columns=columns)
            return columns
    return None


def _sample(paths: Sequence[Path]) -> dict[Path, dict[str, np.ndarray]]:
    samples, points = {}, 0
    for path in spread(paths, _FILES):
        if not takes_columns(path):
            return {}
        try:
            fields = ocnn.io.read_fields(path)
        except (ValueError, OSError, MemoryError, ModuleNotFoundError):
            continue  # It is reported when all files are read.
        if not any(name.startswith("column_") for name in fields):
            return {}
        samples[path] = fields
        if (points := points + len(fields["x"])) >= _ENOUGH_POINTS:
            break
    return samples


def _is_colour(values: np.ndarray) -> bool:
    levels = count_values(values)
    return (
        len(levels) > _DARKEST_PEAK / 2 and min(levels) >= 0 and _DARKEST_PEAK <= max(levels) < 256
    )


def _subdivides(instances: np.ndarray, classes: np.ndarray) -> bool:
    """Whether each of `instances` lies within one of `classes`, as the numbers of objects do."""
    return len(np.unique([instances, classes], axis=1).T) == len(np.unique(instances))
