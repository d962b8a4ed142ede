"""Deferred work: steps that refer to each other's results, and how they are computed."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ocnn._runtime import Op, true_row_count


class Extent(NamedTuple):
    """A number of rows: `factor` times one of a segment's counts, or times the capacity for it."""

    slot: int
    factor: int = 1

    def rows(self, counts: Sequence[int]) -> int:
        return self.factor * counts[self.slot]


@dataclass(eq=False, slots=True)
class Value:
    """A step's result, as far as it is the same in every call.

    Attributes:
        extent: What its rows count, or None if its whole shape is fixed.
        tail: Its shape, without the rows if it has an extent.
        base: The value whose memory it is a view of, if any.
    """

    extent: Extent | None
    tail: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    base: "Value | None"

    def shape(self, counts: Sequence[int]) -> tuple[int, ...]:
        extent = self.extent
        return self.tail if extent is None else (extent.factor * counts[extent.slot], *self.tail)


@dataclass(frozen=True, slots=True)
class Input:
    """A tensor, a kernel map or an octree that no step made, numbered in order of first use."""

    index: int


Reference = Value | Input


class Counter(NamedTuple):
    """Marks an operand that a step adds one to, as a batch norm counts its batches."""

    tensor: Any


@dataclass(eq=False)
class Step:
    """One call, with a reference in the place of each tensor.

    Attributes:
        is_singular: Whether a finite row may give it an infinite result or derivative.
        members: For a fused step, those that it stands for. They run if it returns None.
    """

    op: Op
    args: tuple
    kwargs: dict[str, Any]
    results: tuple[Value, ...]
    is_singular: bool = False
    members: Sequence["Step"] = ()
    reads: list[Reference] = field(init=False)

    def __post_init__(self) -> None:
        found = [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Reference)]
        self.reads = list(dict.fromkeys(found))

    def run(self, values: dict[Reference, Any]) -> None:
        def operand(leaf: Any) -> Any:
            if not isinstance(leaf, Reference):
                return leaf
            return _like_first_row(values[leaf]) if self.is_singular else values[leaf]

        args, kwargs = mapped(operand, (self.args, self.kwargs))
        result = self.op.function(*args, **kwargs)
        if result is None and self.members:
            run_all(self.members, values, {*values, *self.results})
        elif self.results:
            values.update(zip(self.results, leaves(result), strict=True))


def run_each(
    steps: Sequence[Step], values: dict[Reference, Any], keep: Collection[Reference]
) -> Iterator[Step]:
    """Yields each step once it has run. A value goes after its last use, unless it is in `keep`."""
    last_use = {one: step for step in steps for one in (*step.reads, *step.results)}
    for step in steps:
        step.run(values)
        for one in (*step.reads, *step.results):
            if last_use[one] is step and isinstance(one, Value) and one not in keep:
                del values[one]
        yield step


def run_all(
    steps: Sequence[Step], values: dict[Reference, Any], keep: Collection[Reference]
) -> None:
    for _ in run_each(steps, values, keep):
        pass


def _like_first_row(x: Any) -> Any:
    """Padding that repeats a true row is as finite as that is, and passes on no gradient."""
    if not isinstance(x, Tensor) or not x.dim() or (count := true_row_count(len(x))) is None:
        return x
    is_true = torch.arange(len(x), device=x.device) < count
    return x.where(is_true.view(-1, *[1] * (x.dim() - 1)), x[:1].detach())


def has_singular_constant(operands: Any) -> bool:
    """An eps of zero or a fill of infinity makes any function singular."""
    numbers = (leaf for leaf in leaves(operands) if isinstance(leaf, float))
    return any(number == 0 or not math.isfinite(number) for number in numbers)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """The same containers, with `function` applied to each of their `leaves`."""
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    if not isinstance(value, tuple | list):
        return function(value)
    items = [mapped(function, item) for item in value]
    return getattr(value, "_make", type(value))(items)
