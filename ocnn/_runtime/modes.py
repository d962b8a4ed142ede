"""What PyTorch is doing with the calls that we make: running, recording or transforming them."""

import enum
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from ocnn._runtime import private_names as private

P = ParamSpec("P")
T = TypeVar("T")


class Mode(enum.Enum):
    EAGER = enum.auto()
    """Operators run as they are called."""
    CAPTURED = enum.auto()
    """A CUDA graph is being captured. Launches are recorded, and run only when it is replayed."""
    TRACED = enum.auto()
    """`torch.jit.trace` runs the operators and records them."""
    COMPILED = enum.auto()
    """`torch.compile` or `torch.export` records the operators, on tensors that hold no data."""
    TRANSFORMED = enum.auto()
    """A `torch.func` transform or forward-mode autograd is active."""


def current_mode() -> Mode:
    """The mode of the calling thread, and of the current CUDA stream."""
    if torch.compiler.is_compiling():
        return Mode.COMPILED
    if private.are_transforms_active() or private.dual_level() >= 0:
        return Mode.TRANSFORMED
    if torch.jit.is_tracing():
        return Mode.TRACED
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return Mode.CAPTURED
    return Mode.EAGER


def compute_dtype(x: Tensor) -> torch.dtype:
    """Autocast's dtype where autocast is on, except for float64; otherwise the tensor's own."""
    kind = "cuda" if x.is_cuda else x.device.type
    # torch.compile in 2.11 cannot trace is_autocast_available, so the usual devices skip it.
    available = kind in ("cuda", "cpu") or torch.amp.is_autocast_available(kind)
    if available and torch.is_autocast_enabled(kind):
        return x.dtype if x.dtype == torch.float64 else torch.get_autocast_dtype(kind)
    return x.dtype


def is_batched(grad: Tensor) -> bool:
    """Whether a backward pass runs under vmap, as with `is_grads_batched`. No kernel can."""
    return private.is_legacy_batched(grad) or private.is_wrapped_by_transform(grad)


def needs_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def outside_inference_mode(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function` return normal tensors, which a later training step can save or update.

    The function is also kept out of `torch.compile`'s graphs, so the sizes of its results may
    depend on the data.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            return private.call_uncompiled(wrapper, *args, **kwargs)
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        # Leaving inference mode turns gradients back on, which the caller did not ask for.
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return wrapper


def outside_compiled_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `torch.compile` break its graph at `function`, and run it eagerly."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            return private.call_uncompiled(function, *args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def savable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if it is an inference tensor, which autograd cannot save."""
    return tensor.clone() if tensor.is_inference() else tensor
