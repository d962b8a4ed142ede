"""Allocates for the norm's kernels, and launches them."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ocnn._kernels.epilogue import epilogue_types
from ocnn._kernels.norm import given
from ocnn._kernels.norm.backward import backward_kernel
from ocnn._kernels.norm.blocks import PARTIAL_SUMS
from ocnn._kernels.norm.forward import forward_kernel
from ocnn._kernels.passes import TwoPasses
from ocnn._operands import Epilogue, NormTape
from ocnn._runtime import (
    Types,
    aligned_contiguous,
    allocate,
    ceil_div,
    gpu_of,
    load_all,
    unaligned,
)

_BLOCK_CHANNELS = 32
# The backward pass keeps eight blocks in shared memory, and every supported card has room for that.
_BLOCK_BYTES = 8192
_STAGES = 3
_STRIP, _PATCH_BYTES = 64, 4096
# Each program of the first pass adds a partial sum that one of them has to read. So there are few,
# and each takes several blocks unless multiprocessors would idle.
_PROGRAMS_PER_MULTIPROCESSOR = 2
_MIN_BLOCKS = 2

# The int32 weight of each row, the int64 index that was counted for them, the number of its true
# entries on the device, whether to read that number, and the length of the index.
Repeats = tuple[Tensor, Tensor, Tensor, bool, int]


class NormLauncher:
    """Launches the kernels for matrices of one type and width.

    `count` is the int32 number of true rows on the device, or None if all rows are true ones.
    `sums` are those of the first pass, if a `SummingLauncher` has made them, and otherwise None.
    A launcher that `is_weighted` also takes one `Repeats`, and no residual.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        norm_dtype: torch.dtype,
        channels: int,
        multiprocessors: int,
        is_weighted: bool = False,
    ) -> None:
        self._block_rows = _BLOCK_BYTES // (_BLOCK_CHANNELS * dtype.itemsize)
        self._strip = math.gcd(channels, _STRIP) if is_weighted else _STRIP
        self._lines = _PATCH_BYTES // (self._strip * dtype.itemsize)
        self._channel_blocks = ceil_div(channels, _BLOCK_CHANNELS)
        self._min_parts = ceil_div(multiprocessors, self._channel_blocks)
        programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
        self._max_parts = max(1, programs // self._channel_blocks)
        self._grid = functools.lru_cache(32)(self._find_grid)
        self._channels, self._multiple = channels, 1 if channels % 8 else 8

        no_repeats: dict[str, Any] = {} if is_weighted else {"repeats": None}
        passes: Any = functools.partial(
            TwoPasses,
            own_counters=self._channel_blocks,
            MULTIPLE=self._multiple,
            BLOCK_ROWS=self._block_rows,
            BLOCK_CHANNELS=_BLOCK_CHANNELS,
            LINES=self._lines,
            STRIP=self._strip,
            STAGES=_STAGES,
            **no_repeats,
        )
        single, count, vector = torch.float32, unaligned(torch.int32), unaligned(norm_dtype)
        epilogue = epilogue_types(dtype, norm_dtype)
        forward: Types = dtype, single, dtype, unaligned(torch.int64), epilogue, "fp32", count
        backward: Types = *[dtype] * 4, single, dtype, dtype, vector, vector, *["i32"] * 4, count
        repeats = count, unaligned(torch.int64), count, "i32", "i32"
        rest: Types = ("i32", "i32", "i32", repeats) if is_weighted else ()
        self._forward = passes(forward_kernel, forward + rest)
        self._backward = passes(backward_kernel, backward + rest)
        self._dtype, self._norm_dtype = dtype, norm_dtype
        self.kernels = self._forward.kernels + self._backward.kernels

    def forward(
        self,
        y: Tensor,
        count: Tensor | None,
        epilogue: Epilogue,
        batches: Tensor,
        momentum: float,
        sums: Tensor | None,
        *repeats: Repeats,
    ) -> tuple[Tensor, Tensor]:
        """The output, and the statistics that `backward` needs. Updates the running ones."""
        rows, channels = y.shape
        programs, stats_rows = self._grid(rows)
        stats = allocate(y, (stats_rows, channels), torch.float32)
        out = allocate(y, (rows, channels), y.dtype)
        extent = y if count is None else count, count is not None, rows, channels, *repeats
        args = y, stats, out, batches, epilogue, momentum, *extent
        if sums is None:
            self._forward(programs, rows * channels, *args)
        else:
            self._finish(0, sums, y, stats, batches, epilogue, momentum, *extent)
            self._forward.second_only(programs[1], *args)
        return out, stats

    def backward(
        self,
        grads: tuple[Tensor, Tensor | None],
        saved: NormTape,
        has_residual: bool,
        activation: int,
        in_place: bool,
        sums: Tensor | None,
        *repeats: Repeats,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of y, gamma, beta and the residual.

        Args:
            grads: The output's gradient, in any layout. With a residual it may have a second,
                contiguous term, which is added on the way.
            in_place: Whether the first gradient is contiguous and may be overwritten.
            sums: With these, there is one term, which has been through the activation already.
        """
        (grad, more_grad), (y, count, stats, out) = grads, saved
        (rows, channels), (stride, step) = y.shape, grad.stride()
        # The gradient of a concatenation is a slice of columns, and is read where it lies.
        if step != 1 or stride % self._multiple or stride >= 2**31 or grad.data_ptr() % 16:
            grad, stride = aligned_contiguous(grad), channels
        grad_residual = grad_y = grad if in_place else allocate(y, (rows, channels), y.dtype)
        if has_residual:
            grad_y = allocate(y, (rows, channels), y.dtype)
        grad_gamma = allocate(y, (channels,), self._norm_dtype)
        grad_beta = allocate(y, (channels,), self._norm_dtype)
        inputs = grad, y if more_grad is None else more_grad, y, y if out is None else out, stats
        outputs = grad_y, grad_residual, grad_gamma, grad_beta
        # As after a residual, the second pass then finds the gradient past the activation.
        flags = more_grad is not None, has_residual or sums is not None, activation
        extent = y if count is None else count, count is not None, rows, channels, *repeats
        programs, _ = self._grid(rows)
        args = *inputs, *outputs, stride, *flags, *extent
        if sums is None:
            self._backward(programs, rows * channels, *args)
        else:
            self._finish(1, sums, stats, grad_gamma, grad_beta, *extent)
            self._backward.second_only(programs[1], *args)
        return grad_y, grad_gamma, grad_beta, grad_residual if has_residual else None

    def _finish(self, direction: int, sums: Tensor, *args: Any) -> None:
        parts, _, channels = sums.shape
        kernel = given.given_sums_kernels(self._dtype, self._norm_dtype)[direction]
        kernel(channels // given.BLOCK_CHANNELS.value, sums, *args, parts)

    def _find_grid(self, rows: int) -> tuple[tuple[int, int], int]:
        """The programs of each pass, and the rows of the statistics."""
        blocks = ceil_div(rows, self._block_rows)
        parts = max(blocks // _MIN_BLOCKS, self._min_parts)
        parts = min(parts, self._max_parts, blocks)
        common = math.gcd(self._channels, self._strip)
        strips, rows_of_line = self._channels // common, self._strip // common
        patches = ceil_div(rows, rows_of_line * self._lines) * strips
        return (parts * self._channel_blocks, patches), PARTIAL_SUMS.value + 2 * parts


def norm_launcher(
    device: torch.device,
    dtype: torch.dtype,
    norm_dtype: torch.dtype,
    channels: int,
    is_weighted: bool,
) -> NormLauncher:
    norm = NormLauncher(dtype, norm_dtype, channels, gpu_of(device).multiprocessors, is_weighted)
    load_all(norm.kernels, device)  # An error comes again at the launch.
    return norm
