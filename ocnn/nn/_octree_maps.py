"""Which kernel map a convolution uses on an octree."""

from torch.nn.functional import pad

from ocnn.nn.kernels._kernel_map import KernelMap
from ocnn.octree import Octree
from ocnn.octree._checks import ShapeError
from ocnn.octree._derived import derived, level_record, row_count
from ocnn.octree._neighbors import neighbor_table


def node_map(octree: Octree, depth: int, kernel: str, stride: int, nempty: bool) -> KernelMap:
    """From level `depth` to itself, or at stride 2 to the non-empty nodes of the level above."""

    def build() -> KernelMap:
        table = neighbor_table(octree, depth, kernel, stride, nempty)
        symmetric = stride == 1 and kernel != "222"
        return KernelMap(table, row_count(octree, depth, nempty), symmetric)

    return derived(octree, depth, ("map", kernel, stride, nempty), build)


def padded_map(octree: Octree, depth: int, kernel: str) -> KernelMap:
    """From all nodes of level `depth` to all nodes above it, of which the empty ones have no taps.

    This folds into the table the padding after a strided convolution, and before its adjoint.
    """

    def build() -> KernelMap:
        table = neighbor_table(octree, depth, kernel, 2, False)
        check_parents(octree, depth, table.shape[0])
        ranks = level_record(octree, depth - 1).children
        table = pad(table, (0, 0, 1, 0), value=-1).index_select(0, ranks + 1)
        return KernelMap(table, row_count(octree, depth, False), symmetric=False)

    # This map depends on two levels, so its key holds something that dies with the upper one.
    parent_version = derived(octree, depth - 1, "version", object)
    return derived(octree, depth, ("padded map", kernel, parent_version), build)


def check_parents(octree: Octree, depth: int, families: int) -> None:
    parents = row_count(octree, depth - 1, True)
    if parents != families:
        raise ShapeError(
            f"Depth {depth - 1} has {parents} non-empty nodes, but depth {depth} has the children "
            f"of {families}. Call octree_grow({depth}) after octree_split."
        )
