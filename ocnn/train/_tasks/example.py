"""A cloud to try a model on. A checkpoint holds none of its training files."""

import torch

from ocnn.octree import Points
from ocnn.train._tasks.labelling import LabellingTask

_POINTS = 4000
# At most so many leaves wide, so that the leaves have neighbours.
_LEAVES = 40
_MAP_ORIGIN = (500_000.0, 5_000_000.0, 100.0)
_NO_DATA = -1e20


def invented_cloud(task: LabellingTask) -> Points:
    """Rolling ground with things above it, in map coordinates, and fields like those of training.

    It has a few points below the ground, and a few no-data values.
    """
    config, generator = task.config, torch.Generator().manual_seed(0)
    x, y, above = torch.rand(3, _POINTS, generator=generator, dtype=torch.float64)
    z = 0.1 * (5 * x).sin() * (3 * y).cos() + 0.5 * (2 * above - 1).clamp(min=0)
    z[1::1000] = -0.3
    if config.octree.voxel_size is None:
        width = 2 * max(config.data.height_windows, default=1.0)
    else:
        width = min(0.9 * config.octree.side, _LEAVES * config.octree.voxel_size)
    xyz = torch.stack([x, y, z], 1) * width + torch.tensor(_MAP_ORIGIN, dtype=torch.float64)

    normals = features = None
    if set(config.octree.features) & set("ND"):
        normals = torch.nn.functional.normalize(torch.randn(_POINTS, 3, generator=generator))
    if count := len(config.data.fields):
        noise = torch.randn(_POINTS, count, generator=generator)
        features = task.feature_mean[:count].cpu() + task.feature_std[:count].cpu() * noise
        features[2::100] = _NO_DATA
    return Points(xyz, normals, features)
