"""How a layer lets `ocnn.graphed` put its work off, and replay it as part of a CUDA graph.

A matrix there ends in padding rows, so that one graph can serve batches of several sizes. It has as
many rows as a *capacity*, and the number of its true rows is on the device. No two capacities are
equal, so the number of rows tells which count applies.

Padding holds finite values, and its gradient is zero. An op that works row by row, and is finite
everywhere, keeps this true without knowing of it. One that combines rows, as a batch norm does,
must ask `true_row_count`.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

# The trace of the graphed model that this thread is in, unless one of its steps is being computed.
active_trace: contextvars.ContextVar[Any] = contextvars.ContextVar("trace", default=None)


class NotDeferrable(Exception):
    """A call has to run at once. The message continues "It runs eagerly, because"."""


class Level(NamedTuple):
    """The nodes of one depth of an octree, or its non-empty nodes."""

    octree: Any
    depth: int
    nempty: bool


# What the rows of a tensor are: a `Level`, a voxel set, a number of rows of neither, those of
# another tensor, or None for a tensor whose shape is the same in every call.
Rows = Any
# Each operand that has rows, with those; and the rows of each result.
RowsOfCall = tuple[Sequence[tuple[Tensor, Rows]], Sequence[Rows]]


@dataclass(eq=False)
class Op:
    """A function that a graph may hold.

    Attributes:
        rows: Takes the function's arguments, and gives a `RowsOfCall`.
        role: Its part in a fused stage, if it has one.
        is_in_place: The model's call edits its first operand. `function` gives a new tensor.
    """

    name: str
    function: Callable[..., Any]
    rows: Callable[..., RowsOfCall] | None = None
    role: str = ""
    is_in_place: bool = False


def current_trace() -> Any:
    """`active_trace`, for code that `torch.compile` may follow, which cannot read that."""
    return None if torch.compiler.is_compiling() else active_trace.get()


def deferrable(
    rows: Callable[..., RowsOfCall], role: str = ""
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Declares that a function may run later, in a graph and on padded rows.

    Its results must follow from its arguments alone, with no draw and no wait for the GPU, and it
    must keep the rules of padding above. It may call no module, since that could be anyone's.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        op = Op(function.__name__.strip("_"), function, rows, role)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            if (trace := current_trace()) is None:
                return function(*args, **kwargs)
            return trace.call(op, args, kwargs)

        return wrapper

    return decorate


def unwatched(function: Callable[P, T]) -> Callable[P, T]:
    """Spares a function the cost of having each of its calls of PyTorch intercepted.

    It must write to no tensor that it has not made, and run no code of the user's.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if (trace := current_trace()) is None:
            return function(*args, **kwargs)
        return trace.unwatched(function, args, kwargs)

    return wrapper


# Padding

_Lookup = Callable[[int], Tensor | None]

_lookup: contextvars.ContextVar[_Lookup | None] = contextvars.ContextVar("padding", default=None)


def true_row_count(rows: int) -> Tensor | None:
    """For a padded matrix of so many rows, the int32 scalar that counts its true ones."""
    lookup = _lookup.get()
    return None if lookup is None else lookup(rows)


def is_padding_active() -> bool:
    return _lookup.get() is not None


@contextlib.contextmanager
def padded_rows(lookup: _Lookup) -> Iterator[None]:
    """Makes `lookup` answer `true_row_count`, in this thread."""
    token = _lookup.set(lookup)
    try:
        yield
    finally:
        _lookup.reset(token)
