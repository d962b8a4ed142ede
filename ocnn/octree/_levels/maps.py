"""The kernel map of a geometry on an octree, and the recipe that a compiled graph holds instead."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._geometry import Geometry, named_geometry
from ocnn._operands import KernelMap, MapSpec, map_of_table
from ocnn._runtime import Level, device_constant
from ocnn._support import ShapeError
from ocnn.octree._levels.neighbors import level_table, table_shape
from ocnn.octree._levels.record import LevelRecord, check_traced_rows, find_record
from ocnn.octree._levels.store import LevelStore, level_record


class MapRecipe(NamedTuple):
    """A kernel map as tensors and numbers, which is all that a recorded graph can hold.

    Attributes:
        tensors: The keys and children of the level, followed for a padded map by those of the
            level above. Without `settings`, the one tensor is the table itself.
        settings: The depth, `nempty`, the stride, the three sizes and the three dilations.
        spec: That of the map.
    """

    tensors: list[Tensor]
    settings: list[int] | None
    spec: MapSpec


class LevelMap(NamedTuple):
    """The arguments of `octree_map`. A CUDA graph holds these, and builds the map itself."""

    octree: LevelStore
    depth: int
    geometry: Geometry
    nempty: bool
    padded: bool

    def built(self) -> KernelMap | MapRecipe:
        return octree_map(*self)

    def ends(self) -> tuple[Level, Level]:
        """The rows that the map reads, and those that it writes."""
        read = Level(self.octree, self.depth, self.nempty)
        is_strided = self.geometry.is_strided
        return read, Level(self.octree, self.depth - 1, not self.padded) if is_strided else read


def octree_map(
    octree: LevelStore, depth: int, geometry: Geometry, nempty: bool, padded: bool = False
) -> KernelMap | MapRecipe:
    """The map that reads level `depth`, or its recipe while a graph is being compiled.

    At stride 1 it writes the same level. At stride 2 it writes the non-empty nodes of the level
    above or, if `padded`, all of its nodes; the empty ones then have no neighbours.
    """
    level = level_record(octree, depth)
    above = level_record(octree, depth - 1) if padded else None
    if not level.traced:
        return _level_map(level, above, geometry, nempty)
    tensors = [level.keys, level.children]
    if above is not None:
        tensors += [above.keys, above.children]
    settings = [level.depth, int(nempty), geometry.stride[0], *geometry.size, *geometry.dilation]
    return MapRecipe(tensors, settings, _spec_of(level, above, geometry, nempty))


def map_from_recipe(recipe: MapRecipe) -> KernelMap:
    """The map, found again when the graph runs."""
    tensors, settings, spec = recipe
    if settings is None:
        return map_of_table(tensors[0], spec.sources, spec)
    if len(settings) == 4:  # A program exported by ocnn 3.0.0 names its kernel in digits.
        depth, digits, stride, nempty = settings
        geometry = named_geometry(str(digits), stride)
    else:
        depth, nempty, stride, *axes = settings
        geometry = Geometry.centred(tuple(axes[:3]), stride, tuple(axes[3:]))
    above = find_record(depth - 1, *tensors[2:]) if tensors[2:] else None
    kernel_map = _level_map(find_record(depth, *tensors[:2]), above, geometry, bool(nempty))
    check_traced_rows(kernel_map.spec.sources, spec.sources, depth)
    return kernel_map


def check_parents(octree: LevelStore, depth: int) -> None:
    """Raises unless level `depth` has eight nodes for each non-empty node of the level above."""
    _check_parents(level_record(octree, depth), level_record(octree, depth - 1))


def _check_parents(level: LevelRecord, above: LevelRecord) -> None:
    parents, sibling_groups = above.rows(True), level.rows(False) // 8
    if parents != sibling_groups:
        raise ShapeError(
            f"Depth {above.depth} has {parents} non-empty nodes, but depth {level.depth} has the "
            f"children of {sibling_groups}. Call octree_grow({level.depth}) after octree_split."
        )


def _spec_of(
    level: LevelRecord, above: LevelRecord | None, geometry: Geometry, nempty: bool
) -> MapSpec:
    targets, taps = table_shape(level, geometry, nempty)
    if above is not None:
        _check_parents(level, above)
        targets = above.rows(False)
    symmetric, partition = geometry.is_symmetric, geometry.is_partition
    return MapSpec(level.rows(nempty), targets, taps, symmetric, partition=partition)


def _level_map(
    level: LevelRecord, above: LevelRecord | None, geometry: Geometry, nempty: bool
) -> KernelMap:
    key = "map", geometry, nempty, above and above.token
    return level.cache.get(key, _build_map, level, above, geometry, nempty)


def _build_map(
    level: LevelRecord, above: LevelRecord | None, geometry: Geometry, nempty: bool
) -> KernelMap:
    spec = _spec_of(level, above, geometry, nempty)
    if above is None:
        table = level_table(level, geometry, nempty)
    elif geometry.is_partition:
        table = torch.add(_child_slots(above.keys.device), above.ranks().int()[:, None], alpha=8)
        table.clamp_(min=-1)
    else:
        table = pad(level_table(level, geometry, nempty), (0, 0, 1, 0), value=-1)
        table = table.index_select(0, above.ranks() + 1)
    return KernelMap(table, spec)


@device_constant
def _child_slots() -> Tensor:
    return torch.arange(8, dtype=torch.int32)
