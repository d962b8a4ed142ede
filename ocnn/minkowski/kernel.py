"""The shape of a kernel, and the maps that follow from it."""

import enum
import math
from collections.abc import Sequence
from typing import Any

from ocnn._geometry import Geometry, PerAxis, check_taps, per_axis
from ocnn._voxels import VoxelMap, VoxelSet, cross_map, kernel_map, stride_ratio


class RegionType(enum.IntEnum):
    """A whole box of taps, or its centre and the lines through that. CUSTOM is refused."""

    HYPER_CUBE, HYPER_CROSS, CUSTOM = range(3)


class KernelGenerator:
    """The taps of a layer. An odd size is centred, and an even size k has the offsets 0 to k - 1.

    Sizes, strides and dilations are one number, or one for each of the `dimension` axes.
    """

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: int = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: Sequence[int] | None = None,
        dimension: int | None = -1,
    ) -> None:
        if dimension is None or dimension < 1:
            raise ValueError(f"Give the number of axes as dimension=, not {dimension}.")
        self.dimension, self.region_type = dimension, RegionType(region_type)
        is_mixed = any(kind != region_type for kind in axis_types or ())
        if is_mixed or region_offsets is not None or region_type == RegionType.CUSTOM:
            raise ValueError("Custom regions are not supported. Use HYPER_CUBE or HYPER_CROSS.")
        self.kernel_size = sizes = list(per_axis(kernel_size, "kernel_size", dimension))
        self.kernel_stride = list(per_axis(stride, "stride", dimension))
        self.kernel_dilation = list(per_axis(dilation, "dilation", dimension))
        self.expand_coordinates = expand_coordinates
        self._is_cross = region_type == RegionType.HYPER_CROSS
        if self._is_cross and not all(size % 2 for size in sizes):
            raise ValueError(f"A HYPER_CROSS needs a centre. Give odd sizes, not {sizes}.")
        self.kernel_volume = sum(sizes) - dimension + 1 if self._is_cross else math.prod(sizes)
        check_taps([self.kernel_volume] if self._is_cross else sizes)

    def __repr__(self) -> str:
        size, stride, dilation = self.kernel_size, self.kernel_stride, self.kernel_dilation
        return f"kernel_size={size}, stride={stride}, dilation={dilation}"

    def _map(self, fine: VoxelSet, coarse: VoxelSet, pools: bool = False) -> VoxelMap:
        """The map by which `coarse` reads `fine`, with offsets in the stride of `fine`."""
        geometry = self._geometry(stride_ratio(coarse.stride, fine.stride), pools)
        return VoxelMap(fine, coarse, geometry, cross_map if self._is_cross else kernel_map)

    def _geometry(self, stride: tuple[int, ...], pools: bool) -> Geometry:
        size, dilation = tuple(self.kernel_size[::-1]), tuple(self.kernel_dilation[::-1])
        if pools and not self._is_cross and self.kernel_size == self.kernel_stride:
            return Geometry.of_blocks(size)._replace(stride=stride)
        padding = [taps // 2 * step * (taps % 2) for taps, step in zip(size, dilation, strict=True)]
        return Geometry(size, stride, tuple(padding), dilation)
