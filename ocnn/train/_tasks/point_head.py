"""A head that tells the points of one voxel apart, which a network on voxels cannot."""

import torch
from torch import Tensor, nn

from ocnn.modules import Conv1x1, Conv1x1BnRelu
from ocnn.octree import Octree, Points
from ocnn.train._config import Config
from ocnn.train._data import feature_names

WIDTH = 64
"""The channels that the network gives each voxel, in place of its class scores."""

# A point differs little from its voxel's mean, so the difference is enlarged to the other inputs.
_DIFFERENCE_GAIN = 4
# Matrix units read rows in pieces of this many channels.
_ALIGNMENT = 8


def head_input_names(config: Config) -> list[str]:
    """The channels that `PointHead` joins, without those that only fill up a row."""
    own = [f"offset {axis}" for axis in "xyz"] + feature_names(config)
    own += [f"normal {axis}" for axis in "xyz" if _has_normals(config)]
    differences = (f"{name} less the voxel's" for name in own)
    return [*(f"channel {number} of the network" for number in range(WIDTH)), *own, *differences]


def _has_normals(config: Config) -> bool:
    return bool(set(config.octree.features) & set("ND"))


class PointHead(nn.Module):
    """A perceptron on the network's features at a point, and on the point's own inputs."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        inputs = len(head_input_names(config))
        self._has_normals, self._filling = _has_normals(config), -inputs % _ALIGNMENT
        self.join = Conv1x1BnRelu(inputs + self._filling, WIDTH)
        self.hidden = Conv1x1BnRelu(WIDTH, WIDTH)
        self.scores = Conv1x1(WIDTH, len(config.data.classes), use_bias=True)

    def own_inputs(self, cloud: Points, octree: Octree, leaves: Tensor) -> Tensor:
        """What each point has by itself, and how that differs from the mean of its leaf."""
        depth = octree.depth
        pairs = [((cloud.points.clamp(-1, 1) + 1) * 2 ** (depth - 1), octree.points[depth])]
        pairs += [(cloud.features, octree.features[depth])] * (cloud.features is not None)
        pairs += [(cloud.normals, octree.normals[depth])] * self._has_normals
        own, mean = (torch.cat(columns, 1) for columns in zip(*pairs, strict=True))
        mean = mean.index_select(0, leaves)
        offset = own[:, :3] - mean[:, :3].floor() - 0.5
        columns = [2 * offset, own[:, 3:], _DIFFERENCE_GAIN * (own - mean)]
        return nn.functional.pad(torch.cat(columns, 1), (0, self._filling))

    def forward(self, features: Tensor, own: Tensor) -> Tensor:
        return self.scores(self.hidden(self.join(torch.cat([features, own], 1))))
