"""What a graph takes for granted about a model: its modules, their attributes and their tensors."""

import contextlib
import copy
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ocnn._graphs.refusal import NotGraphable

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What else every module has: hooks of its `state_dict`, and the options of hooks.
_NOT_FOR_FORWARD = [name for name in vars(nn.Module()) if "_hooks" in name and name not in _HOOKS]
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
_requires_grad = operator.attrgetter("requires_grad")


def check_no_hooks(model: nn.Module) -> None:
    """Hooks of the model itself are fine, since they run outside its `forward`."""
    if any(_GLOBAL_HOOKS):
        raise NotGraphable("a hook is registered for all modules")
    for name, module in model.named_modules():
        if module is not model and any(vars(module)[hooks] for hooks in _HOOKS):
            raise NotGraphable(f"its module {name} has a hook, which a replay would not call")


class ModelState:
    """A snapshot of all that is reachable from a model through modules, dicts, lists and sets.

    Of any other object, such as a config, it covers the attributes but not what they hold. It is
    compared on every call, so it is laid out for comparisons that run inside the interpreter.
    """

    def __init__(self, model: nn.Module) -> None:
        self._empty: list[Any] = list(_GLOBAL_HOOKS)
        self._filled: list[Any] = []
        # Where each tensor was found. One that is shared has several places.
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        # The model's own hooks run outside its `forward`, and may come and go.
        self._visit(model, {id(vars(model)[name]) for name in _HOOKS})
        self._copies = [copy.copy(container) for container in self._filled]
        self.tensors: list[Tensor] = list(map(operator.getitem, self._holders, self._keys))
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._trained = list(map(_requires_grad, self.tensors))

    def has_same_memory(self) -> bool:
        """`model.to(...)` keeps each parameter's identity, and changes its address."""
        return list(map(Tensor.data_ptr, self.tensors)) == self._addresses

    def has_same_structure(self) -> bool:
        try:
            found = map(operator.getitem, self._holders, self._keys)
            return (
                not any(self._empty)
                and all(map(operator.is_, found, self.tensors))
                and self._filled == self._copies
                and list(map(_requires_grad, self.tensors)) == self._trained
            )
        except (LookupError, RuntimeError, ValueError):  # Removed, or replaced by an array.
            return False

    def is_current(self) -> bool:
        return self.has_same_memory() and self.has_same_structure()

    def restore(self) -> None:
        for container in self._empty:
            container.clear()
        for container, saved in zip(self._filled, self._copies, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(saved)

    @contextlib.contextmanager
    def with_stand_ins(self, make: Callable[[Tensor], Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """Puts `make(tensor)` in the place of each tensor for a while. Yields these by tensor."""
        stand_ins = {tensor: make(tensor) for tensor in dict.fromkeys(self.tensors)}
        places = list(zip(self._holders, self._keys, self.tensors, strict=True))
        for holder, key, tensor in places:
            holder[key] = stand_ins[tensor]
        try:
            yield stand_ins
        finally:
            for holder, key, tensor in places:
                holder[key] = tensor

    def _visit(self, value: Any, seen: set[int]) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, nn.Module):
            seen.update(id(vars(value).get(name)) for name in _NOT_FOR_FORWARD)
            self._visit(vars(value), seen)
        elif isinstance(value, dict | list | set):
            (self._filled if value else self._empty).append(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, Tensor) and not isinstance(value, set):
                    self._holders.append(value)
                    self._keys.append(key)
                else:
                    self._visit(item, seen)
        elif isinstance(value, tuple):
            for item in value:
                self._visit(item, seen)
        elif hasattr(value, "__dict__") and not (callable(value) or inspect.ismodule(value)):
            self._filled.append(vars(value))
