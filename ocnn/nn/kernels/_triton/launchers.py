"""The launcher of each op, and getting many of them ready at once."""

import functools
from collections.abc import Iterable

import torch

from ocnn._backend import Gpu
from ocnn._launch import load_all
from ocnn.nn.kernels._problem import Config, Problem
from ocnn.nn.kernels._triton.depthwise import Depthwise
from ocnn.nn.kernels._triton.implicit_gemm import ImplicitGemm
from ocnn.nn.kernels._triton.weight_grad import WeightGrad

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
    """Fills Triton's disk cache, from a process that need not touch the GPU."""
    for kernel in launcher_for(problem, config, gpu).kernels:
        kernel.compile(gpu)


def load(launchers: Iterable[Launcher], device: torch.device) -> dict[Launcher, BaseException]:
    """Compiles in parallel all that these could ever launch. Returns why some cannot run."""
    launchers = list(launchers)
    errors = load_all((kernel for one in launchers for kernel in one.kernels), device)
    return {one: errors[kernel] for one in launchers for kernel in one.kernels if kernel in errors}
