"""Warnings for settings that plainly do not suit the training files."""

import itertools
import math
import warnings
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from ocnn.train._config import Config
from ocnn.train._data import TrainingFiles, sample_indices
from ocnn.train._tasks.likeness import point_spacing

_MEASURED_FILES = 5
# Voxels are too coarse if they merge this many spacings, and a cloud or a crop spans so few.
_MERGED_SPACINGS, _FEWEST_VOXELS = 3, 40
_FEWEST_SPACINGS_IN_A_CROP = 10
# Beyond this, even the second level of a UNet finds few neighbours.
_MOST_VOXELS_APART = 6
# A cloud with fewer points may be one object, which is meant to be scaled to fit the octree.
_SCENE_POINTS = 20_000
_FEWEST_STEPS = 200


class _Typical(NamedTuple):
    """The medians over some training files."""

    spacing: float
    length: float
    area: float
    points: float


def warn_if_unsuitable(files: TrainingFiles, is_cropped: bool) -> None:
    """Compares the config of `files` with a few of them. `is_cropped` holds in segmentation."""
    measured = []
    step = math.ceil(len(sample_indices(files.files)) / _MEASURED_FILES)
    for specimen in itertools.islice(files.specimens(), 0, None, step):
        xyz = specimen.sample.points
        if spacing := point_spacing(specimen.patch):
            # Stray points would make a cloud seem far larger than it is.
            some = xyz[:: len(xyz) // 10_000 + 1].double()
            x, y, z = (some.quantile(0.995, 0) - some.quantile(0.005, 0)).tolist()
            measured.append((spacing, max(x, y, z), x * y, specimen.points))
    if not measured:
        return
    config, cloud = files.config, _Typical(*map(median, zip(*measured, strict=True)))
    faults = list(_lengths(config, cloud, is_cropped))
    if is_cropped and not faults:
        faults += _duration(config, cloud, len(files.files))
    if faults:
        advice = "`ocnn inspect FOLDER --config FILE` chooses settings from the data."
        warnings.warn(" ".join([*faults, advice]), stacklevel=2)


def _lengths(config: Config, cloud: _Typical, is_cropped: bool) -> Iterator[str]:
    octree, crop, windows = config.octree, config.tiles.crop, config.data.height_windows
    apart = f"the training points are about {cloud.spacing:.3g} apart"
    if octree.voxel_size is None:
        voxel = cloud.length / (octree.fill * 2**octree.depth)
        if is_cropped and cloud.points > _SCENE_POINTS and voxel > _MERGED_SPACINGS * cloud.spacing:
            yield (
                f"Without octree.voxel_size, each file is scaled to fit the octree. Its voxels are "
                f"then {voxel:.3g} wide, but {apart}, so detail is lost."
            )
    elif cloud.spacing > _MOST_VOXELS_APART * octree.voxel_size:
        yield (
            f"octree.voxel_size is {octree.voxel_size:g}, but {apart}, so few voxels have a "
            "neighbour. Raise it, or check the files' units."
        )
    elif octree.voxel_size > max(_MERGED_SPACINGS * cloud.spacing, cloud.length / _FEWEST_VOXELS):
        yield (
            f"octree.voxel_size is {octree.voxel_size:g}, but {apart} and a file is only "
            f"{cloud.length:.3g} long, so detail is lost. Lower it, or check the files' units."
        )
    elif not is_cropped and cloud.length > octree.side:
        yield (
            f"The octree spans {octree.side:g}, but an object is about {cloud.length:.3g} long, "
            "and the rest is cut off. Raise octree.depth, or unset octree.voxel_size."
        )
    if is_cropped and crop and crop < min(_FEWEST_SPACINGS_IN_A_CROP * cloud.spacing, cloud.length):
        yield f"tiles.crop is {crop:g}, but {apart}, so a crop holds only a few. Raise it."
    if windows and max(windows) < cloud.spacing:
        yield f"data.height_windows reach {max(windows):g}, but {apart}, so most heights are 0."


def _duration(config: Config, cloud: _Typical, files: int) -> Iterator[str]:
    """The default of one crop for each file makes an epoch very short if the files are large."""
    train, width = config.train, config.tiles.crop or config.octree.side
    crops = cloud.area / width**2
    steps = train.epochs * math.ceil(files / train.batch_size)
    if (
        not train.samples_per_epoch
        and crops > 2
        and (train.epochs < crops or steps < _FEWEST_STEPS)
    ):
        yield (
            f"An epoch takes one crop of each file, though a file holds about {crops:,.0f}, so the "
            f"run has only {steps:,} steps. Set train.samples_per_epoch."
        )
