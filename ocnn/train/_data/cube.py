"""From a cloud in the model's units to the network's input in the cube [-1, 1]."""

import copy

import torch

from ocnn._conventions import canonical
from ocnn.octree import Points
from ocnn.train._config import Config
from ocnn.train._data.heights import height_features


def feature_names(config: Config) -> list[str]:
    """The columns of `features` after `to_cube`, each under one name however it is spelt."""
    heights = (f"height in {width:g}" for width in config.data.height_windows)
    return [*(canonical(name) or name for name in config.data.fields), *heights]


def input_names(config: Config) -> list[str]:
    """The network's input channels, in the order of `Octree.get_input_feature`."""
    channels = {
        "N": [f"normal {axis}" for axis in "xyz"],
        "D": ["offset along the normal"],
        "L": [f"offset {axis}" for axis in "xyz"],
        "P": [f"position {axis}" for axis in "xyz"],
        "F": feature_names(config),
    }
    letters = [letter for letter in channels if letter in config.octree.features]
    return [name for letter in letters for name in channels[letter]]


def input_channels(config: Config) -> int:
    return len(input_names(config))


def to_cube(cloud: Points, config: Config, slab: torch.Tensor | None = None) -> Points:
    """A float32 copy of one cloud, centred and scaled, with its heights added to the features.

    With `octree.voxel_size`, a large cloud reaches beyond the cube. With `slab`, a mask or some
    rows, the copy has only those points, but their heights are measured among all.
    """

    def chosen(values: torch.Tensor) -> torch.Tensor:
        return values if slab is None else values[slab]

    xyz = cloud.points.double()
    low, high = chosen(xyz).amin(0), chosen(xyz).amax(0)
    xyz = (xyz - (low + high) / 2).float()
    columns = [cloud.features.float()] if config.data.fields and cloud.features is not None else []
    robust = config.data.robust_heights is not False
    columns += height_features(xyz, config.data.height_windows, robust)
    if config.octree.voxel_size is None:
        extent = (high - low).amax(0)
        xyz = (
            xyz * (extent.new_tensor(2 * config.octree.fill) / extent.where(extent > 0, 1)).float()
        )
    else:
        xyz = xyz * (2 / config.octree.side)
    normals = None if cloud.normals is None else chosen(cloud.normals.float())
    features = chosen(torch.cat(columns, 1)) if columns else None
    labels = None if cloud.labels is None else chosen(cloud.labels)
    return Points(chosen(xyz), normals, features, labels)


def clip_to_cube(cloud: Points, config: Config) -> tuple[Points, torch.Tensor]:
    """The points inside the cube, with their normals oriented, and the mask of those points."""
    # The tolerance keeps a point that lay on the boundary until it was rounded.
    inside = (cloud.points.abs() <= 1 + 1e-5).all(1)
    cloud = copy.copy(cloud) if inside.all() else cloud[inside]
    cloud.points = cloud.points.clamp(-1, 1)
    if config.octree.orient_normals:
        cloud.orient_normal(config.octree.orient_normals)
    return cloud, inside
