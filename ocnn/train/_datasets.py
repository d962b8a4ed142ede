"""Point files as data sets."""

from collections.abc import Sequence
from pathlib import Path

from torch.utils.data import Dataset

from ocnn.octree import Points
from ocnn.train._augment import augment
from ocnn.train._config import Config
from ocnn.train._cube import clip_to_cube, to_cube
from ocnn.train._files import finite_part, read_cloud
from ocnn.train._labels import IGNORED, check_labels_are_not_input, check_listed, to_indices
from ocnn.train._tiles import random_crop


class Clouds(Dataset[Points]):
    """The finite points of whole files, in their own units. Callers must not change them.

    With `labelled`, `labels` holds each point's class index, or -1 if it is ignored.
    """

    def __init__(self, files: Sequence[Path], config: Config, labelled: bool = False) -> None:
        if labelled:
            check_labels_are_not_input(config.data)
        self.files, self.config, self.labelled = list(files), config, labelled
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
        cloud, _ = finite_part(read_cloud(path, self.config, self.labelled), path)
        if cloud.labels is not None:
            indices = to_indices(cloud.labels, data)
            check_listed(cloud.labels[indices == IGNORED], data, path)
            cloud.labels = indices
        return cloud


def prepare(cloud: Points, config: Config, training: bool) -> Points:
    """One cloud in the cube [-1, 1], augmented if `training`, and ready to be merged."""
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
