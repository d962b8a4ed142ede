"""Convolution over a caller's own neighbour table, with weights of shape (out, taps, in)."""

from collections.abc import Sequence

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ocnn._backend import triton_disabled
from ocnn.nn.kernels._backends import choose_backend
from ocnn.nn.kernels._kernel_map import KernelMap

# Checking a table and planning for it cost more than a convolution, so both last as long as it.
_maps = WeakTensorKeyDictionary()


def conv_fwd_implicit_gemm(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, neighbor: torch.Tensor
) -> torch.Tensor:
    """`output[i] = bias + sum_k weight[:, k] @ input[neighbor[i, k]]`, skipping -1.

    Args:
        input: (rows, in).
        weight: (out, taps, in).
        bias: (out,) or None.
        neighbor: (output rows, taps), int32 or int64.
    """
    kernel_map = checked_map(input, weight, bias, neighbor)
    backend = choose_backend(input, kernel_map.taps, use_triton=not triton_disabled())
    with torch.no_grad():
        return backend.convolve(input, _taps_first(weight, input), bias, kernel_map, False)


def conv_bwd_implicit_gemm(
    grad_output: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    neighbor: torch.Tensor,
    needs_input_grad: Sequence[bool],
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """The gradients of the forward function for (input, weight, bias), None where not needed."""
    kernel_map = checked_map(input, weight, bias, neighbor)
    shape = kernel_map.targets, weight.shape[0]
    if grad_output.shape != shape or grad_output.device != input.device:
        raise ValueError(
            f"grad_output must have shape {shape} on {input.device}, like the output, but has "
            f"{tuple(grad_output.shape)} on {grad_output.device}."
        )
    backend = choose_backend(input, kernel_map.taps, use_triton=not triton_disabled())
    grad_input = grad_weight = grad_bias = None
    with torch.no_grad():
        grad = grad_output.to(input.dtype)
        if needs_input_grad[0]:
            grad_input = backend.convolve(grad, _taps_first(weight, input), None, kernel_map, True)
        if needs_input_grad[1]:
            grad_weight = backend.weight_grad(input, grad, kernel_map).permute(2, 0, 1)
            grad_weight = grad_weight.contiguous().to(weight.dtype)
        if bias is not None and needs_input_grad[2]:
            wider = torch.promote_types(bias.dtype, grad.dtype)
            grad_bias = grad.sum(0, dtype=wider).to(bias.dtype)
    return grad_input, grad_weight, grad_bias


# Split-K is a field of the config, which the tuner sets for every launch.
conv_fwd_implicit_gemm_splitk = conv_fwd_implicit_gemm
conv_bwd_implicit_gemm_splitk = conv_bwd_implicit_gemm


def checked_map(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, neighbor: torch.Tensor
) -> KernelMap:
    """Refuses whatever would make a kernel read out of bounds."""
    given = {"input": input, "weight": weight, "neighbor": neighbor}
    for name, tensor in (given if bias is None else given | {"bias": bias}).items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
        if tensor.device != input.device:
            raise ValueError(
                f"{name} is on {tensor.device}; move it to the input's {input.device}."
            )
        is_index = tensor.dtype in (torch.int32, torch.int64)
        if not (is_index if name == "neighbor" else tensor.is_floating_point()):
            wanted = "int32 or int64" if name == "neighbor" else "a floating-point type"
            raise TypeError(f"{name} is {tensor.dtype}; cast it to {wanted}.")
    if (
        (input.dim(), weight.dim(), neighbor.dim()) != (2, 3, 2)
        or weight.shape[1:] != (neighbor.shape[1], input.shape[1])
        or not weight.numel()
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        raise ValueError(
            "The shapes must be input (rows, in), weight (out, taps, in), bias (out,) and neighbor "
            f"(output rows, taps), but are {tuple(input.shape)}, {tuple(weight.shape)}, "
            f"{None if bias is None else tuple(bias.shape)} and {tuple(neighbor.shape)}."
        )

    # An inference tensor does not count its changes, so nothing made from it can be kept.
    stamp = None if neighbor.is_inference() else (neighbor._version, input.shape[0])
    kept = _maps.get(neighbor)
    if stamp is None or kept is None or kept[0] != stamp:
        with torch.inference_mode(False):
            kept = _maps[neighbor] = stamp, _map_of(neighbor, input.shape[0])
    return kept[1]


def _map_of(neighbor: torch.Tensor, rows: int) -> KernelMap:
    if neighbor.numel() and (last := int(neighbor.max())) >= rows:
        raise ValueError(
            f"neighbor names row {last}, but input has {rows} rows. Use the table of the same "
            "depth and nempty mode as the input."
        )
    table = neighbor.clamp(min=-1).to(torch.int32).contiguous()
    targets, taps = (table >= 0).nonzero().unbind(1)
    sources = table[targets, taps].long()
    one_to_one = len((sources * table.shape[1] + taps).unique()) == len(sources)
    symmetric = len(table) == rows and bool((table[sources, -1 - taps] == targets).all())
    return KernelMap(table, rows, symmetric, one_to_one)


def _taps_first(weight: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    return weight.permute(1, 2, 0).to(input.dtype)
