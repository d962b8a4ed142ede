"""Tables of any width on the Triton kernels, as a sum over groups of taps."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._backends.triton_backend import TritonBackend
from ocnn._designs import TABLE_TAPS
from ocnn._operands import Epilogue, KernelMap, MapSpec
from ocnn._runtime import ceil_div


class GroupedBackend(NamedTuple):
    """Each group's result is rounded to the features' dtype, and the groups add up in float32."""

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
