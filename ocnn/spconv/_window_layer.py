"""What convolution and pooling share: a window, and the rules of `indice_key`."""

from typing import Any

from ocnn._support import check_floating
from ocnn.spconv._voxels import Link, PerAxis, Window, per_axis, reaching_link, submanifold_link
from ocnn.spconv.core import SparseConvTensor
from ocnn.spconv.modules import SparseModule

# The table has a column for each tap. This is a kernel of 15x15x15.
_MAX_TAPS = 3375


class WindowLayer(SparseModule):
    subm = transposed = inverse = False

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
        if ndim not in (2, 3):
            raise ValueError(f"ndim must be 2 or 3, not {ndim!r}.")
        if record_voxel_count:
            raise ValueError("record_voxel_count is for spconv's own deployment. Leave it out.")
        self.ndim, self.indice_key = ndim, indice_key
        self.kernel_size = per_axis(kernel_size, "kernel_size", ndim)
        self.stride = per_axis(stride, "stride", ndim)
        self.padding = per_axis(padding, "padding", ndim, least=0)
        self.dilation = per_axis(dilation, "dilation", ndim)
        if self._window().taps > _MAX_TAPS:
            raise ValueError(
                f"kernel_size {self.kernel_size} has more than {_MAX_TAPS:,} taps. Use a smaller "
                "one, with a dilation if it must reach as far."
            )

    def extra_repr(self) -> str:
        key = "" if self.indice_key is None else f", indice_key={self.indice_key!r}"
        return f"{self._window()}{key}"

    def _window(self) -> Window:
        return Window(*map(tuple, (self.kernel_size, self.stride, self.padding, self.dilation)))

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
        key, window = self.indice_key, self._window()
        known = input.indice_dict.get(key)
        if self.inverse:
            return self._inverse_of(known, input)
        if self.subm:
            window = window.centred()
        if known is not None and not (
            self.subm and known.is_submanifold and known.window == window
        ):
            raise ValueError(
                f"indice_key {key!r} was used by an earlier layer with {known.window}. Only "
                "submanifold layers of one kernel_size and dilation share a key. Give another."
            )
        if self.subm:
            return submanifold_link(input._voxel_set(known), window)
        return reaching_link(input._voxel_set(), window, self.transposed)

    def _inverse_of(self, known: Link | None, input: SparseConvTensor) -> Link:
        key = self.indice_key
        if known is None or known.is_submanifold:
            keys = [name for name, link in input.indice_dict.items() if not link.is_submanifold]
            raise ValueError(
                f"No earlier layer that changes the voxels has the indice_key {key!r}. Give the "
                f"key of the layer to invert; this tensor has {keys}."
            )
        if list(known.window.size) != list(self.kernel_size):
            raise ValueError(
                f"The layer with indice_key {key!r} has kernel_size {list(known.window.size)}, and "
                f"its inverse {self.kernel_size}. Give both the same."
            )
        if not known.outputs.describes(input.indices, input._voxel_set(known).extent):
            raise ValueError(
                f"The input's indices are not those that the layer with indice_key {key!r} gave. "
                "Invert the layers in reverse order, and leave the rows as they are in between."
            )
        return known.inverse()
