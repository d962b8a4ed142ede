"""The values that ops, backends, the tuner and the launchers pass to each other.

A problem says what is to be computed, and a kernel map which input row meets which weight slice in
which output row.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import batch_norm
from torch.utils.weak import WeakTensorKeyDictionary

from ocnn._runtime import TensorCache, outside_compiled_graphs, private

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

Plan = TypeVar("Plan")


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


class MapSpec(NamedTuple):
    """The shape of a kernel map, and what may be assumed of its table. Every route carries it.

    Attributes:
        sources: The rows that the convolution reads.
        targets: The rows that it writes, one for each row of the table.
        taps: The columns of the table.
        symmetric: Column `taps - 1 - k` is the inverse of column `k`, as for every odd kernel at
            stride 1. The transposed convolution then shares the table and its plan.
        one_to_one: No column names a row twice. Only then is the transposed convolution a gather.
        partition: The table has 8 taps and names no source twice, as for 2x2x2 at stride 2.
    """

    sources: int
    targets: int
    taps: int
    symmetric: bool = False
    one_to_one: bool = True
    partition: bool = False


class KernelMap:
    """A neighbour table, with the plans that the backends make of it, each built once.

    It stands for the convolution `y[i] = sum_k x[table[i, k]] @ w[k]`, and for the transposed
    convolution, which goes from the targets to the sources.

    Attributes:
        table: Int32 (targets, taps), with -1 where there is no neighbour. It is contiguous, or a
            group of such a table's columns. None for a 1x1x1 convolution, whose weights then have
            no axis of taps.
        spec: Its shape and properties.
    """

    __slots__ = ("_plans", "spec", "table")

    def __init__(self, table: Tensor | None, spec: MapSpec) -> None:
        self.table, self.spec = table, spec
        self._plans = None if table is None else TensorCache(table.device)

    @classmethod
    def identity(cls, rows: int) -> "KernelMap":
        """The map of a 1x1x1 convolution, in which each row meets only itself."""
        return cls(None, MapSpec(rows, rows, 1, True))

    def plan(self, build: Callable[[Tensor, MapSpec], Plan]) -> Plan:
        """`build(table, spec)`, kept for the next caller. The identity has no plans."""
        assert self._plans is not None
        return self._plans.get(build, build, self.table, self.spec)

    def derived(self, key: Hashable, build: Callable[..., Plan], *args: Any) -> Plan:
        """`build(*args)`, kept under `key`, for a plan that is made of other plans."""
        assert self._plans is not None
        return self._plans.get(key, build, *args)

    def record_stream(self, stream: Any) -> None:
        """As `Tensor.record_stream`, for the table. The plans see to this themselves."""
        if self.table is not None:
            self.table.record_stream(stream)


# Maps for bare neighbour tables, which come from a caller or from a recorded graph

# Checking a table and building its plans cost more than a convolution does, so each table keeps
# its map for as long as it lives.
_maps = WeakTensorKeyDictionary()


def map_of_table(table: Tensor, sources: int, spec: MapSpec | None = None) -> KernelMap:
    """The map of a table. Without a `spec`, the table is checked and its spec is worked out."""
    # An inference tensor has no version counter, so we cannot tell whether it was edited.
    stamp = None if table.is_inference() else (private.version_of(table), sources, spec)
    kept_stamp, kernel_map = _maps.get(table, (None, None))
    if stamp is None or stamp != kept_stamp:
        with torch.inference_mode(False):
            # Detached, because a value that refers to its own weak key is never freed.
            alias = table.detach()
            kernel_map = KernelMap(alias.contiguous(), spec) if spec else _inspect(alias, sources)
        _maps[table] = stamp, kernel_map
    return kernel_map


@outside_compiled_graphs
def checked_map(input: Tensor, weight: Tensor, bias: Tensor | None, neighbor: Tensor) -> KernelMap:
    """The map of `neighbor`. Refuses any operand that would make a kernel read out of bounds."""
    given = {"input": input, "weight": weight, "neighbor": neighbor}
    for name, tensor in (given if bias is None else given | {"bias": bias}).items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
        if tensor.device != input.device:
            raise ValueError(
                f"{name} is on {tensor.device}; move it to the input's {input.device}."
            )
        is_index = tensor.dtype in (torch.int32, torch.int64)
        if not (is_index if name == "neighbor" else tensor.is_floating_point()):
            wanted = "int32 or int64" if name == "neighbor" else "a floating-point type"
            raise TypeError(f"{name} is {tensor.dtype}; cast it to {wanted}.")
    if (
        (input.dim(), weight.dim(), neighbor.dim()) != (2, 3, 2)
        or weight.shape[1:] != (neighbor.shape[1], input.shape[1])
        or not weight.numel()
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        raise ValueError(
            "The shapes must be input (rows, in), weight (out, taps, in), bias (out,) and neighbor "
            f"(output rows, taps), but are {tuple(input.shape)}, {tuple(weight.shape)}, "
            f"{None if bias is None else tuple(bias.shape)} and {tuple(neighbor.shape)}."
        )

    if torch.compiler.is_exporting():  # The table has no values yet, so nothing is assumed of it.
        spec = MapSpec(input.shape[0], neighbor.shape[0], neighbor.shape[1], one_to_one=False)
        return KernelMap(neighbor.clamp(min=-1).int().contiguous(), spec)
    return map_of_table(neighbor, int(input.shape[0]))


def _inspect(neighbor: Tensor, rows: int) -> KernelMap:
    if neighbor.numel() and (last := int(neighbor.max())) >= rows:
        raise ValueError(
            f"neighbor names row {last}, but input has {rows} rows. Use the table of the same "
            "depth and nempty mode as the input."
        )
    table = neighbor.clamp(min=-1).to(torch.int32).contiguous()
    targets, taps = (table >= 0).nonzero().unbind(1)
    sources = table[targets, taps].long()
    one_to_one = len((sources * table.shape[1] + taps).unique()) == len(sources)
    symmetric = len(table) == rows and bool((table[sources, -1 - taps] == targets).all())
    height, width = map(int, table.shape)  # Under torch.jit.trace, sizes are tensors.
    return KernelMap(table, MapSpec(rows, height, width, symmetric, one_to_one))
