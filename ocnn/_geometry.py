"""The geometry of a convolution or pooling kernel, and the ways in which callers spell it."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

PerAxis = int | Sequence[int]
KernelSize = PerAxis | str

KERNEL_NAMES = ("333", "222", "311", "131", "113", "331", "313", "133")
"""The kernels of `Octree.get_neigh` and of pooling, each named by its sizes along x, y and z."""

MAX_SIZE = 15
"""Of an octree's kernel along one axis. A table has a column for each tap, whether used or not."""

LONGEST_AXIS = 2**31 - 1
"""Cells are counted in int32."""


class Geometry(NamedTuple):
    """Which input cells an output cell reads. All that may be assumed of a table follows from it.

    Along each axis, tap `t` of cell `o` is the cell `o * stride - padding + t * dilation`. Taps are
    ordered as in `conv3d`, with the last axis running fastest.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def centred(
        cls, size: tuple[int, ...], stride: int = 1, dilation: tuple[int, ...] | None = None
    ) -> "Geometry":
        """A kernel around the cell `o * stride`. An even size reaches further up than down."""
        dilation = dilation or (1,) * len(size)
        padding = tuple([(taps - 1) // 2 * dilation[axis] for axis, taps in enumerate(size)])
        return cls(size, (stride,) * len(size), padding, dilation)

    @classmethod
    def of_blocks(cls, size: tuple[int, ...]) -> "Geometry":
        """Each output cell reads the block of input cells that it divides into."""
        return cls(size, size, (0,) * len(size), (1,) * len(size))

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def axes(self) -> list[tuple[int, int, int, int]]:
        """The size, stride, padding and dilation of each axis."""
        return list(zip(self.size, self.stride, self.padding, self.dilation, strict=True))

    @property
    def axis_offsets(self) -> list[range]:
        """For each axis, how far its taps are from the cell `o * stride`."""
        return [range(-pad, size * step - pad, step) for size, _, pad, step in self.axes]

    @property
    def is_strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def is_symmetric(self) -> bool:
        """Whether `b` is tap `k` of `a` exactly when `a` is tap `taps - 1 - k` of `b`."""
        return self.taps % 2 == 1 and self == Geometry.centred(self.size, 1, self.dilation)

    @property
    def is_partition(self) -> bool:
        """Whether it has eight taps, and no two output cells read the same input cell."""
        return self.taps == 8 and self.size == self.stride and max(self.dilation) == 1

    @property
    def fits_3x3x3(self) -> bool:
        """Whether no offset of a centred kernel is more than one cell along any axis."""
        return max(self.size) <= 3 and max(self.dilation) == 1

    @property
    def name(self) -> str:
        """The sizes as '333', or as '3x3x11' if one has two digits."""
        return ("x" if max(self.size) > 9 else "").join(map(str, self.size))

    def describe(self) -> str:
        size, stride, padding, dilation = map(list, self)
        return f"kernel_size={size}, stride={stride}, padding={padding}, dilation={dilation}"


def per_axis(value: Any, name: str, axes: int, least: int = 1) -> tuple[int, ...]:
    """A whole number for each axis, from one number or from a sequence of them."""
    return _checked(_whole_numbers(value, axes), value, name, axes, least, LONGEST_AXIS)


def _checked(
    numbers: list[int], value: Any, name: str, axes: int, least: int, most: int
) -> tuple[int, ...]:
    if len(numbers) != axes or not all(least <= number <= most for number in numbers):
        raise ValueError(
            f"{name} {value!r} is not supported; give a whole number from {least} to {most:,}, or "
            f"one for each of the {axes} axes."
        )
    return tuple(numbers)


def check_taps(size: Sequence[int]) -> None:
    if math.prod(size) > MAX_SIZE**3:
        raise ValueError(
            f"kernel_size {list(size)} has more than {MAX_SIZE**3:,} taps. Use a smaller one, with "
            "a dilation if it must reach as far."
        )


def _whole_numbers(value: Any, copies: int) -> list[int]:
    """The numbers of a sequence, or `copies` of a lone one. None at all if any is not whole."""
    is_sequence = hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0
    try:
        return [operator.index(number) for number in (value if is_sequence else [value] * copies)]
    except TypeError:
        return []


# The rest is how the layers of an octree spell their kernels.

# Looked up and not parsed, because every layer asks on every call.
_NAMED = {
    name: [Geometry.centred(tuple(map(int, name)), stride) for stride in (1, 2)]
    for name in KERNEL_NAMES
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
    return Geometry.centred(tuple(_three(kernel)), stride, dilation)


def along_xyz(value: KernelSize, name: str, most: int = MAX_SIZE) -> tuple[int, ...]:
    """A size or a dilation along x, y and z."""
    return _checked(_three(value), value, name, 3, 1, most)


def _three(value: KernelSize) -> list[int]:
    """[3, 3, 3] for 3, [3], (3, 3, 3) or '333'. A short sequence repeats its last number."""
    if isinstance(value, str):
        try:
            value = [int(part) for part in (value.split("x") if "x" in value else value)]
        except ValueError:
            return []
    numbers = _whole_numbers(value, 3)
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
