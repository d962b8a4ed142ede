"""Making tensors, choosing their dtype, and idioms that avoid synchronising with a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_WITHOUT_FLOAT64 = {"mps"}


def as_tensor(value: Any, name: str, device: torch.device | None = None) -> Tensor:
    """A tensor is returned as it is. An array, a list or a number becomes one on `device`."""
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, np.ndarray | np.number):
            # Arrays from file readers may be read-only, big-endian or oddly strided, and torch
            # cannot compute with the wide unsigned types that LAS uses for colours.
            dtype = value.dtype.newbyteorder("=")
            if dtype.kind == "u" and dtype.itemsize > 1:
                dtype = np.dtype(np.int64)
            value = np.require(value, dtype, ["C", "W", "A"])
        return torch.as_tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a tensor or a numeric array, got {type(value).__name__}"
        ) from error


def upload(values: Sequence, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small tensor on `device`. Unlike `torch.tensor(device=...)`, it does not synchronise."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def find_true(mask: Tensor, count: int) -> Tensor:
    """The int64 positions of the `count` true entries of a 1-D mask."""
    return mask.nonzero().squeeze(1) if mask.is_cpu else find_true_by_rank(mask, count)


def find_true_by_rank(mask: Tensor, count: int) -> Tensor:
    """`find_true` without `nonzero`, which makes the host wait to learn the result's size."""
    return torch.searchsorted(mask.cumsum(0), torch.arange(1, count + 1, device=mask.device))


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11, its own test is true in `torch.compile`."""
    return not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()


def is_same_size(a: int, b: int) -> bool:
    """`a == b`. For sizes of an exported graph that depend on the data, whether it always holds."""
    if not is_exporting():
        return a == b
    # Imported here, since it takes half a second.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(a == b)


def resolve_device(device: torch.device | str | int) -> torch.device:
    """The device that a tensor sent to `device` reports: 'cuda' becomes 'cuda:0', for example."""
    return torch.empty(0, device=device).device


def float64_device(device: torch.device) -> torch.device:
    """Where to do float64 arithmetic for tensors on `device`: there, or else on the CPU."""
    return torch.device("cpu") if device.type in _WITHOUT_FLOAT64 else device


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are added: float64 for itself, else float32."""
    return torch.promote_types(dtype, torch.float32)


def float_dtype(tensor: Tensor) -> torch.dtype:
    """The type of a result computed from `tensor`: its own, or float32 for integers."""
    return tensor.dtype if tensor.is_floating_point() else torch.float32


def cast_to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the microseconds that this takes even if it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32, unless it is float64."""
    return tensor.to(sum_dtype(tensor.dtype))
