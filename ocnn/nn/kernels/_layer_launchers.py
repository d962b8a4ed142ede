"""All the launchers of a fused layer, found with one look-up and not with five."""

import functools
from typing import Any

import torch
from torch import Tensor

from ocnn.nn.kernels import config
from ocnn.nn.kernels._kernel_map import Identity, KernelMap
from ocnn.nn.kernels._problem import Job
from ocnn.nn.kernels._triton.norm import BatchNorm, batch_norm_for
from ocnn.nn.kernels._triton_backend import TritonBackend
from ocnn.nn.kernels._tuner import tuner

_BACKEND = TritonBackend(depthwise=False)


class LayerLaunchers:
    """The three products and the norm. Their tensors are packed, and have rows.

    A product's first call asks the tuner, which may need the operands for a search. Once the
    answer is final, the launcher takes the method's place.
    """

    def __init__(self, x: Tensor, gamma: Tensor) -> None:
        self._norm_settings = x.device, x.dtype, gamma.dtype, gamma.numel()

    @functools.cached_property
    def norm(self) -> BatchNorm:
        """For training only."""
        return batch_norm_for(*self._norm_settings)

    def forward(self, *args: Any) -> Tensor:
        """(x, weights, None, kernel_map, adjoint), and perhaps an epilogue."""
        return self._first_call("forward", _BACKEND.convolve_job(*args[:5]), *args[5:])

    def input_grad(self, *args: Any) -> Tensor:
        """(grad, weights, None, kernel_map, not adjoint)"""
        return self._first_call("input_grad", _BACKEND.convolve_job(*args))

    def weight_grad(self, *args: Any) -> Tensor:
        """(at_sources, at_targets, kernel_map)"""
        return self._first_call("weight_grad", _BACKEND.weight_grad_job(*args))

    def _first_call(self, name: str, job: Job, *epilogue: Any) -> Tensor:
        launcher = tuner.launcher(job, with_gradients=name == "forward" and not epilogue)
        if tuner.has_decided(job):
            setattr(self, name, launcher)
        return launcher(*job.args, *epilogue)


def settings_of(x: Tensor) -> tuple:
    """All that decides a launcher but the layer's shape."""
    dtype, deterministic = x.dtype, torch.are_deterministic_algorithms_enabled()
    tf32 = dtype is torch.float32 and (config.allow_tf32, torch.backends.cuda.matmul.fp32_precision)
    return x.get_device(), dtype, tf32, deterministic


def launchers_for(
    settings: tuple,
    x: Tensor,
    weights: Tensor,
    gamma: Tensor,
    kernel_map: KernelMap | Identity,
    adjoint: bool,
) -> LayerLaunchers:
    sizes = (kernel_map.sources - 1).bit_length(), (kernel_map.targets - 1).bit_length()
    key = settings, weights.shape, gamma.dtype, adjoint, sizes
    launchers = tuner.memos.get(key)
    if launchers is None:
        launchers = tuner.memos[key] = LayerLaunchers(x, gamma)
    return launchers
