"""From a cloud in the model's units to the network's input in the cube [-1, 1].

Its random changes in training all draw from torch's CPU generator.
"""

import copy

import torch
import torch.nn.functional as F

from ocnn._conventions import RGB, canonical
from ocnn.octree import Points
from ocnn.train._config import AugmentConfig, Config
from ocnn.train._data.heights import height_features
from ocnn.train._data.scales import white_above

# Colour and elastic changes leave a few samples alone, so that the network also sees clean ones.
_PROBABILITY = 0.95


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


def takes_normals(config: Config) -> bool:
    return bool(set(config.octree.features) & set("ND"))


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
    axes = chosen(xyz).T.contiguous()  # A CPU takes several times longer over rows of three.
    low, high = axes.amin(1), axes.amax(1)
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


def augment(cloud: Points, config: Config) -> Points:
    """Everything that `config.augment` asks for. `cloud` itself is not changed."""
    settings = config.augment
    kept = torch.rand(cloud.npt) >= settings.drop * torch.rand(())
    kept[:1] = True
    cloud = cloud[kept]
    if cloud.features is not None and set(RGB) <= set(config.data.fields):
        columns = [config.data.fields.index(name) for name in RGB]
        cloud.features[:, columns] = _recolor(cloud.features[:, columns], settings)
    if settings.elastic and torch.rand(()) < _PROBABILITY:
        for spacing, magnitude in settings.elastic:
            cloud.points = cloud.points + magnitude * _smooth_noise(cloud.points, spacing)
    if settings.noise:
        cloud.points = cloud.points + settings.noise * torch.randn(cloud.npt, 3)
    return random_transform(cloud, settings)


def random_transform(cloud: Points, settings: AugmentConfig) -> Points:
    """A flipped, rotated, scaled and shifted copy, with the same rows, on any device."""
    cloud = copy.copy(cloud)
    angle, stretch, shift = torch.rand(3, 3) * 2 - 1
    cloud.flip("".join(axis for axis in settings.flip if torch.rand(()) < 0.5))
    cloud.rotate(angle * angle.new_tensor(settings.rotate).deg2rad())
    cloud.scale(1 + settings.scale * (stretch[0] if settings.uniform_scale else stretch))
    cloud.translate(settings.shift * shift)
    return cloud


def _recolor(colors: torch.Tensor, settings: AugmentConfig) -> torch.Tensor:
    white = white_above(float(colors.max()))
    if settings.color_contrast:
        low, high = colors.amin(0), colors.amax(0)
        stretched = torch.where(high > low, (colors - low) * white / (high - low), colors)
        colors = colors.lerp(stretched, torch.rand(()))
    if settings.color_shift and torch.rand(()) < _PROBABILITY:
        colors = (colors + white * settings.color_shift * (torch.rand(3) * 2 - 1)).clamp(0, white)
    if settings.color_noise and torch.rand(()) < _PROBABILITY:
        colors = (colors + white * settings.color_noise * torch.randn_like(colors)).clamp(0, white)
    return colors


def _smooth_noise(xyz: torch.Tensor, spacing: float) -> torch.Tensor:
    """(N, 3): blurred Gaussian noise on a grid of that spacing, sampled at the points."""
    reach = float(xyz.abs().max()) + spacing
    nodes = int(2 * reach / spacing) + 2
    # Each of the two blurs shortens the grid by one node at both ends of every axis.
    noise = torch.randn(1, 3, nodes + 4, nodes + 4, nodes + 4)
    noise = F.avg_pool3d(F.avg_pool3d(noise, 3, stride=1), 3, stride=1)
    where = xyz * (2 / (spacing * (nodes - 1)))
    return F.grid_sample(noise, where.view(1, -1, 1, 1, 3), align_corners=True).view(3, -1).T
