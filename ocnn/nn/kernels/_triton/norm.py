"""Batch norm, a residual and ReLU over a (rows, channels) matrix, in two passes each way.

The matrix is cut into parts of consecutive rows and slabs of channels, one program for each. The
first pass leaves every part's sums. In the second, each program adds up those sums for itself,
which is quicker than a third pass, and unlike atomics gives the same bits every time.

Channel counts are not constants here, so one compilation serves a whole network.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._backend import gpu_of
from ocnn._launch import Types, ceil_div, load_all, unaligned
from ocnn.nn.kernels._triton.epilogue import Epilogue, epilogue_types, rectify
from ocnn.nn.kernels._triton.passes import TwoPasses, end_first_pass, take_turn

SLAB = tl.constexpr(32)
_BLOCK_ROWS = 128
BLOCK_ROWS = tl.constexpr(_BLOCK_ROWS)
MAX_PARTS = tl.constexpr(256)

_PROGRAMS_PER_MULTIPROCESSOR = 4
_OPTIONS = (("num_warps", 8),)


@triton.jit
def _my_share(
    program: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    part_rows: tl.tensor,
    MULTIPLE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """(channels, part, its first row, its end, its channels), for this program."""
    channels = channels // MULTIPLE * MULTIPLE  # No change, but the compiler can now vectorise.
    slabs = tl.cdiv(channels, SLAB)
    part = program // slabs
    channel = program % slabs * SLAB + tl.arange(0, SLAB)
    start = part * part_rows
    return channels, part, start, start + tl.minimum(part_rows, rows - start), channel


@triton.jit
def _block(
    first: tl.tensor, end: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    row = (first + tl.arange(0, BLOCK_ROWS))[:, None]
    offsets = row.to(tl.int64) * channels + channel[None, :]
    return offsets, (row < end) & (channel < channels)[None, :]


@triton.jit
def _store_pair(
    sums_ptr: tl.tensor,
    slot: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> None:
    """`sums` is (1 + parts, 2, channels): the whole matrix in slot 0, and then each part."""
    pointers = sums_ptr + slot * 2 * channels + channel
    tl.store(pointers, first, mask=channel < channels)
    tl.store(pointers + channels, second, mask=channel < channels)


@triton.jit
def _load_parts(
    sums_ptr: tl.tensor, parts: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    part = tl.arange(0, MAX_PARTS)[:, None]
    pointers = sums_ptr + (1 + part) * 2 * channels + channel[None, :]
    mask = (part < parts) & (channel < channels)[None, :]
    return tl.load(pointers, mask, 0.0), tl.load(pointers + channels, mask, 0.0)


@triton.jit
def _load_vector(pointer: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tl.load(pointer + channel, mask=channel < channels, other=0.0).to(tl.float32)


@triton.jit
def _store_moments(y_ptr: tl.tensor, sums_ptr: tl.tensor, share: tl.tensor) -> None:
    """A part's mean and sum of squared deviations."""
    channels, part, start, end, channel = share
    # Squares are taken around the mean of the first block, so that a large mean cancels nothing.
    offsets, mask = _block(start, end, channel, channels)
    y = tl.load(y_ptr + offsets, mask, 0.0).to(tl.float32)
    origin = tl.sum(y, 0) / tl.minimum(end - start, BLOCK_ROWS)
    total = tl.where(mask, y - origin[None, :], 0.0)
    squares = total * total
    for first in tl.range(start + BLOCK_ROWS, end, BLOCK_ROWS, loop_unroll_factor=2):
        offsets, mask = _block(first, end, channel, channels)
        deviation = tl.where(mask, tl.load(y_ptr + offsets, mask) - origin[None, :], 0.0)
        total += deviation
        squares += deviation * deviation
    shift = tl.sum(total, 0) / (end - start)
    spread = tl.sum(squares, 0) - shift * shift * (end - start)
    _store_pair(sums_ptr, 1 + part, channel, channels, origin + shift, spread)


@triton.jit
def _normalize(
    y_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    epilogue: tl.tensor,
    momentum: tl.tensor,
    rows: tl.tensor,
    part_rows: tl.tensor,
    share: tl.tensor,
) -> None:
    """Normalises by the batch's statistics, and moves the epilogue's running ones towards them."""
    gamma_ptr, beta_ptr, mean_ptr, variance_ptr, residual_ptr, eps, has_residual, relu = epilogue
    channels, part, start, end, channel = share
    means, spreads = _load_parts(sums_ptr, tl.cdiv(rows, part_rows), channel, channels)
    remaining = rows - tl.arange(0, MAX_PARTS)[:, None].to(tl.int64) * part_rows
    counts = tl.minimum(tl.maximum(remaining, 0), part_rows).to(tl.float32)
    mean = tl.sum(means * counts, 0) / rows
    spread = tl.sum(spreads + counts * (means - mean[None, :]) * (means - mean[None, :]), 0)
    rstd = tl.rsqrt(spread / rows + eps)

    if part == 0:
        _store_pair(sums_ptr, 0, channel, channels, mean, rstd)
        old_mean = _load_vector(mean_ptr, channel, channels)
        old_variance = _load_vector(variance_ptr, channel, channels)
        tl.debug_barrier()  # Several threads read each old value, and one of them replaces it.
        new_variance = (1 - momentum) * old_variance + momentum * spread / (rows - 1)
        tl.store(
            mean_ptr + channel, (1 - momentum) * old_mean + momentum * mean, channel < channels
        )
        tl.store(variance_ptr + channel, new_variance, channel < channels)

    gamma = _load_vector(gamma_ptr, channel, channels)[None, :]
    beta = _load_vector(beta_ptr, channel, channels)[None, :]
    for first in range(start, end, BLOCK_ROWS):
        offsets, mask = _block(first, end, channel, channels)
        z = (tl.load(y_ptr + offsets, mask) - mean[None, :]) * rstd[None, :] * gamma + beta
        z += tl.load(residual_ptr + offsets, mask & (has_residual != 0), 0.0)
        tl.store(out_ptr + offsets, rectify(z, relu), mask)


@triton.jit
def _forward_kernel(
    counters_ptr: tl.tensor,
    y_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batches_ptr: tl.tensor,
    epilogue: tl.tensor,
    momentum: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    part_rows: tl.tensor,
    MULTIPLE: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    program, _, is_second = take_turn(counters_ptr, PASSES)
    share = _my_share(program, rows, channels, part_rows, MULTIPLE)
    if is_second:
        _normalize(y_ptr, sums_ptr, out_ptr, epilogue, momentum, rows, part_rows, share)
        if program == 0:
            tl.atomic_add(batches_ptr, 1, sem="relaxed")
    else:
        _store_moments(y_ptr, sums_ptr, share)
        end_first_pass(counters_ptr, PASSES)


@triton.jit
def _load_block(
    matrices: tl.tensor, vectors: tl.tensor, flags: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient before the ReLU, and the normalised y."""
    grad_ptr, y_ptr, out_ptr = matrices
    mean, rstd, gamma, beta = vectors
    has_residual, relu = flags
    grad = tl.load(grad_ptr + offsets, mask, 0.0).to(tl.float32)
    normal = (tl.load(y_ptr + offsets, mask, 0.0) - mean) * rstd
    # Without a residual the ReLU's input follows from y, which saves reading the output.
    out = tl.load(out_ptr + offsets, mask & (has_residual != 0) & (relu != 0), 0.0)
    z = tl.where(has_residual != 0, out, normal * gamma + beta)
    return tl.where((z <= 0) & (relu != 0), 0.0, grad), normal


@triton.jit
def _backward_kernel(
    counters_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    y_ptr: tl.tensor,
    out_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    grad_gamma_ptr: tl.tensor,
    grad_beta_ptr: tl.tensor,
    has_residual: tl.tensor,
    relu: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    part_rows: tl.tensor,
    MULTIPLE: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    """The first pass sums the gradients of gamma and beta; the second uses those sums.

    They take the place of the parts' moments, which are no longer needed.
    """
    program, _, is_second = take_turn(counters_ptr, PASSES)
    channels, part, start, end, channel = _my_share(program, rows, channels, part_rows, MULTIPLE)
    mean = _load_vector(moments_ptr, channel, channels)[None, :]
    rstd = _load_vector(moments_ptr + channels, channel, channels)[None, :]
    gamma = _load_vector(gamma_ptr, channel, channels)[None, :]
    beta = _load_vector(beta_ptr, channel, channels)[None, :]
    matrices, vectors, flags = (
        (grad_ptr, y_ptr, out_ptr),
        (mean, rstd, gamma, beta),
        (has_residual, relu),
    )

    if is_second:
        by_gamma, by_beta = _load_parts(moments_ptr, tl.cdiv(rows, part_rows), channel, channels)
        grad_gamma, grad_beta = tl.sum(by_gamma, 0), tl.sum(by_beta, 0)
        tl.store(grad_gamma_ptr + channel, grad_gamma, (channel < channels) & (part == 0))
        tl.store(grad_beta_ptr + channel, grad_beta, (channel < channels) & (part == 0))
        slope, offset = grad_gamma[None, :] / rows, grad_beta[None, :] / rows
        for first in range(start, end, BLOCK_ROWS):
            offsets, mask = _block(first, end, channel, channels)
            grad, normal = _load_block(matrices, vectors, flags, offsets, mask)
            tl.store(grad_y_ptr + offsets, (grad - offset - normal * slope) * (gamma * rstd), mask)
            tl.store(grad_residual_ptr + offsets, grad, mask & (has_residual != 0))
    else:
        gammas = tl.zeros((BLOCK_ROWS, SLAB), tl.float32)
        betas = tl.zeros((BLOCK_ROWS, SLAB), tl.float32)
        for first in range(start, end, BLOCK_ROWS):
            offsets, mask = _block(first, end, channel, channels)
            grad, normal = _load_block(matrices, vectors, flags, offsets, mask)
            gammas += grad * normal
            betas += grad
        _store_pair(moments_ptr, 1 + part, channel, channels, tl.sum(gammas, 0), tl.sum(betas, 0))
        end_first_pass(counters_ptr, PASSES)


class BatchNorm:
    """Launches the kernels for matrices of one type and width."""

    def __init__(
        self, dtype: torch.dtype, norm_dtype: torch.dtype, channels: int, multiprocessors: int
    ) -> None:
        self._channels = channels
        self._slabs = ceil_div(channels, SLAB.value)
        programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
        self._rows_per_turn = min(MAX_PARTS.value, ceil_div(programs, self._slabs)) * _BLOCK_ROWS

        passes = functools.partial(TwoPasses, options=_OPTIONS, MULTIPLE=1 if channels % 8 else 8)
        epilogue, single = epilogue_types(dtype, norm_dtype), torch.float32
        count = unaligned(torch.int64)
        vectors = [unaligned(norm_dtype)] * 2
        backward: Types = dtype, dtype, dtype, single, *vectors, dtype, dtype, *vectors
        self._forward = passes(_forward_kernel, (dtype, single, dtype, count, epilogue, "fp32"))
        self._backward = passes(_backward_kernel, backward)
        self.kernels = self._forward.kernels + self._backward.kernels

    def train(
        self, y: Tensor, epilogue: Epilogue, batches: Tensor, momentum: float
    ) -> tuple[Tensor, Tensor]:
        """The output, and the moments that `backward` needs. Updates the running statistics."""
        parts, sizes = self._cut(y.shape[0])
        sums = y.new_empty(1 + parts, 2, self._channels, dtype=torch.float32)
        out = torch.empty_like(y)
        self._forward(
            parts * self._slabs, y.numel(), y, sums, out, batches, epilogue, momentum, *sizes
        )
        return out, sums

    def backward(
        self,
        grad: Tensor,
        y: Tensor,
        out: Tensor | None,
        moments: Tensor,
        gamma: Tensor,
        beta: Tensor,
        relu: bool,
        in_place: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of y, gamma, beta and the residual. `out` is given only if there is one."""
        parts, sizes = self._cut(y.shape[0])
        programs, has_residual = parts * self._slabs, out is not None
        grad_y = grad if in_place else torch.empty_like(y)
        grad_gamma, grad_beta = torch.empty_like(gamma), torch.empty_like(beta)
        grad_residual = torch.empty_like(y) if has_residual else grad_y
        inputs = grad, y, out if has_residual else y, moments, gamma, beta
        outputs = grad_y, grad_residual, grad_gamma, grad_beta
        self._backward(programs, y.numel(), *inputs, *outputs, has_residual, relu, *sizes)
        return grad_y, grad_gamma, grad_beta, grad_residual if has_residual else None

    def _cut(self, rows: int) -> tuple[int, tuple[int, int, int]]:
        part_rows = ceil_div(rows, self._rows_per_turn) * _BLOCK_ROWS
        return ceil_div(rows, part_rows), (rows, self._channels, part_rows)


@functools.cache
def batch_norm_for(
    device: torch.device, dtype: torch.dtype, norm_dtype: torch.dtype, channels: int
) -> BatchNorm:
    norm = BatchNorm(dtype, norm_dtype, channels, gpu_of(device).multiprocessors)
    load_all(norm.kernels, device)  # An error comes again at the launch.
    return norm
