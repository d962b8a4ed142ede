"""Sparse convolution on plain tensors and neighbour tables, without octrees or autograd.

The table is the caller's own, and weights have the shape (out, taps, in).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ocnn._backends import Backend, ConvOptions, choose_backend, convolve_backward
from ocnn._operands import KernelMap, checked_map
from ocnn._runtime import choose_route, outside_compiled_graphs
from ocnn.nn.kernels import autotuner, config

__all__ = [
    "autotuner",
    "config",
    "conv_bwd_implicit_gemm",
    "conv_bwd_implicit_gemm_splitk",
    "conv_fwd_implicit_gemm",
    "conv_fwd_implicit_gemm_splitk",
]


@outside_compiled_graphs
def conv_fwd_implicit_gemm(
    input: Tensor, weight: Tensor, bias: Tensor | None, neighbor: Tensor
) -> Tensor:
    """Computes `output[i] = bias + sum_k weight[:, k] @ input[neighbor[i, k]]`, without autograd.

    The table is checked on its first use, which waits for the GPU, and again after it is edited.

    Args:
        input: Features of shape (rows, in).
        weight: Weights of shape (out, taps, in).
        bias: A vector of shape (out,), or None.
        neighbor: An int32 or int64 table of shape (output rows, taps). Each entry is a row of
            `input`, or -1 for no neighbour.

    Returns:
        Features of shape (output rows, out), in the dtype of `input`.

    Example:
        >>> neighbor = torch.tensor([[-1, 0, 1], [0, 1, -1]])
        >>> weight = torch.ones(1, 3, 4)
        >>> ocnn.nn.kernels.conv_fwd_implicit_gemm(torch.ones(2, 4), weight, None, neighbor)
        tensor([[8.],
                [8.]])
    """
    kernel_map = checked_map(input, weight, bias, neighbor)
    backend = _backend_for(input, kernel_map)
    with torch.no_grad():
        return backend.convolve(input, _taps_first(weight, input), bias, kernel_map, False)


@outside_compiled_graphs
def conv_bwd_implicit_gemm(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    neighbor: Tensor,
    needs_input_grad: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Computes the gradients of `conv_fwd_implicit_gemm`, without autograd.

    Args:
        grad_output: The gradient of the output, of shape (output rows, out).
        input: The features that were convolved.
        weight: The weights.
        bias: The bias, or None.
        neighbor: The table. On the Triton kernels, the gradient of `input` needs one in which no
            column names a row twice.
        needs_input_grad: Three flags, for the gradients of `input`, `weight` and `bias`.

    Returns:
        The gradients of `input`, `weight` and `bias`, each None if it is not needed.
    """
    kernel_map = checked_map(input, weight, bias, neighbor)
    shape = kernel_map.spec.targets, weight.shape[0]
    if grad_output.shape != shape or grad_output.device != input.device:
        raise ValueError(
            f"grad_output must have shape {shape} on {input.device}, like the output, but has "
            f"{tuple(grad_output.shape)} on {grad_output.device}."
        )
    backend = _backend_for(input, kernel_map)
    needs = needs_input_grad[0], needs_input_grad[1], bias is not None and needs_input_grad[2]
    with torch.no_grad():
        operands = grad_output.to(input.dtype), input, _taps_first(weight, input)
        grad_input, grad_weight, grad_bias = convolve_backward(
            backend, kernel_map, False, *operands, needs
        )
    if grad_weight is not None:
        grad_weight = grad_weight.permute(2, 0, 1).contiguous().to(weight.dtype)
    if grad_bias is not None and bias is not None:
        grad_bias = grad_bias.to(bias.dtype)
    return grad_input, grad_weight, grad_bias


# The tuner decides for every launch whether to use split-K, so these are only other names.
conv_fwd_implicit_gemm_splitk = conv_fwd_implicit_gemm
conv_bwd_implicit_gemm_splitk = conv_bwd_implicit_gemm


def _backend_for(input: Tensor, kernel_map: KernelMap) -> Backend[KernelMap]:
    route = choose_route(input.device, input.dtype)
    return choose_backend(route, input, kernel_map.spec, ConvOptions())


def _taps_first(weight: Tensor, input: Tensor) -> Tensor:
    return weight.permute(1, 2, 0).to(input.dtype)
