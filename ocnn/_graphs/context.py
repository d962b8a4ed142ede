"""The state of a thread that decides what a call computes, and where."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ocnn._runtime import current_stream_handle, join_stream, stream_of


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

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Restores it for a while. The caller's stream then waits for what was launched."""
        device, present = self.device, Context(*state_on(self.device))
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


def state_on(device: torch.device) -> tuple:
    """The fields of the present `Context`. Every step asks, so it makes no named tuple."""
    kind, index = device.type, device.index
    return (
        device,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        0 if index is None else current_stream_handle(index),
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.is_anomaly_enabled()
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None,
    )


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch.utils._python_dispatch import _disable_current_modes

    plain_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with temporarily_clear_interpreter_stack(), _disable_current_modes(), plain_saving:
        yield
