"""Point files as data sets."""

import warnings
from collections.abc import Iterator, Sequence, Sized
from pathlib import Path

import torch
from torch.utils.data import Dataset

from ocnn._conventions import RGB, canonical, is_las, parse_unit
from ocnn.octree import Points
from ocnn.train._config import Config
from ocnn.train._data.augment import augment
from ocnn.train._data.cube import clip_to_cube, to_cube
from ocnn.train._data.labels import (
    IGNORED,
    UnlistedLabelsError,
    check_labels_are_not_input,
    is_unclassified,
    to_indices,
    unlisted_labels,
)
from ocnn.train._data.reading import read_scan
from ocnn.train._data.scales import Scales
from ocnn.train._data.tiling import random_crop
from ocnn.train._data.units import common_unit, declared

_SAMPLED_FILES = 64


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
        data = self.config.data
        scan = read_scan(path, self.config, "required" if self.labelled else "none", self.scales)
        # In some data sets every file has such rows, so one warning has to do.
        if scan.notice and not self._has_told_of_rows:
            self._has_told_of_rows = True
            warnings.warn(f"{scan.notice}. Such rows are left out of every file.", stacklevel=2)
        cloud = scan.without_noise(self.config) if self._without_noise else scan.cloud
        if cloud.labels is not None:
            indices = to_indices(cloud.labels, data)
            if unlisted := unlisted_labels(cloud.labels, data):
                raise UnlistedLabelsError.of({path: unlisted})
            if is_unclassified(path, cloud.labels, self.config) and (indices != IGNORED).any():
                raise ValueError(
                    f"{path} has only the classes 0 and 1, as if it was never classified. Move it "
                    "out of the data set, or if those are its true labels, set "
                    "data.trust_unclassified=true."
                )
            cloud.labels = indices
        return cloud


def choose_scales(files: Sequence[Path], config: Config, known: Scales) -> Scales:
    """The scales of a model of these files, as far as they are not `known` from its checkpoint."""
    data, some = config.data, [files[index] for index in sample_indices(files)]
    unit = parse_unit(data.unit, "data.unit") if data.unit else known.unit
    unit = unit or common_unit(declared(path, data).unit for path in some)
    white, intensity = known.white, known.intensity
    names = set(map(canonical, data.fields))
    for path in some:
        says_intensity = "intensity" in names and (is_las(path) or path.suffix.lower() == ".e57")
        if (white is None and names & {*RGB}) or (intensity is None and says_intensity):
            own = read_scan(path, config, "none", Scales(unit)).scales
            white, intensity = white or own.white, intensity or own.intensity
    return Scales(unit, white, intensity)


def sample_files(clouds: Clouds) -> Iterator[Points]:
    """Reads the files of `sample_indices`."""
    return (clouds[index] for index in sample_indices(clouds))


def sample_indices(clouds: Sized) -> list[int]:
    """A limited number of files, spread evenly over the data set."""
    count = min(len(clouds), _SAMPLED_FILES)
    return [i * len(clouds) // count for i in range(count)]


def count_labels(*splits: Clouds) -> torch.Tensor:
    """(splits, classes): the points of each class in the files of `sample_indices`.

    Labels that the config does not list are reported for all of those files at once.
    """
    counts = torch.zeros(len(splits), len(splits[0].config.data.classes), dtype=torch.int64)
    unlisted: dict[Path, dict[int, int]] = {}
    for row, scenes in zip(counts, splits, strict=True):
        for index in sample_indices(scenes):
            try:
                labels = scenes[index].labels
            except UnlistedLabelsError as error:
                unlisted |= error.found
                continue
            assert labels is not None
            row += labels[labels != IGNORED].bincount(minlength=len(row))
    if unlisted:
        is_partial = any(len(scenes) > _SAMPLED_FILES for scenes in splits)
        note = f" Only {_SAMPLED_FILES} files of a split were read, so others may have more."
        raise UnlistedLabelsError.of(unlisted, note * is_partial)
    return counts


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
    cloud = to_cube(cloud, config)
    return clip_to_cube(augment(cloud, config) if training else cloud, config)[0]


class Crops(Dataset[Points]):
    """One random, augmented crop of each scene."""

    def __init__(self, scenes: Clouds) -> None:
        self.scenes = scenes

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Points:
        scene, config = self.scenes[index], self.scenes.config
        return prepare(scene[random_crop(scene.points, config)], config, training=True)


class Objects(Dataset[tuple[Points, int]]):
    """Whole clouds, each with its class index."""

    def __init__(self, clouds: Clouds, indices: Sequence[int], training: bool) -> None:
        self.clouds, self.indices, self.training = clouds, indices, training

    def __len__(self) -> int:
        return len(self.clouds)

    def __getitem__(self, index: int) -> tuple[Points, int]:
        return prepare(self.clouds[index], self.clouds.config, self.training), self.indices[index]
