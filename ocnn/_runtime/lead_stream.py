"""A stream that runs ahead within a graph, for work that reads nothing but the graph's inputs.

Tables and plans go there. Their many small kernels fill little of the GPU, and can run beside the
convolutions of an earlier level. Once the graph has begun, the stream never waits for another, so
such work starts as early as it can, wherever the model asks for it.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")


class _Lead(NamedTuple):
    stream: torch.cuda.Stream
    results: list[Any]


_lead: contextvars.ContextVar[_Lead | None] = contextvars.ContextVar("lead", default=None)


@contextlib.contextmanager
def using_lead_stream(stream: torch.cuda.Stream, results: list[Any]) -> Iterator[None]:
    """Makes `on_lead_stream` use `stream`, in this thread and on the current device.

    Args:
        results: Receives all that the stream makes. Keep it until no more readers are captured, or
            the stream would reuse that memory without waiting for them.
    """
    stream.wait_stream(torch.cuda.current_stream())
    token = _lead.set(_Lead(stream, results))
    try:
        yield
    finally:
        _lead.reset(token)
        torch.cuda.current_stream().wait_stream(stream)


def on_lead_stream(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, which may read only the graph's inputs and results of such calls."""
    if (lead := _lead.get()) is None:
        return function(*args)
    caller = torch.cuda.current_stream()
    with torch.cuda.stream(lead.stream):
        result = function(*args)
    if caller != lead.stream:
        caller.wait_stream(lead.stream)
    lead.results.append(result)
    return result


def is_on_lead_stream() -> bool:
    lead = _lead.get()
    return lead is not None and torch.cuda.current_stream() == lead.stream
