"""Batch norm with fixed statistics, a residual and ReLU, applied to values still in registers."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ocnn._launch import Kernel, Types, specialize, unaligned


class Epilogue(NamedTuple):
    """A kernel takes all of this as one argument. The four vectors have one type."""

    gamma: torch.Tensor
    beta: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor
    residual: torch.Tensor  # like the output; any tensor where there is none
    eps: float
    has_residual: bool
    relu: bool


def epilogue_types(dtype: torch.dtype, norm_dtype: torch.dtype) -> Types:
    # Parameters are often views into one flat buffer, and then not aligned.
    return *[unaligned(norm_dtype)] * 4, dtype, "fp32", "i32", "i32"


def specialize_with_epilogue(
    function: Any, types: Types, dtype: torch.dtype, norm_dtype: torch.dtype | None, **settings: Any
) -> Kernel:
    """For a kernel whose `epilogue` follows `types`. Without `norm_dtype` it is None."""
    if norm_dtype is None:
        return specialize(function, types, epilogue=None, **settings)
    return specialize(function, (*types, epilogue_types(dtype, norm_dtype)), **settings)


@triton.jit
def rectify(z: tl.tensor, relu: tl.tensor) -> tl.tensor:
    # Unlike a maximum, this keeps a NaN.
    return tl.where((z < 0) & (relu != 0), tl.zeros_like(z), z)


@triton.jit
def finish(
    y: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    epilogue: tl.tensor,
) -> tl.tensor:
    """`y` is float32 and belongs at `offsets` of the output. `channel` is its last axis."""
    gamma_ptr, beta_ptr, mean_ptr, variance_ptr, residual_ptr, eps, has_residual, relu = epilogue
    inside = channel < channels
    variance = tl.load(variance_ptr + channel, mask=inside, other=1.0).to(tl.float32)
    scale = tl.load(gamma_ptr + channel, mask=inside, other=0.0) * tl.rsqrt(variance + eps)
    shift = tl.load(beta_ptr + channel, mask=inside, other=0.0)
    shift -= tl.load(mean_ptr + channel, mask=inside, other=0.0) * scale
    if len(y.shape) == 2:
        # Sums of one term, which the compiler cannot move into the tile's layout. There every
        # thread would repeat the above for dozens of channels, and spill registers.
        scale, shift = tl.sum(scale[:, None], 1)[None, :], tl.sum(shift[:, None], 1)[None, :]
    # Rounded here, as separate layers would: a float32 tile and its residual spill registers.
    z = (y * scale + shift).to(residual_ptr.dtype.element_ty)
    if has_residual:
        z += tl.load(residual_ptr + offsets, mask)
    return rectify(z, relu)
