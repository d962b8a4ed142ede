"""Captures functions as CUDA graphs. It is the one place that the tests replace on a CPU."""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ocnn._runtime import (
    CudaGraph,
    one_capture_queue,
    private_stream,
    using_lead_stream,
    using_side_stream,
    why_not_triton,
)

# The allocator frees nothing while any capture is under way, so captures take turns.
_capturing = threading.Lock()
# PyTorch keeps a workspace for every stream that has run a product, so streams are handed on.
_spare_streams: dict[torch.device, list[list[torch.cuda.Stream]]] = defaultdict(list)


class Recorder:
    """That of one model. With streams of its own, it shares no workspace with another model."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device, spares = device, _spare_streams[device]
        with _capturing:
            # The main, the lead and the side stream. The kernels of the side stream go last.
            streams = spares.pop() if spares else [private_stream(device, p) for p in (-1, -1, 0)]
        self._stream, self._lead_stream, self._side_stream = streams
        weakref.finalize(self, spares.append, streams)

    @staticmethod
    def may_be_needed() -> bool:
        return torch.cuda.is_initialized()

    @staticmethod
    def why_not(device: torch.device) -> str | None:
        return "graphs need an NVIDIA GPU" if torch.version.hip else why_not_triton(device)

    def new_memory(self) -> Any:
        """Graphs that share it overwrite each other's tensors, so only one may be in use."""
        return torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Runs code on the stream that captures use."""
        with _capturing:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            torch.cuda.empty_cache()  # Blocks that another stream has cached are of no use here.
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                self._stream.synchronize()

    def record(self, functions: Sequence[Callable[[], None]], memory: Any) -> list[Callable]:
        """Captures the launches of each function, without running them. Returns their replays.

        These must run in order, since one may use the tables and plans that an earlier one built.
        """
        built_ahead: list[Any] = []

        def graph_of(function: Callable[[], None]) -> CudaGraph:
            def on_three_streams() -> None:
                lead = using_lead_stream(self._lead_stream, built_ahead)
                with lead, using_side_stream(self._side_stream):
                    function()

            return CudaGraph(on_three_streams, memory)

        with _capturing, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            torch.cuda.empty_cache()
            with one_capture_queue():
                return [graph_of(function).replay for function in functions]
