"""Pooling over windows, and over whole samples."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from ocnn._geometry import PerAxis
from ocnn._ops import Groups, window_maxima, window_means
from ocnn._runtime import outside_compiled_graphs
from ocnn._support import check_floating
from ocnn._voxels import VoxelMap
from ocnn.spconv._window_layer import WindowLayer
from ocnn.spconv.core import ConvAlgo, SparseConvTensor
from ocnn.spconv.modules import SparseModule

__all__ = [
    "SparseAvgPool",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseAvgPool4d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class _Pool(WindowLayer):
    _pool: Callable[[Tensor, VoxelMap], Tensor]

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Any = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(ndim, *window, indice_key, record_voxel_count, name)
        self.subm, self.algo = subm, algo
        self._check_centre()

    @outside_compiled_graphs
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        """Gives a row wherever the window meets an active voxel, sorted by the indices.

        Args:
            input: The tensor to pool.
        """
        self._check_input(input)
        link = self._link(input)
        pooled = self._pool(link.inputs.merge(input.features), link.voxel_map())
        return input._following(link, self.indice_key, pooled)


class SparseMaxPool(_Pool):
    """The largest value of each channel among the active voxels of a window.

    Args:
        ndim: The number of axes, 1 to 4.
        kernel_size: One size, or one for each axis.
        stride: None stands for `kernel_size`.
        padding: The cells added at both ends of each axis.
        dilation: The distance between taps.
        indice_key: The name by which an inverse convolution finds this layer.
        subm: If True, the window is centred and the result has the input's rows.
        algo: Ignored.
        record_voxel_count: Must be False.
        name: Kept, and not used.
    """

    _pool = staticmethod(window_maxima)


class SparseAvgPool(_Pool):
    """The mean over the active voxels of a window. For the arguments, see `SparseMaxPool`."""

    _pool = staticmethod(window_means)


class _OfFixedAxes(_Pool):
    _ndim: ClassVar[int]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(self._ndim, *window, indice_key, False, algo, record_voxel_count, name)


class SparseMaxPool3d(_OfFixedAxes, SparseMaxPool):
    """`SparseMaxPool` on three axes. By default, its stride is `kernel_size`."""

    _ndim = 3


class SparseMaxPool1d(_OfFixedAxes, SparseMaxPool):
    """`SparseMaxPool3d` on one axis."""

    _ndim = 1


class SparseMaxPool2d(_OfFixedAxes, SparseMaxPool):
    """`SparseMaxPool3d` on two axes."""

    _ndim = 2


class SparseMaxPool4d(_OfFixedAxes, SparseMaxPool):
    """`SparseMaxPool3d` on four axes."""

    _ndim = 4


class SparseAvgPool3d(_OfFixedAxes, SparseAvgPool):
    """`SparseAvgPool` on three axes. By default, its stride is `kernel_size`."""

    _ndim = 3


class SparseAvgPool1d(_OfFixedAxes, SparseAvgPool):
    """`SparseAvgPool3d` on one axis."""

    _ndim = 1


class SparseAvgPool2d(_OfFixedAxes, SparseAvgPool):
    """`SparseAvgPool3d` on two axes."""

    _ndim = 2


class SparseAvgPool4d(_OfFixedAxes, SparseAvgPool):
    """`SparseAvgPool3d` on four axes."""

    _ndim = 4


class _GlobalPool(SparseModule):
    _reduction: ClassVar[str]

    @outside_compiled_graphs
    def forward(self, input: SparseConvTensor) -> Tensor:
        """Gives a plain tensor (batch, channels), with zeros for a sample that has no voxels.

        Args:
            input: The tensor to pool.
        """
        check_floating(input.features, type(self).__name__)
        rows = input._rows_now()
        samples = Groups(rows.voxels.cells[:, 0], rows.extent[0])
        return getattr(samples, self._reduction)(rows.merge(input.features))


class SparseGlobalMaxPool(_GlobalPool):
    """The largest value of each channel in each sample.

    Args:
        name: Kept, and not used.
    """

    _reduction = "max"


class SparseGlobalAvgPool(_GlobalPool):
    """The mean over the voxels of each sample.

    Args:
        name: Kept, and not used.
    """

    _reduction = "mean"
