"""Pooling over windows, and over whole samples."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._backends import ConvOptions
from ocnn._operands import KernelMap
from ocnn._ops import convolve
from ocnn._runtime import outside_compiled_graphs
from ocnn._support import check_floating, widened
from ocnn.spconv._voxels import PerAxis
from ocnn.spconv._window_layer import WindowLayer
from ocnn.spconv.core import ConvAlgo, SparseConvTensor
from ocnn.spconv.modules import SparseModule

__all__ = [
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
]


class _Pool(WindowLayer):
    _ndim: ClassVar[int]
    _takes_maximum: ClassVar[bool]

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
        window = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(self._ndim, *window, indice_key, record_voxel_count, name)
        self.algo = algo

    @outside_compiled_graphs
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        """Gives a row wherever the window meets an active voxel, sorted by the indices.

        Args:
            input: The tensor to pool.
        """
        self._check_input(input)
        link = self._link(input)
        pool = _maxima if self._takes_maximum else _means
        pooled = pool(link.inputs.merge(input.features), link.kernel_map)
        return input._following(link, self.indice_key, pooled)


class SparseMaxPool3d(_Pool):
    """The largest value of each channel among the active voxels of a window.

    Args:
        kernel_size: One size, or one for each axis.
        stride: By default, `kernel_size`.
        padding: The cells added at both ends of each axis.
        dilation: The distance between taps.
        indice_key: The name by which an inverse convolution finds this layer.
        algo: Ignored.
        record_voxel_count: Must be False.
        name: Kept, and not used.
    """

    _ndim, _takes_maximum = 3, True


class SparseMaxPool2d(_Pool):
    """`SparseMaxPool3d` on two axes."""

    _ndim, _takes_maximum = 2, True


class SparseAvgPool3d(_Pool):
    """The mean over the active voxels of a window. For the arguments, see `SparseMaxPool3d`."""

    _ndim, _takes_maximum = 3, False


class SparseAvgPool2d(_Pool):
    """`SparseAvgPool3d` on two axes."""

    _ndim, _takes_maximum = 2, False


class _GlobalPool(SparseModule):
    _reduction: ClassVar[str]

    @outside_compiled_graphs
    def forward(self, input: SparseConvTensor) -> Tensor:
        """Gives a plain tensor (batch, channels), with zeros for a sample that has no voxels.

        Args:
            input: The tensor to pool.
        """
        check_floating(input.features, type(self).__name__)
        voxels = input._voxel_set()
        x = widened(voxels.merge(input.features))
        sample = voxels.coordinates[:, :1].long().expand_as(x)
        # No maximum may equal the initial value, or the two would share its gradient.
        start = x.new_full((voxels.extent[0], x.shape[1]), -torch.inf)
        pooled = start.scatter_reduce(0, sample, x, self._reduction, include_self=False)
        has_voxels = torch.zeros_like(start[:, :1], dtype=torch.bool).scatter_(
            0, sample[:, :1], True
        )
        return pooled.where(has_voxels, 0).to(input.features.dtype)


class SparseGlobalMaxPool(_GlobalPool):
    """The largest value of each channel in each sample.

    Args:
        name: Kept, and not used.
    """

    _reduction = "amax"


class SparseGlobalAvgPool(_GlobalPool):
    """The mean over the voxels of each sample.

    Args:
        name: Kept, and not used.
    """

    _reduction = "mean"


def _maxima(x: Tensor, kernel_map: KernelMap) -> Tensor:
    """Of equal values, the first tap's gets the gradient. A NaN wins."""
    assert kernel_map.table is not None
    # One tap at a time, so that the windows' values are never all held at once.
    with torch.no_grad():
        values = pad(x, (0, 0, 0, 1), value=-torch.inf)
        winners = kernel_map.table.amax(1, keepdim=True).long().expand(-1, x.shape[1])
        best = values.gather(0, winners)
        for rows in reversed(kernel_map.table.long().unbind(1)):
            candidates = values[rows]
            wins = ((candidates >= best) | candidates.isnan()) & (rows >= 0)[:, None]
            best, winners = candidates.where(wins, best), rows[:, None].where(wins, winners)
    return x.gather(0, winners)


def _means(x: Tensor, kernel_map: KernelMap) -> Tensor:
    assert kernel_map.table is not None
    wide = widened(x)  # The sum may not fit in float16.
    ones = wide.new_ones(kernel_map.spec.taps, 1, x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        sums = convolve(wide, ones, None, kernel_map, ConvOptions(depthwise=True))
    return (sums / (kernel_map.table >= 0).sum(1, keepdim=True)).to(x.dtype)
