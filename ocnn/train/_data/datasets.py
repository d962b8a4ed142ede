"""Point files as data sets, and what a run learns of them before its first step."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.data import Dataset

import ocnn.io
from ocnn._conventions import RGB, canonical, is_las, parse_unit
from ocnn.octree import Points
from ocnn.train._config import Config
from ocnn.train._data.cube import augment, clip_to_cube, to_cube
from ocnn.train._data.labels import (
    IGNORED,
    Kinds,
    UnlistedLabelsError,
    check_labels_are_not_input,
    class_indices,
    to_indices,
)
from ocnn.train._data.reading import FileReader, read_whole, warn_of_lacking_rows
from ocnn.train._data.scales import Scales, common_unit, declared
from ocnn.train._data.tiling import random_crop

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


class Clouds(Dataset[Points]):
    """A data set of whole point files, each read as a `Points`, and all in the same units.

    Rows with a NaN or an infinity in an input are left out, and so are withheld LAS points. Clouds
    are cached up to `data.cache_mb`, so callers must not change them.

    Args:
        files: The point files, as `find_files` lists them.
        config: Says which fields are read, and whether normals are.
        labelled: Whether to read labels. `labels` then holds each point's position in
            `data.classes`, or -1 if its label is ignored or NaN.
        scales: The `scales` of another data set, for one that must agree with it. By default,
            lengths are in `data.unit` or else in the unit that these files declare, and colours and
            intensities are on the scale of the first file.
        without_noise: Whether to leave out the noise of LAS files, as prediction does.

    Example:
        ```python
        clouds = Clouds(find_files(config.data, "train"), config, labelled=True)
        sample = prepare(clouds[0], config, training=True)
        ```
    """

    _has_told_of_rows = False

    def __init__(
        self,
        files: Sequence[Path],
        config: Config,
        labelled: bool = False,
        *,
        scales: Scales | None = None,
        without_noise: bool = False,
    ) -> None:
        if labelled:
            check_labels_are_not_input(config.data)
        self.files, self.config, self.labelled = list(files), config, labelled
        self.scales = scales or choose_scales(self.files, config, Scales())
        self._without_noise = without_noise
        self._cache: dict[int, Points] = {}
        self._room = config.data.cache_mb * 2**20

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Points:
        if index in self._cache:
            return self._cache[index]
        cloud = self._read(self.files[index])
        fields = cloud.points, cloud.normals, cloud.features, cloud.labels
        size = sum(values.nbytes for values in fields if values is not None)
        # Nothing is evicted: under shuffling, no file is likelier to be next than another.
        if size <= self._room:
            self._cache[index] = cloud
            self._room -= size
        return cloud

    def _read(self, path: Path) -> Points:
        config = self.config
        whole = read_whole(
            FileReader(path, config, "required" if self.labelled else "none", self.scales)
        )
        if (notice := whole.tally.notice) and not self._has_told_of_rows:
            self._has_told_of_rows = True
            warn_of_lacking_rows(notice)
        cloud = whole.without_noise() if self._without_noise else whole.cloud
        if cloud.labels is not None:
            labels, counts = cloud.labels.unique(return_counts=True)
            class_indices(path, labels, counts, config)
            cloud.labels = to_indices(cloud.labels, config.data)
        return cloud


def choose_scales(files: Sequence[Path], config: Config, known: Scales) -> Scales:
    """The scales of a model of these files, as far as they are not `known` from its checkpoint."""
    data, some = config.data, [files[index] for index in sample_indices(files)]
    unit = parse_unit(data.unit, "data.unit") if data.unit else known.unit
    unit = unit or common_unit(declared(ocnn.io.read_metadata(path), data).unit for path in some)
    white, intensity = known.white, known.intensity
    names = set(map(canonical, data.fields))
    for path in some:
        says_intensity = "intensity" in names and (is_las(path) or path.suffix.lower() == ".e57")
        if (white is None and names & {*RGB}) or (intensity is None and says_intensity):
            # Every file is converted to these scales, so any batch that shows them will do.
            reader = FileReader(path, config, "none", Scales(unit))
            for rows in map(reader.rows, reader.batches()):
                own = reader.own_scales(rows.records(rows.where(rows.kinds.kept)))
                white, intensity = white or own.white, intensity or own.intensity
                if white or not names & {*RGB}:
                    break
    return Scales(unit, white, intensity)


class SampledFiles:
    """The `TrainingFiles` of a data set of whole files, of which only some are read for this."""

    def __init__(self, clouds: Clouds) -> None:
        self._clouds, self.config, self.files = clouds, clouds.config, clouds.files

    def census(self) -> Census:
        census = Census.empty(self.config)
        census.is_partial = len(self.files) > SAMPLED_FILES
        for index in sample_indices(self.files):
            try:
                labels = self._clouds[index].labels
            except UnlistedLabelsError as error:
                census.unlisted |= error.found
                continue
            assert labels is not None
            census.counts += labels[labels != IGNORED].bincount(minlength=len(census.counts))
        return census

    def specimens(self) -> Iterator[Specimen]:
        for index in sample_indices(self.files):
            cloud = self._clouds[index]
            yield Specimen(self.files[index], cloud, cloud.points, cloud.npt)

    def some_crops(self) -> Iterator[tuple[Points, torch.Tensor | None]]:
        return (_crop(specimen.sample, self.config) for specimen in self.specimens())


def _crop(cloud: Points, config: Config) -> tuple[Points, torch.Tensor | None]:
    rows, slab = random_crop(cloud.points, config)
    return cloud[rows], slab


def prepare(cloud: Points, config: Config, training: bool) -> Points:
    """Turns a cloud in the config's unit into a sample for a network.

    The cloud is centred and scaled into the cube [-1, 1], and points outside the cube are dropped.

    Args:
        cloud: One cloud, with a feature column for each of `data.fields`. It is not changed.
        config: Gives the scale, the height features and the augmentation.
        training: Whether to augment the cloud.

    Returns:
        A float32 cloud for `merge_points`, whose features are the fields and then the heights.

    Example:
        >>> from ocnn.train import Config, prepare
        >>> cloud = ocnn.octree.Points(torch.tensor([[0.0, 0, 0], [10, 0, 0]]))
        >>> prepare(cloud, Config(), training=False).points[:, 0]
        tensor([-0.8000,  0.8000])
    """
    if training:
        return training_sample(cloud, None, config)
    return clip_to_cube(to_cube(cloud, config), config)[0]


def training_sample(column: Points, slab: torch.Tensor | None, config: Config) -> Points:
    """What `prepare` gives in training, for the `slab` of a column that may be too tall."""
    return clip_to_cube(augment(to_cube(column, config, slab), config), config)[0]


class Crops(Dataset[Points]):
    """One random, augmented crop of each scene."""

    def __init__(self, scenes: Clouds) -> None:
        self.scenes = scenes

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Points:
        config = self.scenes.config
        return training_sample(*_crop(self.scenes[index], config), config)


class Objects(Dataset[tuple[Points, int]]):
    """Whole clouds, each with its class index."""

    def __init__(self, clouds: Clouds, indices: Sequence[int], training: bool) -> None:
        self.clouds, self.indices, self.training = clouds, indices, training

    def __len__(self) -> int:
        return len(self.clouds)

    def __getitem__(self, index: int) -> tuple[Points, int]:
        return prepare(self.clouds[index], self.clouds.config, self.training), self.indices[index]
