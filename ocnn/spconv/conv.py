"""Submanifold, regular, inverse and transposed convolution."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ocnn._backends import ConvOptions
from ocnn._fusion import (
    ChainLayers,
    NotFusable,
    StageLayers,
    check_no_global_hooks,
    fusable,
    fuse,
    plain_state,
)
from ocnn._geometry import PerAxis, per_axis
from ocnn._ops import MappedConv, check_operands, convolve_mapped
from ocnn._runtime import current_trace, outside_compiled_graphs, unwatched
from ocnn._support import positive_int
from ocnn.spconv._window_layer import WindowLayer
from ocnn.spconv.core import ConvAlgo, SparseConvTensor

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]

_OPTIONS = ConvOptions(transposed=False), ConvOptions(transposed=True)


class SparseConvolution(WindowLayer):
    """The base class of the convolutions. Each subclass fixes `ndim` and the kind.

    Args:
        ndim: The number of axes, 1 to 4.
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or one for each axis.
        stride: One stride, or one for each axis.
        padding: The cells added at both ends of each axis.
        dilation: The distance between taps.
        groups: Must be 1.
        bias: If True, adds a learnable bias.
        subm: If True, the layer is submanifold.
        output_padding: The cells that a transposed layer adds at the upper end of each axis.
        transposed: If True, the layer is transposed.
        inverse: If True, the layer inverts that of `indice_key`.
        indice_key: The name by which an inverse layer finds this one.
        algo: Ignored, since the tuner picks the kernels.
        fp32_accum: Ignored, since sums are always float32.
        record_voxel_count: Must be False.
        large_kernel_fast_algo: Ignored.
        name: Kept, and not used.
        device: That of the parameters.
        dtype: That of the parameters.

    Attributes:
        weight: Of shape (out_channels, *kernel_size, in_channels). A kernel of one tap at stride 1
            reads that memory as an (in_channels, out_channels) matrix, as spconv does.
        bias: Of shape (out_channels,), or None.
        act_type: None, since no activation is built in.

    Shape:
        - Input: A `SparseConvTensor` with in_channels.
        - Output: A `SparseConvTensor` with out_channels.
    """

    _is_convolution, act_type = True, None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(ndim, *window, indice_key, record_voxel_count, name)
        if groups != 1:
            raise ValueError("Sparse convolutions take no groups. Leave that out.")
        self.output_padding = list(per_axis(output_padding, "output_padding", ndim, least=0))
        if any(self.output_padding) and not transposed:
            raise ValueError("Only a transposed layer takes output_padding. Leave it out.")
        self.in_channels = positive_int(in_channels, "in_channels")
        self.out_channels = positive_int(out_channels, "out_channels")
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self._check_centre()
        self.groups, self.algo, self.fp32_accum = groups, algo, fp32_accum
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError("A kernel of one tap at stride 1 takes no padding. Leave it out.")
        self.weight_shape = [self.out_channels, *self.kernel_size, self.in_channels]
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        vector = nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.register_parameter("bias", vector)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Adds the attributes that a layer pickled by an earlier release lacks."""
        shape = [state["out_channels"], *state["kernel_size"], state["in_channels"]]
        super().__setstate__({"output_padding": [0] * state["ndim"], "weight_shape": shape} | state)

    def reset_parameters(self) -> None:
        """Draws the weight and the bias uniformly within 1 / sqrt(in_channels * taps)."""
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{bias}"

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        """Applies the convolution.

        Args:
            input: A tensor with `in_channels`.
            add_input: A tensor with the result's indices and channels, which is added to it.
        """
        out, _ = self._convolve(input, self.weight, self.bias, [])
        return out if add_input is None else out + add_input

    def _run_before(self, input: Any, following: Sequence[nn.Module]) -> tuple[Any, int]:
        has_norm = bool(following) and type(following[0]) is nn.BatchNorm1d
        # A graph fuses the layers by itself, and takes less of the host's time for them one by one.
        if not has_norm or current_trace() is not None:
            return self(input), 0
        try:  # Fusing skips `__call__`, which must therefore do nothing but run our `forward`.
            plain_state(self, *_FUSABLE)
            check_no_global_hooks()
        except NotFusable:
            return self(input), 0
        has_relu = len(following) > 1 and type(following[1]) is nn.ReLU
        return self._convolve(input, self.weight, self.bias, following[: 1 + has_relu])

    @outside_compiled_graphs
    @unwatched
    def _convolve(
        self,
        input: SparseConvTensor,
        weight: Tensor,
        bias: Tensor | None,
        to_fuse: Sequence[nn.Module],
    ) -> tuple[SparseConvTensor, int]:
        """The result, and how many of the layers `to_fuse` it includes: all or none."""
        self._check_input(input)
        key, shape = self.indice_key, (self.out_channels, *self.kernel_size, self.in_channels)
        operands = {"weight": (weight, shape), "bias": (bias, shape[:1])}
        check_operands(input.features, self.in_channels, **operands)
        if self.conv1x1 and (
            not self.inverse or key in input._pointwise_keys - input.indice_dict.keys()
        ):
            conv = MappedConv(weight, bias, None, _OPTIONS[False], _as_matrix)
            result = input.replace_feature(convolve_mapped(input.features, conv))
            if key is not None and not self.subm:
                result._pointwise_keys = input._pointwise_keys | {key}
            return result, 0

        link, key = self._link(input), None if self.inverse else key
        x, arrange = link.inputs.merge(input.features), _as_one_tap if self.conv1x1 else _by_tap
        conv = MappedConv(weight, bias, link.voxel_map(), _OPTIONS[link.transposed], arrange)
        # A norm counts rows, and the fused op has only the voxels.
        if to_fuse and link.outputs.duplicates is None:
            fused = fuse(x, lambda: [ChainLayers([StageLayers(conv, *to_fuse)])])
            if fused is not None:
                return input._following(link, key, fused), len(to_fuse)
        return input._following(link, key, convolve_mapped(x, conv)), 0

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, errors = args
        known = len(errors)
        # A toolbox may have given the base class a loader that converts the weight.
        super()._load_from_state_dict(state_dict, prefix, *args)
        shape = getattr(state_dict.get(f"{prefix}weight"), "shape", None)
        if len(errors) > known and shape == self._shape_in_spconv1():
            errors.append(
                f"{prefix}weight has the layout of spconv 1.x. Load "
                "ocnn.spconv.utils.convert_spconv1(model, state_dict) instead."
            )

    def _shape_in_spconv1(self) -> tuple[int, ...]:
        return *self.kernel_size, self.in_channels, self.out_channels


def _by_tap(weight: Tensor, options: ConvOptions) -> Tensor:
    """A view of the weight as (taps, in, out), or as (taps, out, in) if transposed."""
    return weight.flatten(1, -2).permute((1, 0, 2) if options.transposed else (1, 2, 0))


def _as_matrix(weight: Tensor, options: ConvOptions) -> Tensor:
    matrix = weight.reshape(weight.shape[-1], weight.shape[0])
    return matrix.t() if options.transposed else matrix


def _as_one_tap(weight: Tensor, options: ConvOptions) -> Tensor:
    return _as_matrix(weight, options)[None]


class _OfOneKind(SparseConvolution):
    _ndim: ClassVar[int]
    _kind: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding, dilation
        options |= {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum, **self._kind}
        super().__init__(self._ndim, *shape, groups, bias, **options)


class _Inverse(SparseConvolution):
    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: Any,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        options |= {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum}
        super().__init__(
            self._ndim, in_channels, out_channels, kernel_size, bias=bias, inverse=True, **options
        )


class SubMConv3d(_OfOneKind):
    """Submanifold convolution: `conv3d` with a centred kernel, read at the input's voxels.

    The sizes must be odd, and `stride` and `padding` are ignored. The result has the input's rows,
    in their order. For the arguments, see `SparseConvolution`.

    Example:
        >>> indices = (torch.rand(2, 8, 8, 8) < 0.2).nonzero().int()
        >>> x = ocnn.spconv.SparseConvTensor(torch.randn(len(indices), 4), indices, [8, 8, 8], 2)
        >>> ocnn.spconv.SubMConv3d(4, 16, 5)(x).features.shape == (len(indices), 16)
        True
    """

    _ndim, _kind = 3, {"subm": True}


class SubMConv1d(_OfOneKind):
    """`SubMConv3d` on one axis."""

    _ndim, _kind = 1, {"subm": True}


class SubMConv2d(_OfOneKind):
    """`SubMConv3d` on two axes."""

    _ndim, _kind = 2, {"subm": True}


class SubMConv4d(_OfOneKind):
    """`SubMConv3d` on four axes."""

    _ndim, _kind = 4, {"subm": True}


class SparseConv3d(_OfOneKind):
    """Regular convolution: `conv3d`, read wherever the kernel meets an active voxel.

    The result's rows are sorted by their indices. For the arguments, see `SparseConvolution`.
    """

    _ndim = 3


class SparseConv1d(_OfOneKind):
    """`SparseConv3d` on one axis."""

    _ndim = 1


class SparseConv2d(_OfOneKind):
    """`SparseConv3d` on two axes."""

    _ndim = 2


class SparseConv4d(_OfOneKind):
    """`SparseConv3d` on four axes."""

    _ndim = 4


class SparseConvTranspose3d(_OfOneKind):
    """Transposed convolution: `conv_transpose3d`, read wherever an active voxel reaches.

    The result's rows are sorted by their indices. For the arguments, see `SparseConvolution`.
    """

    _ndim, _kind = 3, {"transposed": True}


class SparseConvTranspose1d(_OfOneKind):
    """`SparseConvTranspose3d` on one axis."""

    _ndim, _kind = 1, {"transposed": True}


class SparseConvTranspose2d(_OfOneKind):
    """`SparseConvTranspose3d` on two axes."""

    _ndim, _kind = 2, {"transposed": True}


class SparseConvTranspose4d(_OfOneKind):
    """`SparseConvTranspose3d` on four axes."""

    _ndim, _kind = 4, {"transposed": True}


class SparseInverseConv3d(_Inverse):
    """`conv_transpose3d`, read at the rows that the earlier layer with `indice_key` was given.

    It needs that layer's `kernel_size`, and takes over its stride, padding and dilation.
    For the other arguments, see `SparseConvolution`.
    """

    _ndim = 3


class SparseInverseConv1d(_Inverse):
    """`SparseInverseConv3d` on one axis."""

    _ndim = 1


class SparseInverseConv2d(_Inverse):
    """`SparseInverseConv3d` on two axes."""

    _ndim = 2


class SparseInverseConv4d(_Inverse):
    """`SparseInverseConv3d` on four axes."""

    _ndim = 4


_FUSABLE = tuple(map(fusable, (*_OfOneKind.__subclasses__(), *_Inverse.__subclasses__())))
