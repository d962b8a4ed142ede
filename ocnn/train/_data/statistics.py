"""What a run learns of its files before the first step: their labels, and a specimen of some."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ocnn.octree import Points
from ocnn.train._config import Config
from ocnn.train._data.labels import IGNORED, Kinds, UnlistedLabelsError, class_indices

SAMPLED_FILES = 64


class Specimen(NamedTuple):
    """What stands for a file of any size."""

    path: Path
    sample: Points
    """Points from all over it."""
    patch: Tensor
    """The coordinates of all the points in some part of it."""
    points: int


@dataclass
class Census:
    """The labels of some files."""

    counts: Tensor
    """The points of each class."""
    unlisted: dict[Path, dict[int, int]] = field(default_factory=dict)
    """For each file, the points with each label that the config does not list."""
    is_partial: bool = False

    @classmethod
    def empty(cls, config: Config) -> "Census":
        return cls(torch.zeros(len(config.data.classes), dtype=torch.int64))

    def add(self, path: Path, kinds: Kinds, config: Config) -> None:
        assert kinds.labels is not None
        try:
            indices = class_indices(path, kinds.labels, kinds.counts, config)
        except UnlistedLabelsError as error:
            self.unlisted |= error.found
        else:
            self.counts.index_add_(0, indices[indices != IGNORED], kinds.counts[indices != IGNORED])

    def joined(self, other: "Census") -> "Census":
        is_partial = self.is_partial or other.is_partial
        return Census(self.counts + other.counts, self.unlisted | other.unlisted, is_partial)

    def check(self) -> None:
        """Reports the labels that the config does not list, for all files at once."""
        if self.unlisted:
            note = f" Only {SAMPLED_FILES} files of a split were read, so others may have more."
            raise UnlistedLabelsError.of(self.unlisted, note * self.is_partial)


class TrainingFiles(Protocol):
    """The files of a training set, however it reads them."""

    config: Config
    files: list[Path]

    def census(self) -> Census: ...

    def specimens(self) -> Iterator[Specimen]:
        """Those of the files of `sample_indices`."""

    def some_crops(self) -> Iterator[tuple[Points, Tensor | None]]:
        """Crops as they are before augmentation, each with its slab for `to_cube`."""


def sample_indices(files: Sized) -> list[int]:
    """A limited number of files, spread evenly over the data set."""
    count = min(len(files), SAMPLED_FILES)
    return [i * len(files) // count for i in range(count)]
