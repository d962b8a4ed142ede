"""From the route of a convolution to the backend that runs it."""

import warnings
from typing import NamedTuple

from torch import Tensor

from ocnn._backends.composite_backend import CompositeBackend
from ocnn._backends.grouped_backend import GroupedBackend, needs_tap_groups
from ocnn._backends.products import Backend
from ocnn._backends.torch_backend import TorchBackend
from ocnn._backends.triton_backend import TritonBackend
from ocnn._operands import KernelMap, MapSpec
from ocnn._runtime import TRITON_DISABLED, Route, why_not_triton

DEFAULT_MAX_BUFFER = int(2e8)

_reported: set[str] = set()


class ConvOptions(NamedTuple):
    """All that a layer says about its convolution, apart from the operands and the kernel map.

    A field that the fused path does not know turns that path off, unless it has its default.

    Attributes:
        tf32_is_opt_in: If True, TF32 also needs PyTorch's setting, which is off by default.
    """

    transposed: bool = False
    depthwise: bool = False
    use_triton: bool = True
    max_buffer: int = DEFAULT_MAX_BUFFER
    tf32_is_opt_in: bool = False


def choose_backend(
    route: Route, x: Tensor, spec: MapSpec, options: ConvOptions
) -> Backend[KernelMap]:
    """The backend that convolves `x`. A GPU that has to fall back to PyTorch says why, once."""
    if route is Route.COMPOSITE:
        return CompositeBackend(options.depthwise)
    if route is Route.TRITON and not needs_tap_groups(spec):
        return TritonBackend(options.depthwise, options.tf32_is_opt_in)
    if route is Route.TRITON and spec.one_to_one:
        return GroupedBackend(options.depthwise, options.tf32_is_opt_in)
    if x.is_cuda and options.use_triton:
        repeats = f"a column of its table of {spec.taps} taps names a row twice"
        reason = repeats if route is Route.TRITON else why_not_triton(x.device, x.dtype)
        if reason and reason != TRITON_DISABLED and reason not in _reported:
            _reported.add(reason)
            warnings.warn(f"Octree convolution runs on PyTorch: {reason}.", stacklevel=2)
    return TorchBackend(options.depthwise, options.max_buffer)
