"""The convolution in PyTorch's own operators, which `torch.func` can transform.

It holds every row's whole neighbourhood at once, so nothing else uses it.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn.nn.kernels._kernel_map import KernelMap


def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    kernel_map: KernelMap,
    adjoint: bool,
    depthwise: bool,
) -> Tensor:
    weights = weights.to(x.dtype)
    index = kernel_map.table.flatten() + 1  # Row 0 stands for the missing neighbours.
    if adjoint:
        columns = (
            x[:, None] * weights[:, 0] if depthwise else torch.einsum("rb,kab->rka", x, weights)
        )
        zeros = columns.new_zeros(kernel_map.sources + 1, columns.shape[2])
        out = zeros.index_add(0, index, columns.flatten(0, 1))[1:]
    else:
        columns = pad(x, (0, 0, 1, 0)).index_select(0, index).unflatten(0, kernel_map.table.shape)
        if depthwise:
            out = (columns * weights[:, 0]).sum(1)
        else:
            out = columns.flatten(1) @ weights.flatten(0, 1)
    return (out if bias is None else out + bias).to(x.dtype)
