"""The convolution `y[i] = bias + sum_k x[table[i, k]] @ w[k]`, and the transposed convolution."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ocnn._designs.plain._triton.indexing import (
    gather,
    gathered_width,
    identity_rows,
    split_sizes,
    within,
)
from ocnn._designs.plain._triton.split_k import SumPartials
from ocnn._designs.plain.config import PlainConfig
from ocnn._kernels import (
    LANES,
    TILE,
    TilePlanner,
    apply_epilogue,
    specialize_with_epilogue,
)
from ocnn._operands import Epilogue, KernelMap, Problem
from ocnn._runtime import Gpu, Kernel, allocate, ceil_div, specialize

_TRANSPOSE_BLOCK = 32

# Split-K gives each program at least this many loop steps. Fewer would not fill the software
# pipeline, and would save less time than writing the partial result costs.
_MIN_STEPS_PER_SPLIT = 4
# A layer with just over half the wanted programs would not be split, and most of the GPU would then
# wait for its longest tiles. So a loop of at least _LONG_LOOP steps is still split in two, as long
# as the layer has at most _HALVED_SHARE of the wanted programs.
_LONG_LOOP, _HALVED_SHARE = 100, 0.6
# A 3x3x3 layer's sum may be split into three groups of taps, each sorted by its own masks. That
# skips more taps, but each group writes a float32 result. So it pays only where the products are
# dear: from so many input channels, and on levels that are too small to be bound by memory.
_GROUPS, _TAPS_TO_GROUP = 3, 27
_C_IN_TO_GROUP = {"half": 384, "tf32": 256, "float32": 64}
_ROWS_TO_GROUP = range(2**13 + 1, 2**14 + 1)
# True float32 gains on all levels with this much work for each tap, and with results of this size.
_FLOAT32_WORK_TO_GROUP, _MAX_GROUPED_ELEMENTS = 10**8, 2**23
# Transposing TF32 weights inside the kernel doubles its time. Below this many multiplications, that
# still costs less than launching another kernel to make a transposed copy.
_WORK_TO_TRANSPOSE = 5 * 10**8


@triton.jit
def _transpose_kernel(
    w_ptr: tl.tensor, out_ptr: tl.tensor, height: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    program, down, across = tl.program_id(0), tl.cdiv(height, BLOCK), tl.cdiv(width, BLOCK)
    start = (program // (down * across)).to(tl.int64) * height * width
    row = (program // across % down * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = (program % across * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (row < height) & (column < width)
    values = tl.load(w_ptr + start + row * width + column, mask)
    tl.store(out_ptr + start + column * height + row, values, mask)


@functools.cache
def transpose_kernel() -> Kernel:
    return specialize(_transpose_kernel, (torch.float32,) * 2, BLOCK=_TRANSPOSE_BLOCK)


def transpose_weights(weights: Tensor, taps: int, height: int, width: int) -> Tensor:
    """Transposes contiguous, aligned float32 (taps, height, width) to (taps, width, height).

    It takes less host time and less GPU time than `weights.mT.contiguous()`.
    """
    out = weights.new_empty(taps, width, height)
    programs = taps * ceil_div(height, _TRANSPOSE_BLOCK) * ceil_div(width, _TRANSPOSE_BLOCK)
    transpose_kernel()(programs, weights, out, height, width)
    return out


@triton.jit
def _load_weights(
    w_ptr: tl.tensor,
    ins: tl.tensor,
    outs: tl.tensor,
    c_in: tl.tensor,
    c_out: tl.tensor,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        offsets = outs[None, :] * c_in + ins[:, None]
    else:
        offsets = ins[:, None] * c_out + outs[None, :]
    mask = within(ins, c_in, BLOCK_IN)[:, None] & within(outs, c_out, BLOCK_OUT)[None, :]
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
    c_out: tl.tensor,
    BLOCK_OUT: tl.constexpr,
) -> None:
    inside = within(outs, c_out, BLOCK_OUT)
    acc += tl.load(bias_ptr + outs, mask=inside & add_bias, other=0.0)[None, :]
    offsets = row.to(tl.int64)[:, None] * c_out + outs[None, :]
    mask = (row >= 0)[:, None] & inside[None, :]
    if epilogue is not None:
        acc = apply_epilogue(acc, offsets, mask, outs, c_out, epilogue)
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
    groups: tl.tensor,
    has_bias: tl.tensor,
    mirrored: tl.tensor,
    epilogue: tl.tensor,
    taps: tl.tensor,
    c_in: tl.tensor,
    c_out: tl.tensor,
    MULTIPLE: tl.constexpr,
    HAS_TABLE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """A program computes BLOCK_ROWS rows by HEAD + TAIL channels, over one split of the sum."""
    BLOCK_OUT: tl.constexpr = HEAD + TAIL
    PARTS: tl.constexpr = TILE // BLOCK_ROWS
    # This keeps the values, and tells the compiler that it can vectorise.
    c_in, c_out = c_in // MULTIPLE * MULTIPLE, c_out // MULTIPLE * MULTIPLE
    in_blocks, out_blocks = tl.cdiv(c_in, BLOCK_IN), tl.cdiv(c_out, BLOCK_OUT)
    program = tl.program_id(0)
    first_out = program % out_blocks * BLOCK_OUT
    slots = program // out_blocks % PARTS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    split = program // (out_blocks * PARTS) % splits
    tile = program // (out_blocks * PARTS) // splits
    # `tile_size` is already a multiple of LANES. Telling the compiler so lets it vectorise.
    tile_ptr = tiles_ptr + tile.to(tl.int64) * (tile_size // LANES * LANES)

    outs = first_out + tl.arange(0, HEAD)
    acc = tl.zeros((BLOCK_ROWS, HEAD), tl.float32)
    if TAIL:
        tail_outs = first_out + HEAD + tl.arange(0, TAIL)
        tail_acc = tl.zeros((BLOCK_ROWS, TAIL), tl.float32)

    # Loop over the pairs of a live tap (one that some row of the tile has) and a channel block.
    # Nested loops would restart the software pipeline for each tap.
    # The bounds must stay run-time values. If a loop of one step folds away, ptxas 12.8 computes
    # the tail's product from an undefined register.
    steps = tl.load(tile_ptr + TILE + LANES - 1) * in_blocks if HAS_TABLE else in_blocks
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        column = step // in_blocks
        ins = step % in_blocks * BLOCK_IN + tl.arange(0, BLOCK_IN)
        if HAS_TABLE:
            source = tl.load(tile_ptr + TILE + LANES + column * TILE + slots)
            tap = tl.load(tile_ptr + TILE + column)
            tap = tl.where(mirrored != 0, taps - 1 - tap, tap)
            slice_ptr = w_ptr + tap.to(tl.int64) * (c_in * c_out)
        else:
            source, slice_ptr = identity_rows(tile * TILE + slots, rows), w_ptr
        x = gather(x_ptr, source, ins, c_in, BLOCK_IN)
        w = _load_weights(slice_ptr, ins, outs, c_in, c_out, BLOCK_IN, BLOCK_OUT, TRANSPOSED)
        acc = tl.dot(x, w, acc, input_precision=PRECISION)
        if TAIL:
            tail_w = _load_weights(
                slice_ptr, ins, tail_outs, c_in, c_out, BLOCK_IN, BLOCK_OUT, TRANSPOSED
            )
            tail_acc = tl.dot(x, tail_w, tail_acc, input_precision=PRECISION)

    row = tl.load(tile_ptr + slots) if HAS_TABLE else identity_rows(tile * TILE + slots, rows)
    if groups > 1:  # Each group of taps has partial results of its own.
        split += tile // tl.cdiv(rows, TILE) * splits
    add_bias = (has_bias != 0) & (split == 0)
    # `splits` is a run-time value, so that a new row count does not recompile the kernel.
    if splits * groups == 1:
        _store_output(y_ptr, bias_ptr, acc, row, outs, add_bias, epilogue, c_out, BLOCK_OUT)
        if TAIL:
            _store_output(
                y_ptr, bias_ptr, tail_acc, row, tail_outs, add_bias, epilogue, c_out, BLOCK_OUT
            )
    else:
        part_ptr = partials_ptr + split.to(tl.int64) * rows * c_out
        _store_output(part_ptr, bias_ptr, acc, row, outs, add_bias, None, c_out, BLOCK_OUT)
        if TAIL:
            _store_output(
                part_ptr, bias_ptr, tail_acc, row, tail_outs, add_bias, None, c_out, BLOCK_OUT
            )


class ImplicitGemm:
    """Launches the ops "forward" and "adjoint", which is the transposed convolution.

    For both, the weights have the shape (taps, in, out) of the forward convolution.

    Args:
        norm_dtype: The dtype of the epilogue's vectors. If it is given, every call must pass an
            epilogue; otherwise none may.
        is_general: Whether the kernel takes its sizes as arguments.
    """

    def __init__(
        self,
        problem: Problem,
        config: PlainConfig,
        gpu: Gpu,
        norm_dtype: torch.dtype | None = None,
        is_general: bool = False,
    ) -> None:
        self._problem = problem
        self._c_in = gathered_width(problem.c_in, problem.dtype, problem.has_table)
        self._programs_per_tile = ceil_div(problem.c_out, config.block_out) * (
            TILE.value // config.block_rows
        )
        self._wanted_programs = config.split_k * gpu.multiprocessors
        steps = problem.taps * ceil_div(problem.c_in, config.block_in)
        self._max_splits = steps // _MIN_STEPS_PER_SPLIT
        self._most_to_halve = _HALVED_SHARE * self._wanted_programs if steps >= _LONG_LOOP else 0

        work_per_row = max(problem.c_in, 16) * max(problem.c_out, 16)
        # Tensor cores read 16-bit weights in either order, but TF32 only along the summed axis.
        self._rows_to_transpose = math.inf
        if problem.precision == "tf32" and problem.op == "forward":
            self._rows_to_transpose = 0 if problem.has_table else _WORK_TO_TRANSPOSE // work_per_row

        sizes, self._sizes = split_sizes(
            is_general, taps=problem.taps, c_in=self._c_in, c_out=problem.c_out
        )
        # The key says whether the kernel is given a transposed copy of the weights.
        self._gemms = {
            copies: _specialize(problem, config, gpu, norm_dtype, copies, sizes)
            for copies in (rows >= self._rows_to_transpose for rows in (2**31, 1))
        }
        self._sum = SumPartials(problem.dtype, problem.c_out, norm_dtype=norm_dtype)
        self._planner = TilePlanner(problem)
        self._grouped_rows = _grouped_rows(problem) if config.split_k else range(0)
        self.kernels = (
            *self._gemms.values(),
            self._sum.kernel,
            *([transpose_kernel()] if self._rows_to_transpose < math.inf else ()),
            *self._planner.kernels(),
        )

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
        *epilogue: Epilogue,
    ) -> Tensor:
        spec, c_out = kernel_map.spec, self._problem.c_out
        rows = spec.sources if transposed else spec.targets
        groups = _GROUPS if rows in self._grouped_rows else 1
        if kernel_map.table is None:
            tiles, count, tile_size = x, ceil_div(rows, TILE.value), 0
        else:
            tiles = self._planner.plan(kernel_map, transposed, rows, groups)
            count, tile_size = tiles.shape
        if missing := self._c_in - self._problem.c_in:
            x = pad(x, (0, missing))
            weights = pad(weights, (0, missing) if transposed else (0, 0, 0, missing))
        if copies_weights := rows >= self._rows_to_transpose:
            weights = transpose_weights(weights, spec.taps, self._c_in, c_out)

        programs = count * self._programs_per_tile
        has_one_tap = transposed and spec.partition
        splits = 1 if has_one_tap else self._splits(programs, groups)
        parts = splits * groups
        in_place = epilogue and epilogue[0].may_overwrite_residual
        partials = y = epilogue[0].residual if in_place else allocate(x, (rows, c_out), x.dtype)
        if parts > 1:
            partials = allocate(x, (parts, rows, c_out), torch.float32)
        pointers = x, weights, y if bias is None else bias, y, partials, tiles
        flags = bias is not None, transposed and spec.symmetric
        self._gemms[copies_weights](
            programs * splits,
            *pointers,
            rows,
            tile_size,
            splits,
            groups,
            *flags,
            *epilogue,
            *self._sizes,
        )
        if parts > 1:
            self._sum(partials, y, parts, rows * c_out, False, *epilogue)
        return y

    def _splits(self, programs: int, groups: int = 1) -> int:
        if groups > 1:
            return max(1, min(self._wanted_programs // programs, self._max_splits // groups))
        fewest = 2 if programs <= self._most_to_halve else 1
        return max(fewest, min(self._wanted_programs // programs, self._max_splits))


def _grouped_rows(problem: Problem) -> range:
    if problem.taps != _TAPS_TO_GROUP or problem.c_in < _C_IN_TO_GROUP[problem.precision_class]:
        return range(0)
    if problem.precision != "float32":
        return _ROWS_TO_GROUP if problem.c_out >= 128 else range(0)
    fewest = _FLOAT32_WORK_TO_GROUP // (problem.c_in * problem.c_out)
    return range(max(fewest, 2**11), _MAX_GROUPED_ELEMENTS // problem.c_out)


def _specialize(
    problem: Problem,
    config: PlainConfig,
    gpu: Gpu,
    norm_dtype: torch.dtype | None,
    copies_weights: bool,
    sizes: dict[str, int],
) -> Kernel:
    dtype, options, (head, tail) = problem.dtype, config.compiler_options, config.head_and_tail
    accumulators = config.block_rows * config.block_out // (config.warps * 32)
    if norm_dtype and gpu.vendor == "nvidia" and (config.warps, accumulators) == (4, 96):
        # The epilogue needs a few more registers, and then only two programs would fit on a
        # multiprocessor. The cap keeps room for three.
        options += (("maxnreg", 168),)
    return specialize_with_epilogue(
        _implicit_gemm_kernel,
        (dtype, dtype, torch.float32, dtype, torch.float32, torch.int32, *["i32"] * 6),
        dtype,
        norm_dtype,
        options=options,
        **sizes,
        HAS_TABLE=problem.has_table,
        TRANSPOSED=problem.op == "adjoint" or copies_weights,
        PRECISION="tf32" if problem.precision == "tf32" and gpu.has_tf32 else "ieee",
        BLOCK_ROWS=config.block_rows,
        BLOCK_IN=config.block_in,
        HEAD=head,
        TAIL=tail,
    )
