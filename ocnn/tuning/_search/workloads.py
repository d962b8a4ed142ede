"""Finds the convolutions to tune, in a model or in a list of shapes."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ocnn import _runtime, models
from ocnn._geometry import Geometry, KernelSize, along_xyz, check_stride
from ocnn._operands import PRECISION_DTYPES, KernelMap
from ocnn._ops import ConvCall, noted_calls
from ocnn._support import positive_int
from ocnn._tuner import shared_tuner
from ocnn.nn.kernels import config
from ocnn.octree import Octree, Points, merge_octrees
from ocnn.octree._levels import octree_map, row_count
from ocnn.tuning._search.full_search import Tuned, tune_calls

_LEAVES_PER_CELL_OF_AREA = 1.32


@dataclasses.dataclass(frozen=True)
class Shape:
    """Describes an `OctreeConv` for `tune_shapes`.

    To tune an `OctreeDeconv`, describe the convolution that it is the transpose of: swap the
    channel counts, and give the rows of its output.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        rows: The approximate number of input rows.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 or 2.
    """

    in_channels: int
    out_channels: int
    rows: int
    kernel_size: KernelSize = 3
    stride: int = 1

    def __post_init__(self) -> None:
        for name in ("in_channels", "out_channels", "rows"):
            positive_int(getattr(self, name), name)
        along_xyz(self.kernel_size, "kernel_size")
        check_stride(self.stride)


def tune_model(
    model: torch.nn.Module, *inputs: Any, budget: float | None = None, progress: bool = True
) -> list[Tuned]:
    """Tunes every convolution of a model, and saves the fastest configs in the tuning cache.

    The kernels of the backward pass are tuned too, unless gradients are disabled. Call it under the
    same autocast as training. The model and the random state are left unchanged.

    Args:
        model: The model, on a GPU.
        *inputs: Typical arguments for a call of the model.
        budget: Seconds after which no further search starts. A later call continues from there.
        progress: If True, shows a progress bar.

    Returns:
        One result for each kernel, which `format_table` can display.

    Example:
        >>> results = ocnn.tuning.tune_model(model, data, octree, octree.depth)  # doctest: +SKIP
        >>> print(ocnn.tuning.format_table(results))  # doctest: +SKIP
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
    """Tunes convolutions and their gradients on a generated surface, and saves the best configs.

    Args:
        shapes: The convolutions to tune.
        dtype: The dtype of the features.
        device: The GPU to tune on.
        budget: Seconds after which no further search starts. A later call continues from there.
        progress: If True, shows a progress bar.

    Returns:
        One result for each kernel, which `format_table` can display.
    """
    return tune_calls(list(calls_of_shapes(shapes, dtype, device)), budget, progress)


def finish_compiling() -> None:
    """Compiles the kernels of every convolution that this process has run, and waits for them.

    A convolution starts on a general kernel, and its own is compiled in the background. After this
    call it runs on its own, and later processes find that compiled, whatever their row counts. Call
    it after one step of each kind, before timing a model or to prepare a machine. It uses all
    cores, and does nothing if no convolution has run on a GPU.

    Example:
        >>> ocnn.tuning.finish_compiling()
    """
    shared_tuner.settle_for_any_rows()


def check_gpu(device: torch.device | str, dtype: torch.dtype = torch.float32) -> None:
    device = torch.device(device)
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ValueError("Tuning times kernels on a GPU; run it on one, with the data on it.")
    if (reason := _runtime.why_not_triton(device, dtype)) not in (None, _runtime.TRITON_DISABLED):
        raise ValueError(f"There is nothing to tune, because {reason}.")


def calls_of_model(model: torch.nn.Module, *inputs: Any) -> list[ConvCall]:
    return calls_of(lambda: copy.deepcopy(model)(*inputs))


def calls_of(run: Callable[[], object]) -> list[ConvCall]:
    calls: list[ConvCall] = []
    token = noted_calls.set(calls)
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            run()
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
        geometry = Geometry.centred(along_xyz(shape.kernel_size, "kernel_size"), shape.stride)
        kernel_map = octree_map(octree, octree.depth, geometry, nempty=True)
        assert isinstance(kernel_map, KernelMap)
        weights_shape = geometry.taps, shape.in_channels, shape.out_channels
        yield ConvCall(kernel_map, weights_shape, dtype, octree.device)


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


class StockModel(NamedTuple):
    """Describes a "unet" or a "resnet", and the numbers of non-empty leaves to tune it for."""

    name: str
    in_channels: int
    nempty: bool
    rows: Sequence[int]

    def build(self) -> torch.nn.Module:
        if self.name == "resnet":
            return models.ResNet(self.in_channels, 2, resblock_num=2, stages=4, nempty=self.nempty)
        return models.UNet(self.in_channels, 2, nempty=self.nempty)

    def inputs(self, octree: Octree) -> tuple[torch.Tensor, Octree, int]:
        rows = row_count(octree, octree.depth, self.nempty)
        return torch.zeros(rows, self.in_channels, device=octree.device), octree, octree.depth


def tune_precisions(
    precisions: Sequence[str],
    shapes: Sequence[Shape],
    stock: StockModel | None,
    device: str,
    search: Callable[[list[ConvCall]], None],
) -> None:
    """Hands each precision's convolutions to `search`, and then runs the model on the winners.

    TF32 is a global setting, so each precision is a search of its own. The setting is not restored.
    """
    for precision in precisions:
        config.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        dtype = PRECISION_DTYPES[precision]
        calls = list(calls_of_shapes(shapes, dtype, device))
        if stock is None:
            search(calls)
            continue
        model = stock.build().to(device).eval()
        with _autocast(dtype):
            for rows in stock.rows:
                calls += calls_of_model(model, *stock.inputs(surface_octree(rows, device)))
        search(calls)
        # A classifier's norms need two samples in training.
        inputs = stock.inputs(merge_octrees([surface_octree(min(stock.rows), device)] * 2))
        _run_in_both_modes(model, inputs, dtype)
        if precision == "tf32":
            # Most programs leave this off, and their 1x1x1 layers then need other kernels.
            torch.backends.cuda.matmul.allow_tf32 = False
            _run_in_both_modes(model, inputs, dtype)


def _run_in_both_modes(model: torch.nn.Module, inputs: tuple, dtype: torch.dtype) -> None:
    with _autocast(dtype):
        loss = model.train()(*inputs).sum()
    loss.backward()
    with _autocast(dtype), torch.no_grad():
        model.eval()(*inputs)


def _autocast(dtype: torch.dtype) -> torch.autocast:
    return torch.autocast("cuda", dtype, enabled=dtype != torch.float32)
