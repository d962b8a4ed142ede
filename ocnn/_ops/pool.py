"""Max pooling and global mean pooling on the Triton route. The layers have the PyTorch forms."""

from typing import Any

import torch
from torch import Tensor

from ocnn._ops.rows import scatter_rows
from ocnn._runtime import is_batched, is_padding_active


class TritonMaxPool(torch.autograd.Function):
    """The kernels' `max_pool`, over a table that names every row of `data` once."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, table: Tensor) -> Tensor:
        from ocnn import _kernels

        out, slots = _kernels.max_pool(data, table)
        ctx.save_for_backward(slots, table)
        ctx.rows, ctx.is_padded = data.shape[0], is_padding_active()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        from ocnn import _kernels

        slots, table = ctx.saved_tensors
        if not (torch.is_grad_enabled() or is_batched(grad)):
            return _kernels.max_unpool(grad, slots, table, ctx.rows, ctx.is_padded), None
        # A higher derivative or vmap needs PyTorch's own operators. An extra row 0 takes the
        # gradients of the parents that had nothing to pool.
        if table.dim() == 1:
            winners = (table.long()[:, None] * 8 + slots).clamp(min=-1) + 1
        else:
            winners = table.gather(1, slots.long().clamp(min=0)).long() + 1
        return grad.new_zeros(ctx.rows + 1, grad.shape[1]).scatter_add(0, winners, grad)[1:], None


class TritonRunMeans(torch.autograd.Function):
    """The kernels' `run_means`. It is linear, so its gradient is its transpose."""

    @staticmethod
    def forward(
        ctx: Any, data: Tensor, keys: Tensor, shift: int, runs: int, transposed: bool
    ) -> Tensor:
        from ocnn import _kernels

        ctx.save_for_backward(keys)
        ctx.settings = shift, runs, not transposed
        return _kernels.run_means(data, keys, shift, runs, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (keys,), (shift, runs, transposed) = ctx.saved_tensors, ctx.settings
        if not is_batched(grad):
            return TritonRunMeans.apply(grad, keys, shift, runs, transposed), None, None, None, None
        run = keys >> shift
        sizes = torch.bincount(run, minlength=runs).clamp_(min=1)[:, None]
        if transposed:
            return (grad / sizes).index_select(0, run), None, None, None, None
        return scatter_rows(grad, run, runs) / sizes, None, None, None, None
