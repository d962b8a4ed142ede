"""A box of cells, and the keys that number them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ocnn._geometry import LONGEST_AXIS, Geometry


class Box(NamedTuple):
    """The lowest value and the number of values of each column: the sample, then the axes.

    The key of a cell is its position in a dense array of the box. So cells that are neighbours
    along the last axis have consecutive keys.
    """

    origin: tuple[int, ...]
    extent: tuple[int, ...]

    @classmethod
    def between(cls, lowest: Sequence[int], highest: Sequence[int]) -> "Box":
        extent = (max(1, high - low + 1) for low, high in zip(lowest, highest, strict=True))
        return cls(tuple(lowest), tuple(extent))

    @classmethod
    def around(cls, cells: Tensor) -> "Box":
        """The smallest box that holds some cells. Finding it is one wait for the GPU."""
        if not len(cells):
            return cls((0,) * cells.shape[1], (1,) * cells.shape[1])
        return cls.between(*torch.stack(cells.aminmax(dim=0)).tolist())

    @classmethod
    def around_all(cls, boxes: Sequence["Box"]) -> "Box":
        origins, ends = zip(*((box.origin, box.last) for box in boxes), strict=True)
        lowest, highest = map(min, zip(*origins, strict=True)), map(max, zip(*ends, strict=True))
        return cls.between(list(lowest), list(highest))

    @property
    def last(self) -> tuple[int, ...]:
        return tuple(low + length - 1 for low, length in zip(*self, strict=True))

    @property
    def key_dtype(self) -> torch.dtype:
        """Int32 if that holds the keys, since those sort in half the time."""
        return torch.int32 if math.prod(self.extent) < 2**31 else torch.int64

    def check(self, stride: Sequence[int]) -> None:
        """Raises unless the keys fit in int64, and the cells times their stride in int32."""
        ends = zip(self.origin, self.last, (1, *stride), strict=True)
        farthest = max(max(-low - 1, high) * step for low, high, step in ends)
        if math.prod(self.extent) >= 2**63 or max(farthest, *self.extent) > LONGEST_AXIS:
            raise ValueError(
                f"A batch of {self.extent[0]} grids of {' x '.join(map(str, self.extent[1:]))} "
                f"cells, with coordinates up to {farthest} in size, is too large. Coordinates must "
                "fit in int32, and all cells together number under 2^63. Use larger voxels, drop "
                "far outliers, or move the samples to one origin."
            )

    def reached(self, geometry: Geometry, transposed: bool) -> "Box":
        """The cells that read this box or, if `transposed`, those that it reads."""
        lowest, highest = list(self.origin), list(self.last)
        for column, offsets in enumerate(geometry.axis_offsets, 1):
            low, high, stride = lowest[column], highest[column], geometry.stride[column - 1]
            if transposed:
                low, high = low * stride + offsets[0], high * stride + offsets[-1]
            else:
                low, high = (low - offsets[-1]) // stride, (high - offsets[0]) // stride
            lowest[column], highest[column] = low, high
        return Box.between(lowest, highest)

    def keys_of(self, cells: Tensor) -> Tensor:
        """The keys (rows,) of cells (rows, columns) that are inside."""
        keys, *columns = (
            column - low if low else column
            for column, low in zip(cells.to(self.key_dtype).unbind(1), self.origin, strict=True)
        )
        for column, length in zip(columns, self.extent[1:], strict=True):
            keys = torch.add(column, keys, alpha=length)
        return keys

    def keys_of_product(self, values: Sequence[Tensor]) -> Tensor:
        """(rows, any): the key of each combination of the columns' values, or -1 outside.

        Args:
            values: For each column, int64 (rows, any).
        """
        keys = values[0].new_zeros(len(values[0]), 1)
        for value, low, length in zip(values, self.origin, self.extent, strict=True):
            cell = value - low
            is_inside = (keys >= 0)[:, :, None] & ((cell >= 0) & (cell < length))[:, None]
            keys = cell[:, None] + keys[:, :, None] * length
            keys = keys.where(is_inside, -1).flatten(1)
        return keys.to(self.key_dtype)


class DeviceBox(Box):
    """A box whose numbers a graph reads from the device. `origin` and `extent` hold tensors."""

    numbers: Tensor
    key_dtype: torch.dtype = torch.int64

    @classmethod
    def of(cls, numbers: Tensor, key_dtype: torch.dtype) -> "DeviceBox":
        """From int32 (2, columns)."""
        box = cls(*(row.unbind() for row in numbers))
        box.numbers, box.key_dtype = numbers, key_dtype
        return box
