"""What is to be computed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

PRECISION_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "tf32": torch.float32,
    "float32": torch.float32,
}
OPS = ("forward", "adjoint", "weight_grad", "depthwise", "depthwise_weight_grad")

# Row counts are grouped by their power of four, and each group is tuned once.
BUCKETS = range(4, 12)
_BUCKET_BY_BITS = [min(max((bits + 1) // 2, BUCKETS[0]), BUCKETS[-1]) for bits in range(64)]


class Problem(NamedTuple):
    """Everything but the row count that decides which config is fastest.

    `c_in` and `c_out` are the channels that this op reads and writes. The op "adjoint" is the
    transposed convolution, so it has a layer's channels swapped. For a weight gradient they are
    the last two sizes of the result.
    """

    op: str
    precision: str
    taps: int
    c_in: int
    c_out: int

    @property
    def dtype(self) -> torch.dtype:
        return PRECISION_DTYPES[self.precision]

    @property
    def has_table(self) -> bool:
        """False for a 1x1x1 convolution. A table with one column never reaches the kernels."""
        return self.taps > 1

    @property
    def is_weight_grad(self) -> bool:
        return self.op.endswith("weight_grad")

    @property
    def precision_class(self) -> str:
        """The precision, with "half" for float16 and bfloat16, which are equally fast."""
        return "half" if self.dtype.itemsize == 2 else self.precision

    def gradients(self) -> list["Problem"]:
        """The problems of this one's backward pass, if it is a convolution."""
        if self.op not in ("forward", "adjoint"):
            return []
        swapped = self._replace(c_in=self.c_out, c_out=self.c_in)
        if self.op == "forward":
            return [swapped._replace(op="adjoint"), self._replace(op="weight_grad")]
        return [swapped._replace(op="forward"), swapped._replace(op="weight_grad")]

    def __str__(self) -> str:
        return f"{self.op} {self.precision} {self.taps}x{self.c_in}x{self.c_out}"


class Job(NamedTuple):
    """A problem with the arguments of its launcher, the first of which is a tensor.

    If the launcher is to apply an epilogue, `norm_dtype` is the dtype of that epilogue's vectors.
    """

    problem: Problem
    rows: int
    args: tuple[Any, ...]
    norm_dtype: torch.dtype | None = None

    @property
    def device(self) -> torch.device:
        return self.args[0].device

    @property
    def bucket(self) -> int:
        """The exponent of the power of four at or above the row count, held within BUCKETS."""
        return _BUCKET_BY_BITS[(self.rows - 1).bit_length()]


# What a kernel may apply to a convolution's output before it stores it

# The activations that the kernels know. `_kernels/epilogue.py` computes them.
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
