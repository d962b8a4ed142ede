"""Which of a model's linear layers a graph runs on the convolution's kernels.

A segmentation network ends in a layer with one output for each class. Unless such a row is a
multiple of 16 bytes, cuBLAS's forward pass takes about twice as long as ours. Eagerly it is left
to cuBLAS all the same, which costs the host less.
"""

import torch
from torch import Tensor

from ocnn._ops import suits_row_kernels
from ocnn._runtime import compute_dtype

# Up to this many inputs and outputs, the memory is the limit, and not the arithmetic.
_MAX_CHANNELS = 128


def is_narrow_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether our kernels are faster here. False for bad operands, which PyTorch then reports."""
    dtype = compute_dtype(x)
    if dtype not in (torch.float16, torch.bfloat16) or not suits_row_kernels(x):
        return False
    if weight.shape[1:] != x.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return False
    parameters = [weight] if bias is None else [weight, bias]
    return (
        all(map(_is_plain, parameters))
        and all(p.device == x.device and compute_dtype(p) is dtype for p in parameters)
        and max(weight.shape) <= _MAX_CHANNELS
        and weight.shape[0] % 8 != 0
    )


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_floating_point()
