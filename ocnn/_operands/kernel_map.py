"""Which input row meets which weight slice in which output row."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ocnn._runtime import TensorCache

Plan = TypeVar("Plan")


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
