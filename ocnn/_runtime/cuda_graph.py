"""Captures and replays CUDA graphs through the driver.

`torch.cuda.CUDAGraph` takes over the GPU's generator while it captures, so that a draw in any other
thread raises. Our graphs draw nothing, and need only the allocator's private pools.
"""

import contextlib
import ctypes
import functools
import queue
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ocnn._runtime import private_names as private

# Other threads may go on using CUDA, and the collector may free anything in this one.
_RELAXED_CAPTURE = 2
_USE_NODE_PRIORITY = 8
_NON_BLOCKING = 1

_retired: queue.SimpleQueue[tuple] = queue.SimpleQueue()


class CudaGraph:
    """The launches that `function` makes on the current stream, which do not run until `replay`.

    Args:
        pool: From `torch.cuda.graph_pool_handle`. The function's tensors are allocated there.
    """

    def __init__(self, function: Callable[[], None], pool: Any) -> None:
        self._device = device = torch.cuda.current_device()
        self._executable = executable = ctypes.c_void_p()
        stream, graph = _current_stream(device), ctypes.c_void_p()
        private.begin_allocating_to_pool(device, pool)
        weakref.finalize(self, _retire, executable, device, pool).atexit = False
        try:
            _call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                function()
            finally:
                status = _driver().cuStreamEndCapture(stream, ctypes.byref(graph))
            _check("cuStreamEndCapture", status)
            flags = ctypes.c_ulonglong(_USE_NODE_PRIORITY)
            _call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, flags)
        finally:
            private.end_allocating_to_pool(device, pool)
            if graph:
                _driver().cuGraphDestroy(graph)

    def replay(self) -> None:
        """Launches it on the current stream."""
        _call("cuGraphLaunch", self._executable, _current_stream(self._device))


def private_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """A new stream. PyTorch hands out the same 32 in turn, so another thread might get ours."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # It gives a new thread the context.
        _call("cuStreamCreateWithPriority", ctypes.byref(handle), _NON_BLOCKING, priority)
    return torch.cuda.ExternalStream(handle.value, device)


def _retire(executable: ctypes.c_void_p, device: int, pool: Any) -> None:
    """Destroying a graph would break a capture that is under way, so it then waits for the next."""
    _retired.put((executable, device, pool))
    with contextlib.suppress(queue.Empty):
        while not torch.cuda.is_current_stream_capturing():
            executable, device, pool = _retired.get_nowait()
            if executable:
                _driver().cuGraphExecDestroy(executable)
            private.release_pool(device, pool)


def _current_stream(device: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(private.current_raw_stream(device))


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    _check(name, getattr(_driver(), name)(*args))


def _check(name: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{name} failed: {(text.value or b'').decode()} (error {status}).")
