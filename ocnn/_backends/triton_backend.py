"""Convolution on the Triton kernels, with the launchers that the tuner chooses."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._designs import TABLE_TAPS, SummingLauncher
from ocnn._operands import Epilogue, Job, KernelMap, MapSpec, Problem
from ocnn._runtime import aligned_contiguous, ceil_div, switches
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


class GroupedBackend(NamedTuple):
    """Takes tables of any width, as a sum over groups of taps.

    Each group's result is rounded to the features' dtype, and the groups add up in float32.
    """

    depthwise: bool
    tf32_is_opt_in: bool = False

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
        *epilogue: Epilogue,
    ) -> Tensor:
        convolve, groups = TritonBackend(*self).convolve, kernel_map.plan(tap_groups)
        weights = pad(weights, (0, 0, 0, 0, 0, 1)) if len(weights) == 1 else weights
        slices = weights.split([group.spec.taps for group in groups])
        if transposed and groups[0].spec.symmetric:
            slices = slices[::-1]
        total = convolve(x, slices[0], bias, groups[0], transposed).float()
        for group, group_weights in zip(groups[1:], slices[1:], strict=True):
            total += convolve(x, group_weights, None, group, transposed)
        return epilogue[0].apply(total.to(x.dtype)) if epilogue else total.to(x.dtype)

    def summing(self, *operands: object) -> None:
        """No launch sees the whole sum, so none can do a part of a norm's work."""

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: KernelMap) -> Tensor:
        weight_grad = TritonBackend(*self).weight_grad
        grads = [weight_grad(at_sources, at_targets, one) for one in kernel_map.plan(tap_groups)]
        return torch.cat(grads)[: kernel_map.spec.taps]


def needs_tap_groups(spec: MapSpec) -> bool:
    """Whether a table is too wide or too narrow for the kernels to take it as it is."""
    return spec.taps not in TABLE_TAPS


def tap_groups(table: Tensor, spec: MapSpec) -> list[KernelMap]:
    """Views of about equal parts of the table's columns. A lone tap gets an empty one beside it.

    The groups of a symmetric table lie symmetrically too, and are marked so. Read backwards, each
    is then the inverse of its opposite, so that the transposed convolution needs no further plan.
    """
    if spec.taps == 1:
        return [KernelMap(pad(table, (0, 1), value=-1), spec._replace(taps=2, symmetric=False))]
    count = ceil_div(spec.taps, TABLE_TAPS[-1])
    # A symmetric table gets an odd number of groups. No bound then falls on a half, which would
    # round differently from its mirror image.
    count |= spec.symmetric
    bounds = [round(spec.taps * i / count) for i in range(count + 1)]
    return [
        KernelMap(table[:, start:end], spec._replace(taps=end - start))
        for start, end in itertools.pairwise(bounds)
    ]


def launch_settings() -> Hashable:
    """What a program may change while it runs, and which decides on a launcher."""
    matmul_precision = torch.backends.cuda.matmul.fp32_precision
    return switches.allow_tf32, matmul_precision, torch.are_deterministic_algorithms_enabled()


class LayerBackend:
    """The backend of one dense layer, with its launchers at hand.

    An eager step is bound by the host. Asking the tuner before each of a layer's three products
    would add a twentieth to it, so a fused stage asks once for all three.

    Operands must have rows and be `aligned_contiguous`, and a bias must be float32.
    """

    def __init__(self, settings: Hashable, plain: TritonBackend) -> None:
        self._settings, self.plain = settings, plain
        # Those of the convolution by direction and epilogue, and the weight gradient's under None.
        self._launchers: dict[Hashable, Any] = {}

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
        *epilogue: Epilogue,
    ) -> Tensor:
        norm_dtype = epilogue[0].gamma.dtype if epilogue else None
        if (launcher := self._launchers.get(product := (transposed, norm_dtype))) is None:
            job = self.plain.convolve_job(x, weights, bias, kernel_map, transposed)
            launcher = self._find(product, job._replace(norm_dtype=norm_dtype), not epilogue)
        return launcher(x, weights, bias, kernel_map, transposed, *epilogue)

    def summing(
        self, x: Tensor, weights: Tensor, kernel_map: KernelMap, transposed: bool
    ) -> SummingLauncher | None:
        """The launcher of this convolution, if it can do a part of a norm's work."""
        if (launcher := self._launchers.get(product := (transposed, None))) is None:
            job = self.plain.convolve_job(x, weights, None, kernel_map, transposed)
            launcher = self._find(product, job, True)
        return launcher if hasattr(launcher, "output_with_sums") else None

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: KernelMap) -> Tensor:
        if (launcher := self._launchers.get(None)) is None:
            job = self.plain.weight_grad_job(at_sources, at_targets, kernel_map)
            launcher = self._find(None, job)
        return launcher(at_sources, at_targets, kernel_map)

    def _find(self, product: Hashable, job: Job, with_gradients: bool = False) -> Any:
        launcher = shared_tuner.launcher(job, with_gradients)
        # The settings may have changed since the forward pass.
        if launch_settings() == self._settings and shared_tuner.keeps(job, launcher):
            self._launchers[product] = launcher
        return launcher


def backend_of_layer(
    settings: Hashable,
    device: int,
    dtype: torch.dtype,
    shape: torch.Size,
    kernel_map: KernelMap,
    tf32_is_opt_in: bool,
) -> LayerBackend:
    """The backend that all layers share whose weights have `shape`, at about this many rows."""
    shared_tuner.keep_up()
    spec = kernel_map.spec
    # A design accepts or declines a whole octave of row counts.
    sizes = (spec.sources - 1).bit_length(), (spec.targets - 1).bit_length()
    key = settings, device, dtype, shape, sizes, tf32_is_opt_in
    return shared_tuner.layers.get(key) or shared_tuner.layers.setdefault(
        key, LayerBackend(settings, TritonBackend(False, tf32_is_opt_in))
    )
