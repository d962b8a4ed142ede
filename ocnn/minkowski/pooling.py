"""Pooling over windows and over whole samples, and the ways back from a sample to its rows."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ocnn._geometry import PerAxis
from ocnn._ops import Groups, check_operands, window_maxima, window_means, window_sums
from ocnn._runtime import outside_compiled_graphs
from ocnn._support import cast_to, check_floating
from ocnn._voxels import VoxelMap, voxels_holding
from ocnn.minkowski._features import Features, check_input
from ocnn.minkowski.convolution import Target, WindowLayer
from ocnn.minkowski.kernel import KernelGenerator
from ocnn.minkowski.manager import CoordinateMapKey
from ocnn.minkowski.tensor import SparseTensor


class _Pooling(WindowLayer):
    _pools = True
    _pool: Callable[[Tensor, VoxelMap], Tensor]

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
        *,
        expand_coordinates: bool = False,
    ) -> None:
        window = kernel_size, stride, dilation
        super().__init__(window, kernel_generator, expand_coordinates, dimension)

    @outside_compiled_graphs
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Gives the rows that a convolution of the same kernel would, or those of `coordinates`."""
        self._check_input(input)
        key, kernel_map = self._link(input._manager, input._key, coordinates)
        return input._with(self._pool(input._F, kernel_map), key)


class MinkowskiSumPooling(_Pooling):
    """The sum over a convolution's window.

    If the size equals the stride on every axis, the window is the coarser cell, whatever the
    dilation and also for an odd size.
    """

    _pool = staticmethod(window_sums)


class MinkowskiAvgPooling(_Pooling):
    """The mean over the voxels that are present."""

    _pool = staticmethod(window_means)


class MinkowskiMaxPooling(_Pooling):
    """The maximum, or the lowest float if there is none."""

    _pool = staticmethod(window_maxima)


class MinkowskiPoolingTranspose(_Pooling):
    """The transpose of a sum over windows."""

    is_transpose, _pool = True, staticmethod(functools.partial(window_sums, transposed=True))


@outside_compiled_graphs
def _by_sample(x: Features, pooled: CoordinateMapKey) -> Groups:
    if not isinstance(x, SparseTensor):
        return x._key.groups_in(pooled)
    return x._voxels.derived(
        pooled._voxels, "samples", lambda a, b: Groups(voxels_holding(a.cells, b), len(b))
    )


class MinkowskiGlobalPooling(nn.Module):
    """The mean over the rows of each sample."""

    _reduce: Callable[[Groups, Tensor], Tensor] = staticmethod(Groups.mean)

    def forward(self, input: Features) -> SparseTensor:
        """Gives a row for each sample, in order and at tensor stride 0. An empty one gets zeros."""
        check_input(input, self)
        check_floating(input._F, type(self).__name__)
        key = input._manager._origin(input.device)
        pooled = self._reduce(_by_sample(input, key), input._F)
        return SparseTensor(pooled, coordinate_map_key=key, coordinate_manager=input._manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """The mean over the rows of each sample."""


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """The sum over the rows of each sample."""

    _reduce = staticmethod(Groups.sum)


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """The largest value of each channel in each sample."""

    _reduce = staticmethod(Groups.max)


class MinkowskiBroadcast(nn.Module):
    """Gives each row the features of its sample."""

    _combine: Callable[..., Tensor] = staticmethod(lambda own, of_sample: of_sample)

    def forward(self, input: Features, input_glob: SparseTensor) -> Features:
        """Gives the rows of `input`. `input_glob` has the key of a global pooling's result."""
        check_input(input, self)
        check_input(input_glob, self, SparseTensor)
        pooled = input._beside(input_glob, type(self).__name__, same_rows=False)
        if any(input_glob.tensor_stride):
            raise ValueError("The second tensor must have the key of a global pooling's result.")
        of_sample = _by_sample(input, input_glob._key).spread(pooled)
        return input._with(self._combine(input._F, of_sample))


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    """Adds the features of its sample to each row."""

    _combine = staticmethod(torch.add)


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    """Multiplies each row by the features of its sample."""

    _combine = staticmethod(torch.mul)


class MinkowskiInstanceNorm(nn.Module):
    """Normalises each channel over the rows of each sample. Its parameters are (1, channels)."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def forward(self, input: Features) -> Features:
        check_input(input, self)
        check_floating(input._F, type(self).__name__)
        check_operands(input._F, self.num_features, weight=(self.weight, (1, self.num_features)))
        x = _by_sample(input, input._manager._origin(input.device)).standardize(input._F, 1e-8)
        return input._with(cast_to(x * self.weight + self.bias, input.dtype))
