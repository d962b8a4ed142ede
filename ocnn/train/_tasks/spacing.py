"""Noticing from the spacing of its points that a cloud is unlike those of training.

This is what remains for files that declare no unit, and for those of another density.
"""

from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from ocnn.train._data import Specimen

_BLOCK_POINTS, _PROBES, _NEIGHBOUR = 10_000, 64, 4
# Feet and metres differ by 3.3, and a survey's own tiles by far less.
_TOLERATED_RATIO = 2.5
# A smaller cloud may be a sliver at the edge of a survey, so only a gross difference counts.
_TELLING_POINTS, _GROSS_RATIO = 500, 20
# Beyond this spacing in voxels, most points have no neighbour within a convolution's reach.
_SPARSEST = 4


class Spacing(NamedTuple):
    """The least and the greatest `point_spacing` of the training files, and their usual height."""

    least: float
    greatest: float
    height: float = 0.0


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


def measure_spacing(specimens: Iterable[Specimen]) -> Spacing | None:
    pairs = ((point_spacing(file.patch), _height(file.sample.points)) for file in specimens)
    found = [(spacing, height) for spacing, height in pairs if spacing]
    if not found:
        return None
    spacings, heights = zip(*found, strict=True)
    return Spacing(min(spacings), max(spacings), median(heights))


def spacing_fault(
    xyz: Tensor,
    patch: Tensor | None,
    trained_on: Spacing,
    voxel_size: float | None,
    has_unit: bool,
    knows_unit: bool,
) -> str | None:
    """A sentence on the spacing, if it shows other units or too few points for the network.

    `has_unit` holds if the file declares its unit, and `knows_unit` if the model records one. If
    `xyz` is a thin sample, `patch` has all the points of some part.
    """
    if (spacing := point_spacing(xyz if patch is None else patch)) is None:
        return None
    limit = _TOLERATED_RATIO if len(xyz) >= _TELLING_POINTS else _GROSS_RATIO
    is_sparse = spacing > limit * trained_on.greatest
    if has_unit:
        is_sparse &= len(xyz) >= _TELLING_POINTS and spacing > _SPARSEST * (voxel_size or torch.inf)
    # Voxels even out a higher density. In a larger unit, things are lower too.
    denser = 0 if has_unit and knows_unit else trained_on.least / spacing
    is_shrunk = denser > _GROSS_RATIO or (denser > limit and 2 * _height(xyz) < trained_on.height)
    if not (is_sparse or is_shrunk):
        return None
    return (
        f"its points are about {spacing:.3g} apart, and those of training were "
        f"{trained_on.least:.3g} to {trained_on.greatest:.3g}, so it has other units or another "
        "density"
    )


def _height(xyz: Tensor) -> float:
    z = xyz[:: len(xyz) // _BLOCK_POINTS + 1, 2].cpu().double()
    return float(z.quantile(0.99) - z.quantile(0.01))
