"""From a block's layers to the fused op, if that computes exactly what the layers would."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ocnn._runtime import Route, choose_route, compute_dtype
from ocnn._support import cast_to
from ocnn.nn._fusion.node import FusedOp
from ocnn.nn._fusion.plain import NotFusable, check_no_global_hooks, fusable, plain_state
from ocnn.nn._fusion.stages import (
    IDENTITY_ACTIVATION,
    RELU_ACTIVATION,
    Activation,
    BatchNorm,
    Chain,
    Convolution,
    Stage,
)
from ocnn.nn._ops import ConvCall, noted_calls
from ocnn.nn.kernels._backends import (
    ConvOptions,
    GroupedBackend,
    LayerBackend,
    backend_of_layer,
    launch_settings,
)
from ocnn.nn.kernels._core import KernelMap
from ocnn.nn.octree_conv import OctreeConv, OctreeDeconv
from ocnn.nn.octree_conv_t import OctreeConvTriton


class MappedConv(NamedTuple):
    """The operands of a convolution that is no layer of an octree. Its caller has checked them."""

    weights: Tensor
    bias: Tensor | None
    kernel_map: KernelMap
    transposed: bool


# The modules of one stage: a convolution, nn.Linear or `MappedConv`; a norm; an activation or None.
StageLayers = tuple[Any, Any, Any]
# The modules of one `Chain`: its main branch, and its shortcut or None.
ChainLayers = tuple[list[StageLayers], list[StageLayers] | None]

_CONVOLUTIONS = tuple(map(fusable, (OctreeConv, OctreeConvTriton, OctreeDeconv, nn.Linear)))
_NORMS = (fusable(nn.BatchNorm1d),)
_ACTIVATIONS = {fusable(nn.ReLU): RELU_ACTIVATION}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_log = logging.getLogger("ocnn.fusion")


def fuse(
    layers: Callable[[], Sequence[ChainLayers]], data: Tensor, octree: Any, depth: int
) -> Tensor | None:
    """Runs a block as one op. Returns None, and logs why, if the block must call its children.

    Bad input is never fused, so that it gets the layers' own errors.

    Args:
        layers: Gives the block's layers, or raises `NotFusable`.
    """
    if type(data) is not Tensor or data.dtype not in _DTYPES or data.dim() != 2:
        return None
    dtype = compute_dtype(data)
    if choose_route(data.device, dtype) is not Route.TRITON:
        return None
    try:
        check_no_global_hooks()
        op = FusedOp(_Matcher(data.get_device(), dtype, octree, depth).chains(layers(), data.shape))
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
        # Octree convolutions note themselves when they are called, but an nn.Linear cannot.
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

    def __init__(self, device: int, dtype: torch.dtype, octree: Any, depth: int) -> None:
        self._device, self._dtype, self._octree, self._depth = device, dtype, octree, depth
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
        weights, bias, kernel_map, transposed = (
            layer if type(layer) is MappedConv else self._operands(layer, rows)
        )
        spec, shape = kernel_map.spec, weights.shape
        read, written = (spec.targets, spec.sources) if transposed else (spec.sources, spec.targets)
        expected, c_out = (shape[-1], shape[-2]) if transposed else (shape[-2], shape[-1])
        if c_in != expected or rows != read or weights.get_device() != self._device:
            raise NotFusable("the features do not fit a convolution")
        if read < 2 or written < 2:
            raise NotFusable("a level has fewer than two rows")
        backend: LayerBackend | GroupedBackend
        if kernel_map.table is None or spec.fits_one_launch:
            backend = backend_of_layer(self._settings, self._device, self._dtype, shape, kernel_map)
        else:
            backend = GroupedBackend(depthwise=False)
        return Convolution(weights, kernel_map, transposed, backend, bias), (written, c_out)

    def _operands(self, layer: Any, rows: int) -> tuple[Tensor, None, KernelMap, bool]:
        """What a `MappedConv` holds, for an octree's convolution or an nn.Linear."""
        state, is_linear = plain_state(layer, *_CONVOLUTIONS), type(layer) is nn.Linear
        parameters = state["_parameters"]
        weights = parameters.get("weight" if is_linear else "weights")
        # A tensor subclass, such as a quantised weight, computes in its own way.
        if type(weights) not in (nn.Parameter, Tensor) or parameters.get("bias") is not None:
            raise NotFusable("a convolution has a bias, or weights that are not a plain tensor")
        if is_linear:  # Its weights are (out, in), like those of a transposed convolution.
            return weights, None, KernelMap.identity(rows), True

        options = layer._options()
        if not _kernels_know(options):
            raise NotFusable(f"a convolution has {options}")
        kernel_map = layer._map(self._octree, self._depth, layer._pads_parents())
        if weights.shape != layer.weights_shape or kernel_map.table.get_device() != self._device:
            raise NotFusable("a convolution's weights or its octree do not fit it")
        return weights, None, kernel_map, options.transposed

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


def _activation(layer: Any) -> Activation:
    if layer is None:
        return IDENTITY_ACTIVATION
    plain_state(layer, *_ACTIVATIONS)
    return _ACTIVATIONS[type(layer)]


@functools.cache
def _kernels_know(options: ConvOptions) -> bool:
    """Whether every option is one that a stage handles, or else has its default."""
    return options == ConvOptions(transposed=options.transposed, max_buffer=options.max_buffer)
