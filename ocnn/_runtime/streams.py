"""Where the launches of the calling thread go: to a CUDA stream, or into a graph being captured."""

import contextlib
import contextvars
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ocnn._runtime import private_names as private
from ocnn._runtime.cuda_driver import capture_id

T = TypeVar("T")

# Launches of one queue run in order. A queue is the handle of a stream, which is an int, or any
# other value that stands for one capture.
Queue = Hashable

_shared_capture: contextvars.ContextVar[Queue] = contextvars.ContextVar("capture", default=None)
# By GPU, stream, size and whether they are captured: counters, and the queue that zeroed them.
_counters: dict[tuple, tuple[Tensor, Queue]] = {}


def current_queue(device: int) -> Queue:
    """The queue of GPU `device`. Other devices, which have the index -1, have the one queue 0."""
    stream = 0 if device < 0 else private.current_raw_stream(device)
    if not stream:  # The default stream cannot be captured.
        return stream
    with torch.cuda.device(device) if torch.cuda.device_count() > 1 else contextlib.nullcontext():
        if not torch.cuda.is_current_stream_capturing():
            return stream
    # If the driver cannot tell captures apart, each call is taken for a new one.
    return _shared_capture.get() or ("capture", capture_id(stream) or object())


@contextlib.contextmanager
def one_capture_queue() -> Iterator[None]:
    """Lets graphs that are always replayed in order share the values that they build."""
    token = _shared_capture.set(object())
    try:
        yield
    finally:
        _shared_capture.reset(token)


def is_foreign_capture(device: int) -> bool:
    """Whether a graph is being captured that is not ours, and that we thus cannot capture again."""
    return not isinstance(current_queue(device), int) and _shared_capture.get() is None


def zeroed_counters(like: Tensor, size: int) -> tuple[Tensor, bool]:
    """Int32 zeros by which a kernel's programs coordinate, and whether the launch is captured.

    Each kernel must leave them at zero. Launches of one stream never overlap, and so can share
    them. A graph may be replayed on any stream, so it gets its own.
    """
    device = like.get_device()
    queue = current_queue(device)
    is_captured = not isinstance(queue, int)
    stream = private.current_raw_stream(device) if is_captured else queue
    key = device, stream, size, is_captured
    entry = _counters.get(key)
    if entry is None or entry[1] != queue:
        entry = _counters[key] = torch.zeros(size, dtype=torch.int32, device=like.device), queue
    return entry[0], is_captured


def join_stream(device: int, other: int) -> torch.cuda.Stream:
    """Makes the current stream wait for all that was launched on `other`, and returns it."""
    current = torch.cuda.current_stream(device)
    current.wait_stream(stream_of(device, other))
    return current


def stream_of(device: int, handle: int) -> torch.cuda.Stream:
    # The handle 0 would make ExternalStream take a new stream from PyTorch's pool.
    return (
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )


# The lead stream runs ahead within a graph, for work that reads nothing but the graph's inputs.
#
# Tables and plans go there. Their many small kernels fill little of the GPU, and can run beside the
# convolutions of an earlier level. Once the graph has begun, the stream never waits for another,
# so such work starts as early as it can, wherever the model asks for it.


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


# The side stream is a second one within a graph, for work whose result is not needed at once.
#
# Weight gradients go there. On the coarse levels a kernel fills only part of the GPU, and between
# two kernels of one stream it idles. Outside our own captures the work simply runs in turn, because
# switching streams would cost the host more than the GPU gains.


# Each call that is not joined yet keeps its operands' memory from being reused. So a new call first
# joins earlier ones, until those that are left hold no more than this.
_MAX_PENDING_BYTES = 2**27


class _Branch:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._pending: deque[tuple[torch.cuda.Event, tuple]] = deque()

    def run(self, function: Callable[..., T], args: tuple) -> T:
        self.join(_MAX_PENDING_BYTES)
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return function(*args)
        finally:
            self._pending.append((self._stream.record_event(), args))

    def join(self, spared_bytes: int = -1) -> None:
        """Waits for the oldest calls until the rest hold `spared_bytes`; by default for all."""
        while self._pending and self._pending_bytes() > spared_bytes:
            ended, _ = self._pending.popleft()
            ended.wait()

    def _pending_bytes(self) -> int:
        operands = (operand for _, args in self._pending for operand in args)
        return sum(operand.nbytes for operand in operands if isinstance(operand, torch.Tensor))


_branch: contextvars.ContextVar[_Branch | None] = contextvars.ContextVar("branch", default=None)


@contextlib.contextmanager
def using_side_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Makes `on_side_stream` use `stream`, in this thread and on the current device."""
    token = _branch.set(_Branch(stream))
    try:
        yield
    finally:
        join_side_stream()
        _branch.reset(token)


def on_side_stream(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, which may still be running until `join_side_stream` is called.

    Whatever it caches must be of no use to the main stream.
    """
    branch = _branch.get()
    return function(*args) if branch is None else branch.run(function, args)


def join_side_stream() -> None:
    if branch := _branch.get():
        branch.join()
