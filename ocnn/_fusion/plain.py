"""Tells whether calling a module would do exactly what its class was written to do.

These checks run for every block in every step. So they read a module's `__dict__` directly, since
going through `Module.__getattr__` would double their cost.
"""

from typing import Any, TypeVar

from torch import nn
from torch.nn.modules import module as torch_module

_Class = TypeVar("_Class", bound=type[nn.Module])

_original_forwards: dict[type, Any] = {}


class NotFusable(Exception):
    """The layers have to be called one by one. The message says why."""


def fusable(cls: _Class) -> _Class:
    """Notes the `forward` of a class that fusion skips, so that a later patch of it is noticed."""
    _original_forwards[cls] = cls.forward
    return cls


def plain_state(module: Any, *classes: type) -> dict[str, Any]:
    """The `__dict__` of a module that is of one of these `fusable` classes, and is unchanged."""
    cls = type(module)
    if cls not in classes:
        raise NotFusable(f"a {cls.__name__} stands in the place of a {classes[0].__name__}")
    state = module.__dict__
    if "forward" in state or cls.forward is not _original_forwards[cls]:
        raise NotFusable(f"the forward method of a {cls.__name__} was replaced")
    if (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ):
        raise NotFusable(f"a {cls.__name__} has a hook")
    return state


def check_no_global_hooks() -> None:
    if (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        raise NotFusable("a hook is registered for all modules")
