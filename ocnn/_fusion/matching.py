"""From a block's layers to the fused op, if that computes exactly what the layers would."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ocnn._backends import (
    ConvOptions,
    GroupedBackend,
    LayerBackend,
    backend_of_layer,
    launch_settings,
)
from ocnn._fusion.node import FusedOp
from ocnn._fusion.plain import NotFusable, check_no_global_hooks, fusable, plain_state
from ocnn._fusion.stages import (
    IDENTITY_ACTIVATION,
    RELU_ACTIVATION,
    Activation,
    BatchNorm,
    Chain,
    Convolution,
    Stage,
)
from ocnn._operands import KernelMap
from ocnn._ops import ConvCall, noted_calls
from ocnn._runtime import Route, choose_route, compute_dtype
from ocnn._support import cast_to


class MappedConv(NamedTuple):
    """A convolution as its layer hands it over: its operands, and which rows meet."""

    weights: Tensor
    bias: Tensor | None
    kernel_map: KernelMap
    options: ConvOptions


class StageLayers(NamedTuple):
    """The layers of one `Stage`. Fusion checks that the modules are what they seem."""

    conv: MappedConv | nn.Module  # The module is an nn.Linear.
    norm: Any
    activation: Any = None


class ChainLayers(NamedTuple):
    """The layers of one `Chain`."""

    main: list[StageLayers]
    shortcut: list[StageLayers] | None = None


_LINEAR = fusable(nn.Linear)
# Its weights are (out, in), like those of a transposed convolution.
_AS_LINEAR = ConvOptions(transposed=True)
_NORMS = (fusable(nn.BatchNorm1d),)
_ACTIVATIONS = {fusable(nn.ReLU): RELU_ACTIVATION}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_log = logging.getLogger("ocnn.fusion")


def fuse(data: Tensor, layers: Callable[..., Sequence[ChainLayers]], *args: Any) -> Tensor | None:
    """Runs a block as one op. Returns None, and logs why, if the block must call its children.

    Bad input is never fused, so that it gets the layers' own errors.

    Args:
        layers: Gives the block's layers when called with `args`, or raises `NotFusable`.
    """
    if type(data) is not Tensor or data.dtype not in _DTYPES or data.dim() != 2:
        return None
    dtype = compute_dtype(data)
    if choose_route(data.device, dtype) is not Route.TRITON:
        return None
    try:
        check_no_global_hooks()
        op = FusedOp(_Matcher(data.get_device(), dtype).chains(layers(*args), data.shape))
        training = _check_call(op, data, dtype)
    except NotFusable as reason:
        _log.debug("A block is not fused, because %s.", reason)
        return None
    x = cast_to(data, dtype)
    return op.train(x) if training else op.infer(x)


def _check_call(op: FusedOp, data: Tensor, dtype: torch.dtype) -> bool:
    """Checks what concerns all stages together, and returns whether they are in training mode."""
    if op.chains[0].shortcut == [] and data.dtype is not dtype:
        raise NotFusable("adding its input would promote the output to the input's dtype")
    if (noted := noted_calls.get()) is not None:
        # Sparse convolutions note themselves when they are called, but an nn.Linear cannot.
        if len(op.stages) == 1 and (conv := op.stages[0].conv).kernel_map.table is None:
            options = ConvOptions(conv.transposed)
            noted.append(ConvCall.of(data, conv.weights, conv.kernel_map, options))
        raise NotFusable("its convolutions are being listed for tuning")
    training, *others = {stage.norm.training for stage in op.stages}
    if others:
        raise NotFusable("some of its norms are in training mode and some are not")
    may_need_grad = not training and torch.is_grad_enabled()
    if may_need_grad and any(tensor.requires_grad for tensor in (data, *op.parameters)):
        raise NotFusable("it needs gradients in eval mode")
    return training


class _Matcher:
    """Turns layers into the parts of stages, following the shape of the features through them."""

    def __init__(self, device: int, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._settings = launch_settings()

    def chains(self, layers: Sequence[ChainLayers], shape: tuple[int, ...]) -> list[Chain]:
        chains = []
        for main_layers, shortcut_layers in layers:
            main, out_shape = self._branch(main_layers, shape)
            shortcut = None
            if shortcut_layers is not None:
                shortcut, shortcut_shape = self._branch(shortcut_layers, shape)
                if shortcut_shape != out_shape:
                    raise NotFusable("its two branches give different shapes")
            chains.append(Chain(main, shortcut))
            shape = out_shape
        if not chains:
            raise NotFusable("it has no layers")
        return chains

    def _branch(
        self, layers: list[StageLayers], shape: tuple[int, ...]
    ) -> tuple[list[Stage], tuple[int, ...]]:
        stages = []
        for conv_layer, norm_layer, activation_layer in layers:
            conv, shape = self._convolution(conv_layer, *shape)
            norm = self._batch_norm(norm_layer, channels=shape[1])
            stages.append(Stage(conv, norm, _activation(activation_layer)))
        return stages, shape

    def _convolution(self, layer: Any, rows: int, c_in: int) -> tuple[Convolution, tuple[int, int]]:
        """The part, and the shape of its output."""
        conv = layer if type(layer) is MappedConv else _mapped_linear(layer, rows)
        weights, bias, kernel_map, options = conv
        # A tensor subclass, such as a quantised weight, computes in its own way.
        if type(weights) not in (nn.Parameter, Tensor):
            raise NotFusable("a convolution's weights are not a plain tensor")
        if not _kernels_know(options):
            raise NotFusable(f"a convolution has {options}")
        transposed, table = options.transposed, kernel_map.table
        if table is not None and table.get_device() != self._device:
            raise NotFusable("a convolution's table is on another device")
        spec, shape = kernel_map.spec, weights.shape
        read, written = (spec.targets, spec.sources) if transposed else (spec.sources, spec.targets)
        expected, c_out = (shape[-1], shape[-2]) if transposed else (shape[-2], shape[-1])
        if c_in != expected or rows != read or weights.get_device() != self._device:
            raise NotFusable("the features do not fit a convolution")
        if read < 2 or written < 2:
            raise NotFusable("a level has fewer than two rows")
        backend: LayerBackend | GroupedBackend
        if kernel_map.table is None or spec.fits_one_launch:
            problem = self._device, self._dtype, shape, kernel_map, options.tf32_is_opt_in
            backend = backend_of_layer(self._settings, *problem)
        else:
            backend = GroupedBackend(False, options.tf32_is_opt_in)
        return Convolution(weights, kernel_map, transposed, backend, bias), (written, c_out)

    def _batch_norm(self, layer: Any, channels: int) -> BatchNorm:
        state, device = plain_state(layer, *_NORMS), self._device
        parameters, buffers = state["_parameters"], state["_buffers"]
        gamma, beta = parameters.get("weight"), parameters.get("bias")
        vectors = gamma, beta, buffers.get("running_mean"), buffers.get("running_var")
        batches, momentum = buffers.get("num_batches_tracked"), state["momentum"]
        if gamma is None or batches is None or momentum is None or not state["track_running_stats"]:
            raise NotFusable("a norm has no weights, no running statistics or no momentum")
        dtype = gamma.dtype
        for vector in vectors:
            if vector is None or vector.dtype is not dtype or vector.numel() != channels:
                raise NotFusable("a norm's vectors differ in dtype, or do not fit the features")
            if vector.get_device() != device or not vector.is_contiguous():
                raise NotFusable("a norm's vectors are on another device, or not contiguous")
        if (
            dtype not in _DTYPES
            or batches.dtype is not torch.int64
            or batches.get_device() != device
        ):
            raise NotFusable("a norm has an unusual dtype, or its counter is on another device")
        return BatchNorm(*vectors, batches, float(momentum), float(state["eps"]), state["training"])


def _mapped_linear(layer: Any, rows: int) -> MappedConv:
    parameters = plain_state(layer, _LINEAR)["_parameters"]
    if parameters.get("bias") is not None:
        raise NotFusable("a linear layer has a bias")
    return MappedConv(parameters.get("weight"), None, KernelMap.identity(rows), _AS_LINEAR)


def _activation(layer: Any) -> Activation:
    if layer is None:
        return IDENTITY_ACTIVATION
    plain_state(layer, *_ACTIVATIONS)
    return _ACTIVATIONS[type(layer)]


@functools.cache
def _kernels_know(options: ConvOptions) -> bool:
    """Whether every option is one that a stage handles, or else has its default."""
    known = "transposed", "max_buffer", "tf32_is_opt_in"
    return options == ConvOptions(**{name: getattr(options, name) for name in known})
