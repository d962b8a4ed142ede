"""Finds the launcher of each op, and compiles the kernels of many launchers at once."""

import functools
from collections.abc import Iterable
from typing import Protocol

import torch

from ocnn._kernels.conv.depthwise import Depthwise
from ocnn._kernels.conv.implicit_gemm import ImplicitGemm
from ocnn._kernels.conv.weight_grad import WeightGrad
from ocnn._operands import Config, Problem
from ocnn._runtime import Gpu, Kernel, load_all


class Launcher(Protocol):
    """It is called with a job's arguments, and then with the epilogue if the job has one."""

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """What has to be compiled before it can run."""


@functools.cache
def launcher_for(
    problem: Problem,
    config: Config,
    gpu: Gpu,
    norm_dtype: torch.dtype | None = None,
    is_general: bool = False,
) -> ImplicitGemm | WeightGrad | Depthwise:
    if problem.is_weight_grad:
        return WeightGrad(problem, config, gpu, is_general)
    if problem.op == "depthwise":
        return Depthwise(problem, config, gpu, is_general)
    return ImplicitGemm(problem, config, gpu, norm_dtype, is_general)


def load_launchers(
    launchers: Iterable[Launcher], device: torch.device
) -> dict[Launcher, BaseException]:
    """Compiles and loads the launchers' kernels in parallel.

    Returns the error of each launcher that cannot run.
    """
    launchers = list(launchers)
    errors = load_all((kernel for one in launchers for kernel in one.kernels), device)
    return {one: errors[kernel] for one in launchers for kernel in one.kernels if kernel in errors}
