"""The work behind `Octree`'s methods. The names below are what layers need to know of a level."""

from ocnn.octree._core.maps import LevelMap, MapRecipe, check_parents, map_from_recipe, octree_map
from ocnn.octree._core.neighbors import level_table, neighbor_table, table_shape
from ocnn.octree._core.padded import PaddedLevels
from ocnn.octree._core.record import LOOKUP_TAGS, LevelRecord, check_traced_rows, find_record
from ocnn.octree._core.search import rows_of_points
from ocnn.octree._core.store import (
    built_depths,
    check_rows,
    derived,
    level_keys,
    level_record,
    row_count,
)

__all__ = [
    "LOOKUP_TAGS",
    "LevelMap",
    "LevelRecord",
    "MapRecipe",
    "PaddedLevels",
    "built_depths",
    "check_parents",
    "check_rows",
    "check_traced_rows",
    "derived",
    "find_record",
    "level_keys",
    "level_record",
    "level_table",
    "map_from_recipe",
    "neighbor_table",
    "octree_map",
    "row_count",
    "rows_of_points",
    "table_shape",
]
