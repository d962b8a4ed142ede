"""Keeps tensors that are built on first use: neighbour tables, plans and constants.

A GPU writes a tensor some time after the host has made it, and a captured launch writes it only
when its graph is replayed. So a cache must know where each value was built before it hands it out.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ocnn._runtime import private_names as private
from ocnn._runtime.modes import Mode, current_mode
from ocnn._runtime.streams import (
    Queue,
    current_queue,
    is_on_lead_stream,
    join_stream,
    on_lead_stream,
)

T = TypeVar("T")


class TensorCache:
    """Values made of tensors, which stay usable in whichever mode and stream they are asked for.

    A value is an object with a `record_stream` method, as a tensor has, or a sequence of values.

    Args:
        leads: Whether its values follow from a graph's inputs alone, and so may be built on the
            lead stream. That also holds for a cache that is itself made there, as part of a value.
    """

    __slots__ = ("_device", "_entries", "_leads")

    def __init__(self, device: torch.device, leads: bool = False) -> None:
        self._device = device.index if device.type == "cuda" else -1
        self._leads = leads or is_on_lead_stream()
        # For each key, its value and the queues that may read it, the one that built it first.
        self._entries: dict[Hashable, tuple[Any, list[Queue]]] = {}

    def get(self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """The value under `key`. If there is none, `build(*args)` makes it."""
        queue, entry = current_queue(self._device), self._entries.get(key)
        if entry is not None and (queue in entry[1] or self._share(*entry, queue)):
            return entry[0]
        if self._leads:
            build = functools.partial(on_lead_stream, build)
        value = _build_plainly(build, *args)
        # Tensors made inside a transform, and fake ones, must not outlive their context.
        is_fake = isinstance(value, Tensor) and type(value) is not Tensor
        if not is_fake and current_mode() is not Mode.TRANSFORMED:
            self._entries[key] = value, [queue]
        return value

    def peek(self, key: Hashable) -> Any:
        """The value under `key`, or None."""
        queue, entry = current_queue(self._device), self._entries.get(key)
        return entry[0] if entry and (queue in entry[1] or self._share(*entry, queue)) else None

    def _share(self, value: Any, queues: list[Queue], queue: Queue) -> bool:
        """Makes a value of another queue safe to read in `queue`. False if it may be unwritten."""
        builder = queues[0]
        if not isinstance(builder, int):
            return False
        # A capture cannot wait for outside work, and need not: PyTorch synchronises before it.
        if isinstance(queue, int):
            _record_stream(value, join_stream(self._device, builder))
            queues.append(queue)
        return True


def device_constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turns `make(*args)` into `get(device, *args)`, which copies to each device only once."""
    copies_on = functools.cache(TensorCache)

    def copy_to(device: torch.device, *args: object) -> Tensor:
        return make(*args).to(device, non_blocking=device.type == "cuda")

    def get(device: torch.device, *args: object) -> Tensor:
        if current_mode() is Mode.COMPILED:  # A graph must not depend on what is cached.
            return make(*args).to(device)
        return copies_on(device).get(args, copy_to, device, *args)

    return get


def _record_stream(value: Any, stream: torch.cuda.Stream) -> None:
    """Keeps the allocator from reusing a value's memory while `stream` may still read it."""
    if isinstance(value, tuple | list):
        for item in value:
            _record_stream(item, stream)
    elif hasattr(value, "record_stream"):
        value.record_stream(stream)


def _build_plainly(build: Callable[..., T], *args: Any) -> T:
    """Calls `build` outside inference mode and `torch.jit.trace`.

    A table first needed in validation can then be saved for a backward pass, and a trace records
    the same graph whether the table was cached or not.
    """
    trace = private.get_tracing_state() if torch.jit.is_tracing() else None
    if trace is None and not torch.is_inference_mode_enabled():
        return build(*args)
    if trace is not None:  # Within a registered operator, PyTorch refuses even to set None.
        private.set_tracing_state(None)
    try:
        with torch.inference_mode(False):
            return build(*args)
    finally:
        if trace is not None:
            private.set_tracing_state(trace)
