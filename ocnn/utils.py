"""Small tensor helpers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ocnn.octree import Octree

__all__ = [
    "broadcast",
    "build_example_octree",
    "cumsum",
    "has_nan_inf",
    "list2str",
    "meshgrid",
    "range_grid",
    "resize_with_last_val",
    "scatter_add",
    "trunc_div",
    "xavier_uniform_",
]
classes = __all__


def trunc_div(input: Tensor, other: Tensor | float) -> Tensor:
    """Divides and rounds toward zero."""
    return torch.div(input, other, rounding_mode="trunc")


def meshgrid(*tensors: Tensor, indexing: str | None = None) -> tuple[Tensor, ...]:
    """`torch.meshgrid`, with matrix ("ij") indexing by default."""
    return torch.meshgrid(*tensors, indexing=indexing or "ij")


def range_grid(min: int, max: int, device: torch.device | str = "cpu") -> Tensor:
    """All integer triples from `min` to `max` inclusive: int64 (n³, 3), with z running fastest."""
    axis = torch.arange(min, max + 1, dtype=torch.int64, device=device)
    return torch.cartesian_prod(axis, axis, axis)


def cumsum(data: Tensor, dim: int, exclusive: bool = False) -> Tensor:
    """Running sum along `dim`. If `exclusive`, it starts with 0 and so is one entry longer."""
    sums = torch.cumsum(data, dim)
    if not exclusive:
        return sums
    shape = list(sums.shape)
    shape[dim] = 1
    return torch.cat([sums.new_zeros(shape), sums], dim)


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands `src` to the shape of `other`, without a copy. A 1-D `src` lies along `dim`."""
    leading = (1,) * (dim % other.dim()) if src.dim() == 1 else ()
    trailing = (1,) * (other.dim() - len(leading) - src.dim())
    return src.reshape(*leading, *src.shape, *trailing).expand_as(other)


def scatter_add(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Sums the slices of `src` along `dim` that share an index.

    Args:
        index: where each slice goes; broadcast to the shape of `src`.
        out: if given, the sums are added to it in place and it is returned.
        dim_size: length of the result along `dim`; by default the largest index plus one.
    """
    if out is None:
        shape = list(src.shape)
        if dim_size is None:
            dim_size = int(index.max()) + 1 if index.numel() else 0
        shape[dim] = int(dim_size)
        out = src.new_zeros(shape)
    index = broadcast(index.long(), src, dim)
    if out.dtype in (torch.float16, torch.bfloat16):
        # A half-precision total stops growing after a few hundred terms.
        return out.copy_(out.float().scatter_add_(dim, index, src.float()))
    return out.scatter_add_(dim, index, src)


def xavier_uniform_(weights: Tensor) -> None:
    """Fills convolution weights of shape (K, a, b) in place by Glorot's uniform rule."""
    if weights.dim() != 3:
        raise ValueError(f"weights must have shape (K, in, out), got {tuple(weights.shape)}")
    taps, fan_in, fan_out = weights.shape
    bound = math.sqrt(6.0 / (taps * (fan_in + fan_out)))
    torch.nn.init.uniform_(weights, -bound, bound)


def resize_with_last_val(list_in: Sequence[Any] | int, num: int = 3) -> list[Any]:
    """A new list of `num` entries: `list_in` (or one number), padded with its last value."""
    values = list(list_in) if isinstance(list_in, Iterable) else [list_in]
    if not 1 <= len(values) <= num:
        raise ValueError(f"expected between 1 and {num} values, got {list_in!r}")
    return values + values[-1:] * (num - len(values))


def list2str(list_in: Iterable[Any]) -> str:
    """Joins the entries without a separator: [3, 1, 1] gives '311'."""
    return "".join(map(str, list_in))


def has_nan_inf(x: Tensor, name: str) -> None:
    """Raises a RuntimeError that mentions `name` if `x` holds a NaN or an infinity."""
    if not torch.isfinite(x).all():
        nans, infinities = int(x.isnan().sum()), int(x.isinf().sum())
        raise RuntimeError(f"{name} is not finite: it holds {nans} NaN and {infinities} Inf")


def build_example_octree(depth: int = 5, full_depth: int = 2, pt_num: int = 3) -> Octree:
    """A tiny octree over the first `pt_num` of three fixed points, with normals and features."""
    from ocnn.octree import Octree, Points  # That package is built on this module.

    if not 0 <= pt_num <= 3:
        raise ValueError(f"pt_num must be between 0 and 3, got {pt_num}")
    cloud = Points(
        points=torch.tensor([[-1.0, -1.0, -1.0], [0.0, 0.0, -1.0], [1 / 16, 1 / 16, -1.0]]),
        normals=torch.tensor([[1.0, 0.0, 0.0], [-1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]),
        features=torch.tensor([[1.0, -1.0], [2.0, -2.0], [3.0, -3.0]]),
    )
    octree = Octree(depth, full_depth)
    octree.build_octree(cloud[:pt_num])
    return octree
