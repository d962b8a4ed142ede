"""Gathering and max pooling on Triton. The layers have their own PyTorch forms."""

from typing import Any

import torch
from torch import Tensor

from ocnn.nn.kernels._triton import rows as kernels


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
    """The maximum over each row of an (R, 8) table that names every row of `data` once."""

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
        winners = table.gather(1, slots.long().clamp(min=0)).long() + 1
        return grad.new_zeros(ctx.rows + 1, grad.shape[1]).scatter_add(0, winners, grad)[1:], None
