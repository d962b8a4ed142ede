"""Functions of sparse tensors."""

from ocnn._ops import gather_rows
from ocnn._runtime import outside_compiled_graphs
from ocnn._voxels import VoxelSet, rows_at
from ocnn.spconv._rows import Rows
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
    terms = [(x._rows_now(), x.features) for x in tens]
    shapes = {(*rows.extent, features.shape[1]) for rows, features in terms}
    if len(shapes) != 1:
        raise ValueError(
            "sparse_add needs tensors of one batch_size, spatial_shape and number of channels, "
            f"but these are {sorted(shapes)}."
        )
    union = VoxelSet.union([rows.voxels for rows, _ in terms])
    first, *others = (
        gather_rows(rows.merge(features), rows_at(rows.voxels, union.cells))
        for rows, features in terms
    )
    batch_size, *shape = union.box.extent
    return SparseConvTensor(sum(others, first), Rows(union).indices(), shape, batch_size)


sparse_add_hash_based = sparse_add
