"""Pooling over siblings, neighbourhoods and whole samples, and unpooling."""

import torch
from torch import Tensor, nn

from ocnn._fusion import fusable
from ocnn._geometry import KernelSize, check_stride, kernel_name
from ocnn._ops import TritonMaxPool, TritonRunMeans, blend_rows, suits_row_kernels
from ocnn._runtime import Level, RowsOfCall, deferrable, savable
from ocnn._support import ShapeError, check_floating, check_tensors, float_dtype, sum_dtype
from ocnn.nn._rows import samples_of, sorted_keys, to_depth, window_ends
from ocnn.nn.octree_pad import octree_depad, octree_pad
from ocnn.octree import Octree
from ocnn.octree._cells import BATCH_SHIFT
from ocnn.octree._levels import (
    check_parents,
    check_rows,
    derived,
    level_record,
    neighbor_table,
)

__all__ = [
    "OctreeAvgPool",
    "OctreeGlobalPool",
    "OctreeMaxPool",
    "OctreeMaxUnpool",
    "octree_avg_pool",
    "octree_global_pool",
    "octree_max_pool",
    "octree_max_unpool",
]


def _max_pool_rows(
    data: Tensor, octree: Octree, depth: int, nempty: bool = False, return_indices: bool = False
) -> RowsOfCall:
    written = Level(octree, depth - 1, nempty), Level(octree, depth - 1, True)
    return [(data, Level(octree, depth, nempty))], written[: 1 + return_indices]


@deferrable(_max_pool_rows)
def octree_max_pool(
    data: Tensor, octree: Octree, depth: int, nempty: bool = False, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Takes the maximum over each group of eight siblings, which gives their parent's features.

    Args:
        data: Features of shape (rows, C).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        nempty: If True, features have a row for each non-empty node only, and empty siblings are
            left out of the maximum.
        return_indices: If True, also returns which sibling held each maximum.

    Returns:
        Features of shape (rows at `depth - 1`, C), with zeros for a parent with nothing to pool.
        With `return_indices`, a tuple of these and the siblings' indices, from 0 to 7, as int64
        (nnum_nempty[depth - 1], C).
    """
    check_rows(data, octree, depth, nempty)
    if depth < 1:
        raise ValueError("Depth 0 is the root and cannot be pooled. Start from a greater depth.")
    if not return_indices and suits_row_kernels(data):
        if nempty:
            return TritonMaxPool.apply(data, neighbor_table(octree, depth, "222", 2, True))
        check_parents(octree, depth)
        return TritonMaxPool.apply(
            data, savable(level_record(octree, depth - 1).ranks().int().contiguous())
        )
    out, indices = _max_pool(data, octree, depth, nempty)
    return (out, indices) if return_indices else out


def _max_pool(data: Tensor, octree: Octree, depth: int, nempty: bool) -> tuple[Tensor, Tensor]:
    if not nempty:
        out, indices = data.unflatten(0, (-1, 8)).max(1)
        return octree_pad(out, octree, depth - 1), indices

    lowest: float = -torch.inf
    if not data.is_floating_point():
        lowest = 0 if data.dtype == torch.bool else torch.iinfo(data.dtype).min
    out, indices = octree_pad(data, octree, depth, lowest).unflatten(0, (-1, 8)).max(1)
    childless = derived(
        octree, depth, "childless", lambda: ~octree.nempty_mask(depth).view(-1, 8).any(1, True)
    )
    return out.masked_fill(childless, 0), indices


def _max_unpool_rows(
    data: Tensor, indices: Tensor, octree: Octree, depth: int, nempty: bool = False
) -> RowsOfCall:
    read = (data, Level(octree, depth, nempty)), (indices, Level(octree, depth, True))
    return read, [Level(octree, depth + 1, nempty)]


@deferrable(_max_unpool_rows)
def octree_max_unpool(
    data: Tensor, indices: Tensor, octree: Octree, depth: int, nempty: bool = False
) -> Tensor:
    """Puts each value into the child that held the maximum, and zeros into the other children.

    Args:
        data: Features of shape (rows, C).
        indices: The indices that `octree_max_pool` returned when it pooled from `depth + 1`.
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Returns:
        Features of shape (rows at `depth + 1`, C).
    """
    check_rows(data, octree, depth, nempty)
    check_parents(octree, depth + 1)
    if not nempty:
        data = octree_depad(data, octree, depth)
    check_tensors(indices=indices)
    if indices.shape != data.shape:
        raise ShapeError(
            f"indices has shape {tuple(indices.shape)}, but unpooling from depth {depth} needs "
            f"{tuple(data.shape)}. Pass the indices of the pooling from depth {depth + 1}."
        )
    out = data.new_zeros(data.shape[0], 8, data.shape[1])
    out = out.scatter_(1, indices.unsqueeze(1), data.unsqueeze(1)).flatten(0, 1)
    return octree_depad(out, octree, depth + 1) if nempty else out


def _avg_pool_rows(
    data: Tensor, octree: Octree, depth: int, kernel: str, stride: int = 2, nempty: bool = False
) -> RowsOfCall:
    read, written = window_ends(octree, depth, stride, nempty)
    return [(data, read)], [written]


@deferrable(_avg_pool_rows)
def octree_avg_pool(
    data: Tensor, octree: Octree, depth: int, kernel: str, stride: int = 2, nempty: bool = False
) -> Tensor:
    """Averages the features under a kernel. Missing neighbours are left out of the mean.

    Args:
        data: Features of shape (rows, C).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        kernel: The kernel, such as '222' or '333', as for `Octree.get_neigh`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Returns:
        Features of shape (rows, C) for stride 1. For stride 2 the shape is (nnum_nempty[depth - 1],
        C), whatever `nempty` is.
    """
    check_rows(data, octree, depth, nempty)
    check_floating(data, "Average pooling")
    table = neighbor_table(octree, depth, kernel_name(kernel), stride, nempty)
    count = (table >= 0).sum(1, keepdim=True, dtype=sum_dtype(data.dtype))
    return blend_rows(data, table, count.clamp_(min=1).reciprocal_().expand(table.shape))


@deferrable(to_depth(None))
def octree_global_pool(data: Tensor, octree: Octree, depth: int, nempty: bool = False) -> Tensor:
    """Averages the features of each sample.

    Args:
        data: Features of shape (rows, C).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Returns:
        Features of shape (batch_size, C), with zeros for a sample that has no rows.
    """
    if (keys := sorted_keys(data, octree, depth, nempty)) is not None:
        return TritonRunMeans.apply(data, savable(keys), BATCH_SHIFT, int(octree.batch_size), False)
    samples = samples_of(data, octree, depth, nempty)
    total = samples.sum(data.to(sum_dtype(data.dtype)))
    return (total / samples.sizes.clamp(min=1)).to(float_dtype(data))


class _Pool(nn.Module):
    def __init__(self, kernel_size: KernelSize, stride: int, nempty: bool) -> None:
        super().__init__()
        check_stride(stride)
        self.kernel = kernel_name(kernel_size)
        self.kernel_size = [int(side) for side in self.kernel]
        self.stride = stride
        self.nempty = nempty

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, nempty={self.nempty}"


@fusable
class OctreeMaxPool(_Pool):
    """Max pooling over each group of eight siblings. See `octree_max_pool`.

    Args:
        nempty: If True, features have a row for each non-empty node only, not for every node.
        return_indices: If True, also returns the indices that `OctreeMaxUnpool` needs.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, C).
        - Output: (rows at `depth - 1`, C), and the indices (nnum_nempty[depth - 1], C) if asked.
    """

    def __init__(self, nempty: bool = False, return_indices: bool = False) -> None:
        super().__init__(2, 2, nempty)
        self.return_indices = return_indices

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor | tuple[Tensor, Tensor]:
        return octree_max_pool(data, octree, depth, self.nempty, self.return_indices)


class OctreeMaxUnpool(_Pool):
    """Puts pooled values back where the maxima were. See `octree_max_unpool`.

    Args:
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, indices, octree, depth)`, with `data` of shape (rows, C) and `indices` of
          shape (nnum_nempty[depth], C).
        - Output: (rows at `depth + 1`, C).

    Example:
        >>> octree = ocnn.octree.Octree.from_points(torch.rand(100, 3), depth=5)
        >>> data = octree.get_input_feature("P")
        >>> pooled, indices = ocnn.nn.OctreeMaxPool(return_indices=True)(data, octree, 5)
        >>> ocnn.nn.OctreeMaxUnpool()(pooled, indices, octree, 4).shape == data.shape
        True
    """

    def __init__(self, nempty: bool = False) -> None:
        super().__init__(2, 2, nempty)

    def forward(self, data: Tensor, indices: Tensor, octree: Octree, depth: int) -> Tensor:
        return octree_max_unpool(data, indices, octree, depth, self.nempty)


class OctreeAvgPool(_Pool):
    """Average pooling over the neighbours that exist. See `octree_avg_pool`.

    Args:
        kernel_size: 3, 2, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, C).
        - Output: (rows, C) for stride 1, and (nnum_nempty[depth - 1], C) for stride 2.
    """

    def __init__(self, kernel_size: KernelSize, stride: int, nempty: bool = False) -> None:
        super().__init__(kernel_size, stride, nempty)

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        return octree_avg_pool(data, octree, depth, self.kernel, self.stride, self.nempty)


@fusable
class OctreeGlobalPool(nn.Module):
    """Averages the features of each sample. See `octree_global_pool`.

    Args:
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, C).
        - Output: (batch_size, C).
    """

    def __init__(self, nempty: bool = False) -> None:
        super().__init__()
        self.nempty = nempty

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        return octree_global_pool(data, octree, depth, self.nempty)

    def extra_repr(self) -> str:
        return f"nempty={self.nempty}"
