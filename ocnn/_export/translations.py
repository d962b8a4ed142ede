"""Standard ONNX operators for the convolution, and for what PyTorch's exporter cannot translate.

A function under `@script` is compiled to ONNX from its source. The others run while a graph is
translated, and record the operators that they call.
"""
# mypy: ignore-errors

from collections.abc import Callable
from typing import TypeVar, Union

import torch
from onnxscript import DOUBLE, FLOAT, INT32, INT64, graph, script
from onnxscript import opset18 as op

# A plain type, such as FLOAT, would declare a scalar.
Values = TypeVar("Values", bound=Union[FLOAT, DOUBLE, INT32, INT64])  # noqa: UP007
Rows = TypeVar("Rows", bound=Union[INT32, INT64])  # noqa: UP007
Sizes = TypeVar("Sizes", bound=INT64)

OPSET = 18
REASON_KEY = "ocnn.reason"

# The sums of so many rows stay in a CPU's cache, while they are copied once for each tap. On
# airborne LiDAR, 512 rows took up to 1.3 times as long, and all rows at once 1.6 times.
_BLOCK_ROWS = 4096


def convolve(x, weights, bias, transposed, tensors, _, sources, _targets, _taps, _symmetric,
             depthwise, *_others):  # fmt: skip
    """`ocnn::convolve`, for a map that is given as its table."""
    (table,) = tensors
    if transposed:
        table = _inverse(table, op.Reshape(sources, [1]))
    if depthwise:
        y = _sum_of_scaled_rows(x, weights, table)
    else:
        weights = op.Transpose(weights, perm=[0, 2, 1]) if transposed else weights
        y = _sum_of_products(x, weights, table)
    return y if bias is None else op.Add(y, bias)


@script()
def _inverse(table: Rows, sources: Sizes) -> Rows:
    """The table of the transposed convolution."""
    shape = op.Concat(sources + 1, op.Shape(table, start=1), axis=0)
    targets = op.Unsqueeze(op.Range(0, op.Shape(table)[0], 1), [1])
    targets = op.Expand(op.CastLike(targets, table), op.Shape(table))
    # The entries of -1 write to the last row, which is dropped.
    inverse = op.ScatterElements(op.Expand(op.CastLike(-1, table), shape), table, targets)
    return op.Slice(inverse, [0], [-1])


@script()
def _sum_of_products(x: Values, weights: Values, table: Rows) -> Values:
    """y[i] = sum_k x[table[i, k]] @ weights[k], with no work spent on missing neighbours."""
    rows, taps = op.Shape(table, end=1), op.Shape(table, start=1)
    channels = op.Shape(weights, start=2)
    blocks = (rows + _BLOCK_ROWS - 1) / _BLOCK_ROWS
    block_rows = (rows + blocks - 1) / blocks
    padding = op.Concat([0, 0], blocks * block_rows - rows, [0], axis=0)
    padded = op.Pad(table, padding, op.CastLike(-1, table))
    tables = op.Reshape(padded, op.Concat(blocks, block_rows, taps, axis=0))
    zeros = op.Expand(op.CastLike(0, x), op.Concat(block_rows, channels, axis=0))

    @graph()
    def sum_block(block):
        @graph()
        def add_tap(total, column, tap_weights):
            targets = op.Transpose(op.NonZero(column >= 0))
            products = op.Gather(x, op.GatherND(column, targets)) @ tap_weights
            return op.ScatterND(total, targets, products, reduction="add")

        return op.Scan(zeros, op.Transpose(block), weights, body=add_tap, num_scan_inputs=2)

    sums = op.Scan(tables, body=sum_block, num_scan_inputs=1)
    return op.Slice(op.Flatten(sums, axis=2), [0], rows)


@script()
def _sum_of_scaled_rows(x: Values, weights: Values, table: Rows) -> Values:
    """y[i] = sum_k x[table[i, k]] * weights[k]."""
    padded = op.Pad(x, [0, 0, 1, 0])  # The entries of -1 read this last row, of zeros.
    shape = op.Concat(op.Shape(table, end=1), op.Shape(x, start=1), axis=0)

    @graph()
    def add_tap(total, column, tap_weights):
        return total + op.Gather(padded, column) * tap_weights

    zeros = op.Expand(op.CastLike(0, x), shape)
    return op.Scan(zeros, op.Transpose(table), weights, body=add_tap, num_scan_inputs=2)


def searchsorted(keys, query, out_int32=False, right=False, side=None, sorter=None):
    """`torch.searchsorted`, in the form in which octrees use it."""
    if len(keys.shape) != 1 or out_int32 or right or side == "right" or sorter is not None:
        raise NotImplementedError("searchsorted is exported only for 1-D keys and no options")
    return _count_smaller(keys, query)


@script()
def _count_smaller(keys: Values, query: Values) -> Sizes:
    """A binary search, in which every query halves its range at the same time."""
    size = op.Size(keys)
    start = op.Expand(op.Constant(value_int=0), op.Shape(query))
    is_open = size > 1
    while is_open:
        half = size / 2
        middle = start + half
        start = op.Where(op.Gather(keys, middle) < query, middle, start)
        size = size - half
        is_open = size > 1
    return start + op.Cast(op.Gather(keys, start) < query, to=INT64.dtype)


@script()
def scatter_in_order(data: Values, indices: Rows, updates: Values, reduction: str) -> Values:
    """`ScatterND`, whose threads in onnxruntime lose updates if an index repeats."""
    indexed = op.Slice(op.Shape(data), [0], op.Shape(indices, start=-1))
    count = op.ReduceProd(indexed)
    numbers = op.Reshape(op.Range(0, op.Squeeze(count), 1), indexed)
    rows = op.Reshape(op.GatherND(numbers, op.Cast(indices, to=INT64.dtype)), [-1, 1])
    matrix = op.Reshape(data, op.Concat(count, [-1], axis=0))
    values = op.Reshape(updates, op.Concat([-1], op.Shape(matrix, start=1), axis=0))
    rows = op.Expand(rows, op.Shape(values))
    return op.Reshape(op.ScatterElements(matrix, rows, values, reduction=reduction), op.Shape(data))


def refusing(value, condition, reason):
    """`ocnn::refusing`. Every runtime refuses to reshape two numbers into three."""
    size = op.Reshape(op.Where(condition, 3, 2), [1])
    failing = op.Reshape(op.Constant(value_ints=[0, 0]), size)
    failing.producer().meta[REASON_KEY] = reason
    return op.Add(value, op.CastLike(op.ReduceSum(failing, keepdims=0), value))


TRANSLATIONS: dict[Callable, Callable] = {
    torch.ops.ocnn.convolve.default: convolve,
    torch.ops.ocnn.refusing.default: refusing,
    torch.ops.aten.searchsorted.Tensor: searchsorted,
}
