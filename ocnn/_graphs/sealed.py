"""Modules whose Python may be skipped, and how to tell that one is as it was.

A module is *sealed* if it and all within it are of `fusable` classes, by exact type, with no hook.
What it does then follows from its attributes and its arguments.
"""

import enum
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ocnn._fusion import NotFusable, fusable, hooks_of, plain_state
from ocnn._runtime import private

for _class in nn.Identity, nn.ModuleList, nn.Sequential, nn.Flatten, nn.LeakyReLU, nn.GELU, nn.SiLU:
    fusable(_class)


class Snapshot:
    """The state of a sealed module, laid out for comparisons that run inside the interpreter."""

    __slots__ = ("_copies", "_held", "_hooks", "_state", "_tensors")

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        self._hooks = [hooks for one in (None, *modules) for hooks in hooks_of(one)]
        kinds = private.PARAMETERS, private.BUFFERS
        holders = [vars(one)[kind] for one in modules for kind in kinds]
        # Tensors are compared by identity, since `==` would compare their values.
        self._held = [held.values() for held in holders if held]
        self._tensors = list(itertools.chain.from_iterable(self._held))
        self._state = [part for one in modules for part in _containers(one)]
        self._copies = [part.copy() for part in self._state]

    def holds(self) -> bool:
        try:
            if self._state != self._copies or any(self._hooks):
                return False
        except (RuntimeError, ValueError):  # An array has taken the place of another.
            return False
        return not self._held or all(map(operator.is_, itertools.chain(*self._held), self._tensors))


def is_sealed(module: nn.Module) -> bool:
    try:
        states = [plain_state(one, type(one)) for one in module.modules()]
    except (NotFusable, KeyError):
        return False
    return not any(isinstance(value, Tensor) for state in states for value in state.values())


def sealed_within(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones but for containers, in which one layer that makes voxels spoils all."""
    for child in () if isinstance(module, nn.DataParallel) else module.children():
        if is_sealed(child) and not isinstance(child, nn.ModuleList | nn.Sequential):
            yield child
        else:
            yield from sealed_within(child)


def _containers(module: nn.Module) -> Iterator[Any]:
    """Its children, its attributes, and what may change within those, such as a list of sizes."""
    yield private.children_of(module)
    objects = (one for one in vars(module).values() if not isinstance(one, dict | enum.Enum))
    for owner in (
        module,
        *(one for one in objects if hasattr(one, "__dict__") and not callable(one)),
    ):
        yield vars(owner)
        yield from (value for value in vars(owner).values() if isinstance(value, list))
