"""Calling any network as the stock ones are called: a user's own, or one with a point head.

That head tells the points of one voxel apart, which a network on voxels cannot.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ocnn import minkowski, spconv
from ocnn._export import argument_count
from ocnn._runtime import Mode, compute_dtype, current_mode
from ocnn.modules import Conv1x1, Conv1x1BnRelu
from ocnn.octree import Octree, Points
from ocnn.train._config import Config
from ocnn.train._data import feature_names, takes_normals

WIDTH = 64
"""The channels that the network gives each voxel, in place of its class scores."""

# A point differs little from its voxel's mean, so the difference is enlarged to the other inputs.
_DIFFERENCE_GAIN = 4
# Matrix units read rows in pieces of this many channels.
_ALIGNMENT = 8

_LIBRARIES = {"ocnn.spconv": "spconv", "ocnn.minkowski": "MinkowskiEngine"}


def head_input_names(config: Config) -> list[str]:
    """The channels that `PointHead` joins, without those that only fill up a row."""
    own = [f"offset {axis}" for axis in "xyz"] + feature_names(config)
    own += [f"normal {axis}" for axis in "xyz" if takes_normals(config)]
    differences = (f"{name} less the voxel's" for name in own)
    return [*(f"channel {number} of the network" for number in range(WIDTH)), *own, *differences]


class PointHead(nn.Module):
    """A perceptron on the network's features at a point, and on the point's own inputs."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        inputs = len(head_input_names(config))
        self._has_normals, self._filling = takes_normals(config), -inputs % _ALIGNMENT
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


class ContractError(ValueError):
    """A network does not take or give what its task needs."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} docs/own-networks.md has what a network must take and give.")


def output_channels(config: Config) -> int:
    return WIDTH if config.model.head == "point" else len(config.data.classes)


class Network(nn.Module):
    """Gives `body` its input in the form that it takes, and its result to the points or clouds.

    Attributes:
        library: "spconv" or "MinkowskiEngine" if `body` has layers of theirs, and else "".
    """

    def __init__(self, body: nn.Module, config: Config, on_nodes: bool = False) -> None:
        """With `on_nodes`, a `body` that could take query points is called without."""
        super().__init__()
        self.body, self.library = body, _library_of(body)
        self.point_head = PointHead(config) if config.model.head == "point" else None
        self._name, self._channels = type(body).__name__, output_channels(config)
        self._nempty, self._arguments = config.octree.nempty, argument_count(body) - on_nodes
        if self.library and not self._nempty:
            raise ValueError(f"{self.library} has no empty voxels. Set octree.nempty=true.")
        allowed = (1, 3, 4) if config.task == "segmentation" else (1, 3)
        if self._arguments not in ((1,) if self.library else allowed):
            expected = f"one sparse tensor of {self.library}" if self.library else None
            raise ContractError(
                f"{self._name}.forward needs {self._arguments} arguments, and would get "
                f"{expected or '(data, octree, depth)'}. Wrap it in a module that takes that."
            )

    def forward(
        self,
        data: Tensor,
        octree: Octree,
        depth: int,
        query_pts: Tensor | None = None,
        cloud: Points | None = None,
    ) -> Tensor:
        """A row for each point of the octree's `cloud`, or without `query_pts` for each sample."""
        if query_pts is None:
            return self._checked(self._run(data, octree, depth, None), octree.batch_size, "cloud")
        # All that does not need the body comes before it, so that one graph holds the rest.
        if (leaves := octree.leaf_of_point) is None:
            raise ValueError("The task's build_octree must set the octree's leaf_of_point.")
        rows = leaves if self._nempty else octree.nempty_index(depth).index_select(0, leaves)
        if self.point_head:
            assert cloud is not None
            own = self.point_head.own_inputs(cloud, octree, leaves).to(compute_dtype(data))
        result = self._run(data, octree, depth, query_pts)
        if self._arguments == 4:
            result = self._checked(result, query_pts.shape[0], "query point")
        else:
            result = self._checked(result, data.shape[0], "voxel").index_select(0, rows)
        return self.point_head(result, own) if self.point_head else result

    def _run(self, data: Tensor, octree: Octree, depth: int, query_pts: Tensor | None) -> Any:
        if not self.library:
            arguments = data, octree, depth, query_pts
            return self.body(*arguments[: self._arguments] if self._arguments > 1 else [octree])
        *cells, sample = octree.xyzb(depth, True)
        voxels = torch.stack([sample, *cells], 1).int()
        if self.library == "spconv":
            out = self.body(
                spconv.SparseConvTensor(data, voxels, [2**depth] * 3, octree.batch_size)
            )
            if not isinstance(out, spconv.SparseConvTensor):
                return out
            features, is_same = out.features, out.indices is voxels or out.indices.equal(voxels)
        else:
            out = self.body(given := minkowski.SparseTensor(data, voxels))
            if not isinstance(out, minkowski.SparseTensor):
                return out
            features, is_same = out.F, out.coordinate_map_key == given.coordinate_map_key
        if query_pts is not None and not is_same:
            raise ContractError(
                f"{self._name} returns other voxels than it was given. Its decoder must lead back "
                "to those, in their order."
            )
        return features

    def _checked(self, result: Any, rows: int, what: str) -> Tensor:
        is_tensor = isinstance(result, Tensor) and result.is_floating_point()
        # The sizes of an export are symbols. It is compared with a real call afterwards.
        is_exported = current_mode() is Mode.COMPILED
        if is_tensor and (is_exported or result.shape == (rows, self._channels)):
            return result
        found = f"the shape {tuple(result.shape)}" if is_tensor else f"a {type(result).__name__}"
        raise ContractError(
            f"{self._name} returns {found}, and not a float tensor with a row for each {what} and "
            f"its out_channels, here ({rows}, {self._channels})."
        )


def _library_of(body: nn.Module) -> str:
    homes = {base.__module__ for layer in body.modules() for base in type(layer).__mro__}
    packages = {home.partition(".")[0] for home in homes}
    if original := packages & set(_LIBRARIES.values()):
        raise ValueError(
            f"{type(body).__name__} has layers of the original {min(original)}, which was imported "
            "before it. Leave that import out, so that the network gets ocnn's."
        )
    used = (name for ours, name in _LIBRARIES.items() if any(h.startswith(ours) for h in homes))
    return next(used, "")
