"""Which kernel map a convolution uses on an octree."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn.nn.kernels._kernel_map import KernelMap
from ocnn.octree import Octree
from ocnn.octree._checks import ShapeError
from ocnn.octree._derived import level_record
from ocnn.octree._modes import device_constant
from ocnn.octree._neighbors import level_table, table_shape
from ocnn.octree._records import LevelRecord, check_traced_rows, find_record


class MapRecipe(NamedTuple):
    """What a captured graph holds in place of a kernel map. `map_from_recipe` gives the map."""

    tensors: list[Tensor]  # the level's keys and children, then those above it for a padded map
    settings: list[int] | None  # depth, kernel, stride and nempty; None if `tensors` is a table
    sources: int
    targets: int
    taps: int


def node_map(octree: Octree, depth: int, kernel: str, stride: int, nempty: bool) -> KernelMap:
    """From level `depth` to itself, or at stride 2 to the non-empty nodes of the level above."""
    return _node_map(level_record(octree, depth), kernel, stride, nempty)


def padded_map(octree: Octree, depth: int, kernel: str) -> KernelMap:
    """From all nodes of level `depth` to all nodes above it, of which the empty ones have no taps.

    This folds into the table the padding after a strided convolution, and before its adjoint.
    """
    return _padded_map(level_record(octree, depth), level_record(octree, depth - 1), kernel)


def map_recipe(
    octree: Octree, depth: int, kernel: str, stride: int, nempty: bool, padded: bool
) -> MapRecipe:
    """Stands for `node_map`, or for `padded_map` if `padded`."""
    level = level_record(octree, depth)
    tensors, settings = (
        [level.keys, level.children],
        [level.depth, int(kernel), stride, int(nempty)],
    )
    targets, taps = table_shape(level, kernel, stride, nempty)
    if padded:
        above = level_record(octree, depth - 1)
        tensors, targets = [*tensors, above.keys, above.children], above.rows(False)
    return MapRecipe(tensors, settings, level.rows(nempty), targets, taps)


def map_from_recipe(recipe: MapRecipe) -> KernelMap:
    assert recipe.settings is not None
    depth, kernel, stride, nempty = recipe.settings
    level = find_record(depth, *recipe.tensors[:2])
    if above := recipe.tensors[2:]:
        return _padded_map(level, find_record(depth - 1, *above), str(kernel))
    kernel_map = _node_map(level, str(kernel), stride, bool(nempty))
    check_traced_rows(kernel_map.sources, recipe.sources, depth)
    return kernel_map


def check_parents(octree: Octree, depth: int, families: int) -> None:
    _check_families(level_record(octree, depth - 1), families)


def _check_families(above: LevelRecord, families: int) -> None:
    parents, depth = above.rows(True), above.depth + 1
    if parents != families:
        raise ShapeError(
            f"Depth {depth - 1} has {parents} non-empty nodes, but depth {depth} has the children "
            f"of {families}. Call octree_grow({depth}) after octree_split."
        )


def _node_map(level: LevelRecord, kernel: str, stride: int, nempty: bool) -> KernelMap:
    def build() -> KernelMap:
        table, rows = level_table(level, kernel, stride, nempty), level.rows(nempty)
        if kernel == "222":
            return KernelMap(table, rows, symmetric=False, partition=stride == 2)
        return KernelMap(table, rows, symmetric=stride == 1)

    return level.derive(("map", kernel, stride, nempty), build)


@device_constant
def _slots() -> Tensor:
    return torch.arange(8, dtype=torch.int32)


def _padded_map(level: LevelRecord, above: LevelRecord, kernel: str) -> KernelMap:
    def build() -> KernelMap:
        _check_families(above, table_shape(level, kernel, 2, False)[0])
        if kernel == "222":
            table = torch.add(_slots(above.keys.device), above.ranks().int()[:, None], alpha=8)
            table.clamp_(min=-1)
        else:
            table = pad(level_table(level, kernel, 2, False), (0, 0, 1, 0), value=-1)
            table = table.index_select(0, above.ranks() + 1)
        return KernelMap(table, level.rows(False), symmetric=False, partition=kernel == "222")

    return level.derive(("padded map", kernel, above.token), build)
