"""Checks of the arguments that several layers share."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

from torch import Tensor

from ocnn.octree._neighbors import KERNELS

KernelSize = int | str | Sequence[int]


def kernel_name(kernel_size: KernelSize) -> str:
    """'333' for 3, [3], (3, 3, 3) or '333'. A short sequence repeats its last size."""
    try:
        if isinstance(kernel_size, str):
            sizes = [int(digit) for digit in kernel_size]
        elif hasattr(kernel_size, "__len__") and getattr(kernel_size, "ndim", 1) != 0:
            sizes = [operator.index(size) for size in kernel_size]  # type: ignore[union-attr]
        else:
            sizes = [operator.index(kernel_size)]  # type: ignore[arg-type]
    except (TypeError, ValueError):
        sizes = []
    name = "".join(map(str, sizes + sizes[-1:] * (3 - len(sizes))))
    if name not in KERNELS:
        raise ValueError(
            f"kernel_size {kernel_size!r} is not supported; give 3, 2 or the sizes along x, y "
            f"and z of one of the kernels {', '.join(KERNELS)}."
        )
    return name


def check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{name} must be a tensor, not {type(value).__name__}. Use torch.as_tensor."
            )


def check_stride(stride: int) -> None:
    if stride not in (1, 2):
        raise ValueError(
            f"stride must be 1 or 2, not {stride!r}: each octree level is half as fine."
        )


def positive_int(value: SupportsIndex, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if number < 1:
        raise ValueError(f"{name} must be at least 1, not {number}.")
    return number
