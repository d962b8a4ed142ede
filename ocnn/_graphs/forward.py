"""Gives a model a `forward` that is traced, and tells its user if no graph came of that."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ocnn._graphs import recorder
from ocnn._graphs.pool import Graphs
from ocnn._graphs.shortcuts import sealed_calls
from ocnn._graphs.trace import Trace
from ocnn._ops import noted_calls
from ocnn._runtime import Mode, active_trace, current_mode, private

_Model = TypeVar("_Model", bound=nn.Module)

# By model. A copy is another model, and starts without graphs.
_graphs = WeakIdKeyDictionary()


def graphed(model: _Model) -> _Model:
    """Makes a model run as CUDA graphs, so that the GPU no longer waits for Python.

    The model is changed in place, and is called as before. Its Python still runs on every call, so
    its results are those of the eager model, whatever it does. From the second call on, the work
    that it asks of the GPU is fused and replayed, in parts if it cannot be as a whole. If none of
    it can be, a warning says why. On a CPU the model simply runs.

    Args:
        model: A module with layers of `ocnn.nn`, `ocnn.spconv` or `ocnn.minkowski`. It may take and
            return anything.

    Returns:
        The same model. `del model.forward` undoes the change, and frees the graphs.

    Example:
        >>> model = ocnn.graphed(ocnn.models.UNet(3, 10, nempty=True))
        >>> for points in (100, 120):
        ...     octree = ocnn.octree.Octree.from_points(torch.rand(points, 3), depth=5)
        ...     data = octree.get_input_feature("L", nempty=True)
        ...     model(data, octree, octree.depth, octree.query_points).shape
        torch.Size([100, 10])
        torch.Size([120, 10])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"graphed takes a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        graphed(model.module)  # The wrapper has to do its bookkeeping on every call.
    elif not is_graphed(model):
        model.__class__ = _graphed_class(model.__class__)  # type: ignore[arg-type]
    return model


def is_graphed(model: nn.Module) -> bool:
    return any(isinstance(vars(cls).get("forward"), _Forward) for cls in type(model).__mro__)


@functools.cache
def _graphed_class(plain: type) -> Any:
    """A method of the class knows its model. One kept in the model would go into its copies."""

    def reduce(model: nn.Module, protocol: int) -> tuple:
        _, _, *state = super(cls, model).__reduce_ex__(protocol)
        return _new_graphed, (plain,), *state

    members = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": _Forward(plain), "__reduce_ex__": reduce}
    cls: Any = types.new_class(plain.__name__, (plain,), exec_body=lambda own: own.update(members))
    return cls


def _new_graphed(plain: type[nn.Module]) -> nn.Module:
    return graphed(plain.__new__(plain))


def GraphedForward(model: nn.Module, own_forward: Callable[..., Any] | None) -> Any:
    """Migrates a pickled model that has this in the place of its `forward`."""
    graphed(model)
    return own_forward


class _Forward:
    """The `forward` of a graphed class. One that is assigned to the model is graphed too."""

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __get__(self, model: nn.Module | None, cls: type | None = None) -> Any:
        if model is None:
            return self._plain.forward
        assigned = vars(model).get("forward")
        if torch.compiler.is_compiling():
            return assigned or functools.partial(self._plain.forward, model)
        eager = assigned or self._plain.forward.__get__(model)
        return functools.update_wrapper(functools.partial(_call, model, eager), eager)

    def __set__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        vars(model)["forward"] = forward

    def __delete__(self, model: nn.Module) -> None:
        vars(model).pop("forward", None)
        _graphs.pop(model, None)
        model.__class__ = self._plain


def _call(model: nn.Module, eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if current_mode() is not Mode.EAGER or not recorder.Recorder.may_be_needed() or _is_watched():
        return eager(*args, **kwargs)
    graphs = _graphs.get(model) or _graphs.setdefault(model, Graphs(type(model).__name__))
    verdict = graphs.verdict(model.training, torch.is_grad_enabled())
    if graphs.lasting_refusal or verdict.is_resting() or not graphs.lock.acquire(blocking=False):
        return eager(*args, **kwargs)
    try:
        graphs.begin_call()
        trace, lessons = Trace(graphs), graphs.lessons
        result = trace.run(eager, args, kwargs)
        if has_learnt := graphs.lessons > lessons:
            graphs.sealed = sealed_calls(model)
        if graphs.lasting_refusal:
            graphs.drop_captures()
        if refusal := graphs.lasting_refusal or graphs.refusal:
            verdict.report(refusal)
        if trace.replays:
            verdict.note_replay()
        elif not graphs.was_busy:
            verdict.note_eager_call(refusal or trace.reason or _too_small(model), has_learnt)
        return result
    finally:
        graphs.lock.release()


def _is_watched() -> bool:
    """Whether something has to see the model's own calls: an outer trace, tuning or a mode."""
    if active_trace.get() is not None or noted_calls.get() is not None:
        return True
    modes = map(private.function_mode_at, range(private.count_function_modes()))
    return not all(isinstance(mode, private.DeviceMode) for mode in modes)


def _too_small(model: nn.Module) -> str | None:
    """The reason that is left if nothing was in the way. A model on a CPU needs none."""
    kinds = (parameter.device.type for parameter in model.parameters())
    is_on_gpu = next(kinds, None) == recorder.Recorder.device_type
    return "it has too few sparse layers to gain" if is_on_gpu else None
