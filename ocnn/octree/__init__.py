"""Point clouds, the octrees built from them, and the keys that name their cells."""

from ocnn.octree.octree import Octree, init_octree, merge_octrees
from ocnn.octree.points import Points, merge_points
from ocnn.octree.shuffled_key import key2xyz, xyz2key

__all__ = [
    "Octree",
    "Points",
    "init_octree",
    "key2xyz",
    "merge_octrees",
    "merge_points",
    "xyz2key",
]
