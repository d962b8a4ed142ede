"""What the autoencoder and completion share: a network that grows an octree and its surface."""

import abc
import copy
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch.utils.data import Dataset
from torchmetrics import MetricCollection, SumMetric

from ocnn.octree import Octree, Points, merge_points
from ocnn.train import Clouds, Config, Task, find_files, prepare
from ocnn.train._data import check_splits
from ocnn.train._tasks import check_scores

# A leaf's normal, and how far along it the surface lies from the leaf's centre.
SIGNAL, SIGNAL_CHANNELS = "ND", 4


class ShapeTask(Task):
    """A sample is a pair of clouds in the cube: the input, and the target with its normals."""

    ranked_by = "leaf_iou"
    input_features: ClassVar[str]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.octree.features != self.input_features or config.octree.nempty:
            raise ValueError(
                f"The task {self.name} needs octree.features={self.input_features} "
                "and octree.nempty=false."
            )
        # Left to itself, torchmetrics would drop a NaN from the sum.
        sums = {name: SumMetric(nan_strategy="disable") for name in ("loss", "leaf_iou", "shapes")}
        self.sums = MetricCollection({**sums}, compute_groups=False)

    @abc.abstractmethod
    def decode(self, source: Octree, target: Octree | None) -> dict[str, Any]:
        """The model's output on the nodes of `target`, or without it on an octree that it grows."""

    @staticmethod
    def observe(shape: Points, config: Any) -> Points:
        """What the network is given of a whole shape."""
        return shape

    def datasets(self) -> tuple[Any, Any]:
        # Files are read with their normals only if the config's features need them.
        config = copy.deepcopy(self.config)
        config.octree.features = SIGNAL
        train = Clouds(find_files(config.data, "train"), config)
        val = Clouds(find_files(config.data, "val"), config, scales=train.scales)
        check_splits(train.files, val.files)
        self._check_batch_size()
        return _Pairs(train, type(self), training=True), _Pairs(val, type(self), training=False)

    def loss(self, batch: tuple[Points, Points]) -> torch.Tensor:
        source, target = map(self.build_octree, batch)
        return decoding_loss(self.decode(source, target), target)

    def evaluate(self, batch: tuple[Points, Points]) -> None:
        source, target = map(self.build_octree, batch)
        loss = decoding_loss(self.decode(source, target), target)
        self.sums["loss"].update(check_scores(loss) * target.batch_size)
        self.sums["leaf_iou"].update(leaf_iou(self.decode(source, None)["octree_out"], target))
        self.sums["shapes"].update(target.batch_size)

    def scores(self) -> dict[str, float]:
        self.sums.update(0)  # A process that got no batch takes part in the sum too.
        sums = self.sums.compute()
        self.sums.reset()
        return {name: float(sums[name] / sums["shapes"]) for name in ("loss", "leaf_iou")}

    @torch.no_grad()
    def reconstruct(self, cloud: Points) -> Points:
        """The surface that the network makes of one cloud, in that cloud's coordinates."""
        batch = merge_points([prepare(cloud, self.config, training=False)]).to(self.device)
        output = self.decode(self.build_octree(batch), None)
        for scores in (*output.get("logits", {}).values(), output["signal"]):
            check_scores(scores)
        surface = surface_points(output["octree_out"], output["signal"]).cpu()
        low, high = cloud.points.double().aminmax(dim=0)
        octree = self.config.octree
        side = octree.side if octree.voxel_size else float((high - low).max()) / octree.fill
        surface.points = (low + high) / 2 + surface.points.double() * (side / 2)
        return surface


class _Pairs(Dataset[tuple[Points, Points]]):
    def __init__(self, clouds: Clouds, task_type: type[ShapeTask], training: bool) -> None:
        self.clouds, self.task_type, self.training = clouds, task_type, training

    def __len__(self) -> int:
        return len(self.clouds)

    def __getitem__(self, index: int) -> tuple[Points, Points]:
        config, cloud = self.clouds.config, self.clouds[index]
        check_fit(cloud, config, self.clouds.files[index])
        shape = prepare(cloud, config, self.training)
        return self.task_type.observe(shape, config), shape


def check_fit(cloud: Points, config: Config, path: Path) -> None:
    """Refuses a shape that the cube would cut. Noise may take a few points past its boundary."""
    low, high = cloud.bbox()
    if (size := float((high - low).max())) > 1.05 * config.octree.side:
        raise ValueError(
            f"{path} is {size:g} wide, and the octree spans {config.octree.side:g}. Scale the "
            "shape, or train with a larger octree.voxel_size or with octree.voxel_size=null."
        )


def decoding_loss(output: dict[str, Any], target: Octree) -> torch.Tensor:
    """Cross-entropy on which nodes are occupied at each depth, and squared error at the leaves."""
    error = output["signal"].float() - target.get_input_feature(SIGNAL, nempty=True)
    loss = error.square().sum(1).mean()
    for depth, logits in output["logits"].items():
        loss = loss + F.cross_entropy(logits.float(), target.nempty_mask(depth).long())
    return loss


def leaf_iou(grown: Octree, target: Octree) -> torch.Tensor:
    """(B,): for each sample, the IoU in per cent of the occupied leaves of two octrees."""
    depth = target.depth
    is_shared = target.search_key(grown.key(depth, nempty=True), depth, nempty=True) >= 0
    shared = grown.batch_id(depth, nempty=True)[is_shared].bincount(minlength=target.batch_size)
    both = (grown.batch_nnum_nempty[depth] + target.batch_nnum_nempty[depth]).to(shared.device)
    return 100 * shared / (both - shared).clamp(min=1)


def surface_points(octree: Octree, signal: torch.Tensor) -> Points:
    """A point in the cube for each occupied leaf, with its normal."""
    normals = F.normalize(signal[:, :3].float())
    offsets = signal[:, 3:] * normals * 2.0 ** (1 - octree.depth)
    return Points(octree.cell_centers(octree.depth, nempty=True).float() + offsets, normals)
