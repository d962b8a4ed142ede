"""The lengths of a segmentation config, from lengths in the data, so that any unit will do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from ocnn.train._config import DataConfig, TilesConfig
from ocnn.train._inspection.cloud import Cloud, crops, height_of_things, spread
from ocnn.train._inspection.summary import Summary

_MEASURED_FILES = 6
_ROUND = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)
# Rounding changes a length by less than this factor.
_ROUNDING = 1.16
# Lengths are counted in the voxels of the network's second level. In those, somewhat smaller than
# the spacing, most points have their own and still have neighbours. The leaves are half as wide,
# and resolve what is thin or densely scanned.
_VOXELS_PER_SPACING = 1.5
# The network sees about this far, so finer voxels would hide the shape of a whole thing.
_VOXELS_PER_HEIGHT = 150
# A crop has the first of these widths, in voxels, that holds this many occupied voxels and is
# wider than things are tall.
_CROP_WIDTHS, _CROP_VOXELS = range(128, 513, 32), 12_000
# The widest window must reach past a roof. It is this many voxels, unless things are taller.
_WIDEST_WINDOW, _WINDOW_SHARES = 80, (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1)
_DEPTHS = range(6, 16)


@dataclass(frozen=True)
class Lengths:
    """The settings, and the measurements that they come from."""

    spacing: float
    height: float
    voxel_size: float
    is_limited_by_height: bool
    windows: list[float]
    depth: int
    crop: float
    crop_points: int
    tile: float
    margin: float


def rounded(length: float) -> float:
    """The nearest number that is easy to read."""
    power = math.floor(math.log10(length))
    nearest = min(_ROUND, key=lambda digits: abs(math.log(digits * 10.0**power / length)))
    return float(f"{nearest}e{power}")


def choose_lengths(train: Sequence[Summary], reading: DataConfig) -> Lengths:
    spaced = [(file, file.spacing) for file in train if file.spacing]
    if not spaced:
        raise ValueError("The training files have too few distinct points to choose a voxel size.")
    spacing = median(spacing for _, spacing in spaced)
    spaced = list(spread(spaced, _MEASURED_FILES))
    # The files are read again for each measurement, so that only one is in memory at a time.
    height = median(
        height_of_things(patch.xyz, own)
        for file, own in spaced
        for patch in Cloud(file.path, reading).patches(file.squares)
    )
    by_spacing, by_height = spacing / _VOXELS_PER_SPACING, height / _VOXELS_PER_HEIGHT
    voxel_size = rounded(max(by_spacing, by_height))
    widths = _CROP_WIDTHS[sum(width * voxel_size < height for width in _CROP_WIDTHS) :]
    reach = voxel_size * _CROP_WIDTHS.stop
    found = [
        replace(crop, points=round(crop.points / patch.share))
        for file, _ in spaced
        for patch in Cloud(file.path, reading).patches(file.squares, least_reach=reach)
        for crop in crops(patch.xyz, voxel_size, _CROP_VOXELS, widths)
    ]
    widest = max(float((file.high - file.low)[:2].max()) for file in train)
    crop = rounded(max(min(median(crop.width for crop in found), widest), 16 * voxel_size))
    points = round(fmean(crop.points for crop in found))
    # The cube holds a crop however it is turned and stretched, and a tile of twice its width.
    side = max(3 * crop, 1.5 * max(crop.height for crop in found))
    depth = next((depth for depth in _DEPTHS if voxel_size * 2**depth >= side), _DEPTHS[-1])
    margin = rounded(crop / 3)
    # A tile with more points than this would be thinned, and so look unlike the crops.
    fullest = crop * math.sqrt(TilesConfig().max_points / points)
    tile = max(min(voxel_size * 2**depth, fullest) - 2 * margin, crop)
    window = max(_WIDEST_WINDOW * voxel_size, height)
    return Lengths(
        spacing=spacing,
        height=height,
        voxel_size=voxel_size / 2,
        is_limited_by_height=by_height > by_spacing,
        windows=[rounded(share * window) for share in _WINDOW_SHARES],
        depth=depth + 1,
        crop=crop,
        crop_points=points,
        tile=rounded(tile / _ROUNDING),
        margin=margin,
    )
