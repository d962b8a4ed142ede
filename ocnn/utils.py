"""Small tensor helpers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ocnn.octree import Octree, Points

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


def trunc_div(input: Tensor, other: Tensor | float) -> Tensor:
    """Divides and rounds toward zero.

    Args:
        input: The dividend.
        other: The divisor.
    """
    return torch.div(input, other, rounding_mode="trunc")


def meshgrid(*tensors: Tensor, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Returns `torch.meshgrid` of the tensors, with matrix indexing by default.

    Args:
        *tensors: The coordinates along each axis, as 1-D tensors.
        indexing: "ij" or "xy". None means "ij".
    """
    return torch.meshgrid(*tensors, indexing=indexing or "ij")


def range_grid(min: int, max: int, device: torch.device | str = "cpu") -> Tensor:
    """Lists the integer points of a cube.

    Args:
        min: The smallest coordinate.
        max: The largest coordinate, which is included.
        device: The device of the result.

    Returns:
        Int64 coordinates of shape ((max - min + 1)^3, 3), in which z changes fastest.
    """
    axis = torch.arange(min, max + 1, dtype=torch.int64, device=device)
    return torch.cartesian_prod(axis, axis, axis)


def cumsum(data: Tensor, dim: int, exclusive: bool = False) -> Tensor:
    """Returns the cumulative sum along a dimension.

    Args:
        data: The values to sum.
        dim: The dimension to sum along.
        exclusive: If True, the result starts with 0, and so is one entry longer.

    Example:
        >>> ocnn.utils.cumsum(torch.tensor([1, 2, 3]), 0, exclusive=True)
        tensor([0, 1, 3, 6])
    """
    sums = torch.cumsum(data, dim)
    if not exclusive:
        return sums
    shape = list(sums.shape)
    shape[dim] = 1
    return torch.cat([sums.new_zeros(shape), sums], dim)


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Returns `src` expanded to the shape of `other`, without a copy.

    Args:
        src: The tensor to expand. Missing dimensions are added at the end.
        other: The tensor whose shape the result has.
        dim: The dimension of `other` along which a 1-D `src` lies.
    """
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
    """Sums the slices of `src` along `dim` that have the same index.

    Args:
        src: The values to sum.
        index: The position of each slice in the result. It is broadcast to the shape of `src`.
        dim: The dimension to sum along.
        out: If given, the sums are added to it in place.
        dim_size: The length of a new result along `dim`. By default, the largest index plus one.

    Returns:
        The sums, in `out` if it was given.

    Example:
        >>> ocnn.utils.scatter_add(torch.tensor([1, 2, 3]), torch.tensor([0, 2, 0]))
        tensor([4, 0, 2])
    """
    if out is None:
        shape = list(src.shape)
        if dim_size is None:
            dim_size = int(index.max()) + 1 if index.numel() else 0
        shape[dim] = int(dim_size)
        out = src.new_zeros(shape)
    index = broadcast(index.long(), src, dim)
    if out.dtype in (torch.float16, torch.bfloat16):
        # Sum in float32, since a half-precision total stops growing after a few hundred terms.
        return out.copy_(out.float().scatter_add_(dim, index, src.float()))
    return out.scatter_add_(dim, index, src)


def xavier_uniform_(weights: Tensor) -> None:
    """Fills convolution weights in place from the Xavier (Glorot) uniform distribution.

    Args:
        weights: A tensor of shape (taps, in, out). The fans are `taps * in` and `taps * out`.
    """
    if weights.dim() != 3:
        raise ValueError(f"weights must have shape (K, in, out), got {tuple(weights.shape)}")
    taps, fan_in, fan_out = weights.shape
    bound = math.sqrt(6.0 / (taps * (fan_in + fan_out)))
    torch.nn.init.uniform_(weights, -bound, bound)


def resize_with_last_val(list_in: Sequence[Any] | int, num: int = 3) -> list[Any]:
    """Returns a new list that is padded to a given length by repeating the last value.

    Args:
        list_in: Between 1 and `num` values, or a single number.
        num: The length of the result.
    """
    values = list(list_in) if isinstance(list_in, Iterable) else [list_in]
    if not 1 <= len(values) <= num:
        raise ValueError(f"expected between 1 and {num} values, got {list_in!r}")
    return values + values[-1:] * (num - len(values))


def list2str(list_in: Iterable[Any]) -> str:
    """Joins values into a string without a separator, so that [3, 1, 1] gives '311'.

    Args:
        list_in: The values to join.
    """
    return "".join(map(str, list_in))


def has_nan_inf(x: Tensor, name: str) -> None:
    """Raises a RuntimeError if a tensor holds a NaN or an infinity.

    Args:
        x: The tensor to check.
        name: What to call the tensor in the error message.
    """
    if not torch.isfinite(x).all():
        nans, infinities = int(x.isnan().sum()), int(x.isinf().sum())
        raise RuntimeError(f"{name} is not finite: it holds {nans} NaN and {infinities} Inf")


def build_example_octree(depth: int = 5, full_depth: int = 2, pt_num: int = 3) -> Octree:
    """Returns a tiny octree of up to three fixed points, with normals and two feature channels.

    Args:
        depth: The depth of the finest level.
        full_depth: Levels up to this depth hold every cell.
        pt_num: The number of points to use, from 0 to 3.
    """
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
