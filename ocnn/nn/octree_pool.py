"""Pooling over siblings, neighbourhoods and whole samples, and unpooling."""

import torch
from torch import Tensor, nn

from ocnn._dtypes import sum_dtype
from ocnn.nn._arguments import KernelSize, check_stride, check_tensors, kernel_name
from ocnn.nn._gather import blend_rows, check_floating, has_row_kernels
from ocnn.nn._octree_maps import check_parents
from ocnn.nn._samples import samples_of, sorted_keys
from ocnn.nn.octree_pad import octree_depad, octree_pad
from ocnn.octree import Octree
from ocnn.octree._checks import ShapeError
from ocnn.octree._derived import check_rows, derived, level_record, row_count
from ocnn.octree._keys import BATCH_SHIFT
from ocnn.octree._modes import savable
from ocnn.octree._neighbors import neighbor_table
from ocnn.octree._tensors import float_dtype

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


def octree_max_pool(
    data: Tensor, octree: Octree, depth: int, nempty: bool = False, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum over each group of eight siblings: rows of `depth` -> rows of `depth - 1`.

    With `nempty`, empty siblings take no part. A parent with nothing to pool gets zeros.
    `return_indices` adds the winning slots, 0 to 7, as int64 (nnum_nempty[depth - 1], C).
    """
    check_rows(data, octree, depth, nempty)
    if depth < 1:
        raise ValueError("Depth 0 is the root and cannot be pooled. Start from a greater depth.")
    if not return_indices and has_row_kernels(data):
        from ocnn.nn._ops.rows import MaxPool  # imports Triton

        if nempty:
            return MaxPool.apply(data, neighbor_table(octree, depth, "222", 2, True))
        check_parents(octree, depth, data.shape[0] // 8)
        return MaxPool.apply(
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


def octree_max_unpool(
    data: Tensor, indices: Tensor, octree: Octree, depth: int, nempty: bool = False
) -> Tensor:
    """Puts each value into the child that won the pooling, and zeros into the others.

    Rows of `depth` -> rows of `depth + 1`. `indices` is what `octree_max_pool` returned there.
    """
    check_rows(data, octree, depth, nempty)
    _check_children(octree, depth)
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


def _check_children(octree: Octree, depth: int) -> None:
    parents, children = row_count(octree, depth, True), row_count(octree, depth + 1, False)
    if children != 8 * parents:
        raise ValueError(
            f"Depth {depth} has {parents} non-empty nodes, but depth {depth + 1} has {children} "
            f"nodes and not eight for each. After a split, call octree_grow({depth + 1})."
        )


def octree_avg_pool(
    data: Tensor, octree: Octree, depth: int, kernel: str, stride: int = 2, nempty: bool = False
) -> Tensor:
    """The mean over the neighbours that exist, under a `kernel` such as '222' or '333'.

    Stride 1 keeps the rows. Stride 2 gives (nnum_nempty[depth - 1], C), even without `nempty`.
    """
    check_rows(data, octree, depth, nempty)
    check_floating(data, "Average pooling")
    table = neighbor_table(octree, depth, kernel_name(kernel), stride, nempty)
    count = (table >= 0).sum(1, keepdim=True, dtype=sum_dtype(data.dtype))
    return blend_rows(data, table, count.clamp_(min=1).reciprocal_().expand(table.shape))


def octree_global_pool(data: Tensor, octree: Octree, depth: int, nempty: bool = False) -> Tensor:
    """The mean of each sample: (rows, C) -> (B, C). A sample without rows gets zeros."""
    if (keys := sorted_keys(data, octree, depth, nempty)) is not None:
        from ocnn.nn._ops.rows import RunMeans  # imports Triton

        return RunMeans.apply(data, savable(keys), BATCH_SHIFT, int(octree.batch_size), False)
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


class OctreeMaxPool(_Pool):
    """`octree_max_pool` as a layer."""

    def __init__(self, nempty: bool = False, return_indices: bool = False) -> None:
        super().__init__(2, 2, nempty)
        self.return_indices = return_indices

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor | tuple[Tensor, Tensor]:
        return octree_max_pool(data, octree, depth, self.nempty, self.return_indices)


class OctreeMaxUnpool(_Pool):
    """`octree_max_unpool` as a layer."""

    def __init__(self, nempty: bool = False) -> None:
        super().__init__(2, 2, nempty)

    def forward(self, data: Tensor, indices: Tensor, octree: Octree, depth: int) -> Tensor:
        return octree_max_unpool(data, indices, octree, depth, self.nempty)


class OctreeAvgPool(_Pool):
    """`octree_avg_pool` as a layer, with a `kernel_size` such as 2, [3] or [3, 3, 1]."""

    def __init__(self, kernel_size: KernelSize, stride: int, nempty: bool = False) -> None:
        super().__init__(kernel_size, stride, nempty)

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        return octree_avg_pool(data, octree, depth, self.kernel, self.stride, self.nempty)


class OctreeGlobalPool(nn.Module):
    """`octree_global_pool` as a layer."""

    def __init__(self, nempty: bool = False) -> None:
        super().__init__()
        self.nempty = nempty

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        return octree_global_pool(data, octree, depth, self.nempty)

    def extra_repr(self) -> str:
        return f"nempty={self.nempty}"
