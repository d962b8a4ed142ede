"""Which input row meets which weight slice in which output row."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch

Plan = TypeVar("Plan")


class KernelMap:
    """A neighbour table, with the forms of it that the backends ask for, each built once.

    It stands for the convolution `y[i] = sum_k x[table[i, k]] @ w[k]`, from `sources` rows to
    `targets` rows, and for its adjoint. The table is contiguous int32 of shape (targets, taps),
    and holds -1 where there is no neighbour. `one_to_one` promises that no column names a row
    twice, without which the adjoint is not a gather.

    `symmetric` promises that column `taps - 1 - k` is the inverse of column `k`, as for every
    odd kernel at stride 1. The adjoint then shares the table and its plan. `partition` promises
    that the table has 8 taps and names every source exactly once, as for 2x2x2 at stride 2.
    """

    def __init__(
        self,
        table: torch.Tensor,
        sources: int,
        symmetric: bool,
        one_to_one: bool = True,
        partition: bool = False,
    ) -> None:
        self.table = table
        self.sources = sources
        self.targets, self.taps = table.shape
        if torch.jit.is_tracing():  # Sizes are tensors then, and this object outlives the trace.
            self.sources, self.targets, self.taps = map(int, (sources, *table.shape))
        self.symmetric = symmetric
        self.one_to_one = one_to_one
        self.partition = partition
        self._plans: dict[Hashable, Any] = {}

    def plan(self, build: Callable[["KernelMap"], Plan]) -> Plan:
        """`build(self)`, kept for the next caller."""
        plan = self._plans.get(build)
        if plan is None:
            # A plan first needed in validation must still serve training.
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False):
                    return self.plan(build)
            plan = self._plans[build] = build(self)
        return plan


class Identity(NamedTuple):
    """The map of a 1x1x1 convolution, which needs no table. Only the Triton backend takes it."""

    sources: int
    targets: int
    taps: int = 1
    symmetric: bool = True
    partition: bool = False
