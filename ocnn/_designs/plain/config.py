"""The launch settings of the plain design."""

import dataclasses
from typing import Any, ClassVar

from ocnn._designs.design import Config

# `tl.dot` takes powers of two from 16, and an output block is one accumulator or two.
BLOCK_WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256)
_VENDOR_OPTIONS = ("waves_per_eu", "kpack", "matrix_instr_nonkdim")


@dataclasses.dataclass(frozen=True)
class PlainConfig(Config):
    """Its defaults are the last resort, which needs at most 8 KB of shared memory.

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

    design = "plain"
    allowed: ClassVar = {
        "block_rows": (16, 32, 64, 128),  # Each divides a tile of the plan.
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
