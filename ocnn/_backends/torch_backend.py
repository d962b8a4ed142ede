"""Convolution in plain PyTorch, for any device and floating-point type.

Each tap has a list of (source, target) pairs, so no work is spent on missing neighbours.
No list of an octree's table names a row twice, so `index_add_` is deterministic even on a GPU.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ocnn._operands import KernelMap, MapSpec
from ocnn._support import sum_dtype

# Gathered rows should still be in the CPU's cache when they are multiplied and added.
_CPU_CHUNK_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class TorchBackend:
    """`max_buffer` caps the elements gathered at once, though never below one row."""

    depthwise: bool
    max_buffer: int

    def convolve(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
    ) -> torch.Tensor:
        dtype = x.dtype
        x, weights = _widen(x), _widen(weights)
        if transposed and not self.depthwise:
            weights = weights.transpose(1, 2)
        y = x.new_zeros(
            kernel_map.spec.sources if transposed else kernel_map.spec.targets, weights.shape[2]
        )
        product = torch.mul if self.depthwise else torch.mm
        with _without_autocast(x.device):
            for tap, sources, targets in self._chunks(kernel_map, x, y):
                read, written = (targets, sources) if transposed else (sources, targets)
                y.index_add_(0, written, product(x.index_select(0, read), weights[tap]))
        if bias is not None:
            y += bias
        return y.to(dtype)

    def weight_grad(
        self, at_sources: torch.Tensor, at_targets: torch.Tensor, kernel_map: KernelMap
    ) -> torch.Tensor:
        at_sources, at_targets = _widen(at_sources), _widen(at_targets)
        c_in = 1 if self.depthwise else at_sources.shape[1]
        grad = at_sources.new_zeros(kernel_map.spec.taps, c_in, at_targets.shape[1])
        with _without_autocast(grad.device):
            for tap, sources, targets in self._chunks(kernel_map, at_sources, at_targets):
                a, b = at_sources.index_select(0, sources), at_targets.index_select(0, targets)
                grad[tap] += (a * b).sum(0) if self.depthwise else a.t() @ b
        return grad

    def _chunks(
        self, kernel_map: KernelMap, a: torch.Tensor, b: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        elements = min(self.max_buffer, _CPU_CHUNK_ELEMENTS) if a.is_cpu else self.max_buffer
        size = max(1, int(elements // (a.shape[1] + b.shape[1])))
        for tap, (sources, targets) in enumerate(kernel_map.plan(_pair_lists)):
            for start in range(0, sources.shape[0], size):
                yield tap, sources[start : start + size], targets[start : start + size]


def _pair_lists(table: torch.Tensor, spec: MapSpec) -> list[tuple[torch.Tensor, torch.Tensor]]:
    columns = table.t().contiguous()
    present = columns >= 0
    taps, targets = present.nonzero().t().contiguous()
    counts = present.sum(1).tolist()
    return list(
        zip(columns[taps, targets].long().split(counts), targets.split(counts), strict=True)
    )


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    """Sums run in float32 at least."""
    return tensor.to(sum_dtype(tensor.dtype)).contiguous()


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
