"""Tells whether calling a module would do exactly what its class was written to do.

These checks run for every block in every step. So they read a module's `__dict__` directly, since
going through `Module.__getattr__` would double their cost.
"""

import operator
from typing import Any, TypeVar

from torch import nn

from ocnn._runtime import private

_Class = TypeVar("_Class", bound=type[nn.Module])

_forward_of = operator.attrgetter("forward")
_original_forwards: dict[type, Any] = {}


class NotFusable(Exception):
    """The layers have to be called one by one. The message says why."""


def fusable(cls: _Class) -> _Class:
    """Declares that a class's `forward` reads only its arguments and its module's own state.

    Fusion and graphs may then skip it. It is noted, so that a later patch of it is noticed.
    """
    _original_forwards.setdefault(cls, cls.forward)
    return cls


def plain_state(module: Any, *classes: type) -> dict[str, Any]:
    """The `__dict__` of a module that is of one of these `fusable` classes, and is unchanged."""
    cls = type(module)
    if cls not in classes:
        raise NotFusable(f"a {cls.__name__} stands in the place of a {classes[0].__name__}")
    state = module.__dict__
    if "forward" in state or cls.forward is not _original_forwards[cls]:
        raise NotFusable(f"the forward method of a {cls.__name__} was replaced")
    if any(private.hooks_in(state)):
        raise NotFusable(f"a {cls.__name__} has a hook")
    return state


def are_classes_unpatched() -> bool:
    """Whether every `fusable` class still has the `forward` that it was declared with."""
    return list(map(_forward_of, _original_forwards)) == list(_original_forwards.values())


def check_no_global_hooks() -> None:
    if any(private.global_hooks):
        raise NotFusable("a hook is registered for all modules")


def hooks_of(module: nn.Module | None) -> tuple[dict, ...]:
    """The dicts of the hooks that a call runs. None stands for all modules."""
    return private.global_hooks if module is None else private.hooks_in(module.__dict__)
