"""From a block's layers to their operands, if each would do just what its class was written to.

These checks run for every block in every step. So they read a module's `__dict__` directly, since
going through `Module.__getattr__` would double their cost.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from ocnn._fusion.matching import (
    AS_LINEAR,
    ChainOperands,
    NotFusable,
    StageOperands,
    log,
    run_chains,
)
from ocnn._fusion.stages import Norm
from ocnn._ops import MappedConv
from ocnn._runtime import Route, choose_route, private, unwatched

_Class = TypeVar("_Class", bound=type[nn.Module])

_forward_of = operator.attrgetter("forward")
_original_forwards: dict[type, Any] = {}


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


# From layers to operands

_LINEAR, _BATCH_NORM, _RELU = map(fusable, (nn.Linear, nn.BatchNorm1d, nn.ReLU))


class StageLayers(NamedTuple):
    """The layers of one `Stage`. Fusion checks that the modules are what they seem."""

    conv: MappedConv | nn.Module  # The module is an nn.Linear.
    norm: Any
    activation: Any = None


class ChainLayers(NamedTuple):
    """The layers of one `Chain`."""

    main: list[StageLayers]
    shortcut: list[StageLayers] | None = None


@unwatched
def fuse(
    data: Tensor,
    layers: Callable[..., Sequence[ChainLayers]],
    *args: Any,
    run: Callable[[Tensor, list[ChainOperands]], Tensor | None] = run_chains,
) -> Tensor | None:
    """Runs a block as one op. Returns None, and logs why, if the block must call its children.

    Bad input is never fused, so that it gets the layers' own errors.

    Args:
        layers: Gives the block's layers when called with `args`, or raises `NotFusable`.
        run: Computes the result from the features and the operands of those layers.
    """
    if not isinstance(data, Tensor) or choose_route(data.device, data.dtype) is not Route.TRITON:
        return None
    try:
        check_no_global_hooks()
        chains = [
            ChainOperands(_branch(main), None if shortcut is None else _branch(shortcut))
            for main, shortcut in layers(*args)
        ]
    except NotFusable as reason:
        log.debug("A block is not fused, because %s.", reason)
        return None
    return run(data, chains)


def _branch(stages: list[StageLayers]) -> list[StageOperands]:
    found = []
    for conv, norm, activation in stages:
        if activation is not None:
            plain_state(activation, _RELU)
        mapped = conv if type(conv) is MappedConv else _mapped_linear(conv)
        found.append(StageOperands(mapped, _norm(norm), activation is not None))
    return found


def _mapped_linear(layer: Any) -> MappedConv:
    parameters = plain_state(layer, _LINEAR)[private.PARAMETERS]
    if parameters.get("bias") is not None:
        raise NotFusable("a linear layer has a bias")
    return MappedConv(parameters.get("weight"), None, None, AS_LINEAR)


def _norm(layer: Any) -> Norm:
    state = plain_state(layer, _BATCH_NORM)
    parameter, buffer = state[private.PARAMETERS].get, state[private.BUFFERS].get
    batches, momentum = buffer("num_batches_tracked"), state["momentum"]
    if batches is None or momentum is None or not state["track_running_stats"]:
        raise NotFusable("a norm has no running statistics or no momentum")
    vectors = parameter("weight"), parameter("bias"), buffer("running_mean"), buffer("running_var")
    return Norm(*vectors, batches, float(momentum), float(state["eps"]), state["training"])
