"""Finds the launcher of each op, and compiles the kernels of many launchers at once."""

import functools
from collections.abc import Iterable

import torch

from ocnn._runtime import Gpu, load_all
from ocnn.nn.kernels._core import Config, Problem
from ocnn.nn.kernels._triton.conv.depthwise import Depthwise
from ocnn.nn.kernels._triton.conv.implicit_gemm import ImplicitGemm
from ocnn.nn.kernels._triton.conv.weight_grad import WeightGrad

Launcher = ImplicitGemm | WeightGrad | Depthwise

_LAUNCHERS: dict[str, type[Launcher]] = {
    "forward": ImplicitGemm,
    "adjoint": ImplicitGemm,
    "weight_grad": WeightGrad,
    "depthwise": Depthwise,
    "depthwise_weight_grad": WeightGrad,
}


@functools.cache
def launcher_for(problem: Problem, config: Config, gpu: Gpu) -> Launcher:
    return _LAUNCHERS[problem.op](problem, config, gpu)


def compile_ahead(problem: Problem, config: Config, gpu: Gpu) -> None:
    """Compiles a launcher's kernels into Triton's disk cache, without using the GPU."""
    for kernel in launcher_for(problem, config, gpu).kernels:
        kernel.compile(gpu)


def load_launchers(
    launchers: Iterable[Launcher], device: torch.device
) -> dict[Launcher, BaseException]:
    """Compiles and loads the launchers' kernels in parallel.

    Returns the error of each launcher that cannot run.
    """
    launchers = list(launchers)
    errors = load_all((kernel for one in launchers for kernel in one.kernels), device)
    return {one: errors[kernel] for one in launchers for kernel in one.kernels if kernel in errors}
