"""What a kernel may apply to a convolution's output before it stores it."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import batch_norm

# The activations that the kernels know. `_kernels/common/activation.py` computes them.
NO_ACTIVATION, RELU = range(2)


class NormTape(NamedTuple):
    """What a batch norm keeps for its backward pass."""

    y: Tensor  # Its input.
    true_rows: Tensor | None  # Their number, if padding follows them.
    stats: Tensor
    out: Tensor | None  # Its output, if the activation's input cannot be recomputed from `y`.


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

    @property
    def may_overwrite_residual(self) -> bool:
        return False

    def apply(self, y: Tensor) -> Tensor:
        """The same in PyTorch, for a convolution that no one kernel completes."""
        vectors = self.mean, self.variance, self.gamma, self.beta
        mean, variance, gamma, beta = (vector.float() for vector in vectors)
        z = batch_norm(y, mean, variance, gamma, beta, eps=self.eps)
        if self.has_residual:
            z += self.residual
        return z.relu_() if self.activation == RELU else z


class InPlaceEpilogue(Epilogue):
    """Its residual is of no further use, and is not the convolution's input."""

    @property
    def may_overwrite_residual(self) -> bool:
        return True
