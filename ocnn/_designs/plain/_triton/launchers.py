"""Finds the launcher of each op."""

import functools

import torch

from ocnn._designs.plain._triton.depthwise import Depthwise
from ocnn._designs.plain._triton.implicit_gemm import ImplicitGemm
from ocnn._designs.plain._triton.weight_grad import WeightGrad
from ocnn._designs.plain.config import PlainConfig
from ocnn._operands import Problem
from ocnn._runtime import Gpu


@functools.cache
def launcher_for(
    problem: Problem,
    config: PlainConfig,
    gpu: Gpu,
    norm_dtype: torch.dtype | None = None,
    is_general: bool = False,
) -> ImplicitGemm | WeightGrad | Depthwise:
    if problem.is_weight_grad:
        return WeightGrad(problem, config, gpu, is_general)
    if problem.op == "depthwise":
        return Depthwise(problem, config, gpu, is_general)
    return ImplicitGemm(problem, config, gpu, norm_dtype, is_general)
