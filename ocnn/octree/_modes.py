"""Working within PyTorch's modes: inference, tracing, compiling and function transforms."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ocnn import _backend

P = ParamSpec("P")
T = TypeVar("T")

# Whether a transform of `torch.func`, such as `grad` or `vmap`, is running.
transforming = torch._C._are_functorch_transforms_active


def runs_kernels(tensor: Tensor) -> bool:
    """Whether the octree's Triton kernels can work on `tensor` now.

    PyTorch's tracers and function transforms do not see a launch, so they get PyTorch operators.
    """
    return not (
        torch.compiler.is_compiling()
        or _backend.triton_disabled()
        or _backend.triton_obstacle(tensor.device)
        or hides_launches()
    )


def hides_launches() -> bool:
    """Whether a tracer, a function transform or forward-mode autograd would miss a launch."""
    return torch.jit.is_tracing() or transforming() or forward_ad._current_level >= 0


def needs_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def outside_inference_mode(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function` return normal tensors, which a later training step can save or update.

    It also stays out of `torch.compile`'s graphs, since it makes levels, whose sizes are data.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            return _call_uncompiled(wrapper, *args, **kwargs)
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        # Leaving inference mode turns gradients back on, which the caller did not ask for.
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return wrapper


@torch._disable_dynamo  # Unlike torch.compiler.disable, it does not import the compiler.
def _call_uncompiled(function: Callable[..., T], *args: object, **kwargs: object) -> T:
    return function(*args, **kwargs)


def make_constant(build: Callable[[], T]) -> T:
    """`build()`, whose tensors can be cached: they do not depend on how they were first asked for.

    One first needed in inference mode can later be saved for a backward pass, and `torch.jit.trace`
    records the same graph whether it was cached or not.
    """
    trace = torch._C._get_tracing_state()
    if trace is None and not torch.is_inference_mode_enabled():
        return build()
    if trace is not None:  # Within a registered operator, PyTorch refuses even to set None.
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with torch.inference_mode(False):
            return build()
    finally:
        if trace is not None:
            torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


def savable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if autograd cannot save it: an octree may be loaded for inference."""
    return tensor.clone() if tensor.is_inference() else tensor


def device_constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turns `make(*args)` into `get(device, *args)`, which copies to each device only once."""
    copies: dict[tuple, Tensor] = {}

    def get(device: torch.device, *args: object) -> Tensor:
        if torch.compiler.is_compiling():  # A graph must not depend on what is cached.
            return make(*args).to(device)
        constant = copies.get((device, args))
        if constant is None:
            waits = device.type == "cpu"
            constant = make_constant(lambda: make(*args).to(device, non_blocking=not waits))
            # Fake tensors and those of a transform must not outlive their context.
            if type(constant) is Tensor and not transforming():
                copies[device, args] = constant
        return constant

    return get
