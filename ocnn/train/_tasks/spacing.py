"""Noticing coordinates in other units than those of training, from the spacing of the points."""

import torch
from torch import Tensor

from ocnn.train._config import Config
from ocnn.train._data import warn_of_cloud

_BLOCK_POINTS, _PROBES, _NEIGHBOUR = 10_000, 64, 4
# Feet and metres differ by 3.3, and a survey's own tiles by far less.
_TOLERATED_RATIO = 2.5
# Without the spacing of training, these limits in voxels catch only gross mistakes.
_DENSEST, _SPARSEST = 1 / 200, 16


def depends_on_units(config: Config) -> bool:
    return config.octree.voxel_size is not None or bool(config.data.height_windows)


def point_spacing(xyz: Tensor) -> float | None:
    """The median distance to a point's fourth neighbour, or None if there are too few points.

    It is measured in the middle of a large cloud, so that it costs little beside the network.
    """
    middle = xyz[:: len(xyz) // _BLOCK_POINTS + 1].median(0).values
    if len(xyz) > _BLOCK_POINTS:
        reach = torch.cat([(part - middle).abs().amax(1).float() for part in xyz.split(2**20)])
        xyz = xyz[reach.topk(_BLOCK_POINTS, largest=False).indices]
    block = (xyz - middle).double().cpu()
    if len(block) <= _NEIGHBOUR:
        return None
    probes = block[:: len(block) // _PROBES + 1]
    distances = torch.cdist(probes, block, compute_mode="donot_use_mm_for_euclid_dist")
    # A point is no neighbour of itself or of its duplicates.
    distances[distances == 0] = torch.inf
    spacing = distances.kthvalue(_NEIGHBOUR, 1).values.median()
    return float(spacing) if spacing.isfinite() else None


def check_spacing(xyz: Tensor, trained_on: list[float] | None, voxel_size: float | None) -> None:
    """Warns if the spacing is far outside `trained_on`, the least and the greatest of training."""
    if (spacing := point_spacing(xyz)) is None:
        return
    if trained_on:
        low, high = trained_on[0] / _TOLERATED_RATIO, trained_on[1] * _TOLERATED_RATIO
        expected = f"those of training were {trained_on[0]:.3g} to {trained_on[1]:.3g} apart"
    elif voxel_size:
        low, high = _DENSEST * voxel_size, _SPARSEST * voxel_size
        expected = f"the model's octree.voxel_size is {voxel_size:g}"
    else:
        return
    if not low <= spacing <= high:
        warn_of_cloud(
            f"its points are about {spacing:.3g} apart, and {expected}. In other units, or at "
            "another density, the labels are unreliable: convert x, y and z to the units of "
            "training, or train on such files."
        )
