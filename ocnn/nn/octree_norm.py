"""Normalisation over a batch, or over each sample's groups of channels."""

from typing import Any

import torch
from torch import Tensor, nn

from ocnn._runtime import RowsOfCall, deferrable
from ocnn._support import ShapeError, check_floating, sum_dtype
from ocnn.nn._rows import samples_of, to_depth
from ocnn.octree import Octree
from ocnn.octree._levels import row_count

__all__ = ["OctreeBatchNorm", "OctreeGroupNorm", "OctreeInstanceNorm", "OctreeNorm"]

OctreeBatchNorm = nn.BatchNorm1d


def _rows(data: Tensor, octree: Octree, depth: int, nempty: bool | None, *_: Any) -> RowsOfCall:
    if nempty is None:
        nempty = data.shape[0] == row_count(octree, depth, True)
    return to_depth(0)(data, octree, depth, nempty)


@deferrable(_rows)
def _group_norm(
    data: Tensor,
    octree: Octree,
    depth: int,
    nempty: bool | None,
    channels: int,
    per_group: int,
    weights: Tensor,
    bias: Tensor,
    eps: float,
) -> Tensor:
    samples = samples_of(data, octree, depth, nempty)
    check_floating(data, "Group norm")
    if data.shape[1] != channels:
        raise ShapeError(
            f"The features have {data.shape[1]} channels, but this norm was made with "
            f"in_channels={channels}."
        )
    wide = data.to(sum_dtype(data.dtype))
    count = samples.sizes.to(wide.dtype) * per_group + eps

    # Subtract the mean first, since E[x^2] - E[x]^2 loses precision when the mean is large.
    centred = wide - samples.spread(_group_total(samples.sum(wide), per_group) / count)
    variance = _group_total(samples.sum(centred * centred), per_group) / count
    scale = torch.rsqrt(variance + eps) * weights
    return torch.addcmul(bias, centred, samples.spread(scale)).to(data.dtype)


def _group_total(totals: Tensor, per_group: int) -> Tensor:
    """(B, C) -> (B, C): each channel gets the sum over its group."""
    if per_group == 1:
        return totals
    groups = totals.unflatten(1, (-1, per_group))
    return groups.sum(2, keepdim=True).expand_as(groups).flatten(1)


class OctreeGroupNorm(nn.Module):
    """Group norm: normalises each group of consecutive channels over the rows of each sample.

    The statistics are computed in at least float32, and the output has the dtype of the input. Rows
    are assigned to samples by `octree.batch_id`, which a subclass of `Octree` may override.

    Args:
        in_channels: The number of channels, C.
        group: The number of groups. It is lowered if a group would have fewer than
            `min_group_channels` channels, and must then divide C.
        nempty: If True, features have a row for each non-empty node only. None accepts both kinds.
        min_group_channels: The smallest number of channels in a group.

    Attributes:
        weights: The learnable scale, of shape (1, C).
        bias: The learnable shift, of shape (1, C).

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, C).
        - Output: (rows, C).
    """

    def __init__(
        self,
        in_channels: int,
        group: int,
        nempty: bool | None = False,
        min_group_channels: int = 4,
    ) -> None:
        super().__init__()
        if min(in_channels, group, min_group_channels) < 1:
            raise ValueError(
                f"in_channels={in_channels}, group={group} and "
                f"min_group_channels={min_group_channels} must all be at least 1."
            )
        group = max(1, min(group, in_channels // min_group_channels))
        if in_channels % group:
            raise ValueError(
                f"{in_channels} channels do not split into {group} equal groups. Choose a group "
                f"count that divides them into at least {min_group_channels} channels each."
            )
        self.in_channels = in_channels
        self.group = group
        self.nempty = nempty
        self.min_group_channels = min_group_channels
        self.channels_per_group = in_channels // group
        self.eps = 1e-5
        self.weights = nn.Parameter(torch.empty(1, in_channels))
        self.bias = nn.Parameter(torch.empty(1, in_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the weights to one and the bias to zero."""
        nn.init.ones_(self.weights)
        nn.init.zeros_(self.bias)

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        channels = self.in_channels, self.channels_per_group
        affine = self.weights, self.bias
        return _group_norm(data, octree, depth, self.nempty, *channels, *affine, self.eps)

    def extra_repr(self) -> str:
        return (
            f"in_channels={self.in_channels}, group={self.group}, nempty={self.nempty}, "
            f"min_group_channels={self.min_group_channels}"
        )


class OctreeInstanceNorm(OctreeGroupNorm):
    """Instance norm: normalises each channel over the rows of each sample.

    Args:
        in_channels: The number of channels, C.
        nempty: If True, features have a row for each non-empty node only. None accepts both kinds.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, C).
        - Output: (rows, C).
    """

    def __init__(self, in_channels: int, nempty: bool | None = False) -> None:
        super().__init__(in_channels, in_channels, nempty, min_group_channels=1)

    def extra_repr(self) -> str:
        return f"in_channels={self.in_channels}, nempty={self.nempty}"


class OctreeNorm(nn.Module):
    """Batch norm, group norm or instance norm, chosen by name.

    The features may have a row for every node, or for each non-empty node only.

    Args:
        in_channels: The number of channels, C.
        norm_type: 'batch_norm', 'group_norm' or 'instance_norm'.
        group: The number of groups, for group norm only. See `OctreeGroupNorm`.
        min_group_channels: The smallest number of channels in a group, for group norm only.

    Shape:
        - Input: `(x, octree, depth)`, with `x` of shape (rows, C). Batch norm needs only `x`.
        - Output: (rows, C).
    """

    def __init__(
        self,
        in_channels: int,
        norm_type: str = "batch_norm",
        group: int = 32,
        min_group_channels: int = 4,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.norm_type = norm_type
        self.group = group
        self.min_group_channels = min_group_channels
        self.norm: nn.Module
        if norm_type == "batch_norm":
            self.norm = OctreeBatchNorm(in_channels)
        elif norm_type == "group_norm":
            self.norm = OctreeGroupNorm(in_channels, group, None, min_group_channels)
        elif norm_type == "instance_norm":
            self.norm = OctreeInstanceNorm(in_channels, None)
        else:
            raise ValueError(
                f"Unknown norm_type {norm_type!r}. "
                "Use 'batch_norm', 'group_norm' or 'instance_norm'."
            )

    def forward(self, x: Tensor, octree: Octree | None = None, depth: int | None = None) -> Tensor:
        if self.norm_type == "batch_norm":
            return self.norm(x)
        if octree is None or depth is None:
            raise ValueError(f"{self.norm_type} works per sample: pass the octree and the depth.")
        return self.norm(x, octree, depth)
