"""Convolution on the Triton kernels, with the launchers that the tuner chooses."""

from typing import NamedTuple

import torch
from torch import Tensor

from ocnn._operands import Job, KernelMap, Problem
from ocnn._runtime import aligned_contiguous, switches
from ocnn._tuner import shared_tuner

_HALF_PRECISIONS = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


class TritonBackend(NamedTuple):
    depthwise: bool
    tf32_is_opt_in: bool = False

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
    ) -> Tensor:
        job, spec = self.convolve_job(x, weights, bias, kernel_map, transposed), kernel_map.spec
        if spec.sources and spec.targets:
            return shared_tuner.launcher(job, with_gradients=True)(*job.args)
        y = x.new_zeros(job.rows, job.problem.c_out)
        return y if bias is None else y.add_(bias)

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: KernelMap) -> Tensor:
        job, spec = self.weight_grad_job(at_sources, at_targets, kernel_map), kernel_map.spec
        if spec.sources and spec.targets:
            return shared_tuner.launcher(job)(*job.args)
        problem = job.problem
        return at_sources.new_zeros(problem.taps, problem.c_in, problem.c_out, dtype=torch.float32)

    def convolve_job(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
    ) -> Job:
        spec = kernel_map.spec
        op = "depthwise" if self.depthwise else "adjoint" if transposed else "forward"
        c_out = weights.shape[-2 if op == "adjoint" else -1]
        problem = Problem(op, self._precision(x, kernel_map), spec.taps, x.shape[1], c_out)
        bias = None if bias is None else aligned_contiguous(bias.float())
        args = aligned_contiguous(x), aligned_contiguous(weights), bias, kernel_map, transposed
        return Job(problem, spec.sources if transposed else spec.targets, args)

    def weight_grad_job(self, a: Tensor, b: Tensor, kernel_map: KernelMap) -> Job:
        spec = kernel_map.spec
        op, c_in = ("depthwise_weight_grad", 1) if self.depthwise else ("weight_grad", a.shape[1])
        problem = Problem(op, self._precision(a, kernel_map), spec.taps, c_in, b.shape[1])
        args = aligned_contiguous(a), aligned_contiguous(b), kernel_map
        return Job(problem, spec.targets, args)

    def _precision(self, x: Tensor, kernel_map: KernelMap) -> str:
        if half := _HALF_PRECISIONS.get(x.dtype):
            return half
        if kernel_map.table is None:  # It replaces an nn.Linear, and so follows PyTorch's setting.
            return "tf32" if _pytorch_allows_tf32() else "float32"
        is_wanted = not self.tf32_is_opt_in or _pytorch_allows_tf32()
        return "tf32" if is_wanted and switches.allow_tf32 and not self.depthwise else "float32"


def _pytorch_allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
