"""What follows a convolution, on values in registers. The norm's kernels share it.

That is an activation with its backward pass, and the epilogue: batch norm with fixed statistics, a
residual and the activation.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ocnn import _operands
from ocnn._runtime import Kernel, Types, specialize, unaligned

RELU = tl.constexpr(_operands.RELU)


@triton.jit
def activate(z: tl.tensor, activation: tl.tensor) -> tl.tensor:
    # Unlike `tl.maximum`, this propagates NaN.
    return tl.where((z < 0) & (activation == RELU), tl.zeros_like(z), z)


@triton.jit
def activate_backward(grad: tl.tensor, z: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """The gradient of the input `z`. For ReLU, the output may be given in its place."""
    return tl.where((z <= 0) & (activation == RELU), 0.0, grad)


def epilogue_types(dtype: torch.dtype, norm_dtype: torch.dtype) -> Types:
    # Parameters are often views into one flat buffer, and then not aligned.
    return *[unaligned(norm_dtype)] * 4, dtype, "fp32", "i32", "i32"


def specialize_with_epilogue(
    function: Any, types: Types, dtype: torch.dtype, norm_dtype: torch.dtype | None, **settings: Any
) -> Kernel:
    """Specialises a kernel whose `epilogue` parameter follows the parameters of `types`.

    If `norm_dtype` is None, the kernel is compiled without an epilogue.
    """
    if norm_dtype is None:
        return specialize(function, types, epilogue=None, **settings)
    return specialize(function, (*types, epilogue_types(dtype, norm_dtype)), **settings)


@triton.jit
def scale_and_shift(
    channel: tl.tensor, channels: tl.tensor, epilogue: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The norm of these channels, as a factor and a term in float32."""
    gamma_ptr, beta_ptr, mean_ptr, variance_ptr, _, eps, _, _ = epilogue
    inside = channel < channels
    variance = tl.load(variance_ptr + channel, mask=inside, other=1.0).to(tl.float32)
    scale = tl.load(gamma_ptr + channel, mask=inside, other=0.0) * tl.rsqrt(variance + eps)
    shift = tl.load(beta_ptr + channel, mask=inside, other=0.0)
    return scale, shift - tl.load(mean_ptr + channel, mask=inside, other=0.0) * scale


@triton.jit
def apply_epilogue(
    y: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    epilogue: tl.tensor,
) -> tl.tensor:
    """Applies the epilogue to the float32 values `y`, which will be stored at `offsets`.

    `channel` holds the channel of each position along the last axis of `y`.
    """
    _, _, _, _, residual_ptr, _, has_residual, activation = epilogue
    scale, shift = scale_and_shift(channel, channels, epilogue)
    if len(y.shape) == 2:
        # A sum over an axis of length one changes no value, but it stops the compiler from
        # computing `scale` and `shift` in the tile's layout. In that layout every thread would
        # repeat the lines above for dozens of channels, and spill registers.
        scale, shift = tl.sum(scale[:, None], 1)[None, :], tl.sum(shift[:, None], 1)[None, :]
    # Round to the output dtype before adding the residual, as separate layers would. Holding a
    # float32 tile and the residual at the same time would spill registers.
    z = (y * scale + shift).to(residual_ptr.dtype.element_ty)
    if has_residual:
        z += tl.load(residual_ptr + offsets, mask)
    return activate(z, activation)
