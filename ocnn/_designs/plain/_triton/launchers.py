"""Finds the launcher of each op: a layer's own, or a general one while that is being compiled.

A general launcher runs any layer on a few kernels, which are the convolution's with the sizes as
arguments. Whatever else would need another compilation is left to PyTorch: odd widths, the weights'
order, the epilogue, and 1x1x1 layers.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._designs.design import Launcher
from ocnn._designs.plain._triton.depthwise import Depthwise
from ocnn._designs.plain._triton.implicit_gemm import ImplicitGemm
from ocnn._designs.plain._triton.indexing import GENERAL_MULTIPLE
from ocnn._designs.plain._triton.weight_grad import WeightGrad
from ocnn._designs.plain.config import PlainConfig
from ocnn._kernels import (
    NormLauncher,
    any_table_kernels,
    concatenate_kernel,
    gather_kernel,
    partition_kernels,
)
from ocnn._operands import Epilogue, KernelMap, Problem
from ocnn._runtime import Gpu, Kernel, aligned_contiguous, allocate

DefaultConfig = Callable[[Problem, Gpu], Any]

# All layers run with the default config of one that has these taps and channels.
_TYPICAL_TAPS, _TYPICAL_CHANNELS = 27, 64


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


def general_launcher(problem: Problem, gpu: Gpu, default_config: DefaultConfig) -> Launcher:
    """Its `kernels` are all that a training step is likely to need, to be compiled together."""
    multiply: Callable[..., Tensor]
    if not problem.has_table:
        multiply = _pointwise_weight_grad if problem.is_weight_grad else _pointwise
        kernels: tuple[Kernel, ...] = ()
    else:
        is_depthwise = problem.op.startswith("depthwise")
        ops = ("depthwise", "depthwise_weight_grad") if is_depthwise else ("adjoint", "weight_grad")
        launchers = [_with_any_sizes(problem._replace(op=op), gpu, default_config) for op in ops]
        multiply = launchers[problem.is_weight_grad]
        kernels = *launchers[0].kernels, *launchers[1].kernels, *_companions(problem.dtype, gpu)
    kind = _GeneralWeightGrad if problem.is_weight_grad else _GeneralConvolution
    return kind(problem, multiply, kernels)


def _with_any_sizes(problem: Problem, gpu: Gpu, default_config: DefaultConfig) -> Any:
    typical = problem._replace(taps=_TYPICAL_TAPS, c_in=_TYPICAL_CHANNELS, c_out=_TYPICAL_CHANNELS)
    c_in = 1 if problem.op == "depthwise_weight_grad" else _rounded_up(problem.c_in)
    padded = problem._replace(c_in=c_in, c_out=_rounded_up(problem.c_out))
    return launcher_for(padded, default_config(typical, gpu), gpu, is_general=True)


def _companions(dtype: torch.dtype, gpu: Gpu) -> tuple[Kernel, ...]:
    """The kernels that most networks run between their convolutions."""
    norm = NormLauncher(dtype, torch.float32, _TYPICAL_CHANNELS, gpu.multiprocessors)
    gathers = (gather_kernel(dtype, torch.int64, 8, transposed) for transposed in (False, True))
    copies = (concatenate_kernel(torch.float32, target) for target in {dtype, torch.float32})
    return *norm.kernels, *partition_kernels(), *any_table_kernels(), *gathers, *copies


class _General:
    def __init__(
        self, problem: Problem, multiply: Callable[..., Tensor], kernels: tuple[Kernel, ...]
    ) -> None:
        self._problem, self._multiply, self.kernels = problem, multiply, kernels


class _GeneralConvolution(_General):
    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
        *epilogue: Epilogue,
    ) -> Tensor:
        problem = self._problem
        if problem.op == "forward":  # The one kernel reads its weights as (taps, out, in).
            weights = weights.mT
        if problem.has_table:
            weights = _padded(weights, axes=1 if problem.op == "depthwise" else 2)
            x, bias = _padded(x), None if bias is None else _padded(bias)
        y = self._multiply(x, weights, bias, kernel_map, transposed)
        if y.shape[1] != problem.c_out:
            y = y[:, : problem.c_out].clone(memory_format=torch.contiguous_format)
        return epilogue[0].apply(y) if epilogue else y


class _GeneralWeightGrad(_General):
    def __call__(self, a: Tensor, b: Tensor, kernel_map: KernelMap) -> Tensor:
        problem = self._problem
        if problem.has_table:
            a, b = _padded(a), _padded(b)
        grad = self._multiply(a, b, kernel_map)
        return grad[..., : problem.c_in, : problem.c_out].contiguous()


def _pointwise(x: Tensor, weights: Tensor, bias: Tensor | None, *_: object) -> Tensor:
    # Passing `out` keeps autocast from changing the dtype.
    y = torch.mm(x, weights.mT, out=allocate(x, (x.shape[0], weights.shape[0]), x.dtype))
    return y if bias is None else y.add_(bias)


def _pointwise_weight_grad(a: Tensor, b: Tensor, _: KernelMap) -> Tensor:
    grad = allocate(a, (a.shape[1], b.shape[1]), torch.float32)
    return torch.mm(a.float().mT, b.float(), out=grad)


def _rounded_up(channels: int) -> int:
    return channels + -channels % GENERAL_MULTIPLE


def _padded(tensor: Tensor, axes: int = 1) -> Tensor:
    """The tensor as a general kernel reads it, with zeros added to its last `axes`."""
    sizes = tensor.shape[: -axes - 1 : -1]
    missing = [amount for size in sizes for amount in (0, _rounded_up(size) - size)]
    return aligned_contiguous(pad(tensor, missing) if any(missing) else tensor)
