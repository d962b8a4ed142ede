"""Depthwise convolution: `y[i, c] = bias[c] + sum_k x[table[i, k], c] * w[k, 0, c]`.

The kernel reads the table directly, without a plan. It has no matrix product, so sorting rows by
their taps gains less than keeping them in spatial order, where nearby rows find their shared
neighbours in the L1 cache.
"""

import torch
import triton
import triton.language as tl

from ocnn._designs.plain._triton.indexing import gather, split_sizes, within
from ocnn._designs.plain.config import PlainConfig
from ocnn._kernels import gathering_map
from ocnn._operands import KernelMap, Problem
from ocnn._runtime import Gpu, aligned_contiguous, ceil_div, specialize


@triton.jit
def _depthwise_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows: tl.tensor,
    has_bias: tl.tensor,
    mirrored: tl.tensor,
    taps: tl.tensor,
    channels: tl.tensor,
    MULTIPLE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channels = channels // MULTIPLE * MULTIPLE  # No change, but the compiler can now vectorise.
    blocks = tl.cdiv(channels, BLOCK)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    row = (tl.program_id(0) // blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    inside = within(channel, channels, BLOCK)

    acc = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    acc += tl.load(bias_ptr + channel, mask=inside & (has_bias != 0), other=0.0)[None, :]
    for column in tl.range(taps, loop_unroll_factor=3):
        source = tl.load(table_ptr + row * taps + column, mask=row < rows, other=-1)
        tap = tl.where(mirrored != 0, taps - 1 - column, column)
        w = tl.load(w_ptr + tap * channels + channel[None, :], mask=inside[None, :], other=0.0)
        acc += gather(x_ptr, source, channel, channels, BLOCK).to(tl.float32) * w.to(tl.float32)
    mask = (row < rows)[:, None] & inside[None, :]
    tl.store(y_ptr + row[:, None] * channels + channel[None, :], acc, mask=mask)


class Depthwise:
    """Launches the op "depthwise". Its transpose is the same kernel on the inverse table."""

    def __init__(
        self, problem: Problem, config: PlainConfig, gpu: Gpu, is_general: bool = False
    ) -> None:
        self._block_rows = config.block_rows
        self._blocks = ceil_div(problem.c_out, config.block_out)
        dtype = problem.dtype
        sizes, self._sizes = split_sizes(is_general, taps=problem.taps, channels=problem.c_out)
        self._convolve = specialize(
            _depthwise_kernel,
            (dtype, dtype, torch.float32, dtype, torch.int32),
            config.compiler_options,
            **sizes,
            BLOCK_ROWS=config.block_rows,
            BLOCK=config.block_out,
        )
        self.kernels = (self._convolve,)

    def __call__(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
    ) -> torch.Tensor:
        mirrored = transposed and kernel_map.spec.symmetric
        kernel_map = gathering_map(kernel_map, transposed)
        assert kernel_map.table is not None
        rows = kernel_map.spec.targets
        y = x.new_empty(rows, x.shape[1])
        pointers = x, weights, y if bias is None else bias, y, aligned_contiguous(kernel_map.table)
        programs = ceil_div(rows, self._block_rows) * self._blocks
        self._convolve(programs, *pointers, rows, bias is not None, mirrored, *self._sizes)
        return y
