"""A folder of NPY files that is one scene, as Pointcept has them: coord.npy, color.npy, ..."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np

from ocnn._support import replacing
from ocnn.io._core import Fields, LabelStream, Request, Table, canonical, naming_errors
from ocnn.io._formats import npy
from ocnn.io._formats.named_arrays import fields_of, labelled_arrays

_COORDINATES = "coord"
_LABELS = "segment"


def is_scene(path: Path) -> bool:
    return (path / f"{_COORDINATES}.npy").is_file()


def read(path: Path, request: Request) -> Table:
    """The array "segment" is also offered as "label", the usual name in other formats."""
    fields = fields_of(path, _arrays(path), None)
    if _LABELS in fields:
        fields.setdefault("label", fields[_LABELS])
    return Table({name: np.array(values) for name, values in fields.items()})


def relabel(source: Path, destination: Path, labels: LabelStream) -> None:
    """Copies the folder's files one by one, each completely or not at all."""
    arrays = _arrays(source)
    new = labels.whole(len(fields_of(source, arrays, None)["x"]))
    if canonical(new.field) == "label" and "label" not in map(canonical, arrays):
        new = dataclasses.replace(new, field=_LABELS)
    changed = {f"{key}.npy": array for key, array in labelled_arrays(arrays, new).items()}
    files = {file.name: file for file in _files(source)}
    if destination.is_dir():
        _check_replaceable(destination, {*files, *changed})

    for name, array in changed.items():
        with replacing(destination / name) as stream:
            npy.save(stream, array)
        files.pop(name, None)
    # The coordinates come last, so that a new folder is not taken for a scene until it is whole.
    for file in sorted(files.values(), key=lambda file: file.stem == _COORDINATES):
        with replacing(destination / file.name) as stream, file.open("rb") as original:
            shutil.copyfileobj(original, stream)


def _files(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))


def _arrays(folder: Path) -> Fields:
    arrays = {}
    for file in _files(folder):
        if file.suffix == ".npy":
            with naming_errors(Path(file.name)):
                arrays[file.stem] = npy.load(file)
    return arrays


def _check_replaceable(folder: Path, written: set[str]) -> None:
    if others := [f.name for f in _files(folder) if f.suffix == ".npy" and f.name not in written]:
        raise ValueError(
            f"{folder} already holds {', '.join(others)}, which would be read as part of the "
            "copy. Delete that folder, or write somewhere else."
        )
