"""What is to be computed, and with which launch settings."""

import dataclasses
from typing import Any, NamedTuple

import torch

PRECISION_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "tf32": torch.float32,
    "float32": torch.float32,
}
OPS = ("forward", "adjoint", "weight_grad", "depthwise", "depthwise_weight_grad")

# Rows in a tile of a plan; also the multiple that pair lists are padded to.
TILE = 128
# A row's taps must fit in the bits of an int32 sort key.
MAX_TAPS = 31
# `tl.dot` takes powers of two from 16, and an output block is one accumulator or two.
BLOCK_WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256)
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


@dataclasses.dataclass(frozen=True)
class Config:
    """Launch settings. None depends on the row count, so new data never compiles anything.

    Attributes:
        block_rows: Output rows of a program; for a weight gradient, pairs of a loop step.
        block_in: Input channels of a block.
        block_out: Output channels of a block.
        warps: Warps of a program.
        stages: Depth of the software pipeline. In a convolution the indices take half of it.
        split_k: The sum is split until there are this many programs for each multiprocessor.
            0 never splits.
        variant: "plain", or "scaled_half" for a TF32 weight gradient that runs in float16.
        waves_per_eu, kpack, matrix_instr_nonkdim: Options of AMD's compiler; 0 leaves its own.
    """

    block_rows: int = 64
    block_in: int = 16
    block_out: int = 32
    warps: int = 4
    stages: int = 1
    split_k: int = 1
    variant: str = "plain"
    waves_per_eu: int = 0
    kpack: int = 0
    matrix_instr_nonkdim: int = 0

    def __post_init__(self) -> None:
        for name, allowed in ALLOWED_VALUES.items():
            value = getattr(self, name)
            if type(value) is not type(allowed[0]) or value not in allowed:
                choices = (
                    f"from {allowed[0]} to {allowed[-1]}"
                    if isinstance(allowed, range)
                    else f"one of {', '.join(map(str, allowed))}"
                )
                raise ValueError(f"{name} is {value!r}, but must be {choices}")

    @property
    def head_and_tail(self) -> tuple[int, int]:
        """`block_out` as two powers of two, such as (64, 32) for 96. That beats padding to 128."""
        head = 1 << self.block_out.bit_length() - 1
        return head, self.block_out - head

    @property
    def vendor_options(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _VENDOR_OPTIONS if getattr(self, name)}

    @property
    def compiler_options(self) -> tuple[tuple[str, int], ...]:
        return ("num_warps", self.warps), ("num_stages", self.stages), *self.vendor_options.items()

    def to_mapping(self) -> dict[str, Any]:
        common = {name: value for name, value in vars(self).items() if name not in _VENDOR_OPTIONS}
        return common | self.vendor_options

    def __str__(self) -> str:
        words = [f"{self.block_rows}x{self.block_in}x{self.block_out}"]
        words += [f"warps={self.warps}", f"stages={self.stages}", f"split_k={self.split_k}"]
        words += [f"{name}={value}" for name, value in self.vendor_options.items()]
        return " ".join(words + [self.variant] * (self.variant != "plain"))


_VENDOR_OPTIONS = ("waves_per_eu", "kpack", "matrix_instr_nonkdim")
ALLOWED_VALUES: dict[str, tuple | range] = {
    "block_rows": (16, 32, 64, TILE),
    "block_in": (16, 32, 64, 128, 256),
    "block_out": BLOCK_WIDTHS,
    "warps": (1, 2, 4, 8, 16),
    "stages": range(1, 13),
    "split_k": range(65),
    "variant": ("plain", "scaled_half"),
    "waves_per_eu": range(9),
    "kpack": range(3),
    "matrix_instr_nonkdim": (0, 16, 32),
}
