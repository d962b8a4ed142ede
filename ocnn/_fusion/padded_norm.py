"""Batch norm in training over a matrix that ends in padding, for norms outside a fused block."""

from typing import Any

import torch
from torch import Tensor

from ocnn._fusion.node import reference_gradients
from ocnn._fusion.stages import IDENTITY_ACTIVATION, BatchNorm, ByPart
from ocnn._ops import masked_batch_norm, suits_row_kernels
from ocnn._runtime import aligned_contiguous, is_batched


def padded_batch_norm(
    x: Tensor,
    count: Tensor,
    running: tuple[Any, Any],
    affine: tuple[Any, Any],
    momentum: float,
    eps: float,
) -> Tensor:
    """`masked_batch_norm`, on the Triton kernels if they can run it."""
    vectors = *affine, *running
    if any(vector is not None and vector.shape != x.shape[1:] for vector in vectors):
        raise ValueError(f"A batch norm's vectors do not fit features with {x.shape[1]} channels.")
    if suits_row_kernels(x) and all(_suits_kernel(vector, vectors[0], x) for vector in vectors):
        # The module counts its batches itself, so the kernel is given a counter to no purpose.
        norm = BatchNorm(*vectors, x.new_empty((), dtype=torch.int64), momentum, eps, True)
        return _Normalize.apply(norm, aligned_contiguous(x), *affine)
    return masked_batch_norm(x, count, running, affine, momentum, eps)


def _suits_kernel(vector: Tensor | None, first: Tensor, x: Tensor) -> bool:
    return (
        vector is not None
        and vector.dtype == first.dtype != torch.float64
        and vector.device == x.device
        and vector.is_contiguous()
    )


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: BatchNorm, x: Tensor, *affine: Tensor) -> Tensor:
        tape: ByPart = {}
        out = norm.forward(x, None, IDENTITY_ACTIVATION, tape)
        ctx.save_for_backward(*tape[norm])
        ctx.norm = norm
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled() or is_batched(grad):
            x, *_ = saved
            return None, *reference_gradients(ctx.norm.reference, x, [ctx.norm], grad)
        tape: ByPart = {ctx.norm: saved}
        grads: ByPart = {}
        grad_x, _ = ctx.norm.backward((grad, None), False, IDENTITY_ACTIVATION, False, tape, grads)
        return None, grad_x, *grads[ctx.norm]
