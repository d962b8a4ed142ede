"""Watches one call of a model, defers what a graph may hold, and computes it when it is needed."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ocnn._backends import launch_settings
from ocnn._graphs import recorder
from ocnn._graphs.context import Context
from ocnn._graphs.functions import COUNT, DROPPED, METADATA, call_of, only_reads
from ocnn._graphs.pending import spread_nets
from ocnn._graphs.pool import Graphs
from ocnn._graphs.segment import Segment
from ocnn._graphs.steps import leaves
from ocnn._runtime import NotDeferrable, Op, active_trace, outside_compiled_graphs, private
from ocnn._voxels import Reach, VoxelSet

_MULTIPLYING = ("conv", "chains", "linear", "product")
_READ_TOO_EARLY = (
    "ocnn.graphed had put off computing a tensor that went straight to compiled code. Pass "
    "tensor.contiguous(), which computes it. Until then, later calls of this model run eagerly."
)


class Trace(TorchFunctionMode):
    """Only one of our layers begins a segment, since only they know what the rows are.

    Attributes:
        replays: The number of segments that were replayed.
        reason: Why the first segment that ended early did so, or why none began.
    """

    def __init__(self, graphs: Graphs) -> None:
        spread_nets()
        self._graphs = graphs
        self._segment: Segment | None = None
        self._modes = 0
        self._taken: list[dict[str, Any]] | None = None
        self._is_watching = True
        self.replays = 0
        self.reason: str | None = None

    def run(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        token = active_trace.set(self)
        try:
            with self:
                self._modes = private.count_function_modes()
                return forward(*args, **kwargs)
        except RuntimeError as error:
            if self._segment is not None and "data pointer" in str(error):
                self._graphs.lasting_refusal = "compiled code reads its features directly"
                error.add_note(_READ_TOO_EARLY)
            raise
        finally:
            for state in self._taken or ():
                state.pop(private.CALL_OVERRIDE, None)
            active_trace.reset(token)
            self.flush(None)

    def flush(self, reason: str | None) -> None:
        """Ends the segment, so that every tensor has its values."""
        segment, self._segment = self._segment, None
        self.reason = self.reason or reason
        if segment is not None:
            self._check_settings(segment)
            self.replays += self.untraced(segment.finish, (), {})

    def call(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The way in for our layers."""
        return self.unwatched(self._call, (op, args, kwargs), {})

    def segment_with_shortcuts(self) -> Segment | None:
        """None too under a mode of the model's own, which has to see the calls."""
        segment = self._segment
        if segment is None or segment.shortcuts is None:
            return None
        return segment if private.count_function_modes() == self._modes else None

    def reach(self, voxels: VoxelSet, reach: Reach) -> VoxelSet:
        """The way in for a layer that makes voxels."""
        if (segment := self._segment) is None:
            return reach.of(voxels)
        try:
            return segment.reach(voxels, reach)
        finally:
            if segment.is_over:
                self.flush(None)

    def unwatched(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if not self._is_watching:
            return function(*args, **kwargs)
        mode = private.pop_function_mode()
        if mode is not self:
            private.push_function_mode(mode)
            self.flush("it watches its own calls of PyTorch")
            return self.untraced(function, args, kwargs)
        self._is_watching = False
        try:
            return function(*args, **kwargs)
        finally:
            self._is_watching = True
            private.push_function_mode(self)

    def untraced(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Calls a function within which our layers simply run."""
        token = active_trace.set(None)
        try:
            return function(*args, **kwargs)
        finally:
            active_trace.reset(token)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _uncompiled(self, func, types, args, kwargs)
        if func in METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        token = active_trace.set(None)
        try:
            return self._intercept(func, args, kwargs or {})
        finally:
            active_trace.reset(token)

    def _call(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        run = functools.partial(op.function, *args, **kwargs)
        if active_trace.get() is not self:
            return run()
        token = active_trace.set(None)
        try:
            result = _CUT if self._segment is None else self._add(op, args, kwargs, run)
            if result is _CUT and self._begin(args, kwargs):
                result = self._add(op, args, kwargs, run)
                self._open_shortcuts()
            return run() if result is _CUT else result
        finally:
            active_trace.reset(token)

    def _intercept(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if (segment := self._segment) is None:
            return func(*args, **kwargs)
        value_of = segment.operands.value_of
        is_ours = bool(args) and value_of(args[0]) is not None
        is_ours = is_ours or any(map(value_of, leaves((args, kwargs))))
        # A shortcut's linear layer may read the segment's input.
        is_wanted = is_ours or (
            func is linear and bool(args) and segment.operands.has_rows(args[0])
        )
        call = call_of(func, args, kwargs) if is_wanted or func is Tensor.add_ else None
        if call is not None and (is_wanted or call[0] is COUNT):
            if call[0] is DROPPED:  # Its mask has been drawn.
                func, args, kwargs = DROPPED.function, *call[1:]
            run = functools.partial(func, *args, **kwargs)
            result = self._add(*call, run)
            return run() if result is _CUT else result
        tensors = (leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if is_ours or segment.is_disturbed_by(tensors, only_reads(func, kwargs)):
            name = getattr(func, "__name__", func)
            name = func.__self__.__name__ if name in ("__get__", "__set__") else name
            self.flush(f"it calls {name}, which a graph cannot hold")
        return func(*args, **kwargs)

    def _add(self, op: Op, args: tuple, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """The call's result, or `_CUT` if the segment has ended before it."""
        segment = self._segment
        assert segment is not None
        try:
            if op.role in _MULTIPLYING:
                self._check_settings(segment)
            return segment.add(op, args, kwargs, run)
        except NotDeferrable as refusal:
            reason = str(refusal)
        finally:
            if segment.is_over:
                self.flush(None)
        self.flush(reason)
        return _CUT

    def _begin(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        operands = itertools.chain(args, kwargs.values())
        device = next((one.device for one in operands if isinstance(one, Tensor)), None)
        if device is None or device.type != recorder.Recorder.device_type:
            return False
        context = Context.present(device)
        observed = "it is checkpointed, transformed or debugged" if context.is_observed else None
        if reason := observed or recorder.Recorder.why_not(device):
            self.reason = self.reason or reason
            return False
        root = self._graphs.root((context[:4], launch_settings()))
        self._segment = Segment(root, context, self._graphs.pool(device, self.replays), self)
        return True

    def _open_shortcuts(self) -> None:
        """A module calls this attribute if it has one. It is set for one call, to spare copies."""
        if self._taken is None and self._segment and self._segment.shortcuts is not None:
            sealed, key = self._graphs.sealed, private.CALL_OVERRIDE
            self._taken = [state for state, call in sealed if state.setdefault(key, call) is call]

    def _check_settings(self, segment: Segment) -> None:
        """They belong to the process, so they cannot be set back for a call that was deferred."""
        if launch_settings() != segment.settings:
            self._graphs.lasting_refusal = "it changes PyTorch's precision settings as it runs"


_CUT: Any = object()


@outside_compiled_graphs
def _uncompiled(trace: Trace, *args: Any) -> Any:
    return trace.__torch_function__(*args)
