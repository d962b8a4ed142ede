"""Tables of any width on the Triton kernels, as a sum over groups of taps."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn.nn.kernels._backends.triton_backend import TritonBackend
from ocnn.nn.kernels._core import KernelMap, MapSpec

# As wide as a 3x3x3 table, so that a group runs kernels that are already compiled and tuned.
_GROUP_TAPS = 27


class GroupedBackend(NamedTuple):
    """Each group's result is rounded to the features' dtype, and the groups add up in float32."""

    depthwise: bool

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
    ) -> Tensor:
        convolve = TritonBackend(self.depthwise).convolve
        slices = pad(weights, (0, 0, 0, 0, 0, -len(weights) % _GROUP_TAPS)).split(_GROUP_TAPS)
        first, *others = kernel_map.plan(tap_groups)
        total = convolve(x, slices[0], bias, first, transposed).float()
        for group, group_weights in zip(others, slices[1:], strict=True):
            total += convolve(x, group_weights, None, group, transposed)
        return total.to(x.dtype)

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: KernelMap) -> Tensor:
        weight_grad = TritonBackend(self.depthwise).weight_grad
        grads = [weight_grad(at_sources, at_targets, one) for one in kernel_map.plan(tap_groups)]
        return torch.cat(grads)[: kernel_map.spec.taps]


def tap_groups(table: Tensor, spec: MapSpec) -> list[KernelMap]:
    """The table in parts of `_GROUP_TAPS` columns. Taps without neighbours fill up the last."""
    group_spec = MapSpec(spec.sources, spec.targets, _GROUP_TAPS, one_to_one=spec.one_to_one)
    return [
        KernelMap(pad(part, (0, _GROUP_TAPS - part.shape[1]), value=-1).contiguous(), group_spec)
        for part in table.split(_GROUP_TAPS, 1)
    ]
