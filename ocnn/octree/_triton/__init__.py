"""The Triton kernels that build and search an octree.

Importing this package imports Triton, so callers import it only after `choose_route` has chosen
Triton. `_levels` has the PyTorch code that defines each result. Depths, counts, batch sizes and
options are run-time arguments, so only a new dtype causes a recompilation.
"""

import functools

import torch

from ocnn._runtime import load_all
from ocnn.octree._triton import levels, neighbors, search, signals
from ocnn.octree._triton.levels import build_levels
from ocnn.octree._triton.neighbors import fill_table
from ocnn.octree._triton.search import search_keys, search_points
from ocnn.octree._triton.signals import assemble_input, leaf_means


@functools.cache
def load_common_kernels(device: torch.device, points: torch.dtype) -> None:
    """Loads together the kernels that nearly every use of an octree needs.

    Each would otherwise be compiled when it is reached. An error comes again at the launch.
    """
    building = levels.encode_kernel(points, points), levels.count_kernel(), levels.write_kernel()
    features = signals.mean_kernel(points), signals.input_kernel()
    load_all((*building, *features, neighbors.table_kernel(), search.point_kernel(points)), device)
