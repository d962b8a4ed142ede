"""Decides for each call of a graphed model whether to replay, to capture, or to run eagerly."""

import functools
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import nn

from ocnn._graphs.call import Call
from ocnn._graphs.capacity import Room
from ocnn._graphs.capture import BadBatch, Capture
from ocnn._graphs.model_state import ModelState, check_no_hooks
from ocnn._graphs.node import Replay
from ocnn._graphs.recorder import Recorder
from ocnn._graphs.refusal import NotGraphable
from ocnn._ops import noted_calls
from ocnn._runtime import Mode, current_mode, is_padding_active, why_not_triton

_Model = TypeVar("_Model", bound=nn.Module)

# A capture takes as long as some tens of calls. So after the first few, there may be one more for
# each so many calls, and calls that would need another run eagerly.
_FREE_CAPTURES = 12
_CALLS_PER_CAPTURE = 25
_MAX_GRAPHS = 8
_MAX_KINDS = 64

_log = logging.getLogger("ocnn.graphs")
# Stands for the result of a call that was not replayed, since a model may return None.
_EAGER: Any = object()


def graphed(model: _Model) -> _Model:
    """Makes a model run as CUDA graphs, so that the GPU no longer waits for Python.

    The model is changed in place, and is called as before, with any octree. Its parameters,
    `state_dict`, training mode and hooks of its own stay as they are, and so do autocast, the loss
    and the optimiser. Its outputs are new tensors of their true length.

    A graph works on levels that are padded to a fixed size. If the model does anything that padding
    or replaying would change, such as a mean over rows, it runs eagerly, and a warning says why. On
    a CPU it always runs eagerly.

    Args:
        model: A module whose `forward` takes one `Octree`, and otherwise tensors and plain values.
            It may return tensors in tuples, lists and dicts.

    Returns:
        The same model. `del model.forward` undoes the change, and the garbage collector then frees
        the graphs.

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
    if isinstance(model, nn.parallel.DistributedDataParallel):
        graphed(model.module)  # The wrapper has to do its bookkeeping on every call.
    elif not isinstance(own := vars(model).get("forward"), GraphedForward):
        model.forward = GraphedForward(model, own)
    return model


class GraphedForward:
    """Takes the place of a model's `forward`. A copy or a pickle of it starts without graphs.

    Args:
        own_forward: The function that the model had as an attribute, if it had one.
    """

    def __init__(self, model: nn.Module, own_forward: Callable[..., Any] | None = None) -> None:
        self._model, self._own_forward = model, own_forward
        self._lock = threading.Lock()
        self._rooms: dict[Hashable, Room] = {}
        self._captures: dict[Hashable, Capture] = {}
        self._recorder: Recorder | None = None
        self._last_replay: Callable[[], Replay | None] = lambda: None
        # The pairs of training mode and gradient mode in which the model cannot be graphed.
        self._eager_modes: set[tuple[bool, bool]] = set()
        self._failures: dict[Hashable, str] = {}
        self._reported: set[str] = set()
        self._calls = self._attempts = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphedForward, (self._model, self._own_forward)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The eager `forward`. `inspect.signature` follows this attribute."""
        return self._own_forward or type(self._model).forward.__get__(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_mode() is not Mode.EAGER or _is_observed() or self._is_in_use():
            return self.__wrapped__(*args, **kwargs)
        mode = self._model.training, torch.is_grad_enabled()
        if mode in self._eager_modes or not self._lock.acquire(blocking=False):
            return self.__wrapped__(*args, **kwargs)
        result, reason, is_lasting = _EAGER, None, False
        try:
            if call := Call.of(args, kwargs):
                result = self._replay(call, mode)
        except NotGraphable as refusal:
            reason, is_lasting = str(refusal), isinstance(refusal, _ModelNotGraphable)
        finally:
            self._lock.release()
        if result is _EAGER:
            # If the call itself is wrong, this raises the model's own error, and nothing is noted.
            result = self.__wrapped__(*args, **kwargs)
            if reason:
                self._report(reason, mode if is_lasting else None)
        return result

    def _is_in_use(self) -> bool:
        """The graphs share their memory, so none may run between a pass and its backward pass."""
        replay = self._last_replay()
        return replay is not None and replay.is_waiting

    def _replay(self, call: Call, mode: tuple[bool, bool]) -> Any:
        self._calls += 1
        capture = None if call.is_degenerate else self._start(call)
        if capture is None:
            return _EAGER
        if not capture.needs_grad:
            return capture.result(capture.outputs(call))
        reason = "its backward pass is repeated, batched or differentiated"
        replay = Replay(capture, call, functools.partial(self._report, reason, mode))
        self._last_replay = weakref.ref(replay)
        return capture.result(replay.run())

    def _start(self, call: Call) -> Capture | None:
        """Replays a forward graph, which is captured first if need be. None if there is none."""
        if call.device.type == "cuda" and (reason := why_not_triton(call.device)):
            raise NotGraphable(reason)
        kind = self._model.training, call.kind
        if (room := self._rooms.get(kind)) is None:
            if len(self._rooms) >= _MAX_KINDS:
                del self._rooms[next(k for k in self._rooms if k not in self._captures)]
            room = self._rooms[kind] = Room()
        if kind in self._captures and not self._captures[kind].has_latest_kernels():
            self._attempts -= len(self._captures)  # Capturing these again is no fault of the model.
            self._drop_graphs()
        suits = room.suits(call.counts)
        if not (suits and kind in self._captures):
            self._renew(kind, call, room, suits)
        for _ in range(2):
            capture = self._captures.get(kind)
            if capture is None or self._recorder is None or not capture.serves(call):
                break
            self._recorder.follow_last_use()
            if capture.start(call):
                return capture
            self._renew(kind, call, room, suits=True)
        return None

    def _renew(self, kind: Hashable, call: Call, room: Room, suits: bool) -> None:
        """Captures a kind of call anew, unless there have been too many captures."""
        check_no_hooks(self._model)
        if kind in self._failures:
            raise NotGraphable(self._failures[kind])
        if self._attempts >= _FREE_CAPTURES + self._calls // _CALLS_PER_CAPTURE:
            too_often = "its arguments or attributes change too often to capture them all"
            raise NotGraphable(next(iter(self._failures.values()), too_often))
        self._attempts += 1
        # A pool never gives memory back, so an outdated graph takes the others with it.
        if kind in self._captures or len(self._captures) >= _MAX_GRAPHS:
            self._drop_graphs()
        if not suits:
            fixed = [t for i, t in call.tensors.items() if i not in call.extents]
            tensors = *ModelState(self._model).tensors, *fixed
            room.resize([call.octree.batch_size, *(size for t in tensors for size in t.shape)])
        self._capture(kind, call, room.capacities)

    def _capture(self, kind: Hashable, call: Call, capacities: list[int]) -> None:
        _log.info("Capturing %s for %s rows.", type(self._model).__name__, capacities)
        if self._recorder is None or self._recorder.device != call.device:
            self._drop_graphs()
            self._recorder = Recorder(call.device)
        try:
            with torch.inference_mode(False), torch.no_grad():
                capture = Capture(self._model, self.__wrapped__, call, capacities, self._recorder)
        except Exception as error:
            _log.debug("The capture failed.", exc_info=True)
            self._drop_graphs()
            if isinstance(error, BadBatch | torch.OutOfMemoryError):
                return
            if isinstance(error, NotGraphable):
                raise _ModelNotGraphable(str(error)) from None
            # The fault may lie with this kind of call alone, so others are still tried.
            first_line = str(error).partition("\n")[0].rstrip(".")
            self._failures[kind] = next(
                iter(self._failures.values()), f"it fails on padded rows: {first_line}"
            )
            raise NotGraphable(self._failures[kind]) from None
        self._captures[kind] = capture

    def _drop_graphs(self) -> None:
        for capture in self._captures.values():
            capture.release()
        self._captures.clear()
        self._recorder = None

    def _report(self, reason: str, eager_mode: tuple[bool, bool] | None) -> None:
        """Warns once of each reason. From now on, calls in `eager_mode` are not even tried."""
        if eager_mode is not None:
            self._eager_modes.add(eager_mode)
            self._drop_graphs()
        if reason not in self._reported:
            self._reported.add(reason)
            name = type(self._model).__name__
            warnings.warn(
                f"{name} runs eagerly and not as a CUDA graph, because {reason}.", stacklevel=2
            )


class _ModelNotGraphable(NotGraphable):
    """The model itself, and not just this call, cannot be graphed."""


def _is_observed() -> bool:
    """Whether something has to see the model's own calls: an outer graph, tuning, or autograd."""
    return (
        is_padding_active()
        or noted_calls.get() is not None
        or torch.is_anomaly_enabled()
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    )
