"""Chooses between Triton and PyTorch, for each call, from the tensor."""

import functools
import warnings
from typing import TYPE_CHECKING, Protocol

import torch

from ocnn import _backend
from ocnn.nn.kernels._kernel_map import KernelMap
from ocnn.nn.kernels._problem import MAX_TAPS
from ocnn.nn.kernels._torch_backend import TorchBackend

if TYPE_CHECKING:
    from ocnn.nn.kernels._triton_backend import TritonBackend

DEFAULT_MAX_BUFFER = int(2e8)

_reported: set[str] = set()


class Backend(Protocol):
    """Weights are (taps, a, b), or (taps, 1, channels) if depthwise, in the type of the rows."""

    def convolve(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor | None,
        kernel_map: KernelMap,
        adjoint: bool,
    ) -> torch.Tensor:
        """(sources, a) to (targets, b), or the other way for the adjoint."""

    def weight_grad(
        self, at_sources: torch.Tensor, at_targets: torch.Tensor, kernel_map: KernelMap
    ) -> torch.Tensor:
        """(sources, a) and (targets, b) to the weights' shape, in float32 or wider."""


def choose_backend(
    x: torch.Tensor,
    taps: int,
    depthwise: bool = False,
    use_triton: bool = True,
    max_buffer: int = DEFAULT_MAX_BUFFER,
) -> Backend:
    """Triton if it is wanted and can serve `x`. A GPU that has to fall back says why, once."""
    if use_triton:
        obstacle = _backend.triton_obstacle(x.device, x.dtype)
        if not 2 <= taps <= MAX_TAPS:
            obstacle = f"the kernels take tables of 2 to {MAX_TAPS} taps, not {taps}"
        if obstacle is None:
            return triton_backend(depthwise)
        if x.is_cuda and obstacle not in _reported:
            _reported.add(obstacle)
            warnings.warn(f"Octree convolution runs on PyTorch: {obstacle}.", stacklevel=2)
    return TorchBackend(depthwise, max_buffer)


@functools.cache
def triton_backend(depthwise: bool) -> "TritonBackend":
    from ocnn.nn.kernels._triton_backend import TritonBackend  # imports Triton

    return TritonBackend(depthwise)
