"""Finding the point files of a data set, and reading them as the config says."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

import ocnn.io
from ocnn._text import suggest
from ocnn.io._formats import usual_label_field
from ocnn.octree import Points
from ocnn.train._config import Config, DataConfig


def data_root(data: DataConfig) -> Path:
    if not data.root:
        raise ValueError("data.root is not set. Add data.root=FOLDER to the command.")
    root = Path(data.root).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"data.root is {str(root)!r}, which is not a folder.")
    return root


def subfolders(folder: Path) -> list[str]:
    """The names of the folders in `folder`, sorted, without hidden ones."""
    return sorted(p.name for p in folder.iterdir() if p.is_dir() and not _hidden(p.name))


def point_files(place: Path) -> list[Path]:
    """The point files in and below a folder, sorted. A file stands for itself."""
    if place.is_file():
        return [place]
    found = []
    for folder, folders, names in os.walk(place, followlinks=True):
        folders[:] = [name for name in folders if not _hidden(name)]
        found += [Path(folder, name) for name in names if not _hidden(name)]
    return sorted(path for path in found if path.name.lower().endswith(ocnn.io.SUFFIXES))


def find_files(data: DataConfig, split: str) -> list[Path]:
    """The files of the split "train" or "val"."""
    root, files = data_root(data), []
    for entry in getattr(data, split):
        if not (root / entry).exists():
            folders = subfolders(root)
            hint = suggest(entry, folders) if folders else "It has no folders."
            raise FileNotFoundError(f"data.{split} names {entry!r}, which is not in {root}. {hint}")
        found = point_files(root / entry)
        if not found:
            raise FileNotFoundError(
                f"data.{split}: {root / entry} holds no point files "
                f"({', '.join(sorted(ocnn.io.SUFFIXES))})."
            )
        files += found
    return list(dict.fromkeys(files))


def check_splits(train: Sequence[Path], val: Sequence[Path]) -> None:
    if not train:
        raise ValueError("data.train is empty. Name the folder with the training files.")
    if shared := set(train) & set(val):
        raise ValueError(
            f"{min(shared)} is in both data.train and data.val, so the scores would mean "
            "nothing. Separate them, or set data.val=[] to train without validation."
        )


def read_cloud(path: Path, config: Config, labelled: bool = False) -> Points:
    """Every row of a file, with the fields and normals that the network needs."""
    return ocnn.io.read_points(
        path,
        features=config.data.fields,
        labels=(config.data.label_field or usual_label_field(path)) if labelled else None,
        normals=bool(set(config.octree.features) & set("ND")),
        columns=config.data.columns or None,
    )


def finite_part(cloud: Points, path: Path) -> tuple[Points, torch.Tensor]:
    """The rows without NaN or infinity, such as scanners write for no return, and their mask."""
    finite = torch.ones(cloud.npt, dtype=torch.bool)
    for values in (cloud.points, cloud.normals, cloud.features):
        if values is not None:
            # One pass and one column of scratch; the sum is finite only if every term is.
            finite &= values.sum(1).isfinite()
    if not finite.any():
        raise ValueError(f"{path} holds no point whose coordinates and fields are all finite.")
    return (cloud if finite.all() else cloud[finite]), finite


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
