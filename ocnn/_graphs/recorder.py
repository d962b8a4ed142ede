"""Captures functions as CUDA graphs that share one pool of memory."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ocnn._runtime import (
    current_lane,
    join_stream,
    one_capture_lane,
    using_lead_stream,
    using_side_stream,
)


class Recorder:
    """Graphs of one recorder overwrite each other's memory, so only one may be in use at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream, self._lead_stream, self._side_stream = _capture_streams(device)
        self._last_stream = current_lane(device.index)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Runs code on the stream that captures use, and without a trace in the generator.

        What is made on first use then exists beforehand: kernels, constants and workspaces.
        """
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        torch.cuda.empty_cache()  # Blocks that another stream has cached are of no use to this one.
        try:
            with torch.random.fork_rng([self.device]), torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()

    def record(self, *functions: Callable[[], None]) -> list[Callable[[], None]]:
        """Captures the launches of each function, without running them. Returns their replays.

        These must run in order, since one may use the tables and plans that an earlier one built.
        """
        built_ahead: list[Any] = []
        with torch.cuda.device(self.device), _without_collector(), one_capture_lane():
            return [self._record(function, built_ahead) for function in functions]

    def _record(self, function: Callable[[], None], built_ahead: list[Any]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a loader's, may go on using CUDA.
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        lead = using_lead_stream(self._lead_stream, built_ahead)
        with capture, lead, using_side_stream(self._side_stream):
            function()

        def replay() -> None:
            graph.replay()

        weakref.finalize(replay, _retire, graph).atexit = False
        return replay

    def follow_last_use(self) -> None:
        """Makes the current stream wait, if the graphs last ran on another."""
        last, self._last_stream = self._last_stream, current_lane(self.device.index)
        if last != self._last_stream and isinstance(last, int):
            join_stream(self.device.index, last)


def _retire(graph: torch.cuda.CUDAGraph) -> None:
    """Keeps an unused graph alive until no capture is under way, which its end would break.

    A graphed model refers to itself, so the collector may free it in the middle of any capture.
    """
    _retired.append(graph)
    if not torch.cuda.is_current_stream_capturing():
        _retired.clear()


_retired: list[torch.cuda.CUDAGraph] = []


@functools.cache  # PyTorch keeps a workspace for every stream that has run a product.
def _capture_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """The main, the lead and the side stream. The kernels of the side stream go last."""
    return [torch.cuda.Stream(device, priority) for priority in (-1, -1, 0)]


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """The collector might destroy an unused graph of the user's, which would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
