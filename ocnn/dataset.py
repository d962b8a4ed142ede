"""From the samples of a data set to batches: augmentation, octree building and collation."""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ocnn.octree import Octree, Points, merge_octrees, merge_points
from ocnn.octree._checks import as_tensor

__all__ = ["CollateBatch", "Transform"]
classes = __all__


class Transform:
    """Augments a point cloud in [-1, 1]³ and builds its octree.

    A call runs `preprocess`, `transform` and `points2octree`; subclasses override any of them.

    Args:
        depth: that of the octree.
        full_depth: that of the octree.
        distort: whether to augment. If not, the six arguments that follow are unused.
        angle: the largest rotation about x, y and z, in degrees.
        interval: for each axis, rotations are multiples of this many degrees.
        scale: each axis is scaled by a factor within 1 ± scale.
        uniform: use one factor for all axes.
        jitter: the largest shift along each axis.
        flip: the probability of mirroring along x, y and z.
        orient_normal: the argument for `Points.orient_normal`, or '' to leave normals alone.
        **kwargs: ignored, so that a whole configuration can be passed.
    """

    def __init__(
        self,
        depth: int,
        full_depth: int,
        distort: bool,
        angle: Sequence[float],
        interval: Sequence[float],
        scale: float,
        uniform: bool,
        jitter: float,
        flip: Sequence[float],
        orient_normal: str = "",
        **kwargs: Any,
    ) -> None:
        self.depth = depth
        self.full_depth = full_depth
        self.distort = distort
        self.angle = angle
        self.interval = interval
        self.scale = scale
        self.uniform = uniform
        self.jitter = jitter
        self.flip = flip
        self.orient_normal = orient_normal

    def __call__(self, sample: dict[str, Any], idx: int) -> dict[str, Any]:
        """Returns a new dict with 'points', 'inbox_mask', 'octree' and the sample's other keys."""
        # A data set that keeps its samples in memory hands out the same objects in every epoch.
        if isinstance(sample, Mapping):
            sample = {k: copy.copy(v) if isinstance(v, Points) else v for k, v in sample.items()}
        output = self.transform(self.preprocess(sample, idx), idx)
        output["octree"] = self.points2octree(output["points"])
        return output

    def preprocess(self, sample: dict[str, Any], idx: int) -> dict[str, Any]:
        """Replaces the arrays 'points' (N, 3) and, if present, 'normals' with one `Points`."""
        if "points" not in sample:
            raise ValueError(f"sample {idx} needs the key 'points'; it has {list(sample)}")
        if not isinstance(sample["points"], Points):
            sample["points"] = Points(sample["points"], sample.pop("normals", None))
        return sample

    def transform(self, sample: dict[str, Any], idx: int) -> dict[str, Any]:
        """Augments and clips the cloud 'points' itself; 'inbox_mask' (N,) marks the points kept."""
        points = sample["points"]
        if not points.points.isfinite().all():
            raise ValueError(f"sample {idx} has NaN or infinite coordinates; drop those points")
        if self.distort:
            angle, scale, jitter, flip = self.rnd_parameters()
            points.flip(flip)
            points.rotate(angle)
            points.translate(jitter)
            points.scale(scale)
        if self.orient_normal:
            points.orient_normal(self.orient_normal)
        mask = sample["inbox_mask"] = points.clip(min=-1, max=1)
        if len(mask) and not points.npt:
            warnings.warn(
                f"all {len(mask)} points of sample {idx} are outside the box [-1, 1] and were "
                "dropped; rescale them first, for example with Points.centralize_scale",
                stacklevel=2,
            )
        return sample

    def points2octree(self, points: Points) -> Octree:
        """Builds the octree of one sample."""
        octree = Octree(self.depth, self.full_depth)
        octree.build_octree(points)
        return octree

    def rnd_parameters(self) -> tuple[Tensor, Tensor, Tensor, str]:
        """Draws the angles in radians (3,), the scales (3,), the shift (3,) and the axes to flip.

        The draws come from torch's global generator, which a DataLoader seeds in each worker.
        """
        radians = []
        angles, intervals = _per_axis(self.angle, "angle"), _per_axis(self.interval, "interval")
        for angle, interval in zip(angles, intervals, strict=True):
            if angle < 0 or (angle > 0 and interval <= 0):
                raise ValueError(
                    f"angle must be at least 0 and interval above 0, got {angles} and {intervals}"
                )
            steps = int(angle // interval) if angle else 0
            radians.append(math.radians(int(torch.randint(-steps, steps + 1, (1,))) * interval))
        scale = torch.rand(3) * (2 * self.scale) - self.scale + 1
        if self.uniform:
            scale = scale[:1].repeat(3)
        chances = zip("xyz", _per_axis(self.flip, "flip"), strict=True)
        flip = "".join(axis for axis, chance in chances if torch.rand(1) < chance)
        jitter = torch.rand(3) * (2 * self.jitter) - self.jitter
        return torch.tensor(radians), scale, jitter, flip


class CollateBatch:
    """The `collate_fn` for a DataLoader whose samples are dicts.

    Each key gives a list with an entry for each sample, except for these:

    - Octrees under a key that contains 'octree' are merged.
    - `Points` under a key that contains 'points' are merged if `merge_points`.
    - 'label' becomes a tensor: stacked if all samples have one shape, else concatenated. Without
      that key, it is made from the shortest key that contains 'label', such as 'labels'.
    """

    def __init__(self, merge_points: bool = False) -> None:
        self.merge_points = merge_points

    def __call__(self, batch: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Collates a list of samples, which all have the same keys."""
        _check_samples(batch)
        output: dict[str, Any] = {key: [sample[key] for sample in batch] for key in batch[0]}
        for key, values in output.items():
            if "octree" in str(key) and any(isinstance(value, Octree) for value in values):
                output[key] = merge_octrees(values)
                output[key].construct_all_neigh()
            elif self.merge_points and "points" in str(key) and isinstance(values[0], Points):
                output[key] = merge_points(values)

        label_keys = [key for key in output if "label" in str(key)]
        labels = _collate_labels(output[min(label_keys, key=len)]) if label_keys else None
        if labels is not None:
            output["label"] = labels
        return output


def _per_axis(value: Any, name: str) -> list[float]:
    values = list(value) if isinstance(value, Iterable) else [value] * 3
    if len(values) != 3:
        raise ValueError(f"{name} must be 1 or 3 numbers, for x, y and z, got {value!r}")
    return values


def _check_samples(batch: Sequence[Mapping[str, Any]]) -> None:
    if isinstance(batch, Mapping) or not all(isinstance(sample, Mapping) for sample in batch):
        raise TypeError("CollateBatch takes a list of dicts, one for each sample")
    if not batch:
        raise ValueError("CollateBatch needs at least one sample, got an empty list")
    for i, sample in enumerate(batch):
        if sample.keys() != batch[0].keys():
            raise ValueError(
                f"all samples need the same keys, but sample 0 has {list(batch[0])} "
                f"and sample {i} has {list(sample)}"
            )


def _collate_labels(values: Any) -> Tensor | None:
    """None for labels that are not numbers, such as class names."""
    try:
        labels = [as_tensor(value, "label") for value in values]
    except TypeError:
        return None
    if len({label.shape for label in labels}) == 1:
        return torch.stack(labels)
    if len({label.shape[1:] for label in labels}) > 1 or not all(label.dim() for label in labels):
        shapes = [tuple(label.shape) for label in labels]
        raise ValueError(f"labels may differ only in their first dimension, got shapes {shapes}")
    return torch.cat(labels)
