"""Functions of sparse tensors."""

import torch

from ocnn._runtime import outside_compiled_graphs
from ocnn.spconv._voxels import VoxelSet
from ocnn.spconv.core import SparseConvTensor

__all__ = ["sparse_add", "sparse_add_hash_based"]


@outside_compiled_graphs
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum of tensors whose voxels may differ.

    Args:
        *tens: Tensors of one `spatial_shape`, `batch_size` and number of channels.

    Returns:
        A row for each voxel that any of them has, sorted by the indices.
    """
    sets = [x._voxel_set() for x in tens]
    shapes = {(*voxels.extent, x.features.shape[1]) for voxels, x in zip(sets, tens, strict=True)}
    if len(shapes) != 1:
        raise ValueError(
            "sparse_add needs tensors of one batch_size, spatial_shape and number of channels, "
            f"but these are {sorted(shapes)}."
        )
    union = VoxelSet.of_keys(torch.cat([voxels.keys for voxels in sets]).unique(), sets[0].extent)
    total = tens[0].features.new_zeros(len(union), tens[0].features.shape[1])
    for voxels, x in zip(sets, tens, strict=True):
        in_key_order = voxels.merge(x.features).index_select(0, voxels.voxel_of_key)
        total = total.index_add(0, torch.searchsorted(union.keys, voxels.keys), in_key_order)
    return SparseConvTensor(total, union.indices(), union.extent[1:], union.extent[0])


sparse_add_hash_based = sparse_add
