"""Finds the convolutions to tune, in a model or in a list of shapes."""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ocnn import _backend
from ocnn.nn._arguments import KernelSize, check_stride, kernel_name, positive_int
from ocnn.nn._octree_maps import node_map
from ocnn.nn._ops.conv import ConvCall, noted_calls
from ocnn.octree import Octree, Points
from ocnn.tuning._full_search import Tuned, tune_calls

_LEAVES_PER_CELL_OF_AREA = 1.32


@dataclasses.dataclass(frozen=True)
class Shape:
    """An `OctreeConv`, and about how many input rows it gets.

    A deconvolution is tuned by the convolution that it is the adjoint of.
    """

    in_channels: int
    out_channels: int
    rows: int
    kernel_size: KernelSize = 3
    stride: int = 1

    def __post_init__(self) -> None:
        for name in ("in_channels", "out_channels", "rows"):
            positive_int(getattr(self, name), name)
        kernel_name(self.kernel_size)
        check_stride(self.stride)


def tune_model(
    model: torch.nn.Module, *inputs: Any, budget: float | None = None, progress: bool = True
) -> list[Tuned]:
    """Tunes every convolution of `model(*inputs)`, and their gradients unless those are disabled.

    Call it under the autocast that training uses. The model and the random state are unchanged.

    Args:
        budget: Seconds after which no further search starts. A later call carries on from there.
        progress: Whether to show a progress bar.
    """
    return tune_calls(calls_of_model(model, *inputs), budget, progress)


def tune_shapes(
    shapes: Iterable[Shape],
    dtype: torch.dtype = torch.float16,
    device: torch.device | str = "cuda",
    *,
    budget: float | None = None,
    progress: bool = True,
) -> list[Tuned]:
    """Tunes these layers and their gradients on a generated surface. See `tune_model`."""
    return tune_calls(list(calls_of_shapes(shapes, dtype, device)), budget, progress)


def check_gpu(device: torch.device | str, dtype: torch.dtype = torch.float32) -> None:
    device = torch.device(device)
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ValueError("Tuning times kernels on a GPU; run it on one, with the data on it.")
    if obstacle := _backend.triton_obstacle(device, dtype):
        raise ValueError(f"There is nothing to tune, because {obstacle}.")


def calls_of_model(model: torch.nn.Module, *inputs: Any) -> list[ConvCall]:
    calls: list[ConvCall] = []
    token = noted_calls.set(calls)
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            copy.deepcopy(model)(*inputs)
    finally:
        noted_calls.reset(token)
    if not calls:
        raise ValueError("The model ran no octree convolution with method='triton'.")
    for call in calls:
        check_gpu(call.device, call.dtype)
    return calls


def calls_of_shapes(
    shapes: Iterable[Shape], dtype: torch.dtype, device: torch.device | str
) -> Iterator[ConvCall]:
    check_gpu(device, dtype)
    octree_for = functools.cache(surface_octree)
    for shape in shapes:
        octree = octree_for(shape.rows, device)
        kernel = kernel_name(shape.kernel_size)
        kernel_map = node_map(octree, octree.depth, kernel, shape.stride, nempty=True)
        weights_shape = kernel_map.taps, shape.in_channels, shape.out_channels
        yield ConvCall(kernel_map, weights_shape, dtype, kernel_map.table.device)


def surface_octree(rows: int, device: torch.device | str) -> Octree:
    """A rough sphere of about `rows` leaves, with as many neighbours as an indoor scan's."""
    generator = torch.Generator().manual_seed(0)
    radius = math.sqrt(rows / (4 * math.pi * _LEAVES_PER_CELL_OF_AREA))
    direction = torch.nn.functional.normalize(torch.randn(4 * rows, 3, generator=generator), dim=1)
    cells = direction * (radius + 0.4 * torch.rand(4 * rows, 1, generator=generator))
    # Deep enough for the downsampling of the stock models, however few the rows.
    octree = Octree(max(6, math.ceil(math.log2(2 * radius + 2))))
    octree.build_octree(Points((cells / 2 ** (octree.depth - 1)).to(device)))
    return octree
