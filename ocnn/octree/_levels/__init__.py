"""The work behind `Octree`'s methods. The names below are what other packages need of a level."""

from ocnn.octree._levels.maps import LevelMap, MapRecipe, check_parents, map_from_recipe, octree_map
from ocnn.octree._levels.neighbors import neighbor_table
from ocnn.octree._levels.padded import PaddedLevels
from ocnn.octree._levels.placement import queries_at
from ocnn.octree._levels.reading import rows_of_points
from ocnn.octree._levels.record import LOOKUP_TAGS, LevelRecord
from ocnn.octree._levels.store import (
    built_depths,
    check_rows,
    derived,
    level_keys,
    level_record,
    row_count,
)
from ocnn.octree._levels.writing import use_records
