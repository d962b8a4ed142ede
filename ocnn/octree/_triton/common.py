"""Loads together the kernels that nearly every use of an octree needs."""

import functools

import torch

from ocnn._runtime import load_all
from ocnn.octree._triton import levels, neighbors, search, signals


@functools.cache
def load_common_kernels(device: torch.device, points: torch.dtype) -> None:
    """Each would otherwise be compiled when it is reached. An error comes again at the launch."""
    building = levels.encode_kernel(points, points), levels.count_kernel(), levels.write_kernel()
    features = signals.mean_kernel(points), signals.input_kernel()
    load_all((*building, *features, neighbors.table_kernel(), search.point_kernel(points)), device)
