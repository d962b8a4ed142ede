"""Convolution in out-of-place PyTorch operators, which `torch.func` can transform.

This is the shortest statement of what the other backends compute. It holds every row's whole
neighbourhood at once, so it runs only where they cannot.
"""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from ocnn._operands import KernelMap
from ocnn._support import widened


class CompositeBackend(NamedTuple):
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
