"""The geometry of a convolution or pooling kernel, and the ways in which callers spell it."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

KernelSize = int | str | Sequence[int]

KERNEL_NAMES = ("333", "222", "311", "131", "113", "331", "313", "133")
"""The kernels of `Octree.get_neigh` and of pooling, each named by its sizes along x, y and z."""

MAX_SIZE = 15
"""Of a convolution along one axis. Its table has a column for each tap, whether used or not."""


class Geometry(NamedTuple):
    """Which input cells an output cell reads. All that may be assumed of a table follows from it.

    Output cell `o` reads the cells `o * stride + offset`, one for each tap. Taps are ordered as in
    `conv3d`, with z running fastest.
    """

    size: tuple[int, ...]
    stride: int = 1
    dilation: tuple[int, ...] = (1, 1, 1)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1] * self.size[2]

    @property
    def axis_offsets(self) -> list[range]:
        """The offsets along x, y and z. An even size reaches one step further up than down."""
        return [
            range(-((size - 1) // 2) * step, size // 2 * step + 1, step)
            for size, step in zip(self.size, self.dilation, strict=True)
        ]

    @property
    def is_symmetric(self) -> bool:
        """Whether `b` is tap `k` of `a` exactly when `a` is tap `taps - 1 - k` of `b`."""
        return self.stride == 1 and self.taps % 2 == 1

    @property
    def is_partition(self) -> bool:
        """Whether each output cell reads just the eight cells that it divides into."""
        return self.size == (2, 2, 2) and self.stride == 2 and self.dilation == (1, 1, 1)

    @property
    def fits_3x3x3(self) -> bool:
        """Whether no offset is more than one cell along any axis."""
        return max(self.size) <= 3 and self.dilation == (1, 1, 1)

    @property
    def name(self) -> str:
        """The sizes as '333', or as '3x3x11' if one has two digits."""
        return ("x" if max(self.size) > 9 else "").join(map(str, self.size))


# Looked up and not parsed, because every layer asks on every call.
_NAMED = {
    name: [Geometry(tuple(map(int, name)), stride) for stride in (1, 2)] for name in KERNEL_NAMES
}


def named_geometry(kernel: str, stride: int = 1) -> Geometry:
    """The geometry of one of `KERNEL_NAMES`."""
    if type(kernel) is not str or kernel not in _NAMED:
        raise ValueError(f"kernel must be one of the strings {KERNEL_NAMES}, got {kernel!r}")
    check_stride(stride)
    return _NAMED[kernel][1 if stride == 2 else 0]


def layer_geometry(kernel: str, stride: int, dilation: tuple[int, ...]) -> Geometry:
    """The geometry of a convolution, whose `kernel` is any `Geometry.name`."""
    if dilation == (1, 1, 1) and kernel in _NAMED:
        return named_geometry(kernel, stride)
    check_stride(stride)
    return Geometry(tuple(_three(kernel)), stride, dilation)


def per_axis(value: KernelSize, name: str, most: int) -> tuple[int, ...]:
    """A size or a dilation along x, y and z."""
    numbers = _three(value)
    if len(numbers) != 3 or not all(1 <= number <= most for number in numbers):
        raise ValueError(
            f"{name} {value!r} is not supported; give a whole number from 1 to {most:,}, or one "
            "for each of x, y and z."
        )
    return tuple(numbers)


def _three(value: KernelSize) -> list[int]:
    """[3, 3, 3] for 3, [3], (3, 3, 3) or '333'. A short sequence repeats its last number."""
    try:
        if isinstance(value, str):
            numbers = [int(part) for part in (value.split("x") if "x" in value else value)]
        elif hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0:
            numbers = [operator.index(number) for number in value]  # type: ignore[union-attr]
        else:
            numbers = [operator.index(value)]  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return []
    return numbers + numbers[-1:] * (3 - len(numbers))


def kernel_name(kernel_size: KernelSize) -> str:
    """The one of `KERNEL_NAMES` that has these sizes."""
    name = "".join(map(str, _three(kernel_size)))
    if name not in KERNEL_NAMES:
        raise ValueError(
            f"kernel_size {kernel_size!r} is not supported; give 3, 2 or the sizes along x, y "
            f"and z of one of the kernels {', '.join(KERNEL_NAMES)}."
        )
    return name


def check_stride(stride: int) -> None:
    if stride not in (1, 2):
        raise ValueError(
            f"stride must be 1 or 2, not {stride!r}: each octree level is half as fine."
        )
