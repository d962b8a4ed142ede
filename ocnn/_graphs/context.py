"""The state of a thread that decides what a call computes, and where."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ocnn._runtime import join_stream, private, stream_of


class Context(NamedTuple):
    """All steps of a segment share one.

    Attributes:
        is_observed: Whether something has to see each call as it is made: a transform, a dispatch
            mode, anomaly detection, or hooks on saved tensors, which checkpointing uses.
    """

    device: torch.device
    with_grad: bool
    is_inference: bool
    autocast: torch.dtype | None
    stream: int
    is_observed: bool

    @classmethod
    def present(cls, device: torch.device) -> "Context":
        answers = map(operator.call, probes_of(device))
        with_grad, is_inference, is_autocast, dtype, stream, dual_level, *observers = answers
        is_observed = dual_level >= 0 or any(observers)
        autocast = dtype if is_autocast else None
        return cls(device, with_grad, is_inference, autocast, stream, is_observed)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Restores it for a while. The caller's stream then waits for what was launched."""
        device, present = self.device, Context.present(self.device)
        if present == self:
            yield
            return
        with contextlib.ExitStack() as stack:
            if present.is_observed:
                stack.enter_context(_unobserved())
            if present.stream != self.stream:
                stack.callback(join_stream, device.index, self.stream)
                stack.enter_context(torch.cuda.stream(stream_of(device.index, self.stream)))
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(self.computing())
            yield

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Its gradient mode and autocast. A cast that autocast had cached would miss a graph."""
        is_autocast = self.autocast is not None
        autocast = torch.autocast(self.device.type, self.autocast, is_autocast, cache_enabled=False)
        with torch.set_grad_enabled(self.with_grad), autocast:
            yield


@functools.cache
def probes_of(device: torch.device) -> tuple[Callable[[], Any], ...]:
    """Their answers decide the `Context`. Every step asks, so none of them runs Python."""
    kind, index = device.type, device.index
    return (
        torch.is_grad_enabled,
        torch.is_inference_mode_enabled,
        torch.is_autocast_enabled
        if kind == "cuda"
        else functools.partial(torch.is_autocast_enabled, kind),
        functools.partial(torch.get_autocast_dtype, kind),
        int if index is None else functools.partial(private.current_raw_stream, index),
        private.dual_level,
        private.are_transforms_active,
        private.count_dispatch_modes,
        torch.is_anomaly_enabled,
        functools.partial(private.saved_tensors_hooks, True),
    )


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    plain_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with private.without_transforms(), private.without_dispatch_modes(), plain_saving:
        yield
