"""A batch norm's operands, and how it runs by itself on a matrix that may end in padding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

from ocnn._fusion.stages import ACTIVATIONS, Activation, BatchNorm, ByPart, Gradient
from ocnn._ops import masked_batch_norm, suits_row_kernels
from ocnn._runtime import aligned_contiguous, true_row_count


class Norm(NamedTuple):
    """Each tensor may be None. In training, the running statistics and `batches` are updated."""

    gamma: Any
    beta: Any
    running_mean: Any
    running_var: Any
    batches: Any
    momentum: float
    eps: float
    training: bool

    def part(self) -> BatchNorm:
        return BatchNorm(*self)


def normalize(x: Tensor, norm: Norm, has_relu: bool = False) -> Tensor:
    """`functional.batch_norm` over the true rows, for a norm that has no `batches`."""
    vectors, affine, running = norm[:4], norm[:2], norm[2:4]
    count = true_row_count(x.shape[0]) if norm.training else None
    if count is None:
        out = batch_norm(x, *running, *affine, norm.training, norm.momentum, norm.eps)
    elif suits_row_kernels(x) and all(_suits_kernel(one, norm.gamma) for one in vectors):
        return _Normalize.apply(norm.part(), ACTIVATIONS[has_relu], aligned_contiguous(x), *affine)
    else:
        is_true = torch.arange(x.shape[0], device=x.device) < count
        out = masked_batch_norm(x, is_true, running, affine, norm.momentum, norm.eps)
    return out.relu() if has_relu else out


def _suits_kernel(vector: Tensor | None, first: Tensor) -> bool:
    return (
        vector is not None
        and vector.dtype == first.dtype != torch.float64
        and vector.is_contiguous()
    )


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: BatchNorm, activation: Activation, x: Tensor, *_: Tensor) -> Tensor:
        tape: ByPart = {}
        out = norm.forward(x, None, None, activation, tape)
        ctx.save_for_backward(*tape[norm])
        ctx.parts = norm, activation
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (norm, activation), grads = ctx.parts, ByPart()
        tape: ByPart = {norm: ctx.saved_tensors}
        grad_x, _ = norm.backward(Gradient(grad), False, activation, False, tape, grads)
        return None, None, grad_x, *grads[norm]
