"""Convolution in plain PyTorch, for any device and floating-point type."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._operands import KernelMap, MapSpec
from ocnn._support import widened

# Gathered rows should still be in the CPU's cache when they are multiplied and added.
_CPU_CHUNK_ELEMENTS = 1 << 19


class CompositeBackend(NamedTuple):
    """In out-of-place operators, which `torch.func` can transform.

    This is the shortest statement of what the other backends compute. It holds every row's whole
    neighbourhood at once, so it runs only where they cannot.
    """

    depthwise: bool

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
    ) -> Tensor:
        weights = weights.to(x.dtype)
        if kernel_map.table is None:
            out = x @ (weights.t() if transposed else weights)
        elif transposed:
            if self.depthwise:
                columns = x[:, None] * weights[:, 0]
            else:
                columns = (x @ _merged(weights).t()).reshape(-1, *weights.shape[:2])
            # Row 0 collects what belongs to missing neighbours.
            zeros = columns.new_zeros(kernel_map.spec.sources + 1, columns.shape[2])
            out = zeros.index_add(0, kernel_map.table.flatten() + 1, _merged(columns))[1:]
        elif self.depthwise:
            out = (_neighborhoods(x, kernel_map.table) * weights[:, 0]).sum(1)
        else:
            flat_weights = _merged(weights)
            out = _neighborhoods(x, kernel_map.table).reshape(-1, len(flat_weights)) @ flat_weights
        return (out if bias is None else out + bias).to(x.dtype)

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: KernelMap) -> Tensor:
        at_sources, at_targets = widened(at_sources), widened(at_targets)
        if kernel_map.table is None:
            return at_sources.t() @ at_targets
        columns = _neighborhoods(at_sources, kernel_map.table)
        if self.depthwise:
            return (columns * at_targets[:, None]).sum(0)[:, None]
        return columns.permute(1, 2, 0) @ at_targets


def _neighborhoods(x: Tensor, table: Tensor) -> Tensor:
    """(targets, taps, channels), with zeros for the missing neighbours."""
    rows = pad(x, (0, 0, 1, 0)).index_select(0, table.flatten() + 1)
    return rows.reshape(*table.shape, x.shape[1])


def _merged(tensor: Tensor) -> Tensor:
    """`flatten(0, 1)`, for which the vmap behind `is_grads_batched` has no rule."""
    return tensor.reshape(-1, tensor.shape[2])


@dataclass(frozen=True)
class TorchBackend:
    """Each tap has a list of (source, target) pairs, so no work is spent on missing neighbours.

    No list of an octree's table names a row twice, so `index_add_` is deterministic even on a GPU.
    `max_buffer` caps the elements gathered at once, though never below one row.
    """

    depthwise: bool
    max_buffer: int

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
    ) -> Tensor:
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

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: KernelMap) -> Tensor:
        at_sources, at_targets = _widen(at_sources), _widen(at_targets)
        c_in = 1 if self.depthwise else at_sources.shape[1]
        grad = at_sources.new_zeros(kernel_map.spec.taps, c_in, at_targets.shape[1])
        with _without_autocast(grad.device):
            for tap, sources, targets in self._chunks(kernel_map, at_sources, at_targets):
                a, b = at_sources.index_select(0, sources), at_targets.index_select(0, targets)
                grad[tap] += (a * b).sum(0) if self.depthwise else a.t() @ b
        return grad

    def _chunks(
        self, kernel_map: KernelMap, a: Tensor, b: Tensor
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        elements = min(self.max_buffer, _CPU_CHUNK_ELEMENTS) if a.is_cpu else self.max_buffer
        size = max(1, int(elements // (a.shape[1] + b.shape[1])))
        for tap, (sources, targets) in enumerate(kernel_map.plan(_pair_lists)):
            for start in range(0, sources.shape[0], size):
                yield tap, sources[start : start + size], targets[start : start + size]


def _pair_lists(table: Tensor, spec: MapSpec) -> list[tuple[Tensor, Tensor]]:
    columns = table.t().contiguous()
    present = columns >= 0
    taps, targets = present.nonzero().t().contiguous()
    counts = present.sum(1).tolist()
    return list(
        zip(columns[taps, targets].long().split(counts), targets.split(counts), strict=True)
    )


def _widen(tensor: Tensor) -> Tensor:
    """Sums run in float32 at least."""
    return widened(tensor).contiguous()


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
