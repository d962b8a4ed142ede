"""Differentiable row gathers in which the index -1 stands for a row of zeros.

The gradients are written out, and not left to autograd, for two reasons: sums of half-precision
rows must be float32, and a weighted gather must not keep an (M, K, C) tensor for its backward
pass. They are made of differentiable operators, so second derivatives work.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ocnn._runtime import Route, choose_route, is_batched
from ocnn._support import is_exporting, sum_dtype


def suits_row_kernels(data: Tensor) -> bool:
    """Whether these features take the Triton route, and are a matrix that its kernels accept."""
    return (
        choose_route(data.device, data.dtype) is Route.TRITON
        and type(data) is Tensor
        and data.dim() == 2
        and data.numel() > 0
    )


def gather_rows(data: Tensor, index: Tensor) -> Tensor:
    """out[i] = data[index[i]], or zeros for -1. (N, ...) and (M,) -> (M, ...)."""
    # The kernel's backward pass adds with atomics, so it is not deterministic.
    if (
        suits_row_kernels(data)
        and index.numel()
        and not torch.are_deterministic_algorithms_enabled()
    ):
        return _TritonGather.apply(data, index, None)
    return _GatherRows.apply(data, index)


def scatter_rows(data: Tensor, index: Tensor, rows: int) -> Tensor:
    """The transpose of `gather_rows`: out[index[i]] += data[i]. The result has `rows` rows."""
    dtype = sum_dtype(data.dtype) if data.is_floating_point() else data.dtype
    total = data.new_zeros((rows + 1, *data.shape[1:]), dtype=dtype)
    return total.index_add_(0, index + 1, data.to(dtype))[1:].to(data.dtype)


def blend_rows(data: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    """out[i] = sum over k of weights[i, k] * data[table[i, k]], skipping -1.

    `data` is (N, C), `table` and `weights` are (M, K), and the result is (M, C) like `data`.
    """
    return _BlendRows.apply(data, table, weights.to(sum_dtype(data.dtype)))


def dense(data: Tensor, cells: Tensor, extent: Sequence[int], channels_first: bool) -> Tensor:
    """Rows (N, C) at distinct cells (N, 1 + axes) of an array of zeros, with the sample first."""
    shape = list(extent)
    shape.insert(1 if channels_first else len(shape), data.shape[1])
    result = data.new_zeros(shape)
    (result.movedim(1, -1) if channels_first else result)[cells.long().unbind(1)] = data
    return result


def _with_zero_row_first(data: Tensor) -> Tensor:
    # Unlike a clamped index with a zero weight, a real row of zeros cannot leak a NaN from row 0,
    # and it exists even when `data` has no rows.
    return functional.pad(data, (0, 0) * (data.dim() - 1) + (1, 0))


class _TritonGather(torch.autograd.Function):
    """`gather_rows`, or with `rows` given, `scatter_rows`. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, index: Tensor, rows: int | None) -> Tensor:
        from ocnn import _kernels

        ctx.save_for_backward(index)
        ctx.rows = data.shape[0] if rows is None else None
        if rows is None:
            return _kernels.gather_rows(data, index)
        return _kernels.scatter_add_rows(data, index, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (index,), rows = ctx.saved_tensors, ctx.rows
        if not is_batched(grad):
            return _TritonGather.apply(grad, index, rows), None, None
        if rows is None:
            return _GatherRows.forward(grad, index), None, None
        return scatter_rows(grad, index, rows), None, None


class _GatherRows(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(data: Tensor, index: Tensor) -> Tensor:
        return _with_zero_row_first(data).index_select(0, index + 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        data, index = inputs
        ctx.rows = data.shape[0]
        ctx.save_for_backward(index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        return scatter_rows(grad, index, ctx.rows), None


class _BlendRows(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(data: Tensor, table: Tensor, weights: Tensor) -> Tensor:
        source = _with_zero_row_first(data.to(weights.dtype))
        if is_exporting():  # In ONNX, embedding_bag is a loop over the rows.
            taps = zip((table + 1).unbind(1), weights.split(1, dim=1), strict=True)
            first, *others = (source.index_select(0, rows) * weight for rows, weight in taps)
            return sum(others, first).to(data.dtype)
        out = functional.embedding_bag(table + 1, source, mode="sum", per_sample_weights=weights)
        # torch.compile in 2.11 gives a zero gradient if a `to` here returns its own input.
        return out if out.dtype == data.dtype else out.to(data.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        data, table, weights = inputs
        ctx.rows = data.shape[0]
        ctx.save_for_backward(data if weights.requires_grad else None, table, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        data, table, weights = ctx.saved_tensors
        taps = (table + 1).t().contiguous().unbind()
        wide_grad = grad.to(weights.dtype)
        grad_data = grad_weights = None
        if ctx.needs_input_grad[0]:
            total = wide_grad.new_zeros(ctx.rows + 1, grad.shape[1])
            for index, weight in zip(taps, weights.split(1, dim=1), strict=True):
                total.index_add_(0, index, wide_grad * weight)
            grad_data = total[1:].to(grad.dtype)
        if ctx.needs_input_grad[2]:
            source = _with_zero_row_first(data.to(weights.dtype))
            dots = [(source.index_select(0, index) * wide_grad).sum(1) for index in taps]
            grad_weights = torch.stack(dots, dim=1)
        return grad_data, None, grad_weights
