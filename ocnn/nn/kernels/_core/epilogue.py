"""What a kernel may apply to a convolution's output before it stores it."""

from typing import NamedTuple

from torch import Tensor

# The activations that the kernels know. `_triton/common/activation.py` computes them.
NO_ACTIVATION, RELU = range(2)


class Epilogue(NamedTuple):
    """A batch norm, a residual and an activation. A kernel takes all of it as one argument."""

    # Contiguous vectors of one dtype.
    gamma: Tensor
    beta: Tensor
    mean: Tensor
    variance: Tensor
    residual: Tensor  # Shaped like the output. Without `has_residual` it is not read.
    eps: float
    has_residual: bool
    activation: int
