"""The Triton kernels that build and search an octree.

Importing this package imports Triton, so callers import it only after `choose_route` has chosen
Triton. `_core` has the PyTorch code that defines each result. Depths, counts, batch sizes and
options are run-time arguments, so only a new dtype causes a recompilation.
"""

from ocnn.octree._triton.common import load_common_kernels
from ocnn.octree._triton.keys import find_keys
from ocnn.octree._triton.levels import build_levels
from ocnn.octree._triton.neighbors import fill_table
from ocnn.octree._triton.search import search_keys, search_points
from ocnn.octree._triton.signals import assemble_input, leaf_means

__all__ = [
    "assemble_input",
    "build_levels",
    "fill_table",
    "find_keys",
    "leaf_means",
    "load_common_kernels",
    "search_keys",
    "search_points",
]
