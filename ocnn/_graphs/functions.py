"""Which of PyTorch's functions a graph may hold. Any other ends the segment, and runs eagerly.

Each is known by the function itself, and gives a row a result that depends on that row alone.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ocnn._fusion import Norm, normalize
from ocnn._graphs.steps import Counter
from ocnn._ops import gather_rows
from ocnn._runtime import Op, RowsOfCall, private, true_row_count

# From the arguments, the operands that have rows and the first result: whether rows stay apart.
Rule = Callable[[tuple, dict[str, Any], Sequence[Tensor], Tensor], bool]
Call = tuple[Op, tuple, dict[str, Any]]


@dataclass(eq=False)
class TorchOp(Op):
    """Its results have the rows of its operands.

    Attributes:
        is_singular: As for a `Step`.
    """

    rule: Rule = lambda *_: False
    is_singular: bool = False


def elementwise(args: tuple, kwargs: dict, rows: Sequence[Tensor], result: Tensor) -> bool:
    return all(operand.dim() == result.dim() for operand in rows)


def _on_channels(args: tuple, kwargs: dict, rows: Sequence[Tensor], result: Tensor) -> bool:
    """Only the first operand has rows, and it has other dimensions to work on."""
    return len(rows) == 1 and rows[0] is args[0] and args[0].dim() > 1


def _along(position: int, *names: str, default: int | None = None) -> Rule:
    """For a function whose arguments from `position` on name dimensions."""

    def rule(args: tuple, kwargs: dict, rows: Sequence[Tensor], result: Tensor) -> bool:
        given = dict(zip(names, args[position:], strict=False)) | kwargs
        named = [given.get(name, default) for name in names]
        dims = [d for one in named for d in (one if isinstance(one, tuple | list) else [one])]
        operands = args[0] if isinstance(args[0], tuple | list) else args[:1]
        rank = max(rows[0].dim(), result.dim()) if names == ("dim",) else rows[0].dim()
        return (
            {*map(id, operands)} == {*map(id, rows)}
            and bool(dims)
            and all(type(dim) is int and dim % rank for dim in dims)
        )

    return rule


def _product(args: tuple, kwargs: dict, rows: Sequence[Tensor], result: Tensor) -> bool:
    return _on_channels(args, kwargs, rows, result) and len(args) > 1 and args[1].dim() <= 2


def _layer_norm(args: tuple, kwargs: dict, rows: Sequence[Tensor], result: Tensor) -> bool:
    return _on_channels(args, kwargs, rows, result) and len(args[1]) < args[0].dim()


def _of_columns(args: tuple, kwargs: dict, rows: Sequence[Tensor], result: Tensor) -> bool:
    x, (first, *others) = args
    if first is ...:
        return sum(item is not None for item in others) < x.dim()
    return first == slice(None)


# These are finite, with finite derivatives, wherever their operands are.
_ELEMENTWISE = """
    abs add addcmul bfloat16 bool celu clamp clamp_max clamp_min clip clone cos detach double elu eq
    erf float floor ge gelu gt half hardsigmoid hardswish hardtanh int isfinite isnan le leaky_relu
    lerp logical_and logical_not logical_or logsigmoid long lt masked_fill maximum minimum mish mul
    nan_to_num ne neg relu relu6 round rsub selu sigmoid sign silu sin softplus softsign square sub
    tanh to __and__ __eq__ __invert__ __or__ __radd__ __rmul__ __rshift__ __rsub__
"""
_SINGULAR = """
    atan2 div exp expm1 log log1p log2 pow reciprocal remainder rsqrt sqrt __floordiv__ __pow__
    __rpow__ __rtruediv__
"""
_RULES: list[tuple[str, Rule, bool]] = [
    (_ELEMENTWISE, elementwise, False),
    (_SINGULAR, elementwise, True),
    ("all amax amin any argmax argmin cat concat cumsum log_softmax", _along(1, "dim"), False),
    ("logsumexp max mean min softmax squeeze stack sum unbind", _along(1, "dim"), False),
    ("unflatten unsqueeze", _along(1, "dim"), False),
    ("std var", _along(1, "dim"), True),
    ("chunk split topk", _along(2, "dim"), False),
    ("norm", _along(2, "dim"), True),
    ("normalize", _along(2, "dim", default=1), True),
    ("glu", _along(1, "dim", default=-1), False),
    ("flatten", _along(1, "start_dim"), False),
    ("transpose", _along(1, "dim0", "dim1"), False),
    ("linear matmul mm", _product, False),
    ("prelu", _on_channels, False),
    ("layer_norm rms_norm", _layer_norm, False),
]
_ROLES = {"add": "add", "relu": "relu", "linear": "linear", "matmul": "product", "mm": "product"}


def _out_of_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args, **kwargs: function(x, *args, **kwargs).to(x.dtype)


def _ops() -> Iterator[tuple[Any, TorchOp]]:
    for names, rule, is_singular in _RULES:
        for name in names.split():
            op = functools.partial(TorchOp, name, role=_ROLES.get(name, ""), rule=rule)
            for space in torch, Tensor, functional:
                if not callable(function := getattr(space, name, None)):
                    continue
                yield function, op(function, is_singular=is_singular)
                # The in-place form of `detach` changes a tensor's history, and not its values.
                if rule is elementwise and name != "detach" and hasattr(space, f"{name}_"):
                    twin = op(_out_of_place(function), is_singular=is_singular, is_in_place=True)
                    yield getattr(space, f"{name}_"), twin


OPS: dict[Any, TorchOp] = dict(_ops())

# What a placeholder knows without its values.
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout")]
    + [getattr(Tensor, f"is_{kind}").__get__ for kind in ("cuda", "cpu", "sparse", "nested")]
    + [getattr(Tensor, name) for name in ("dim", "size", "numel", "__len__", "get_device")]
    + [Tensor.is_floating_point, torch.is_floating_point, Tensor.element_size, Tensor.is_complex]
    + [Tensor.requires_grad.__get__]  # type: ignore[attr-defined]
)
# These only read their operands, as all `OPS` do that are not in place.
_READERS = frozenset(
    [getattr(Tensor, name).__get__ for name in ("T", "mT", "data")]
    + [getattr(Tensor, name) for name in ("t", "view", "reshape", "permute", "expand", "type_as")]
    + [Tensor.contiguous, Tensor.is_contiguous, Tensor.is_inference, Tensor.index_select]
    + [Tensor.__getitem__, Tensor.where, torch.where]
)


def only_reads(function: Any, kwargs: dict[str, Any]) -> bool:
    op = OPS.get(function)
    is_reader = function in _READERS or function == private.version_getter
    is_known = is_reader if op is None else not op.is_in_place
    return is_known and not kwargs.get("inplace") and kwargs.get("out") is None


def call_of(function: Any, args: tuple, kwargs: dict[str, Any]) -> Call | None:
    """How a graph would hold this call, or None if it cannot."""
    if (rewrite := _REWRITES.get(function)) is not None and (call := rewrite(*args, **kwargs)):
        return call
    if (op := OPS.get(function)) is None or kwargs.get("out") is not None:
        return None
    if kwargs.get("inplace"):
        return _in_place(op), args, kwargs | {"inplace": False}
    return op, args, kwargs


@functools.cache
def _in_place(op: TorchOp) -> TorchOp:
    return replace(op, is_in_place=True)


# Calls that a graph holds in another form


def _norm_rule(args: tuple, kwargs: dict, rows: Sequence[Tensor], result: Tensor) -> bool:
    return _on_channels(args, kwargs, rows, result) and (result.dim() == 2 or not args[1].training)


NORM = TorchOp("batch_norm", normalize, role="norm", rule=_norm_rule)


def _batch_norm(x: Tensor, running_mean: Any, running_var: Any, **given: Any) -> Call:
    affine, numbers = (given["weight"], given["bias"]), (given["momentum"], given["eps"])
    norm = Norm(*affine, running_mean, running_var, None, *numbers, given["training"])
    return NORM, (x, norm), {}


def _count(counter: Counter) -> None:
    counter.tensor.add_(1)


COUNT = Op("add_", _count, lambda counter: ([], []), role="count")


def _add_(x: Tensor, other: Any, *args: Any, **kwargs: Any) -> Call | None:
    is_one = type(other) is int and other == 1 and not (args or kwargs)
    is_counter = is_one and type(x) is Tensor and x.dtype is torch.int64 and not x.dim()
    return (COUNT, (Counter(x),), {}) if is_counter else None


def _reshaping(method: Callable[..., Tensor]) -> Callable[..., Call | None]:
    """A first size that equals the rows must follow them from call to call."""
    op = TorchOp(method.__name__, lambda x, tail: method(x, (len(x), *tail)), rule=lambda *_: True)

    def rewrite(x: Tensor, *shape: Any, **kwargs: Any) -> Call | None:
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        if kwargs or not (sizes and x.dim()) or not all(type(size) is int for size in sizes):
            return None
        first, *tail = sizes
        keeps = math.prod(tail) == math.prod(x.shape[1:]) if first == -1 else first == x.shape[0]
        return (op, (x, tuple(tail)), {}) if keeps else None

    return rewrite


def _rows_taken(x: Tensor, index: Tensor, wraps: bool) -> Tensor:
    if (count := true_row_count(len(index))) is None:
        return x[index] if wraps else x.index_select(0, index)
    rows = true_row_count(len(x))
    limit = len(x) if rows is None else rows
    index = index.where(index >= 0, index + limit) if wraps else index
    is_inside = (index >= 0) & (index < limit)
    private.assert_async(is_inside.all(), "An index of rows is out of bounds.")
    is_true = torch.arange(len(index), device=x.device) < count
    return gather_rows(x, index.where(is_true & is_inside, -1))


def _rows_of_index(x: Tensor, index: Tensor, wraps: bool) -> RowsOfCall:
    return [(x, x), (index, len(index))], [len(index)]


_TAKE = Op("index", _rows_taken, _rows_of_index)


def _take(x: Tensor, index: Any, wraps: bool = True) -> Call | None:
    is_index = type(index) is Tensor and index.dtype in (torch.int32, torch.int64)
    is_list = is_index and index.dim() == 1 and x.dim() > 0 and x.is_floating_point()
    return (_TAKE, (x, index, wraps), {}) if is_list else None


_SLICE = TorchOp("index", Tensor.__getitem__, rule=_of_columns)


def _getitem(x: Tensor, index: Any) -> Call | None:
    """The shape that a mask gives depends on its values."""
    items = index if type(index) is tuple else (index,)
    if items and all(type(item) in (int, slice) or item is None or item is ... for item in items):
        return _SLICE, (x, items), {}
    return _take(x, index)


def _choosing(where: Callable[..., Tensor]) -> Callable[..., Call | None]:
    """With one argument, `where` searches."""
    op = TorchOp("where", where, rule=elementwise)
    return lambda *args, **kwargs: (op, args, {}) if len(args) == 3 and not kwargs else None


def _index_select(*args: Any, **kwargs: Any) -> Call | None:
    is_of_rows = len(args) == 3 and type(args[1]) is int and args[1] == 0 and not kwargs
    return _take(args[0], args[2], wraps=False) if is_of_rows else None


_SAME = TorchOp("dropout", lambda x: x, rule=elementwise)
DROPPED = TorchOp("dropout", lambda x, keeps, scale: x * keeps * scale, rule=elementwise)


def _dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Call | None:
    """The mask is drawn at once and at the true shape, so it is the one that PyTorch would draw."""
    if not 0 <= p < 1 or not x.is_floating_point():
        return None
    if not training or p == 0:
        return _SAME, (x,), {}
    if inplace or not x.is_contiguous():  # PyTorch then draws in another order.
        return None
    _, keeps = torch.native_dropout(torch.empty(x.shape, dtype=x.dtype, device=x.device), p, True)
    return DROPPED, (x, keeps, 1 / (1 - p)), {}


_REWRITES: dict[Any, Callable[..., Call | None]] = {
    functional.batch_norm: _batch_norm,
    functional.dropout: _dropout,
    Tensor.add_: _add_,
    Tensor.__getitem__: _getitem,
    **{where: _choosing(where) for where in (Tensor.where, torch.where)},
    Tensor.index_select: _index_select,
    torch.index_select: _index_select,
    **{method: _reshaping(method) for method in (Tensor.view, Tensor.reshape, torch.reshape)},
}
