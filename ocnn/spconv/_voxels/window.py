"""The geometry of a kernel on a grid, as `conv3d` describes it."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

PerAxis = int | Sequence[int]

# Coordinates are int32.
LONGEST_AXIS = 2**31 - 1


class Window(NamedTuple):
    """Along each axis, tap `t` of cell `o` is the cell `o * stride - padding + t * dilation`.

    Taps are ordered as in `conv3d`, with the last axis running fastest.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def axes(self) -> list[tuple[int, int, int, int]]:
        """The size, stride, padding and dilation of each axis."""
        return list(zip(*self, strict=True))

    @property
    def is_partition(self) -> bool:
        """Whether it has eight taps, and the windows of two cells never overlap."""
        return self.taps == 8 and self.size == self.stride and max(self.dilation) == 1

    @functools.cache  # noqa: B019 (A program has only a few windows.)
    def centred(self) -> "Window":
        """The window of a submanifold layer, which ignores its stride and padding."""
        padding = tuple(size // 2 * step for size, _, _, step in self.axes)
        return self._replace(stride=(1,) * len(self.size), padding=padding)

    def output_shape(self, shape: Sequence[int], transposed: bool) -> tuple[int, ...]:
        """The grid that `conv3d`, or else `conv_transpose3d`, makes of `shape`."""
        lengths = []
        for length, (size, stride, padding, step) in zip(shape, self.axes, strict=True):
            excess = step * (size - 1) + 1 - 2 * padding
            grown, shrunk = (length - 1) * stride + excess, (length - excess) // stride + 1
            lengths.append(grown if transposed else shrunk)
        if min(lengths) < 1:
            raise ValueError(
                f"A layer with {self} leaves nothing of the spatial_shape {list(shape)}. Give a "
                "larger spatial_shape, or more padding."
            )
        return tuple(lengths)

    def __str__(self) -> str:
        size, stride, padding, dilation = map(list, self)
        return f"kernel_size={size}, stride={stride}, padding={padding}, dilation={dilation}"


def per_axis(value: PerAxis, name: str, axes: int, least: int = 1) -> list[int]:
    """A whole number for each axis, from one number or from a sequence of them."""
    is_sequence = hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0
    try:
        numbers = list(map(operator.index, value if is_sequence else [value] * axes))  # type: ignore[arg-type]
    except TypeError:
        numbers = []
    if len(numbers) != axes or not all(least <= number <= LONGEST_AXIS for number in numbers):
        raise ValueError(
            f"{name} must be a whole number from {least} to 2^31 - 1 for each of the {axes} axes, "
            f"not {value!r}."
        )
    return numbers
