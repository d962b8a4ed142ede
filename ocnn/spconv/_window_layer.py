"""What convolution and pooling share: a window, and the rules of `indice_key`."""

import functools
from dataclasses import dataclass
from typing import Any

from ocnn._geometry import Geometry, PerAxis, check_taps, per_axis
from ocnn._support import check_floating
from ocnn._voxels import Box, reached
from ocnn.spconv._rows import Link, Rows, grid_of
from ocnn.spconv.core import SparseConvTensor
from ocnn.spconv.modules import SparseModule
from ocnn.spconv.ops import get_conv_output_size, get_deconv_output_size

_centred = functools.cache(Geometry.centred)


@dataclass(frozen=True)
class _OutputGrid:
    """From a layer's input grid to its output grid. Only a transposed one has `output_padding`."""

    geometry: Geometry
    output_padding: tuple[int, ...] | None

    def __call__(self, grid: Box) -> Box:
        (batch_size, *shape), geometry = grid.extent, self.geometry
        if self.output_padding is None:
            lengths = get_conv_output_size(shape, *geometry)
        else:
            lengths = get_deconv_output_size(shape, *geometry, self.output_padding)
        if min(lengths) < 1:
            raise ValueError(
                f"A layer with {geometry.describe()} leaves nothing of the spatial_shape "
                f"{list(shape)}. Give a larger spatial_shape, or more padding."
            )
        return grid_of((batch_size, *lengths))


class WindowLayer(SparseModule):
    subm = transposed = inverse = record_voxel_count = False
    output_padding: list[int]

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        indice_key: Any,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        if ndim not in (1, 2, 3, 4):
            raise ValueError(f"ndim must be 1, 2, 3 or 4, not {ndim!r}.")
        if record_voxel_count:
            raise ValueError("record_voxel_count is for spconv's own deployment. Leave it out.")
        self.ndim, self.indice_key = ndim, indice_key
        self.kernel_size = list(per_axis(kernel_size, "kernel_size", ndim))
        self.stride = list(per_axis(stride, "stride", ndim))
        self.padding = list(per_axis(padding, "padding", ndim, least=0))
        self.dilation = list(per_axis(dilation, "dilation", ndim))
        check_taps(self.kernel_size)

    def _check_centre(self) -> None:
        if self.subm and not all(size % 2 for size in self.kernel_size):
            raise ValueError(
                f"A submanifold kernel needs a centre. Give odd sizes, not {self.kernel_size}."
            )

    def extra_repr(self) -> str:
        key = "" if self.indice_key is None else f", indice_key={self.indice_key!r}"
        return f"{self._geometry().describe()}{key}"

    def _geometry(self) -> Geometry:
        return Geometry(*map(tuple, (self.kernel_size, self.stride, self.padding, self.dilation)))

    def _centred_geometry(self) -> Geometry:
        """A submanifold layer ignores its stride and padding."""
        return _centred(tuple(self.kernel_size), 1, tuple(self.dilation))

    def _check_input(self, input: SparseConvTensor) -> None:
        name = type(self).__name__
        if not isinstance(input, SparseConvTensor):
            raise TypeError(f"{name} takes a SparseConvTensor, not {type(input).__name__}.")
        if len(input.spatial_shape) != self.ndim:
            raise ValueError(
                f"{name} takes {self.ndim} axes, but spatial_shape is {input.spatial_shape}."
            )
        check_floating(input.features, name)

    def _link(self, input: SparseConvTensor) -> Link:
        key = self.indice_key
        known = input.indice_dict.get(key)
        if self.inverse:
            return self._inverse_of(known, input)
        geometry = self._centred_geometry() if self.subm else self._geometry()
        if known is not None and not (self.subm and known.is_subm and known.geometry == geometry):
            raise ValueError(
                f"indice_key {key!r} was used by an earlier layer with "
                f"{known.geometry.describe()}. Only submanifold layers of one kernel_size and "
                "dilation share a key. Give another."
            )
        rows = input._rows_now(known)
        if self.subm:
            return Link(rows, rows, geometry)
        grid = _OutputGrid(geometry, tuple(self.output_padding) if self.transposed else None)
        outputs = reached(rows.voxels, geometry, self.transposed, rows.voxels.stride, grid)
        return Link(rows, Rows(outputs), geometry, self.transposed)

    def _inverse_of(self, known: Link | None, input: SparseConvTensor) -> Link:
        key = self.indice_key
        if known is None or known.is_subm:
            keys = [name for name, link in input.indice_dict.items() if not link.is_subm]
            raise ValueError(
                f"No earlier layer that changes the voxels has the indice_key {key!r}. Give the "
                f"key of the layer to invert; this tensor has {keys}."
            )
        if list(known.geometry.size) != list(self.kernel_size):
            raise ValueError(
                f"The layer with indice_key {key!r} has kernel_size {list(known.geometry.size)}, "
                f"and its inverse {self.kernel_size}. Give both the same."
            )
        if not known.outputs.describes(input.indices, input._rows_now(known).extent):
            raise ValueError(
                f"The input's indices are not those that the layer with indice_key {key!r} gave. "
                "Invert the layers in reverse order, and leave the rows as they are in between."
            )
        return known.inverse()
