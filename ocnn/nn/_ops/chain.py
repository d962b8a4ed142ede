"""What the fused op computes: stages of a convolution, a batch norm and perhaps a ReLU."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ocnn.nn.kernels._kernel_map import Identity, KernelMap


class Stage(NamedTuple):
    """Its input and output have two rows or more."""

    weights: Tensor
    kernel_map: KernelMap | Identity
    adjoint: bool
    # Gamma, beta, the running mean and the running variance: contiguous, and of one type.
    norm: tuple[Tensor, Tensor, Tensor, Tensor]
    batches: Tensor
    momentum: float
    eps: float
    training: bool
    relu: bool


class Chain(NamedTuple):
    """Stages in a row. A shortcut's output joins the last one before its ReLU.

    A shortcut without stages is the input itself.
    """

    main: list[Stage]
    shortcut: list[Stage] | None

    def stages(self) -> list[Stage]:
        """In the order in which they run."""
        return self.shortcut + self.main if self.shortcut else self.main

    def run(self, x: Tensor, apply: Callable[[Stage, Tensor, Tensor | None], Tensor]) -> Tensor:
        """`apply(stage, input, residual)` computes one stage."""
        residual = None
        if self.shortcut is not None:
            residual = x
            for stage in self.shortcut:
                residual = apply(stage, residual, None)
        for stage in self.main[:-1]:
            x = apply(stage, x, None)
        return apply(self.main[-1], x, residual)
