"""Turns the samples of a data set into batches: augmentation, octree building and collation."""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ocnn._support import as_tensor
from ocnn.octree import Octree, Points, merge_octrees, merge_points

__all__ = ["CollateBatch", "Transform"]

# A scene may be cropped to the cube, but one of which less than this is left is in other units.
_LEAST_SHARE_KEPT = 0.1


class Transform:
    """Augments a point cloud that lies in [-1, 1]³, and builds its octree.

    Call it from the `__getitem__` of a data set. It runs `preprocess`, `transform` and
    `points2octree` in that order, and a subclass may override any of them. For `angle`,
    `interval` and `flip`, a single number applies to all three axes.

    Args:
        depth: The depth of the octree.
        full_depth: The depth down to which the octree has every node.
        distort: Whether to augment. If False, the six arguments that follow are unused.
        angle: The largest rotation about x, y and z, in degrees.
        interval: For each axis, the rotation is a multiple of this many degrees.
        scale: Each axis is scaled by a factor between `1 - scale` and `1 + scale`.
        uniform: Whether all axes are scaled by the same factor.
        jitter: The largest translation of the whole cloud along each axis.
        flip: The probability of mirroring along x, y and z.
        orient_normal: The argument for `Points.orient_normal`, or '' not to call it.
        **kwargs: Ignored, so that a whole configuration can be passed.

    Example:
        >>> transform = ocnn.dataset.Transform(
        ...     depth=5,
        ...     full_depth=2,
        ...     distort=True,
        ...     angle=(0, 0, 180),
        ...     interval=(1, 1, 1),
        ...     scale=0.25,
        ...     uniform=True,
        ...     jitter=0.1,
        ...     flip=(0.5, 0, 0),
        ... )
        >>> sample = transform({"points": torch.rand(100, 3) - 0.5, "label": 7}, idx=0)
        >>> sorted(sample)
        ['inbox_mask', 'label', 'octree', 'points']
    """

    def __init__(
        self,
        depth: int,
        full_depth: int,
        distort: bool,
        angle: Sequence[float] | float,
        interval: Sequence[float] | float,
        scale: float,
        uniform: bool,
        jitter: float,
        flip: Sequence[float] | float,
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
        """Augments one sample and builds its octree.

        Args:
            sample: A dict whose 'points' is a `Points`, or an array of shape (N, 3). An array may
                come with 'normals' of the same shape. The dict and its cloud are not changed.
            idx: The index of the sample in the data set, which errors and warnings mention.

        Returns:
            A new dict with the augmented `Points` under 'points', the mask of the points that were
                kept under 'inbox_mask', the 'octree', and the other entries of the sample.
        """
        # Work on copies. A data set that caches its samples passes the same objects in every epoch,
        # so changing them would make the augmentations accumulate.
        if isinstance(sample, Mapping):
            sample = {k: copy.copy(v) if isinstance(v, Points) else v for k, v in sample.items()}
        output = self.transform(self.preprocess(sample, idx), idx)
        output["octree"] = self.points2octree(output["points"])
        return output

    def preprocess(self, sample: dict[str, Any], idx: int) -> dict[str, Any]:
        """Wraps the arrays of a sample in a `Points`, unless it already has one.

        Args:
            sample: A dict with 'points' and optionally 'normals'. It is changed in place.
            idx: The index of the sample in the data set, which errors and warnings mention.

        Returns:
            The same dict, in which a `Points` under 'points' has replaced both arrays.
        """
        if "points" not in sample:
            raise ValueError(f"sample {idx} needs the key 'points'; it has {list(sample)}")
        if not isinstance(sample["points"], Points):
            sample["points"] = Points(sample["points"], sample.pop("normals", None))
        return sample

    def transform(self, sample: dict[str, Any], idx: int) -> dict[str, Any]:
        """Augments the cloud, and drops the points that are then outside the cube [-1, 1]³.

        The cloud is flipped, rotated, translated and scaled, in that order. `Points.clip` then
        also drops the points that are within 0.01 of the boundary. It is a ValueError if less than
        a tenth of the cloud is left, unless that much was inside before the augmentation.

        Args:
            sample: A dict with a `Points` under 'points'. Both are changed in place.
            idx: The index of the sample in the data set, which errors and warnings mention.

        Returns:
            The same dict, with 'inbox_mask' added. That is a boolean tensor of shape (N,), which
                is True for each of the original points that was kept.
        """
        points = sample["points"]
        if not points.points.isfinite().all():
            raise ValueError(f"sample {idx} has NaN or infinite coordinates; drop those points")
        original = points.points
        if self.distort:
            angle, scale, jitter, flip = self.rnd_parameters()
            points.flip(flip)
            points.rotate(angle)
            points.translate(jitter)
            points.scale(scale)
        if self.orient_normal:
            points.orient_normal(self.orient_normal)
        mask = sample["inbox_mask"] = points.clip(min=-1, max=1)
        least = _LEAST_SHARE_KEPT * len(mask)
        # An unlucky augmentation of a good sample must not end a long run.
        if points.npt < least and not (self.distort and original.abs().le(1).all(1).sum() >= least):
            raise ValueError(
                f"{len(mask) - points.npt} of the {len(mask)} points of sample {idx} are outside "
                "the box [-0.99, 0.99] and would be dropped; rescale them first, for example with "
                "Points.centralize_scale, or crop them with Points.clip"
            )
        if len(mask) and not points.npt:
            warnings.warn(
                f"the augmentation moved all {len(mask)} points of sample {idx} outside the box "
                "[-1, 1], so the sample is empty this time; lower scale or jitter",
                stacklevel=2,
            )
        return sample

    def points2octree(self, points: Points) -> Octree:
        """Builds the octree of one sample.

        Args:
            points: The cloud, which lies in [-1, 1]³.

        Returns:
            An octree with the transform's `depth` and `full_depth`.
        """
        octree = Octree(self.depth, self.full_depth)
        octree.build_octree(points)
        return octree

    def rnd_parameters(self) -> tuple[Tensor, Tensor, Tensor, str]:
        """Draws the random parameters of one augmentation.

        It uses PyTorch's global generator, which a DataLoader seeds separately in each worker.

        Returns:
            The angles in radians, the scale factors and the translation, each of shape (3,), and
                the axes to flip as a string such as 'xz'.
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
    """A `collate_fn` for a DataLoader whose samples are dicts, such as those of `Transform`.

    In the batch, each key holds a list with one entry for each sample, except for these:

    - Octrees under a key that contains 'octree' are merged into one octree.
    - `Points` under a key that contains 'points' are merged into one, if `merge_points` is True.
    - Numeric labels under 'label' become one tensor. They are stacked if they all have the same
      shape, and concatenated otherwise. If there is no such key, 'label' is made from the
      shortest key that contains that word, such as 'labels'.

    Args:
        merge_points: Whether to merge the point clouds too, instead of leaving them in a list.

    Example:
        >>> samples = [
        ...     {"octree": ocnn.octree.Octree.from_points(torch.rand(50, 3), depth=4), "label": i}
        ...     for i in range(4)
        ... ]
        >>> collate = ocnn.dataset.CollateBatch()
        >>> batch = next(iter(torch.utils.data.DataLoader(samples, 2, collate_fn=collate)))
        >>> batch["octree"].batch_size, batch["label"]
        (2, tensor([0, 1]))
    """

    def __init__(self, merge_points: bool = False) -> None:
        self.merge_points = merge_points

    def __call__(self, batch: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Combines samples into a batch.

        Args:
            batch: One dict for each sample. All must have the same keys.

        Returns:
            A dict with those keys, and with 'label' if the samples have numeric labels.
        """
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
    """Joins the labels in one tensor, or returns None if they are not numbers."""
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
