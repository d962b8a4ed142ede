"""A class for every cloud."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from ocnn.octree import Points
from ocnn.train._config import Config, DataConfig
from ocnn.train._datasets import Clouds, Objects
from ocnn.train._files import check_splits, data_root, point_files, subfolders
from ocnn.train._labelling import Labelling, survey
from ocnn.train._models import build_classifier
from ocnn.train._processes import find_processes


class Classification(Labelling):
    """Trains on `<root>/<class>/<split>/` or `<root>/<split>/<class>/`, one object a file."""

    name = "classification"

    def __init__(self, config: Config) -> None:
        if not config.data.classes:
            classes = {name: [i] for i, name in enumerate(_class_folders(config.data))}
            data = dataclasses.replace(config.data, classes=classes)
            config = dataclasses.replace(config, data=data)
        super().__init__(config)
        self.model = build_classifier(config)

    def forward(self, batch: Points) -> torch.Tensor:
        """(clouds, classes) logits for merged clouds in the cube."""
        return self.model(*self._inputs(batch))

    def datasets(self) -> tuple[Any, Any]:
        if self.config.train.batch_size < 2 * find_processes(self.config.train).count:
            raise ValueError("Batch norm needs two clouds in each process. Raise train.batch_size.")
        train, val = self._objects("train"), self._objects("val")
        check_splits(train.clouds.files, val.clouds.files)
        self._weigh_classes(torch.tensor(train.indices).bincount(minlength=len(self.class_weights)))
        self._measure_features(train.clouds)
        for _ in survey(val.clouds):  # A bad file then shows now, and not after an epoch.
            pass
        return train, val

    def loss(self, batch: tuple[Points, torch.Tensor]) -> torch.Tensor:
        clouds, truth = batch
        return self._cross_entropy(self(clouds), truth)

    def evaluate(self, batch: tuple[Points, torch.Tensor]) -> None:
        clouds, truth = batch
        self.confusion.add(self(clouds).argmax(1), truth)

    @torch.no_grad()
    def predict(self, cloud: Points, votes: int = 1) -> torch.Tensor:
        """The probability of each class for one finite cloud, in its file's units."""
        views = [probabilities for probabilities, _ in self._votes(cloud, votes)]
        return torch.cat(views).mean(0).cpu()

    def _objects(self, split: str) -> Objects:
        data = self.config.data
        root, index_of = data_root(data), dict[Path, int]()
        for entry in getattr(data, split):
            found = {
                path: index
                for index, name in enumerate(data.classes)
                for folder in (root / name / entry, root / entry / name)
                for path in point_files(folder)
            }
            if not found:
                raise FileNotFoundError(_no_files(root, split, entry))
            index_of |= found
        clouds = Clouds(list(index_of), self.config)
        return Objects(clouds, list(index_of.values()), training=split == "train")


def _class_folders(data: DataConfig) -> list[str]:
    root, names = data_root(data), set()
    # Validation too, so that a misspelt folder is noticed rather than left out of the scores.
    for entry in (*data.train, *data.val):
        if (root / entry).is_dir():
            names.update(subfolders(root / entry))
        else:
            names.update(name for name in subfolders(root) if (root / name / entry).is_dir())
    if len(names) < 2:
        raise FileNotFoundError(
            f"{root} should hold at least two classes, as <class>/<split>/ or <split>/<class>/, "
            f"where the splits are data.train {data.train} and data.val {data.val}."
        )
    return sorted(names)


def _no_files(root: Path, split: str, entry: str) -> str:
    return (
        f"data.{split} names {entry!r}, but {root} has no point files in <class>/{entry}/ or "
        f"{entry}/<class>/. Set data.{split} to the name of that split's folders."
    )
