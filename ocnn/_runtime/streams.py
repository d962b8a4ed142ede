"""Where the launches of the calling thread go: to a CUDA stream, or into a graph being captured."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from ocnn._runtime import private_names as private
from ocnn._runtime.cuda_driver import capture_id

# Launches of one lane run in order. A lane is the handle of a stream, which is an int, or any
# other value that stands for one capture.
Lane = Hashable

_shared_capture: contextvars.ContextVar[Lane] = contextvars.ContextVar("capture", default=None)
# By GPU, stream, size and whether they are captured: counters, and the lane that zeroed them.
_counters: dict[tuple, tuple[Tensor, Lane]] = {}


def current_lane(device: int) -> Lane:
    """The lane of GPU `device`. Other devices, which have the index -1, have the one lane 0."""
    stream = 0 if device < 0 else private.current_raw_stream(device)
    if not stream:  # The default stream cannot be captured.
        return stream
    with torch.cuda.device(device) if torch.cuda.device_count() > 1 else contextlib.nullcontext():
        if not torch.cuda.is_current_stream_capturing():
            return stream
    # If the driver cannot tell captures apart, each call is taken for a new one.
    return _shared_capture.get() or ("capture", capture_id(stream) or object())


@contextlib.contextmanager
def one_capture_lane() -> Iterator[None]:
    """Lets graphs that are always replayed in order share the values that they build."""
    token = _shared_capture.set(object())
    try:
        yield
    finally:
        _shared_capture.reset(token)


def is_foreign_capture(device: int) -> bool:
    """Whether a graph is being captured that is not ours, and that we thus cannot capture again."""
    return not isinstance(current_lane(device), int) and _shared_capture.get() is None


def zeroed_counters(like: Tensor, size: int) -> tuple[Tensor, bool]:
    """Int32 zeros by which a kernel's programs coordinate, and whether the launch is captured.

    Each kernel must leave them at zero. Launches of one stream never overlap, and so can share
    them. A graph may be replayed on any stream, so it gets its own.
    """
    device = like.get_device()
    lane = current_lane(device)
    is_captured = not isinstance(lane, int)
    stream = private.current_raw_stream(device) if is_captured else lane
    key = device, stream, size, is_captured
    entry = _counters.get(key)
    if entry is None or entry[1] != lane:
        entry = _counters[key] = torch.zeros(size, dtype=torch.int32, device=like.device), lane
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
