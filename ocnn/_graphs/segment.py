"""A run of deferred calls, from a sparse layer to whatever first needs a value."""

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ocnn._backends import launch_settings
from ocnn._fusion import are_classes_unpatched
from ocnn._graphs.capture import Capture
from ocnn._graphs.context import Context, probes_of
from ocnn._graphs.history import Lesson, Node, memory_of
from ocnn._graphs.operands import TOO_FEW_ROWS, Operands
from ocnn._graphs.pending import become, placeholder
from ocnn._graphs.pool import Pool
from ocnn._graphs.replay import Replay
from ocnn._graphs.steps import Input, Reference, Value, leaves, run_each
from ocnn._runtime import NotDeferrable, Op
from ocnn._voxels import Reach, VoxelSet

# A lighter segment costs the host more as a graph than it does eagerly.
_MIN_WEIGHT = 4


class Segment:
    """Follows the model's history, and hands out placeholders for as long as it knows the way.

    From the first new call on it *learns*: calls then run at once, and are added to the history.
    While it follows, the graph that took this way last time is launched ahead of the model.

    Attributes:
        shortcuts: Those of the graph that runs ahead, while they may be taken.
        is_over: Whether a call has run that the segment cannot go on from.
    """

    def __init__(self, root: Node, context: Context, pool: Pool, owner: Any) -> None:
        self.node, self.context, self._pool, self._owner = root, context, pool, owner
        self.operands = Operands(context.device)
        self.is_learning = self.is_over = False
        self._placeholders: list[weakref.ref] = []
        self._ahead: Capture | None = None
        self.shortcuts: dict[tuple, Any] | None = None
        self._probes = probes_of(context.device)
        self._answers = list(map(operator.call, self._probes))
        self.settings = launch_settings()

    def add(self, op: Op, args: tuple, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """The call's result. Raises `NotDeferrable` before calling `run`, if it must end here."""
        if not self.has_same_context():
            raise NotDeferrable("it switches streams, autocast or gradients")
        operands, known = self.operands, len(self.operands.loaded)
        key = _checked(operands.key_of_call, op, args, kwargs)
        if len(operands.loaded) > known and self.node.written:
            new = operands.tensors(list(operands.loaded)[known:])
            if self.is_disturbed_by(new, only_reads=True):
                raise NotDeferrable("it computes with running statistics that it has updated")
        node = self.node.children.get(key)
        if node is None:
            return self._learn(key, op, args, kwargs, run)
        self.node.misses = 0
        if isinstance(node, str):
            raise NotDeferrable(node)

        tensors = []
        for value in node.results:
            if value.extent is not None and value.extent.rows(operands.counts) < 2:
                raise NotDeferrable(TOO_FEW_ROWS)
            tensors.append(self.result(value, args[0] if op.is_in_place else None))
        self._move_to(node)
        return tensors[0] if node.pack is None else node.pack(args, tensors)

    def reach(self, voxels: VoxelSet, reach: Reach) -> VoxelSet:
        """`reach.of(voxels)`, which the graph that runs ahead has found if it expected the call."""
        operands, parent = self.operands, self.node
        if len(voxels) < 2:
            return reach.of(voxels)
        key = operands.key_of_reach(voxels, reach)
        if (found := operands.derived.get(key[:2])) is not None:
            return found
        if not isinstance(node := parent.children.get(key), Node):
            node = Node(parent)
            node.inputs, node.slots = len(operands.inputs) + 1, len(operands.counts) + 1
            parent.add(key, node)
            self._pool.graphs.note_lesson()
        self.is_over = True
        self._move_to(node)
        if self._ahead is not None and self.has_same_context():
            found = self._ahead.derived_set(operands.loaded[key[0]].root, len(operands.inputs))
        if found is None:
            self._retreat()
            try:
                found = reach.of(voxels)
            except BaseException:
                self.node = parent
                raise
        operands.add_derived(found, key[0], reach)
        self.is_over = False
        return found

    def result(self, value: Value, edited: Any) -> Tensor:
        """A new placeholder, or the one that a step has `edited` in place."""
        if edited is not None:
            edited._value = value
            return edited
        operands = self.operands
        pending = placeholder(value, value.shape(operands.counts), operands.device, self._owner)
        self._placeholders.append(weakref.ref(pending))
        return pending

    def has_same_context(self) -> bool:
        return list(map(operator.call, self._probes)) == self._answers

    def is_resident_of_graph(self, index: int) -> bool:
        """Whether an input is the very tensor that the graph which runs ahead was made for."""
        originals = self._ahead.residents.originals if self._ahead else {}
        return originals.get(index) is self.operands.inputs[index]

    def is_disturbed_by(self, tensors: Iterable[Tensor], only_reads: bool) -> bool:
        """Whether a call on these would see, or change, what the deferred ones have yet to do."""
        operands, ahead = self.operands, self._ahead
        try:
            memory = set(map(memory_of, tensors))
        except (RuntimeError, NotImplementedError):  # It is sparse, or wraps another tensor.
            return True
        if not memory:
            return False
        if ahead is None:
            indices = self.node.written if only_reads else range(len(operands.inputs))
            return not memory.isdisjoint(map(memory_of, operands.tensors(indices)))
        if only_reads:
            return not memory.isdisjoint(ahead.residents.written_memory)
        loaded = map(memory_of, operands.tensors(operands.loaded))
        return not (memory.isdisjoint(ahead.residents.memory) and memory.isdisjoint(loaded))

    def finish(self) -> bool:
        """Turns each placeholder that is still alive into its result. True if a graph did that."""
        self.shortcuts = None
        if self.is_learning or self.node.parent is None:
            return False
        operands, node, alive = self.operands, self.node, self._alive()
        del operands.inputs[node.inputs :], operands.counts[node.slots :]
        needed = list(alive)
        for value in needed:
            if value.base is not None and value.base not in needed:
                needed.append(value.base)
        exposed = frozenset(value for value in needed if value.base is None)

        def deliver(value: Value, tensor: Tensor) -> Tensor:
            return become(alive[value], tensor) if value in alive else tensor

        with self.context.applied():
            capture = self._capture_for(exposed) if node.weight >= _MIN_WEIGHT else None
            if capture is None:
                self._compute(alive)
                return False
            replay = Replay(capture, operands, self.context)
            values = replay.results(deliver)
            self._pool.occupy(replay)
            # A view is taken anew, so that it shares the memory of what it is a view of.
            for step in node.steps() if len(needed) > len(exposed) else ():
                if any(value.base is not None and value in needed for value in step.results):
                    step.run(values)
                    values.update({one: deliver(one, values[one]) for one in step.results})
        return True

    def _capture_for(self, exposed: frozenset[Value]) -> Capture | None:
        """One whose forward graphs have all been launched."""
        track = self._pool.track_of(self.node, exposed, self.operands)
        if track is None or track.capture is not self._ahead or not track.is_current:
            self._retreat()
        if track is None:
            return None
        capture = self._ahead or self._pool.start(track, self.operands, self.context)
        self._ahead = None
        if capture is not None:
            capture.advance(self.operands)
        return capture

    def _move_to(self, node: Node) -> None:
        self.node, ahead = node, self._ahead
        if node.depth == 1:
            ahead = self._ahead = self._pool.start_likely(node, self.context)
        if ahead is None:
            return
        path = ahead.program.path
        if (
            node.depth > len(path)
            or path[node.depth - 1] is not node
            or (node.inputs >= ahead.awaited_inputs and not ahead.advance(self.operands))
        ):
            self._retreat()
        elif node.depth == 1 and ahead.residents.are_unchanged() and are_classes_unpatched():
            self.shortcuts = ahead.shortcuts

    def _retreat(self) -> None:
        if self._ahead is not None:
            self._ahead.undo()
            self._ahead = self.shortcuts = None

    def _learn(self, key: Any, op: Op, args: tuple, kwargs: dict, run: Callable[[], Any]) -> Any:
        parent, operands = self.node, self.operands
        if not parent.is_worth_learning(key):
            raise NotDeferrable(f"it calls {op.name} with an argument that keeps changing")
        self._pool.graphs.note_lesson()
        if not self.is_learning:
            alive, self.is_learning = self._alive(), True
            with self.context.applied():
                self._compute(alive)
            for value, tensor in alive.items():
                operands.track(tensor, value)
        try:
            lesson = _checked(Lesson, parent, operands, op, args, kwargs)
        except NotDeferrable as refusal:
            parent.add(key, str(refusal))
            raise
        if any(extent and extent.rows(operands.counts) < 2 for extent in lesson.extents):
            raise NotDeferrable(TOO_FEW_ROWS)
        self.is_over = True
        try:
            result = run()
        except Exception as error:
            if not isinstance(error, torch.OutOfMemoryError):  # The model may catch it every time.
                parent.add(key, f"its call of {op.name} has raised an error")
            raise
        tensors = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        try:
            self.node = _checked(lesson.node, None if op.role == "count" else result)
        except NotDeferrable as refusal:
            parent.add(key, str(refusal))
            return result
        parent.add(key, self.node)
        for tensor, value in zip(tensors, self.node.results, strict=False):
            operands.track(tensor, value)
        self.is_over = False
        return result

    def _alive(self) -> dict[Value, Any]:
        found = (reference() for reference in self._placeholders)
        return {pending._value: pending for pending in found if pending is not None}

    def _compute(self, alive: dict[Value, Any]) -> None:
        """Runs the deferred steps eagerly, on their true rows."""
        self._retreat()
        values: dict[Reference, Any] = {Input(i): one for i, one in enumerate(self.operands.inputs)}
        for step in run_each(self.node.steps(), values, alive):
            values.update({v: become(alive[v], values[v]) for v in step.results if v in alive})


def _checked(function: Callable[..., Any], *args: Any) -> Any:
    """Bad operands fail here in any number of ways. Run eagerly, the call gives its own error."""
    try:
        return function(*args)
    except NotDeferrable:
        raise
    except Exception as error:
        raise NotDeferrable(f"a call has operands that no graph takes ({error})") from None
