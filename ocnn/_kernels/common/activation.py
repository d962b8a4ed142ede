"""The forward and the backward pass of each activation, on values in registers."""

import triton
import triton.language as tl

from ocnn import _operands

RELU = tl.constexpr(_operands.RELU)


@triton.jit
def activate(z: tl.tensor, activation: tl.tensor) -> tl.tensor:
    # Unlike `tl.maximum`, this propagates NaN.
    return tl.where((z < 0) & (activation == RELU), tl.zeros_like(z), z)


@triton.jit
def activate_backward(grad: tl.tensor, z: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """The gradient of the input `z`. For ReLU, the output may be given in its place."""
    return tl.where((z <= 0) & (activation == RELU), 0.0, grad)
