"""A second stream within a graph, for work whose result is not needed at once.

Weight gradients go there. On the coarse levels a kernel fills only part of the GPU, and between two
kernels of one stream it idles. Outside our own captures the work simply runs in turn, because
switching streams would cost the host more than the GPU gains.
"""

import contextlib
import contextvars
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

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
