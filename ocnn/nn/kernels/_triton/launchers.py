"""The launcher of each op, and getting many of them ready at once."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from ocnn._backend import Gpu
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
    needs = {launcher: launcher.kernels for launcher in launchers}
    kernels = dict.fromkeys(kernel for needed in needs.values() for kernel in needed)
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        loading = {kernel: pool.submit(kernel.load, device) for kernel in kernels}
    return {
        launcher: error
        for launcher, needed in needs.items()
        for kernel in needed
        if (error := loading[kernel].exception())
    }
