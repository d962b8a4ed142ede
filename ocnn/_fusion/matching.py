"""From the operands of some chains to the fused op, if that computes exactly what they say."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ocnn._backends import (
    ConvOptions,
    GroupedBackend,
    LayerBackend,
    backend_of_layer,
    launch_settings,
    needs_tap_groups,
)
from ocnn._fusion.node import FusedOp
from ocnn._fusion.stages import ACTIVATIONS, BatchNorm, Chain, Convolution, Norm, Stage
from ocnn._operands import KernelMap
from ocnn._ops import ConvCall, MappedConv, noted_calls, rows_through
from ocnn._runtime import Route, RowsOfCall, choose_route, compute_dtype, deferrable
from ocnn._support import cast_to

# The weights of an nn.Linear are (out, in), like those of a transposed convolution.
AS_LINEAR = ConvOptions(transposed=True)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

log = logging.getLogger("ocnn.fusion")


class NotFusable(Exception):
    """The layers have to be called one by one. The message says why."""


class StageOperands(NamedTuple):
    """Those of one `Stage`."""

    conv: MappedConv
    norm: Norm
    has_relu: bool


class ChainOperands(NamedTuple):
    """Those of one `Chain`."""

    main: list[StageOperands]
    shortcut: list[StageOperands] | None = None


def _rows(data: Tensor, chains: Sequence[ChainOperands]) -> RowsOfCall:
    return rows_through(data, [stage.conv for chain in chains for stage in chain.main])


@deferrable(_rows, role="chains")
def run_chains(data: Tensor, chains: Sequence[ChainOperands], *repeats: tuple) -> Tensor | None:
    """Runs them as one op. Returns None, and logs why, if their parts must run one by one.

    Args:
        repeats: For a single stage, its `BatchNorm.repeats`.
    """
    if type(data) is not Tensor or data.dtype not in _DTYPES or data.dim() != 2:
        return None
    dtype = compute_dtype(data)
    if choose_route(data.device, dtype) is not Route.TRITON:
        return None
    try:
        op = FusedOp(_Matcher(data.get_device(), dtype).chains(chains, data.shape))
        training = _check_call(op, data, dtype)
    except NotFusable as reason:
        log.debug("A block is not fused, because %s.", reason)
        return None
    op.stages[0].norm.repeats = repeats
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
    """Turns operands into the parts of stages, following the shape of the features through them."""

    def __init__(self, device: int, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._settings = launch_settings()

    def chains(self, operands: Sequence[ChainOperands], shape: tuple[int, ...]) -> list[Chain]:
        chains = []
        for of_main, of_shortcut in operands:
            main, out_shape = self._branch(of_main, shape)
            shortcut = None
            if of_shortcut is not None:
                shortcut, shortcut_shape = self._branch(of_shortcut, shape)
                if shortcut_shape != out_shape:
                    raise NotFusable("its two branches give different shapes")
            chains.append(Chain(main, shortcut))
            shape = out_shape
        if not chains:
            raise NotFusable("it has no layers")
        return chains

    def _branch(
        self, operands: list[StageOperands], shape: tuple[int, ...]
    ) -> tuple[list[Stage], tuple[int, ...]]:
        stages = []
        for mapped, norm, has_relu in operands:
            conv, shape = self._convolution(mapped, *shape)
            stages.append(Stage(conv, self._batch_norm(norm, shape[1]), ACTIVATIONS[has_relu]))
        return stages, shape

    def _convolution(
        self, conv: MappedConv, rows: int, c_in: int
    ) -> tuple[Convolution, tuple[int, int]]:
        """The part, and the shape of its output."""
        # A tensor subclass, such as a quantised weight, computes in its own way.
        if type(conv.weights) not in (nn.Parameter, Tensor):
            raise NotFusable("a convolution's weights are not a plain tensor")
        (weights, bias, kernel_map), options = conv.operands(), conv.options
        kernel_map = kernel_map or KernelMap.identity(rows)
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
        if kernel_map.table is None or not needs_tap_groups(spec):
            problem = self._device, self._dtype, shape, kernel_map, options.tf32_is_opt_in
            backend = backend_of_layer(self._settings, *problem)
        else:
            backend = GroupedBackend(False, options.tf32_is_opt_in)
        return Convolution(weights, kernel_map, transposed, backend, bias), (written, c_out)

    def _batch_norm(self, norm: Norm, channels: int) -> BatchNorm:
        gamma, vectors, batches, device = norm.gamma, norm[:4], norm.batches, self._device
        if gamma is None:
            raise NotFusable("a norm has no weights")
        dtype = gamma.dtype
        for vector in vectors:
            if vector is None or vector.dtype is not dtype or vector.numel() != channels:
                raise NotFusable("a norm's vectors differ in dtype, or do not fit the features")
            if vector.get_device() != device or not vector.is_contiguous():
                raise NotFusable("a norm's vectors are on another device, or not contiguous")
        if dtype not in _DTYPES:
            raise NotFusable("a norm has an unusual dtype")
        if batches is not None and (batches.dtype, batches.get_device()) != (torch.int64, device):
            raise NotFusable("a norm's counter has an unusual dtype, or is on another device")
        return norm.part()


@functools.cache
def _kernels_know(options: ConvOptions) -> bool:
    """Whether every option is one that a stage handles, or else has its default."""
    known = "transposed", "max_buffer", "tf32_is_opt_in"
    return options == ConvOptions(**{name: getattr(options, name) for name in known})
