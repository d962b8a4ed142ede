"""Convolution on the Triton kernels, with the configs that the tuner chooses."""

from dataclasses import dataclass

import torch

from ocnn._launch import packed
from ocnn.nn.kernels import config
from ocnn.nn.kernels._kernel_map import Identity, KernelMap
from ocnn.nn.kernels._problem import Job, Problem
from ocnn.nn.kernels._tuner import tuner


@dataclass(frozen=True)
class TritonBackend:
    """With an `Identity` for the map, weights and their gradient have no axis of taps."""

    depthwise: bool

    def convolve(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor | None,
        kernel_map: KernelMap | Identity,
        adjoint: bool,
    ) -> torch.Tensor:
        if kernel_map.sources and kernel_map.targets:
            job = self.convolve_job(x, weights, bias, kernel_map, adjoint)
            return tuner.launcher(job, with_gradients=True)(*job.args)
        rows = kernel_map.sources if adjoint else kernel_map.targets
        y = x.new_zeros(rows, self._channels_written(weights, adjoint))
        return y if bias is None else y.add_(bias)

    def weight_grad(
        self, at_sources: torch.Tensor, at_targets: torch.Tensor, kernel_map: KernelMap | Identity
    ) -> torch.Tensor:
        job = self.weight_grad_job(at_sources, at_targets, kernel_map)
        if kernel_map.sources and kernel_map.targets:
            return tuner.launcher(job)(*job.args)
        problem = job.problem
        return at_sources.new_zeros(problem.taps, problem.c_in, problem.c_out, dtype=torch.float32)

    def convolve_job(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor | None,
        kernel_map: KernelMap | Identity,
        adjoint: bool,
    ) -> Job:
        op = "depthwise" if self.depthwise else "adjoint" if adjoint else "forward"
        c_out = self._channels_written(weights, adjoint)
        problem = Problem(
            op, self._precision(x, kernel_map.taps), kernel_map.taps, x.shape[1], c_out
        )
        bias = None if bias is None else packed(bias.float())
        rows = kernel_map.sources if adjoint else kernel_map.targets
        return Job(problem, rows, (packed(x), packed(weights), bias, kernel_map, adjoint))

    def weight_grad_job(
        self, a: torch.Tensor, b: torch.Tensor, kernel_map: KernelMap | Identity
    ) -> Job:
        op, c_in = ("depthwise_weight_grad", 1) if self.depthwise else ("weight_grad", a.shape[1])
        problem = Problem(
            op, self._precision(a, kernel_map.taps), kernel_map.taps, c_in, b.shape[1]
        )
        return Job(problem, kernel_map.targets, (packed(a), packed(b), kernel_map))

    def _channels_written(self, weights: torch.Tensor, adjoint: bool) -> int:
        return weights.shape[-2 if adjoint and not self.depthwise else -1]

    def _precision(self, x: torch.Tensor, taps: int) -> str:
        if x.dtype != torch.float32:
            return "float16" if x.dtype == torch.float16 else "bfloat16"
        if taps == 1:  # It stands in for torch.nn.Linear, and so follows PyTorch's setting.
            return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "float32"
        return "tf32" if config.allow_tf32 and not self.depthwise else "float32"
