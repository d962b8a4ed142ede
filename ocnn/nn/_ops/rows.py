"""Gathering and pooling on Triton. The layers have their own PyTorch forms."""

from typing import Any

import torch
from torch import Tensor

from ocnn.nn.kernels._triton import rows as kernels
from ocnn.nn.kernels._triton.segments import run_means


class Gather(torch.autograd.Function):
    """`data[index]` with zeros for -1, or with `rows`, its adjoint onto that many rows."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, index: Tensor, rows: int | None) -> Tensor:
        ctx.save_for_backward(index)
        ctx.rows = data.shape[0] if rows is None else None
        return (
            kernels.gather(data, index) if rows is None else kernels.scatter_add(data, index, rows)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Gather.apply(grad, *ctx.saved_tensors, ctx.rows), None, None


class MaxPool(torch.autograd.Function):
    """`max_pool`, over a table that names every row of `data` once."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, table: Tensor) -> Tensor:
        out, slots = kernels.max_pool(data, table)
        ctx.save_for_backward(slots, table)
        ctx.rows = data.shape[0]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        slots, table = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return kernels.max_unpool(grad, slots, table, ctx.rows), None
        # For a higher derivative. Where there was nothing to pool, row 0 is a spare.
        if table.dim() == 1:
            winners = (table.long()[:, None] * 8 + slots).clamp(min=-1) + 1
        else:
            winners = table.gather(1, slots.long().clamp(min=0)).long() + 1
        return grad.new_zeros(ctx.rows + 1, grad.shape[1]).scatter_add(0, winners, grad)[1:], None


class RunMeans(torch.autograd.Function):
    """`run_means`, which is linear, and whose gradient is its adjoint."""

    @staticmethod
    def forward(
        ctx: Any, data: Tensor, keys: Tensor, shift: int, runs: int, adjoint: bool
    ) -> Tensor:
        ctx.save_for_backward(keys)
        ctx.settings = shift, runs, not adjoint
        return run_means(data, keys, shift, runs, adjoint)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return RunMeans.apply(grad, *ctx.saved_tensors, *ctx.settings), None, None, None, None
