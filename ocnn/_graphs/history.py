"""The sequences of calls that a model has made, as a tree, and how a new call is added to it."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from ocnn._fusion import ChainOperands, Norm
from ocnn._graphs.functions import TorchOp, elementwise
from ocnn._graphs.operands import Operands
from ocnn._graphs.steps import (
    Counter,
    Extent,
    Input,
    Step,
    Value,
    has_singular_constant,
    leaves,
    mapped,
)
from ocnn._runtime import NotDeferrable, Op

_MAX_BRANCHES = 32
# After so many new keys in a row at one place, an argument is taken to change with every call.
_MAX_MISSES = 2


class Node:
    """The end of one sequence. It holds no tensor.

    Attributes:
        step: The last call, or None if that did nothing but return its first operand or None.
        pack: Gives the call's result from its arguments and its result tensors.
        children: By the key of each call that has come next: its node, or why a graph cannot hold
            it.
        weight: How much of the host's time a replay would save. A convolution counts two.
        written: The indices of the inputs that the sequence updates.
        viewed: The values that share their memory with another.
    """

    def __init__(self, parent: "Node | None" = None) -> None:
        self.parent, self.children = parent, dict[Hashable, Node | str]()
        self.step: Step | None = None
        self.results: tuple[Value, ...] = ()
        self.pack: Any = None
        self.depth: int = parent.depth + 1 if parent else 0
        self.first: Node = parent.first if parent and parent.parent else self
        self.weight: int = parent.weight if parent else 0
        self.written: frozenset[int] = parent.written if parent else frozenset()
        self.viewed: frozenset[Value] = parent.viewed if parent else frozenset()
        self.inputs = self.slots = self.misses = 0
        self._last_miss: Hashable = None

    def path(self) -> list["Node"]:
        """From the first call to this one."""
        node, nodes = self, []
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def steps(self) -> list[Step]:
        return [node.step for node in self.path() if node.step is not None]

    def is_worth_learning(self, key: Hashable) -> bool:
        """Notes a key that is new here. False if so many were that it will hardly come again."""
        is_repeat, self._last_miss = key == self._last_miss, key
        self.misses += 1
        return self.parent is None or self.misses <= _MAX_MISSES or is_repeat

    def add(self, key: Hashable, child: "Node | str") -> None:
        if len(self.children) >= _MAX_BRANCHES:
            del self.children[next(iter(self.children))]
        self.children[key] = child


class Lesson:
    """One new call. Its operands are checked before it runs, and its results afterwards.

    What is found holds for all calls with its key, so they need not run to get their placeholders.
    """

    def __init__(
        self, parent: Node, operands: Operands, op: Op, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        self._parent, self._operands, self._op = parent, operands, op
        self._args, self._kwargs = args, kwargs
        self._template = mapped(operands.reference, (args, kwargs))
        self._tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self._with_rows = [tensor for tensor in self._tensors if operands.extent(tensor)]
        self._first = operands.value_of(args[0]) if args else None
        self._written = list(_written(self._template[0]))
        if any(tensor.device != operands.device for tensor in self._tensors):
            raise NotDeferrable(f"it uses a tensor that is not on {operands.device}")
        if any(not isinstance(one, Input) or one.index in operands.loaded for one in self._written):
            raise NotDeferrable("it computes with running statistics, and then updates them")
        self.extents = self._torch_extents(op) if isinstance(op, TorchOp) else self._declared()

    def node(self, result: Any) -> Node:
        """Raises `NotDeferrable` unless the result is one that a graph can give."""
        node, op, operands = Node(self._parent), self._op, self._operands
        node.inputs, node.slots = len(operands.inputs), len(operands.counts)
        is_in_place = op.is_in_place
        if result is None and op.role != "count":
            node.pack = lambda args, tensors: None
            return node
        if self._first is not None and result is self._args[0] and not is_in_place:
            node.pack = lambda args, tensors: args[0]
            return node

        tensors = [] if result is None else list(leaves(result))
        extents = self.extents if op.rows else [*self.extents] * len(tensors)
        if isinstance(op, TorchOp) and self._with_rows:
            self._require(op.rule(self._args, self._kwargs, self._with_rows, tensors[0]))
        node.results = tuple(map(self._value, tensors, extents, [is_in_place] * len(tensors)))
        is_singular = isinstance(op, TorchOp) and op.role != "norm"
        is_singular = is_singular and (op.is_singular or has_singular_constant(self._template))  # type: ignore[attr-defined]
        args, kwargs = self._template
        node.step = Step(op, args, kwargs, node.results, is_singular)
        node.weight += _weight(op, self._args)
        node.written |= {one.index for one in self._written}
        node.viewed |= {one for view in node.results if view.base for one in (view, view.base)}
        container = type(result)
        if not isinstance(result, Tensor):
            node.pack = lambda args, tensors: container(tensors) if tensors else args[0].tensor
        return node

    def _torch_extents(self, op: TorchOp) -> list[Extent | None]:
        extents = {self._operands.extent(tensor) for tensor in self._with_rows}
        self._require(len(extents) <= 1)
        if op.rule is not elementwise:  # A tensor of whole numbers could be a size.
            others = (leaf for leaf in leaves((self._args[1:], self._kwargs)))
            self._require(all(t.is_floating_point() for t in others if isinstance(t, Tensor)))
        if op.is_in_place and (self._first is None or self._first in self._parent.viewed):
            raise NotDeferrable("it edits in place a tensor whose memory is shared")
        return [next(iter(extents), None)]

    def _declared(self) -> Sequence[Extent | None]:
        assert self._op.rows is not None
        extent = self._operands.extent
        read, written = self._op.rows(*self._args, **self._kwargs)
        declared = {id(rows): extent(rows) for rows in written if isinstance(rows, Tensor)}
        declared |= {id(operand): extent(rows) for operand, rows in read}
        self._require(all(extent(tensor) == declared.get(id(tensor)) for tensor in self._tensors))
        return list(map(extent, written))

    def _value(self, tensor: Any, extent: Extent | None, is_in_place: bool) -> Value:
        operands = self._operands
        self._require(type(tensor) is Tensor and tensor.device == operands.device)
        self._require(extent is None or tensor.shape[:1] == (extent.rows(operands.counts),))
        owners = [one for one in self._tensors if memory_of(one) == memory_of(tensor)]
        base = self._first if owners and not is_in_place else None
        if base is None:
            self._require(tensor.is_contiguous() and (is_in_place or not owners))
        else:
            self._require(len(self._tensors) == 1)
        tail = tuple(tensor.shape[extent is not None :])
        return Value(extent, tail, tensor.dtype, tensor.requires_grad, base)

    def _require(self, condition: bool) -> None:
        if not condition:
            raise NotDeferrable(f"it calls {self._op.name} in a way that padding would change")


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that may overlap."""
    return tensor.untyped_storage().data_ptr()


def _written(operand: Any) -> Any:
    if isinstance(operand, Counter):
        yield operand.tensor
    elif isinstance(operand, Norm):
        yield from (one for one in operand[2:5] if operand.training and one is not None)
    elif isinstance(operand, tuple | list):
        for item in operand:
            yield from _written(item)


def _weight(op: Op, args: tuple) -> int:
    if op.role != "chains":
        return 2 if op.role == "conv" else 1
    chains: list[ChainOperands] = args[1]
    return sum(4 * len(chain.main) for chain in chains)
