"""Which graphs a model keeps, how large they are, and when it captures others or gives up."""

import functools
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from ocnn._graphs import recorder
from ocnn._graphs.capture import Capture, Patterns
from ocnn._graphs.context import Context
from ocnn._graphs.history import Node
from ocnn._graphs.operands import TOO_FEW_ROWS, Operands
from ocnn._graphs.program import Program
from ocnn._graphs.replay import Replay
from ocnn._graphs.steps import Value
from ocnn._runtime import join_stream
from ocnn._tuner import shared_tuner

# A capture takes as long as some tens of calls. So after the first few calls that capture, there
# may be one more for each so many calls, and segments that would need another run eagerly.
_FREE_CAPTURES = 12
_CALLS_PER_CAPTURE = 25
_MAX_CAPTURES_IN_POOL = 8
_MAX_TRACKS = 64
# A model that takes new ways all the time would fill the memory with its history.
_MAX_LESSONS = 20_000
# A backward pass that the graphs cannot serve repeats the forward pass.
_FREE_MISSES = 2
_REPLAYS_PER_MISS = 4

_log = logging.getLogger("ocnn.graphs")


class Graphs:
    """All that is kept for one model. It does not refer to the model.

    Attributes:
        lock: Held during a call. Other threads run the model eagerly meanwhile.
        refusal: Why a segment of the present call could not use a graph.
        was_busy: Whether one could not since an earlier call still awaits its backward pass.
        lasting_refusal: Why no call can.
        sealed: The attributes of each module that has shortcuts, and what calls it by those.
        lessons: The number of nodes in the history.
    """

    def __init__(self, name: str) -> None:
        self.name, self.lock = name, threading.Lock()
        self.refusal: str | None = None
        self.lasting_refusal: str | None = None
        self.sealed: list[tuple[dict[str, Any], Callable[..., Any]]] = []
        self.was_busy = False
        reported: set[str] = set()
        self.verdict = functools.cache(lambda is_training, with_grad: Verdict(name, reported))
        self.calls = self.lessons = self._attempts = self._last_attempt = 0
        self._roots: dict[Hashable, Node] = {}
        self._pools: dict[tuple[torch.device, int], Pool] = {}
        self.recorder_on = functools.cache(lambda device: recorder.Recorder(device))

    def begin_call(self) -> None:
        self.calls += 1
        self.refusal, self.was_busy = None, False
        if self.lessons > _MAX_LESSONS:
            self._roots, self._pools, self.lessons = {}, {}, 0

    def root(self, kind: Hashable) -> Node:
        return self._roots.get(kind) or self._roots.setdefault(kind, Node())

    def pool(self, device: torch.device, position: int) -> "Pool":
        """For the segment that a call replays after `position` others."""
        key = device, position
        return self._pools.get(key) or self._pools.setdefault(key, Pool(self, device))

    def note_lesson(self) -> None:
        self.lessons += 1

    def grant_capture(self) -> bool:
        if self._last_attempt != self.calls:
            if self._attempts >= _FREE_CAPTURES + self.calls // _CALLS_PER_CAPTURE:
                return False
            self._attempts, self._last_attempt = self._attempts + 1, self.calls
        return True

    def forgive_capture(self) -> None:
        """The next one is no fault of the model's."""
        self._attempts = max(0, self._attempts - 1)

    def drop_captures(self) -> None:
        for pool in self._pools.values():
            if pool.is_free:
                pool.drop_captures()


class Track:
    """What is known of the calls that end at one node, and keep the same results alive.

    Attributes:
        is_current: Whether `capture` is to serve the call that was noted last.
        refusal: Why they run eagerly, if they do.
    """

    def __init__(self, end: Node, exposed: frozenset[Value]) -> None:
        self.end, self.exposed, self.sizer = end, exposed, Sizer()
        self.capture: Capture | None = None
        self.refusal: str | None = None
        self.patterns: Patterns | None = None
        self.has_room = False
        self.replays = self._misses = 0

    @property
    def is_current(self) -> bool:
        return self.has_room and self.is_captured

    @property
    def is_captured(self) -> bool:
        capture = self.capture
        return capture is not None and self.patterns in (None, capture.patterns)

    def note_miss(self, patterns: Patterns | None) -> None:
        """A backward pass was not served. A plain one fills in `patterns` as it goes on."""
        self._misses += 1
        self.patterns = patterns or self.patterns
        if self._misses > _FREE_MISSES + self.replays // _REPLAYS_PER_MISS:
            self.refusal = "its backward pass is repeated, differentiated or keeps changing"


class Pool:
    """Captures that share memory, so that none may run between a pass and its backward pass."""

    def __init__(self, graphs: Graphs, device: torch.device) -> None:
        self.graphs: Graphs = weakref.proxy(graphs)
        self._device = device
        self._tracks: dict[Hashable, Track] = {}
        # By the first call of a segment: the track that it took last, and whether it did before.
        self._likely: dict[Node, tuple[Track, bool]] = {}
        self._memory: Any = None
        self._replays: weakref.WeakSet[Replay] = weakref.WeakSet()
        self._last_replay: Callable[[], Replay | None] = lambda: None
        self._last_stream: int | None = None

    @property
    def is_free(self) -> bool:
        replay = self._last_replay()
        return replay is None or not replay.awaited

    def occupy(self, replay: Replay) -> None:
        self._last_replay = weakref.ref(replay)
        self._replays.add(replay)

    def start_likely(self, first: Node, context: Context) -> Capture | None:
        """The capture that a segment with this first call will probably turn out to be."""
        track, is_steady = self._likely.get(first, (None, False))
        if track is None or not is_steady or track.refusal or not self._is_ready():
            return None
        return self._started(track.capture, context.stream) if track.is_captured else None

    def track_of(self, end: Node, exposed: frozenset[Value], operands: Operands) -> Track | None:
        """Notes a finished segment. None if it has to run eagerly."""
        if not self.is_free:
            self.graphs.was_busy = True
            return None
        if (track := self._tracks.get((end, exposed))) is None:
            if len(self._tracks) >= _MAX_TRACKS:
                del self._tracks[next(k for k, one in self._tracks.items() if not one.capture)]
            track = self._tracks[end, exposed] = Track(end, exposed)
        if track.refusal:
            self.graphs.refusal = track.refusal
            if track.capture is not None:
                self.drop_captures()
            return None
        first = end.first
        self._likely[first] = track, self._likely.get(first, (track,))[0] is track
        has_keys = track.capture is None or track.capture.has_room_for_keys(operands.inputs)
        track.has_room = track.sizer.suits(operands.counts) and has_keys
        track.replays += 1
        return track

    def start(self, track: Track, operands: Operands, context: Context) -> Capture | None:
        """The track's capture, which is made first if need be."""
        if self._is_ready() and not track.is_current:
            self._renew(track, operands, context)
        return self._started(track.capture, context.stream) if track.is_current else None

    def drop_captures(self) -> None:
        """A pool never gives memory back, so an outdated graph takes the others with it."""
        for track in self._tracks.values():
            track.capture = None
        for replay in self._replays:  # An old loss may still refer to one.
            replay.capture = None
        self._memory = None

    def _is_ready(self) -> bool:
        """Also drops the captures once faster kernels may have been compiled or found."""
        if not self.is_free:
            return False
        shared_tuner.keep_up()
        captures = (track.capture for track in self._tracks.values() if track.capture)
        if any(capture.revision != shared_tuner.revision for capture in captures):
            self.drop_captures()
            self.graphs.forgive_capture()
        return True

    def _renew(self, track: Track, operands: Operands, context: Context) -> None:
        graphs = self.graphs
        if not graphs.grant_capture():
            graphs.refusal = "its calls change too often to capture them all"
            return
        captures = sum(one.capture is not None for one in self._tracks.values())
        if track.capture is not None or captures >= _MAX_CAPTURES_IN_POOL:
            self.drop_captures()
        program = Program(track.end, track.exposed, operands)
        if not track.has_room:
            track.sizer.resize(program.fixed_rows)
            track.has_room = True
        steps, capacities = len(track.end.steps()), track.sizer.capacities
        _log.info("Capturing %d calls of %s, for %s rows.", steps, graphs.name, capacities)
        patterns = list(track.patterns or [(True,) * len(part.outputs) for part in program.parts])
        try:
            own = graphs.recorder_on(self._device)
            self._memory = self._memory or own.new_memory()
            with torch.inference_mode(False), torch.no_grad():
                capture = Capture(
                    program, operands, context, capacities, patterns, own, self._memory
                )
        except Exception as error:
            _log.debug("The capture failed.", exc_info=True)
            self.drop_captures()
            if isinstance(error, torch.OutOfMemoryError):
                graphs.refusal = "its graphs did not fit in the GPU's memory"
                graphs.drop_captures()
                track.sizer = Sizer()
            else:
                first_line = str(error).partition("\n")[0].rstrip(".")
                graphs.refusal = track.refusal = f"it cannot be captured: {first_line}"
            return
        capture.on_miss = _weakly(track.note_miss)
        track.capture = capture

    def _started(self, capture: Capture | None, stream: int) -> Capture | None:
        """Makes the current stream wait, if the pool's graphs last ran on another."""
        assert capture is not None
        last, self._last_stream = self._last_stream, stream
        if last is not None and last != stream:
            current = join_stream(self._device.index, last)
            for track in self._tracks.values():
                for tensor in track.capture.memory() if track.capture else ():
                    tensor.record_stream(current)
        capture.start()
        return capture


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """A cycle would keep the graphs' memory until the collector runs."""
    reference = weakref.WeakMethod(method)
    return lambda *args: (reference() or (lambda *_: None))(*args)


# How much room a graph has for each count of rows, and when that room has to change

# Of the first capture and of each later one. Batches of one size waste little, and growing ones
# need few captures.
_HEADROOM = (1.04, 1.2, 1.3)
# Small levels vary most, and rows cost next to nothing there.
_SPARE_ROWS = 256
# Graphs shrink when this many calls in a row use less than half of their room. The number doubles
# each time, so that sizes that come and go stop causing captures.
_FIRST_PATIENCE = 50


class Sizer:
    """Follows the counts of one segment, and chooses capacities for them."""

    def __init__(self) -> None:
        self.capacities: list[int] = []
        self._largest: list[int] = []
        self._growths = 0
        self._small_calls: list[list[int]] = []
        self._patience = _FIRST_PATIENCE

    def suits(self, counts: list[int]) -> bool:
        """Notes a call, and tells whether the present capacities are to serve it."""
        self._largest = list(map(max, self._largest or counts, counts))
        if not self._holds(counts):
            return False
        if 2 * (sum(counts) + _SPARE_ROWS * len(counts)) > sum(self.capacities):
            self._small_calls.clear()
            return True
        self._small_calls.append(counts)
        if len(self._small_calls) < self._patience:
            return True
        self._largest = [max(column) for column in zip(*self._small_calls, strict=True)]
        self._patience *= 2
        return False

    def resize(self, fixed_rows: Iterable[int]) -> None:
        """Chooses capacities for the calls that were noted.

        They are odd, and no two extents or `fixed_rows` come out equal. So the length of a tensor
        tells which count applies to it.
        """
        headroom = _HEADROOM[min(self._growths, len(_HEADROOM) - 1)]
        taken, self.capacities = set(fixed_rows), []
        for count in self._largest:
            rows = int(count * headroom) + _SPARE_ROWS | 1
            while rows in taken or 8 * rows in taken:
                rows += 2
            taken.add(rows)
            self.capacities.append(rows)
        self._growths += 1
        self._small_calls.clear()

    def _holds(self, counts: list[int]) -> bool:
        return bool(self.capacities) and all(map(int.__lt__, counts, self.capacities))


# What comes of the calls in which nothing is replayed: a warning, and a rest from tracing

# A model that makes new calls for so long will hardly settle.
_MAX_LEARNING_CALLS = 12
# Tracing costs time. So after some calls in vain, twice as many are left out after each.
_CALLS_BEFORE_REST = 4
_LONGEST_REST = 64


class Verdict:
    """For the calls of one model in one pair of training mode and gradient mode."""

    def __init__(self, name: str, reported: set[str]) -> None:
        self._name, self._reported = name, reported
        self._eager_calls = self._rest = 0

    def is_resting(self) -> bool:
        """Whether this call is to run without a trace."""
        self._rest -= 1
        return self._rest >= 0

    def note_replay(self) -> None:
        self._eager_calls = 0

    def note_eager_call(self, reason: str | None, has_learnt: bool) -> None:
        """With no reason, or one that lies in the batch, it is not held against the model."""
        if reason is None or reason == TOO_FEW_ROWS:
            return
        self._eager_calls += 1
        if has_learnt and self._eager_calls <= _MAX_LEARNING_CALLS:
            return
        self._rest = min(int(2 ** min(self._eager_calls - _CALLS_BEFORE_REST, 30)), _LONGEST_REST)
        self.report("it keeps making new calls" if has_learnt else reason)

    def report(self, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            message = f"{self._name} runs eagerly and not as a CUDA graph, because {reason}."
            warnings.warn(message, stacklevel=2)
