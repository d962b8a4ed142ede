"""Takes a segment past a sealed module without running that module's Python.

A module is *sealed* if it and all within it are of `fusable` classes, by exact type, with no hook.
What it does then follows from its attributes and its arguments.

Once a call has been seen to lead from one node of a program to another, the next such call goes
straight there. Most of a model's Python is within such calls.

A sparse tensor takes part through two methods. `_unpacked(layer)` gives its features and its voxel
set, or None if the layer has to look closer. `_packed(layer, features)` gives the layer's result.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ocnn._fusion import NotFusable, fusable, hooks_of, plain_state
from ocnn._graphs.history import Node
from ocnn._graphs.pending import Pending
from ocnn._graphs.segment import Segment
from ocnn._graphs.steps import Input, Value
from ocnn._runtime import active_trace, private
from ocnn._voxels import VoxelSet

_UNSEEN: Any = object()


class _Shortcut(NamedTuple):
    """One call of a sealed module, on one program's path.

    Attributes:
        given: The features that it was given, and the keys of its other arguments.
        voxels: The index of its argument's voxel set, if it read that. It read no other.
        slots: Those of the counts of its steps' results.
        residents: The tensors that it added to the inputs, and their indices by id.
    """

    given: tuple[Value, tuple]
    voxels: int | None
    slots: set[int]
    snapshot: "_Snapshot"
    residents: tuple[list[Tensor], dict[int, int]]
    end: Node
    result: Value
    is_in_place: bool


def sealed_calls(model: nn.Module) -> list[tuple[dict[str, Any], Callable[..., Any]]]:
    """The attributes of each module that may have shortcuts, and what calls it by those."""
    modules = dict.fromkeys(_sealed_within(model))
    return [(vars(one), functools.partial(_call_sealed, one)) for one in modules]


def _call_sealed(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`module(x, *others)`, by a shortcut if the graph that runs ahead has one."""
    trace = None if torch.compiler.is_dynamo_compiling() else active_trace.get()
    segment = None if trace is None or kwargs or not args else trace.segment_with_shortcuts()
    if segment is None:
        return getattr(module, private.USUAL_CALL)(*args, **kwargs)
    x, start, shortcuts, operands = args[0], segment.node, segment.shortcuts, segment.operands
    if (shortcut := shortcuts.get((start, module), _UNSEEN)) is None:
        return getattr(module, private.USUAL_CALL)(*args)
    with private.DisableTorchFunction():
        features, voxels = (x, None) if type(x) is Pending else _unpacked(x, module)
        keys = operands.keys_of_plain(args[1:]) if len(args) > 1 else ()
        is_usual = type(features) is Pending and keys is not None and segment.has_same_context()
        given: Any = (features._value, keys) if is_usual else None
        if (
            shortcut is not _UNSEEN
            and given == shortcut.given
            and (shortcut.voxels is None or operands.inputs[shortcut.voxels] is voxels)
            and min(map(operands.counts.__getitem__, shortcut.slots), default=2) >= 2
            and shortcut.snapshot.holds()
        ):
            if shortcut.residents[0]:
                operands.add_residents(*shortcut.residents)
            segment.node = shortcut.end
            result = segment.result(shortcut.result, features if shortcut.is_in_place else None)
            return result if x is features else x._packed(module, result)
    result = getattr(module, private.USUAL_CALL)(*args)
    if given is not None and segment.shortcuts is shortcuts:
        with private.DisableTorchFunction():
            out, out_voxels = (
                (result, None) if type(result) is Pending else _unpacked(result, module)
            )
            is_like = type(out) is Pending and out_voxels is voxels and _is_sealed(module)
            call = start, given, features, voxels, out
            shortcuts[start, module] = _shortcut(segment, module, *call) if is_like else None
    return result


def _shortcut(
    segment: Segment,
    module: nn.Module,
    start: Node,
    given: tuple[Value, tuple],
    features: Pending,
    voxels: object,
    out: Pending,
) -> _Shortcut | None:
    """None unless the call that led here from `start` did no more than take those steps."""
    inputs, end = segment.operands.inputs, segment.node
    added, steps = range(start.inputs, end.inputs), end.steps()[len(start.steps()) :]
    results = [value for step in steps for value in step.results]
    read = {one.index for step in steps for one in step.reads if isinstance(one, Input)}
    sets = [index for index in read if type(inputs[index]) is VoxelSet]
    if (
        not (out is features or (features._value is given[0] and out._value in results))
        or any(value.base for value in results)
        or not all(map(segment.is_resident_of_graph, added))
        or any(inputs[index] is not voxels for index in sets)
    ):
        return None
    slots = {value.extent.slot for value in results if value.extent}
    residents = [inputs[index] for index in added], {id(inputs[index]): index for index in added}
    snapshot = _Snapshot(module)
    return _Shortcut(
        given, min(sets, default=None), slots, snapshot, residents, end, out._value, out is features
    )


def _unpacked(x: Any, module: nn.Module) -> tuple[Any, object]:
    # A subclass may do more with a result than `_packed` does.
    return ("_unpacked" in vars(type(x)) and x._unpacked(module)) or (None, None)


# Which modules are sealed, and how to tell that one is as it was

for _class in nn.Identity, nn.ModuleList, nn.Sequential, nn.Flatten, nn.LeakyReLU, nn.GELU, nn.SiLU:
    fusable(_class)


class _Snapshot:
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


def _is_sealed(module: nn.Module) -> bool:
    try:
        states = [plain_state(one, type(one)) for one in module.modules()]
    except (NotFusable, KeyError):
        return False
    return not any(isinstance(value, Tensor) for state in states for value in state.values())


def _sealed_within(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones but for containers, in which one layer that makes voxels spoils all."""
    for child in () if isinstance(module, nn.DataParallel) else module.children():
        if _is_sealed(child) and not isinstance(child, nn.ModuleList | nn.Sequential):
            yield child
        else:
            yield from _sealed_within(child)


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
