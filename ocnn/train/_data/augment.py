"""Random changes to one cloud in the cube. All draw from torch's CPU generator."""

import copy

import torch
import torch.nn.functional as F

from ocnn._conventions import RGB
from ocnn.octree import Points
from ocnn.train._config import AugmentConfig, Config
from ocnn.train._data.scales import white_above

# Colour and elastic changes leave a few samples alone, so that the network also sees clean ones.
_PROBABILITY = 0.95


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
