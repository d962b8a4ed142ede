"""Convolution: plain, transposed, generative and channel by channel. Pooling shares its window."""

import enum
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ocnn._backends import ConvOptions
from ocnn._fusion import fusable
from ocnn._geometry import PerAxis
from ocnn._ops import MappedConv, check_operands, convolve_mapped
from ocnn._runtime import outside_compiled_graphs, unwatched
from ocnn._support import check_floating, positive_int
from ocnn._voxels import VoxelMap, reached, reached_by_cross, stride_ratio
from ocnn.minkowski._features import check_input
from ocnn.minkowski.kernel import KernelGenerator
from ocnn.minkowski.manager import CoordinateManager, CoordinateMapKey
from ocnn.minkowski.tensor import SparseTensor

Target = SparseTensor | CoordinateMapKey | Tensor | None
# Models for MinkowskiEngine expect true float32, unless their program asks PyTorch for TF32.
_PLAIN = ConvOptions(tf32_is_opt_in=True)


class WindowLayer(nn.Module):
    """What convolution and pooling share: a kernel, and the rules for the rows of the result."""

    is_transpose: ClassVar[bool] = False
    _pools: ClassVar[bool] = False

    def __init__(
        self, window: tuple, generator: KernelGenerator | None, expands: bool, dimension: int | None
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"expand_coordinates": expands, "dimension": dimension}
        generator = generator or KernelGenerator(*window, **options)
        self.kernel_generator, self.dimension = generator, generator.dimension
        self._expands = expands or generator.expand_coordinates

    def extra_repr(self) -> str:
        return repr(self.kernel_generator)

    def _check_input(self, x: Any) -> None:
        check_input(x, self, SparseTensor)
        x._set_features(x._F, len(x._voxels), x._voxels.device)  # Some programs assign `_F`.
        check_floating(x._F, type(self).__name__)
        if self.dimension != x._manager.D:
            raise ValueError(
                f"The layer has dimension={self.dimension}, but the coordinates have {x.D} "
                "columns after that of the sample."
            )

    def _link(
        self, manager: CoordinateManager, key: CoordinateMapKey, target: Target = None
    ) -> tuple[CoordinateMapKey, VoxelMap]:
        """The key of the result, and the map by which the coarser of the two reads the other."""
        out_key = self._output_key(manager, key, target)
        fine, coarse = (out_key, key) if self.is_transpose else (key, out_key)
        if fine._voxels.device != coarse._voxels.device:
            raise ValueError("The manager holds coordinates on two devices. Use one for each.")
        return out_key, self.kernel_generator._map(fine._voxels, coarse._voxels, self._pools)

    def _output_key(
        self, manager: CoordinateManager, key: CoordinateMapKey, target: Target
    ) -> CoordinateMapKey:
        kernel, voxels, transposed = self.kernel_generator, key._voxels, self.is_transpose
        factors = tuple(kernel.kernel_stride[::-1])
        if target is None and not (transposed or self._expands):
            return manager._coarser(key, factors)
        if not (target is None or isinstance(target, Tensor)):
            return manager._own(target._key if isinstance(target, SparseTensor) else target)
        if transposed:
            stride = stride_ratio(voxels.stride, factors)
        else:
            stride = tuple(a * b for a, b in zip(voxels.stride, factors, strict=True))
        if target is not None:
            return manager._insert(target.to(voxels.device), stride[::-1], None)[0]
        known = None if self._expands else manager._find(stride, "")
        reach = reached_by_cross if kernel._is_cross else reached
        geometry = kernel._geometry(factors, self._pools)
        return known or manager._add(reach(voxels, geometry, transposed, stride), "")


class ConvolutionMode(enum.IntEnum):
    """Accepted and ignored, since the tuner picks the kernels."""

    DEFAULT, DIRECT_GEMM, COPY_GEMM = range(3)


class _Convolution(WindowLayer):
    _options: ClassVar[ConvOptions] = _PLAIN
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        window = kernel_size, stride, dilation
        super().__init__(window, kernel_generator, expand_coordinates, dimension)
        self.in_channels = c_in = positive_int(in_channels, "in_channels")
        self.out_channels = c_out = positive_int(out_channels, "out_channels")
        taps, depthwise = self.kernel_generator.kernel_volume, self._options.depthwise
        self.use_mm = taps == max(self.kernel_generator.kernel_stride) == 1 and not depthwise
        self._shape = (taps, c_in) if depthwise else (taps, c_in, c_out)[self.use_mm :]
        self.kernel = nn.Parameter(torch.empty(self._shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, c_out)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws uniformly within 1 / sqrt(taps * in_channels), or out_channels if transposed."""
        channels = self.out_channels if self.is_transpose else self.in_channels
        bound = (channels * self.kernel_generator.kernel_volume) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"

    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Computes at the rows of `coordinates` if given, unless it has one tap at stride 1."""
        return self._convolve(input, self.kernel, self.bias, coordinates)

    @outside_compiled_graphs
    @unwatched
    def _convolve(
        self, input: SparseTensor, kernel: Tensor, bias: Tensor | None, target: Target
    ) -> SparseTensor:
        self._check_input(input)
        x, bias_shape = input._F, (1, self.out_channels)
        check_operands(x, self.in_channels, kernel=(kernel, self._shape), bias=(bias, bias_shape))
        key, conv = self._mapped(input._manager, input._key, kernel, bias, target)
        return input._with(convolve_mapped(x, conv), key)

    def _mapped(
        self,
        manager: CoordinateManager,
        key: CoordinateMapKey,
        kernel: Tensor,
        bias: Tensor | None,
        target: Target = None,
    ) -> tuple[CoordinateMapKey, MappedConv]:
        if self.use_mm:
            return key, MappedConv(kernel, bias, None, _PLAIN)
        key, kernel_map = self._link(manager, key, target)
        return key, MappedConv(kernel, bias, kernel_map, self._options, _by_tap)


def _by_tap(kernel: Tensor, options: ConvOptions) -> Tensor:
    weights = kernel[:, None] if options.depthwise else kernel
    return weights.mT if options.transposed else weights


@fusable
class MinkowskiConvolution(_Convolution):
    """`out[u] = bias + sum_k in[u + offset[k]] @ kernel[k]`, at the coarser cells of the voxels.

    At stride 1 the result has the input's rows, and with `expand_coordinates` every cell that the
    input feeds. `kernel` is (taps, in, out), with the first axis fastest among the taps, or
    (in, out) for one tap at stride 1. `bias` is (1, out).
    """


class MinkowskiConvolutionTranspose(_Convolution):
    """`out[v + offset[k]] += in[v] @ kernel[k]`, at a tensor stride divided by `stride`.

    The result has the first coordinates that the manager got of that stride, or if there are none,
    every cell that the input feeds.
    """

    is_transpose, _options = True, _PLAIN._replace(transposed=True)


class MinkowskiGenerativeConvolutionTranspose(_Convolution):
    """A transposed convolution that always gives every cell that the input feeds."""

    is_transpose, _options = True, _PLAIN._replace(transposed=True)

    def __init__(self, *args: Any, **options: Any) -> None:
        if len(args) > 7:  # It has no argument expand_coordinates.
            args = *args[:7], True, *args[7:]
        super().__init__(*args, **options)
        self._expands = True


class MinkowskiChannelwiseConvolution(_Convolution):
    """A convolution of each channel by itself, with a `kernel` of the shape (taps, channels)."""

    _options = _PLAIN._replace(depthwise=True)

    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        shape = in_channels, in_channels, kernel_size, stride, dilation
        super().__init__(*shape, bias, kernel_generator, dimension=dimension)
