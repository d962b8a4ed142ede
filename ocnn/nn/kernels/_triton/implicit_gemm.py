"""The convolution and its adjoint: `y[i] = bias + sum_k x[table[i, k]] @ w[k]`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ocnn._backend import Gpu
from ocnn._launch import Kernel, ceil_div
from ocnn.nn.kernels import _problem
from ocnn.nn.kernels._kernel_map import Identity, KernelMap
from ocnn.nn.kernels._problem import Config, Problem
from ocnn.nn.kernels._triton.epilogue import Epilogue, finish, specialize_with_epilogue
from ocnn.nn.kernels._triton.partition_plan import partition_kernels, partition_plan
from ocnn.nn.kernels._triton.plan import (
    LANES,
    TILE,
    inverse_map,
    tile_kernels,
    tile_plan,
    unsorted_tile_plan,
)
from ocnn.nn.kernels._triton.split_k import SumPartials
from ocnn.nn.kernels._triton.transpose import transpose_kernel, transposed

# A shorter slice of the sum does not fill the pipeline, let alone repay its partial result.
_MIN_STEPS_PER_SPLIT = 4
# With fewer rows there are too few tiles for a sort to separate the tap masks.
_MIN_ROWS_TO_SORT = 8 * TILE.value
# A sort takes about 50 microseconds on an H200, and four times that of the host's time. A layer
# repays it from this many multiplications for each tap.
_WORK_TO_REPAY_SORT = 3 * 10**9
# A 3x3x3 table has over three times the taps to skip, and a dozen products of a level share it.
_SOONER_FOR_3X3X3 = 48
# Turning TF32 weights within the kernel doubles its time. Below this many multiplications, that is
# less than the launch of a copy.
_WORK_TO_TRANSPOSE = 5 * 10**8


@triton.jit
def within(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`index < SIZE`, or a constant where whole blocks cover SIZE exactly."""
    if SIZE % BLOCK == 0:
        return tl.full(index.shape, True, tl.int1)
    else:
        return index < SIZE


@triton.jit
def in_order(row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """What the plan of a 1x1x1 convolution would hold."""
    return tl.where(row < rows, row, -1)


@triton.jit
def gather(
    x_ptr: tl.tensor, row: tl.tensor, channel: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """x[row, channel] of a matrix with C columns; zero for row -1 and beyond the last column."""
    pointers = x_ptr + row.to(tl.int64)[:, None] * C + channel[None, :]
    mask = (row >= 0)[:, None] & within(channel, C, BLOCK)[None, :]
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _load_weights(
    w_ptr: tl.tensor,
    ins: tl.tensor,
    outs: tl.tensor,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        offsets = outs[None, :] * C_IN + ins[:, None]
    else:
        offsets = ins[:, None] * C_OUT + outs[None, :]
    mask = within(ins, C_IN, BLOCK_IN)[:, None] & within(outs, C_OUT, BLOCK_OUT)[None, :]
    return tl.load(w_ptr + offsets, mask=mask, other=0.0)


@triton.jit
def _store_output(
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    acc: tl.tensor,
    row: tl.tensor,
    outs: tl.tensor,
    add_bias: tl.tensor,
    epilogue: tl.tensor,
    C_OUT: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    inside = within(outs, C_OUT, BLOCK_OUT)
    acc += tl.load(bias_ptr + outs, mask=inside & add_bias, other=0.0)[None, :]
    offsets = row.to(tl.int64)[:, None] * C_OUT + outs[None, :]
    mask = (row >= 0)[:, None] & inside[None, :]
    if epilogue is not None:
        acc = finish(acc, offsets, mask, outs, C_OUT, epilogue)
    tl.store(y_ptr + offsets, acc, mask=mask)


@triton.jit
def _implicit_gemm_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    rows: tl.tensor,
    tile_size: tl.tensor,
    splits: tl.tensor,
    has_bias: tl.tensor,
    mirrored: tl.tensor,
    epilogue: tl.tensor,
    TAPS: tl.constexpr,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """One program: BLOCK_ROWS rows of a tile, HEAD + TAIL output channels, one slice of the sum."""
    BLOCK_OUT: tl.constexpr = HEAD + TAIL
    IN_BLOCKS: tl.constexpr = (C_IN + BLOCK_IN - 1) // BLOCK_IN
    OUT_BLOCKS: tl.constexpr = (C_OUT + BLOCK_OUT - 1) // BLOCK_OUT
    PARTS: tl.constexpr = TILE // BLOCK_ROWS
    program = tl.program_id(0)
    first_out = program % OUT_BLOCKS * BLOCK_OUT
    slots = program // OUT_BLOCKS % PARTS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    split = program // (OUT_BLOCKS * PARTS) % splits
    tile = program // (OUT_BLOCKS * PARTS) // splits
    # The rounding changes nothing, but the compiler can now vectorise.
    tile_ptr = tiles_ptr + tile.to(tl.int64) * (tile_size // LANES * LANES)

    outs = first_out + tl.arange(0, HEAD)
    acc = tl.zeros((BLOCK_ROWS, HEAD), tl.float32)
    if TAIL:
        tail_outs = first_out + HEAD + tl.arange(0, TAIL)
        tail_acc = tl.zeros((BLOCK_ROWS, TAIL), tl.float32)

    # One flat loop over (live tap, channel block): nested loops would restart the pipeline.
    steps = IN_BLOCKS if TAPS == 1 else tl.load(tile_ptr + TILE + LANES - 1) * IN_BLOCKS
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        column = step // IN_BLOCKS
        ins = step % IN_BLOCKS * BLOCK_IN + tl.arange(0, BLOCK_IN)
        if TAPS == 1:
            source, slice_ptr = in_order(tile * TILE + slots, rows), w_ptr
        else:
            source = tl.load(tile_ptr + TILE + LANES + column * TILE + slots)
            tap = tl.load(tile_ptr + TILE + column)
            tap = tl.where(mirrored != 0, TAPS - 1 - tap, tap)
            slice_ptr = w_ptr + tap.to(tl.int64) * (C_IN * C_OUT)
        x = gather(x_ptr, source, ins, C_IN, BLOCK_IN)
        w = _load_weights(slice_ptr, ins, outs, C_IN, C_OUT, BLOCK_IN, BLOCK_OUT, TRANSPOSED)
        acc = tl.dot(x, w, acc, input_precision=PRECISION)
        if TAIL:
            tail_w = _load_weights(
                slice_ptr, ins, tail_outs, C_IN, C_OUT, BLOCK_IN, BLOCK_OUT, TRANSPOSED
            )
            tail_acc = tl.dot(x, tail_w, tail_acc, input_precision=PRECISION)

    row = in_order(tile * TILE + slots, rows) if TAPS == 1 else tl.load(tile_ptr + slots)
    add_bias = (has_bias != 0) & (split == 0)
    # A branch, not a constant, so that a change in the row count compiles nothing.
    if splits == 1:
        _store_output(y_ptr, bias_ptr, acc, row, outs, add_bias, epilogue, C_OUT, BLOCK_OUT)
        if TAIL:
            _store_output(
                y_ptr, bias_ptr, tail_acc, row, tail_outs, add_bias, epilogue, C_OUT, BLOCK_OUT
            )
    else:
        part_ptr = partials_ptr + split.to(tl.int64) * rows * C_OUT
        _store_output(part_ptr, bias_ptr, acc, row, outs, add_bias, None, C_OUT, BLOCK_OUT)
        if TAIL:
            _store_output(
                part_ptr, bias_ptr, tail_acc, row, tail_outs, add_bias, None, C_OUT, BLOCK_OUT
            )


def gathered_width(channels: int, dtype: torch.dtype, taps: int) -> int:
    """The width to give a matrix that is gathered: rows of 3 or 7 values load slower than of 8."""
    if taps == 1 or channels * dtype.itemsize % 8 == 0:
        return channels
    return channels + -channels % (16 // dtype.itemsize)


class ImplicitGemm:
    """Launches the ops "forward" and "adjoint". Weights are (taps, in, out) of the forward op."""

    def __init__(self, problem: Problem, config: Config, gpu: Gpu) -> None:
        self._problem, self._config, self._gpu = problem, config, gpu
        self._c_in = gathered_width(problem.c_in, problem.dtype, problem.taps)
        self._programs_per_tile = ceil_div(problem.c_out, config.block_out) * (
            TILE.value // config.block_rows
        )
        self._wanted_programs = config.split_k * gpu.multiprocessors
        steps = problem.taps * ceil_div(problem.c_in, config.block_in)
        self._max_splits = steps // _MIN_STEPS_PER_SPLIT

        work_per_row = max(problem.c_in, 16) * max(problem.c_out, 16)
        work_to_sort = _WORK_TO_REPAY_SORT // (_SOONER_FOR_3X3X3 if problem.taps > 9 else 1)
        self._rows_to_sort = max(_MIN_ROWS_TO_SORT, work_to_sort // work_per_row)
        # Tensor cores read 16-bit weights in either order, but TF32 only along the summed axis.
        self._rows_to_transpose = math.inf
        if problem.precision == "tf32" and problem.op == "forward":
            self._rows_to_transpose = _WORK_TO_TRANSPOSE // work_per_row if problem.taps == 1 else 0

        self._variants: dict[tuple[bool, torch.dtype | None], tuple[Kernel, SumPartials]] = {}
        few, many = (self.variant(rows >= self._rows_to_transpose, None) for rows in (1, 2**31))
        self.kernels = (
            many[0],
            many[1].kernel,
            few[0],
            *([transpose_kernel()] if self._rows_to_transpose < math.inf else ()),
            *(tile_kernels(problem.taps) if problem.taps > 1 else ()),
            *(partition_kernels() if problem.taps == 8 and problem.op == "adjoint" else ()),
        )

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap | Identity,
        adjoint: bool,
        *epilogue: Epilogue,
    ) -> Tensor:
        rows, c_out = kernel_map.sources if adjoint else kernel_map.targets, self._problem.c_out
        if isinstance(kernel_map, Identity):
            tiles, count, tile_size = x, ceil_div(rows, _problem.TILE), 0
        else:
            tiles = self._plan(kernel_map, adjoint, rows)
            count, tile_size = tiles.shape
        if missing := self._c_in - self._problem.c_in:
            x = pad(x, (0, missing))
            weights = pad(weights, (0, missing) if adjoint else (0, 0, 0, missing))
        if transposes := rows >= self._rows_to_transpose:
            weights = transposed(weights, kernel_map.taps, self._c_in, c_out)
        gemm, add_up = self.variant(transposes, epilogue[0].gamma.dtype if epilogue else None)

        programs = count * self._programs_per_tile
        has_one_tap = adjoint and kernel_map.partition
        splits = 1 if has_one_tap else min(self._wanted_programs // programs, self._max_splits) or 1
        partials = y = x.new_empty(rows, c_out)
        if splits > 1:
            partials = x.new_empty(splits, rows, c_out, dtype=torch.float32)
        pointers = x, weights, y if bias is None else bias, y, partials, tiles
        flags = bias is not None, adjoint and kernel_map.symmetric
        gemm(programs * splits, *pointers, rows, tile_size, splits, *flags, *epilogue)
        if splits > 1:
            add_up(partials, y, splits, rows * c_out, False, *epilogue)
        return y

    def _plan(self, kernel_map: KernelMap, adjoint: bool, rows: int) -> Tensor:
        if adjoint and kernel_map.partition:
            return kernel_map.plan(partition_plan)
        if adjoint and not kernel_map.symmetric:
            kernel_map = kernel_map.plan(inverse_map)
        return kernel_map.plan(tile_plan if rows >= self._rows_to_sort else unsorted_tile_plan)

    def variant(self, of_copy: bool, norm_dtype: torch.dtype | None) -> tuple[Kernel, SumPartials]:
        """The kernels for a transposed copy of the weights or not, and for an epilogue or none."""
        if kernels := self._variants.get((of_copy, norm_dtype)):
            return kernels
        problem, config, dtype = self._problem, self._config, self._problem.dtype
        head, tail = config.head_and_tail
        options = config.compiler_options
        accumulators = config.block_rows * config.block_out // (config.warps * 32)
        if norm_dtype and self._gpu.vendor == "nvidia" and (config.warps, accumulators) == (4, 96):
            # With the few more that an epilogue would take, two programs would fit, not three.
            options += (("maxnreg", 168),)
        gemm = specialize_with_epilogue(
            _implicit_gemm_kernel,
            (dtype, dtype, torch.float32, dtype, torch.float32, torch.int32, *["i32"] * 5),
            dtype,
            norm_dtype,
            options=options,
            TAPS=problem.taps,
            C_IN=self._c_in,
            C_OUT=problem.c_out,
            TRANSPOSED=problem.op == "adjoint" or of_copy,
            PRECISION="tf32" if problem.precision == "tf32" and self._gpu.has_tf32 else "ieee",
            BLOCK_ROWS=config.block_rows,
            BLOCK_IN=config.block_in,
            HEAD=head,
            TAIL=tail,
        )
        kernels = gemm, SumPartials(dtype, problem.c_out, norm_dtype=norm_dtype)
        self._variants[of_copy, norm_dtype] = kernels
        return kernels
