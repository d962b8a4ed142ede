"""Placeholders for results that are not computed yet, and which become those results.

Three nets keep a placeholder's missing values from being read. The trace sees every function of
PyTorch's. The dispatcher hands over whatever else reaches an operator, before autograd does. And
the calls that take a tensor's history before either could see them are wrapped.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ocnn._graphs.steps import Value, leaves
from ocnn._runtime import active_trace, private

# PyTorch reserves it for tensors that get their values later, and asks it before autograd.
_DISPATCH_KEY = "DeferredInit"
_installing = threading.Lock()
# With this, PyTorch's functions take a subclass for a plain tensor, as they do a parameter.
_NO_TORCH_FUNCTION: Any = torch.nn.Parameter.__torch_function__


class Pending(Tensor):
    """It has a result's shape, dtype and device, and no memory."""

    __torch_function__ = _NO_TORCH_FUNCTION
    _value: Value
    _trace: Any

    @property
    def requires_grad(self) -> bool:
        return self._value.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        _computed(self).requires_grad = wanted

    def dim(self) -> int:
        """Batch norm asks twice, and this spares the trace both."""
        return len(self._value.tail) + (self._value.extent is not None)

    def data_ptr(self) -> int:
        return _computed(self).data_ptr()


def placeholder(value: Value, shape: tuple[int, ...], device: torch.device, trace: Any) -> Tensor:
    pending: Any = _template(shape, value.dtype, device).data
    pending.__class__ = Pending
    pending._value, pending._trace = value, trace
    return pending


def become(pending: Any, result: Any) -> Tensor:
    """Turns the placeholder into `result`, which must not be used any more. Returns the former."""
    del pending._value, pending._trace
    pending.__class__ = Tensor
    if private.use_count(pending) == 1:
        private.swap_tensor_impl(pending, result)
        return pending
    # C++ refers to it too, and would be left with the innards that a swap takes out.
    with private.ExcludeDispatchKeys(_dispatch_keys()):
        pending.data = result.data
    if result.requires_grad:
        with private.preserving_version(pending):
            _WithHistoryOf.apply(pending, result)
    return pending


class _WithHistoryOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _computed(operand: Any) -> Any:
    if type(operand) is Pending:
        operand._trace.flush("it hands features to compiled code")
    if type(operand) is Pending:
        raise RuntimeError("This tensor has no values, since an error ended the call that made it.")
    return operand


@functools.cache
def _dispatch_keys() -> Any:
    return private.DispatchKeySet(private.parse_dispatch_key(_DISPATCH_KEY))


class _Hollow(Tensor):
    """Only a subclass with this method can be made without memory."""

    __torch_function__ = _NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


@functools.lru_cache(256)
def _template(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Taking its `data` is the fastest way to a new tensor."""
    with private.InferenceMode(False), private.DisableTorchDispatch():
        hollow = private.make_wrapper_subclass(
            _Hollow, shape, dtype=dtype, device=device, _extra_dispatch_keys=_dispatch_keys()
        )
        private.forbid_data_ptr(hollow)
        return hollow.data


def spread_nets() -> None:
    """Installs the second and the third net, which do nothing outside a graphed model."""
    with _installing:
        _nets()


@functools.cache
def _nets() -> torch.library.Library:
    def dispatch(operator: Any, *args: Any, **kwargs: Any) -> Any:
        for operand in leaves((args, kwargs)):
            _computed(operand)
        return operator(*args, **kwargs)

    library = torch.library.Library("_", "IMPL")
    library.fallback(dispatch, _DISPATCH_KEY)
    # Programs keep `Function.apply` under names of their own, so its next step is wrapped.
    base = private.FunctionBase
    apply = _never_compiled(lambda cls, *args, **kwargs: super(base, cls).apply(*args, **kwargs))
    base.apply = classmethod(_untraced(apply))
    scripted: Any
    for scripted in torch.ScriptFunction, torch.ScriptMethod:
        scripted.__call__ = _untraced(scripted.__call__)
    return library


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    @_never_compiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (trace := active_trace.get()) is None:
            return function(*args, **kwargs)
        trace.flush("it calls an autograd function or TorchScript")
        return trace.untraced(function, args, kwargs)

    return wrapper


def _never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """To `torch.compile` it is then as the C++ that it wraps. What it calls is still compiled."""
    strategy = private.FrameStrategy(private.FrameAction.SKIP, private.FrameAction.DEFAULT)
    private.set_frame_strategy(function.__code__, strategy)
    return function
