"""The weight gradient: `dw[k] = sum over the pairs (s, t) of tap k of outer(a[s], b[t])`."""

import torch
import triton
import triton.language as tl
from torch.nn.functional import pad

from ocnn._backend import Gpu
from ocnn._launch import ceil_div, specialize
from ocnn.nn.kernels import _problem
from ocnn.nn.kernels._kernel_map import Identity, KernelMap
from ocnn.nn.kernels._problem import Config, Problem
from ocnn.nn.kernels._triton.implicit_gemm import gather, gathered_width, in_order, within
from ocnn.nn.kernels._triton.plan import TILE, pair_kernels, pair_plan
from ocnn.nn.kernels._triton.scaled_half import ScaleToHalf, unscale
from ocnn.nn.kernels._triton.split_k import SumPartials, claim_pairs

# A worker with fewer rows than this spends longer on its partial result than on its sum.
_MIN_ROWS_PER_WORKER = 512
# Up to this size, a tap's gradient comes in hundreds of partial results and not in a few.
_SMALL_WEIGHTS = 27 * 64 * 64
# Each tap's pairs are dense in other places, so over a long table the taps' workers drift apart and
# stop sharing the L2 cache. Above two windows' worth of rows, a launch covers one window.
_WINDOW_ROWS = 2**19


@triton.jit
def _store_partial(
    partial_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    acc: tl.tensor,
    ins: tl.tensor,
    outs: tl.tensor,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    if SCALED:
        acc = unscale(acc, exponents_ptr, ins, outs, C_IN, C_OUT)
    mask = (ins < C_IN)[:, None] & (outs < C_OUT)[None, :]
    tl.store(partial_ptr + ins[:, None] * C_OUT + outs[None, :], acc, mask=mask)


@triton.jit
def _weight_grad_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    pair_ends_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    rows: tl.tensor,
    workers: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    TAPS: tl.constexpr,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
    SCALED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """One program: one worker's pairs, for a block of BLOCK_IN by HEAD + TAIL weights."""
    BLOCK_OUT: tl.constexpr = HEAD + TAIL
    OUT_BLOCKS: tl.constexpr = (C_OUT + BLOCK_OUT - 1) // BLOCK_OUT
    BLOCKS: tl.constexpr = (C_IN + BLOCK_IN - 1) // BLOCK_IN * OUT_BLOCKS
    worker, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    if TAPS == 1:
        first, stride, steps = worker, workers, tl.cdiv(rows, BLOCK_PAIRS)
    else:
        window = first_tile, end_tile, tl.cdiv(rows, TILE)
        tap, first, stride, steps = claim_pairs(
            pair_ends_ptr, partials_ptr, window, worker, workers, TAPS, BLOCK_PAIRS, C_IN * C_OUT
        )
        capacity = tl.cdiv(rows, TILE).to(tl.int64) * TILE
        sources_ptr = pairs_ptr + tap * 2 * capacity + tl.arange(0, BLOCK_PAIRS)
        # Indices are fetched one turn ahead into registers. Left to the pipeliner, they would pass
        # through shared memory, copied by every thread that needs them: up to 40 % slower on H200.
        opening = tl.where(first < steps, first, 0) * BLOCK_PAIRS
        next_source = tl.load(sources_ptr + opening)
        next_target = tl.load(sources_ptr + capacity + opening)

    ins = block // OUT_BLOCKS * BLOCK_IN + tl.arange(0, BLOCK_IN)
    outs = block % OUT_BLOCKS * BLOCK_OUT + tl.arange(0, HEAD)
    acc = tl.zeros((BLOCK_IN, HEAD), tl.float32)
    if TAIL:
        tail_outs = block % OUT_BLOCKS * BLOCK_OUT + HEAD + tl.arange(0, TAIL)
        tail_acc = tl.zeros((BLOCK_IN, TAIL), tl.float32)

    for turn in range(tl.cdiv(steps - first, stride)):
        if TAPS == 1:
            source = in_order(
                (first + turn * stride) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS), rows
            )
            target = source
        else:
            source, target = next_source, next_target
            ahead = tl.minimum(first + (turn + 1) * stride, steps - 1) * BLOCK_PAIRS
            next_source = tl.load(sources_ptr + ahead)
            next_target = tl.load(sources_ptr + capacity + ahead)
        # Loaded already transposed: behind a `tl.trans`, small tiles would not be pipelined.
        a_mask = within(ins, C_IN, BLOCK_IN)[:, None] & (source >= 0)[None, :]
        a_ptrs = a_ptr + source.to(tl.int64)[None, :] * C_IN + ins[:, None]
        a = tl.load(a_ptrs, mask=a_mask, other=0.0)
        b = gather(b_ptr, target, outs, C_OUT, BLOCK_OUT)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
        if TAIL:
            tail_b = gather(b_ptr, target, tail_outs, C_OUT, BLOCK_OUT)
            tail_acc = tl.dot(a, tail_b, tail_acc, input_precision=PRECISION)

    partial_ptr = partials_ptr + worker.to(tl.int64) * (C_IN * C_OUT)
    _store_partial(partial_ptr, exponents_ptr, acc, ins, outs, C_IN, C_OUT, SCALED)
    if TAIL:
        _store_partial(partial_ptr, exponents_ptr, tail_acc, ins, tail_outs, C_IN, C_OUT, SCALED)


@triton.jit
def _depthwise_weight_grad_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    pair_ends_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    rows: tl.tensor,
    workers: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    TAPS: tl.constexpr,
    C: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The diagonal of the above, with the same arguments."""
    BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
    worker = tl.program_id(0) // BLOCKS
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    window = first_tile, end_tile, tl.cdiv(rows, TILE)
    tap, first, stride, steps = claim_pairs(
        pair_ends_ptr, partials_ptr, window, worker, workers, TAPS, BLOCK_PAIRS, C
    )
    capacity = tl.cdiv(rows, TILE).to(tl.int64) * TILE
    sources_ptr = pairs_ptr + tap * 2 * capacity + tl.arange(0, BLOCK_PAIRS)

    acc = tl.zeros((BLOCK_PAIRS, BLOCK), tl.float32)
    for turn in range(tl.cdiv(steps - first, stride)):
        offset = (first + turn * stride) * BLOCK_PAIRS
        a = gather(a_ptr, tl.load(sources_ptr + offset), channel, C, BLOCK)
        b = gather(b_ptr, tl.load(sources_ptr + capacity + offset), channel, C, BLOCK)
        acc += a.to(tl.float32) * b.to(tl.float32)
    partial_ptr = partials_ptr + worker.to(tl.int64) * C
    tl.store(partial_ptr + channel, tl.sum(acc, 0), mask=within(channel, C, BLOCK))


class WeightGrad:
    """Launches the ops "weight_grad" and "depthwise_weight_grad". The result is float32."""

    def __init__(self, problem: Problem, config: Config, gpu: Gpu) -> None:
        scaled = config.variant == "scaled_half"
        dtype = torch.float16 if scaled else problem.dtype
        taps, c_in, c_out = problem.taps, problem.c_in, problem.c_out
        self._unpadded = None
        if problem.op == "weight_grad":
            c_in, c_out = (gathered_width(c, dtype, taps) for c in (c_in, c_out))
            if (c_in, c_out) != (problem.c_in, problem.c_out):
                self._unpadded = problem.c_in, problem.c_out
        self._shape = taps, c_in, c_out
        self._grad_shape = self._shape if taps > 1 else (c_in, c_out)
        self._blocks = ceil_div(c_in, config.block_in) * ceil_div(c_out, config.block_out)
        self._wanted_workers = config.split_k * gpu.multiprocessors // self._blocks
        self._scale = ScaleToHalf(c_in, c_out, gpu.multiprocessors) if scaled else None

        pointers = (dtype, dtype, torch.float32, *[torch.int32] * 3)
        if problem.op == "depthwise_weight_grad":
            function = _depthwise_weight_grad_kernel
            constants: dict[str, object] = {"C": c_out, "BLOCK": config.block_out}
        else:
            function = _weight_grad_kernel
            head, tail = config.head_and_tail
            constants = {
                "C_IN": c_in,
                "C_OUT": c_out,
                "PRECISION": "tf32" if problem.precision == "tf32" and gpu.has_tf32 else "ieee",
                "SCALED": scaled,
                "BLOCK_IN": config.block_in,
                "HEAD": head,
                "TAIL": tail,
            }
        self._multiply = specialize(
            function,
            pointers,
            config.compiler_options,
            TAPS=taps,
            BLOCK_PAIRS=config.block_rows,
            **constants,
        )
        many_partials = taps * c_in * c_out <= _SMALL_WEIGHTS
        self._sum = SumPartials(torch.float32, c_out, segments=taps, deep=many_partials)
        self.kernels = (
            self._multiply,
            self._sum.kernel,
            *(self._scale.kernels if self._scale else ()),
            *(pair_kernels(taps) if taps > 1 else ()),
        )

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, kernel_map: KernelMap | Identity
    ) -> torch.Tensor:
        taps, c_in, c_out = self._shape
        rows = kernel_map.targets
        if self._unpadded:
            a = a if a.shape[1] == c_in else pad(a, (0, c_in - a.shape[1]))
            b = b if b.shape[1] == c_out else pad(b, (0, c_out - b.shape[1]))
        pairs = pair_ends = exponents = a  # stands in for what this variant does not read
        if taps > 1:
            pairs, pair_ends = kernel_map.plan(pair_plan)  # type: ignore[union-attr]
        if self._scale:
            a, b, exponents = self._scale(a, b)

        workers = max(taps, min(self._wanted_workers, taps * rows // _MIN_ROWS_PER_WORKER))
        grad = partials = a.new_empty(*self._grad_shape, dtype=torch.float32)
        if workers > taps:
            # With room behind them for `claim_pairs` to note which belong to each tap.
            partials = grad.new_empty(workers * c_in * c_out + taps)
        tiles = ceil_div(rows, _problem.TILE)
        is_long = rows > 2 * _WINDOW_ROWS and workers > taps > 8
        windows = ceil_div(rows, _WINDOW_ROWS) if is_long else 1
        for i in range(windows):
            window = tiles * i // windows, tiles * (i + 1) // windows
            pointers = a, b, partials, pairs, pair_ends, exponents
            self._multiply(workers * self._blocks, *pointers, rows, workers, *window)
            if workers > taps:
                self._sum(partials, grad, workers, c_in * c_out, i > 0)
        if self._unpadded:
            return grad[:, : self._unpadded[0], : self._unpadded[1]].contiguous()
        return grad
