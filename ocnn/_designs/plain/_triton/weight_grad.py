"""The weight gradient: `dw[k] = sum over the pairs (s, t) of tap k of outer(a[s], b[t])`.

The pairs of each tap are divided among workers. A worker is a group of programs, one for each block
of the weights, that sums its pairs into one partial result.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn.functional import pad

from ocnn._designs.plain._triton.indexing import (
    gather,
    gathered_width,
    identity_rows,
    split_sizes,
    within,
)
from ocnn._designs.plain._triton.scaled_half import ScaleToHalf, unscale
from ocnn._designs.plain._triton.split_k import FEW_PARTIALS, SumPartials
from ocnn._designs.plain.config import PlainConfig
from ocnn._kernels import LANES, TILE, load_rows
from ocnn._operands import KernelMap, MapSpec, Problem
from ocnn._runtime import Gpu, Kernel, allocate, ceil_div, specialize, unaligned

_TABLE = unaligned(torch.int32)  # It may be some columns of a wider one.

# A worker with fewer rows than this spends longer on its partial result than on its sum.
_MIN_ROWS_PER_WORKER = 512
# The fewer the weights, the more workers there are, and the more partial results to add up. Each
# entry is a number of weights, and the block of `SumPartials` for that many or fewer.
_SUM_BLOCKS = (27 * 32 * 32, (128, 64)), (27 * 56 * 56, (64, 64)), (27 * 96 * 128, (16, 256))
# Each tap's pairs are dense in different parts of the table. Over a long table, the workers of
# different taps therefore drift apart and stop sharing rows in the L2 cache. A table of more than
# two windows is processed with one launch per window.
_WINDOW_ROWS = 2**19
# With fewer taps, rows are seldom read twice, so windows would gain nothing.
_MIN_TAPS_FOR_WINDOWS = 9


class PairPlan(NamedTuple):
    """Lists, for each tap, the (source, target) rows that it joins, in target order.

    Padding is -1. The number of taps is an argument, so one compilation serves every table.
    """

    pairs: torch.Tensor  # (taps, 2, capacity): sources then targets, padded to a whole TILE
    ends: torch.Tensor  # (taps, blocks): how many pairs lie in or before each TILE of targets


@triton.jit
def _count_pairs_kernel(
    table_ptr: tl.tensor, counts_ptr: tl.tensor, rows: tl.tensor, taps: tl.tensor, stride: tl.tensor
) -> None:
    tap = tl.arange(0, LANES)
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    count = tl.sum((load_rows(table_ptr, row, row < rows, taps, stride) >= 0).to(tl.int32), 0)
    tl.store(counts_ptr + tap * tl.num_programs(0) + tl.program_id(0), count, mask=tap < taps)


@triton.jit
def _list_pairs_kernel(
    table_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    rows: tl.tensor,
    taps: tl.tensor,
    stride: tl.tensor,
) -> None:
    block, blocks = tl.program_id(0), tl.num_programs(0)
    capacity = blocks.to(tl.int64) * TILE
    tap, slot = tl.arange(0, LANES), tl.arange(0, TILE)
    row = block * TILE + slot
    sources = load_rows(table_ptr, row, row < rows, taps, stride)
    present = sources >= 0
    start = tl.load(ends_ptr + tap * blocks + block - 1, mask=(tap < taps) & (block > 0), other=0)
    lists_ptr = (pairs_ptr + tap * 2 * capacity)[None, :]
    pair_ptr = lists_ptr + start[None, :] + tl.cumsum(present.to(tl.int32), 0) - 1
    tl.store(pair_ptr, sources, mask=present)
    tl.store(pair_ptr + capacity, row[:, None], mask=present)

    if block == blocks - 1:
        count = tl.load(ends_ptr + tap * blocks + block, mask=tap < taps, other=0)
        after = count[None, :] + slot[:, None]
        padding = after < (tl.cdiv(count, TILE) * TILE)[None, :]
        tl.store(lists_ptr + after, -1, mask=padding)
        tl.store(lists_ptr + after + capacity, -1, mask=padding)


@functools.cache
def pair_kernels() -> tuple[Kernel, Kernel]:
    return (
        specialize(_count_pairs_kernel, (_TABLE, torch.int32)),
        specialize(_list_pairs_kernel, (_TABLE, torch.int32, torch.int32)),
    )


def pair_plan(table: torch.Tensor, spec: MapSpec) -> PairPlan:
    rows, taps = spec.targets, spec.taps
    count_pairs, list_pairs = pair_kernels()
    blocks = ceil_div(rows, TILE.value)
    ends = table.new_empty(taps, blocks)
    count_pairs(blocks, table, ends, rows, taps, table.stride(0))
    ends.cumsum_(1)
    # Allocate for a table with no missing neighbour, since only the device knows the true length.
    pairs = table.new_empty(taps, 2, blocks * TILE.value)
    list_pairs(blocks, table, ends, pairs, rows, taps, table.stride(0))
    return PairPlan(pairs, ends)


@triton.jit
def _assign_pairs(
    pair_ends_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    window: tl.tensor,
    worker: tl.tensor,
    workers: tl.tensor,
    taps: tl.tensor,
    size: tl.tensor,
    BLOCK_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Gives each tap workers in proportion to its pairs, and returns the work of `worker`.

    `window` is (first tile, end tile, tiles in the table), where a tile is TILE target rows.

    Returns (tap, first, stride, end): the worker takes the blocks first, first + stride, ... below
    `end` of that tap's pair list. This interleaving makes all workers move through space together,
    so that they find each other's rows in the L2 cache. A worker that is not needed gets no blocks.

    If there are more workers than taps, program 0 also stores the index at which each tap's workers
    end. These indices follow the partial results, which have `size` values each.
    """
    tap = tl.arange(0, LANES)
    first_tile, end_tile, tiles = window
    counts_ptr = pair_ends_ptr + tap * tiles - 1
    before = tl.load(counts_ptr + first_tile, mask=(tap < taps) & (first_tile > 0), other=0)
    skipped = tl.cdiv(before, BLOCK_PAIRS)
    steps = tl.cdiv(tl.load(counts_ptr + end_tile, mask=tap < taps, other=0), BLOCK_PAIRS) - skipped
    at_least = (tap < taps).to(tl.int32)

    # A load is the number of blocks per worker. Rounding up each tap's number of workers can need
    # more workers than there are. So try several loads, from the ideal one to one that is sure to
    # fit, and take the smallest that fits.
    total = tl.sum(steps)
    ideal = tl.maximum(tl.cdiv(total, workers), 1)
    safe = tl.minimum(tl.cdiv(total, tl.maximum(workers - taps, 1)), tl.max(steps))
    safe = tl.maximum(safe, ideal)
    loads = ideal + (safe - ideal) * tl.arange(1, 9) // 8
    needed = tl.sum(tl.maximum(tl.cdiv(steps[None, :], loads[:, None]), at_least[None, :]), 1)
    tap_workers = tl.maximum(
        tl.cdiv(steps, tl.min(tl.where(needed <= workers, loads, safe))), at_least
    )

    ends = tl.cumsum(tap_workers, 0)
    writes_ends = (tap < taps) & (tl.program_id(0) == 0) & (workers > taps)
    tl.store(
        partials_ptr + workers.to(tl.int64) * size + tap, ends.to(tl.float32), mask=writes_ends
    )
    is_own_tap = ((ends - tap_workers <= worker) & (worker < ends)).to(tl.int32)
    first, end = (
        tl.sum(is_own_tap * (skipped + worker - ends + tap_workers)),
        tl.sum(is_own_tap * (skipped + steps)),
    )
    return tl.sum(is_own_tap * tap), first, tl.maximum(tl.sum(is_own_tap * tap_workers), 1), end


@triton.jit
def _store_partial(
    partial_ptr: tl.tensor,
    exponents_ptr: tl.tensor,
    acc: tl.tensor,
    ins: tl.tensor,
    outs: tl.tensor,
    c_in: tl.tensor,
    c_out: tl.tensor,
    SCALED: tl.constexpr,
) -> None:
    if SCALED:
        acc = unscale(acc, exponents_ptr, ins, outs, c_in, c_out)
    mask = (ins < c_in)[:, None] & (outs < c_out)[None, :]
    tl.store(partial_ptr + ins[:, None] * c_out + outs[None, :], acc, mask=mask)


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
    taps: tl.tensor,
    c_in: tl.tensor,
    c_out: tl.tensor,
    MULTIPLE: tl.constexpr,
    HAS_TABLE: tl.constexpr,
    PRECISION: tl.constexpr,
    SCALED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """A program sums one worker's pairs for a block of BLOCK_IN by HEAD + TAIL weights."""
    BLOCK_OUT: tl.constexpr = HEAD + TAIL
    # This keeps the values, and tells the compiler that it can vectorise.
    c_in, c_out = c_in // MULTIPLE * MULTIPLE, c_out // MULTIPLE * MULTIPLE
    out_blocks = tl.cdiv(c_out, BLOCK_OUT)
    blocks = tl.cdiv(c_in, BLOCK_IN) * out_blocks
    worker, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if not HAS_TABLE:
        first, stride, steps = worker, workers, tl.cdiv(rows, BLOCK_PAIRS)
    else:
        window = first_tile, end_tile, tl.cdiv(rows, TILE)
        tap, first, stride, steps = _assign_pairs(
            pair_ends_ptr, partials_ptr, window, worker, workers, taps, c_in * c_out, BLOCK_PAIRS
        )
        capacity = tl.cdiv(rows, TILE).to(tl.int64) * TILE
        sources_ptr = pairs_ptr + tap * 2 * capacity + tl.arange(0, BLOCK_PAIRS)
        # Prefetch the indices into registers, one iteration ahead. Triton's pipeliner would pass
        # them through shared memory, with a copy by every thread that needs them, which is up to 40
        # % slower on an H200.
        first_offset = tl.where(first < steps, first, 0) * BLOCK_PAIRS
        next_source = tl.load(sources_ptr + first_offset)
        next_target = tl.load(sources_ptr + capacity + first_offset)

    ins = block // out_blocks * BLOCK_IN + tl.arange(0, BLOCK_IN)
    outs = block % out_blocks * BLOCK_OUT + tl.arange(0, HEAD)
    acc = tl.zeros((BLOCK_IN, HEAD), tl.float32)
    if TAIL:
        tail_outs = block % out_blocks * BLOCK_OUT + HEAD + tl.arange(0, TAIL)
        tail_acc = tl.zeros((BLOCK_IN, TAIL), tl.float32)

    for step in range(tl.cdiv(steps - first, stride)):
        if not HAS_TABLE:
            source = identity_rows(
                (first + step * stride) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS), rows
            )
            target = source
        else:
            source, target = next_source, next_target
            ahead = tl.minimum(first + (step + 1) * stride, steps - 1) * BLOCK_PAIRS
            next_source = tl.load(sources_ptr + ahead)
            next_target = tl.load(sources_ptr + capacity + ahead)
        # Load `a` in transposed order, since Triton does not pipeline small tiles that go through
        # `tl.trans`.
        a_mask = within(ins, c_in, BLOCK_IN)[:, None] & (source >= 0)[None, :]
        a_ptrs = a_ptr + source.to(tl.int64)[None, :] * c_in + ins[:, None]
        a = tl.load(a_ptrs, mask=a_mask, other=0.0)
        b = gather(b_ptr, target, outs, c_out, BLOCK_OUT)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
        if TAIL:
            tail_b = gather(b_ptr, target, tail_outs, c_out, BLOCK_OUT)
            tail_acc = tl.dot(a, tail_b, tail_acc, input_precision=PRECISION)

    partial_ptr = partials_ptr + worker.to(tl.int64) * (c_in * c_out)
    _store_partial(partial_ptr, exponents_ptr, acc, ins, outs, c_in, c_out, SCALED)
    if TAIL:
        _store_partial(partial_ptr, exponents_ptr, tail_acc, ins, tail_outs, c_in, c_out, SCALED)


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
    taps: tl.tensor,
    channels: tl.tensor,
    MULTIPLE: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes only the diagonal of what `_weight_grad_kernel` does, from the same arguments."""
    channels = channels // MULTIPLE * MULTIPLE
    blocks = tl.cdiv(channels, BLOCK)
    worker = tl.program_id(0) // blocks
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    window = first_tile, end_tile, tl.cdiv(rows, TILE)
    tap, first, stride, steps = _assign_pairs(
        pair_ends_ptr, partials_ptr, window, worker, workers, taps, channels, BLOCK_PAIRS
    )
    capacity = tl.cdiv(rows, TILE).to(tl.int64) * TILE
    sources_ptr = pairs_ptr + tap * 2 * capacity + tl.arange(0, BLOCK_PAIRS)

    acc = tl.zeros((BLOCK_PAIRS, BLOCK), tl.float32)
    for step in range(tl.cdiv(steps - first, stride)):
        offset = (first + step * stride) * BLOCK_PAIRS
        a = gather(a_ptr, tl.load(sources_ptr + offset), channel, channels, BLOCK)
        b = gather(b_ptr, tl.load(sources_ptr + capacity + offset), channel, channels, BLOCK)
        acc += a.to(tl.float32) * b.to(tl.float32)
    partial_ptr = partials_ptr + worker.to(tl.int64) * channels
    tl.store(partial_ptr + channel, tl.sum(acc, 0), mask=within(channel, channels, BLOCK))


class WeightGrad:
    """Launches the ops "weight_grad" and "depthwise_weight_grad". The result is float32."""

    def __init__(
        self, problem: Problem, config: PlainConfig, gpu: Gpu, is_general: bool = False
    ) -> None:
        scaled = config.variant == "scaled_half"
        dtype = torch.float16 if scaled else problem.dtype
        taps, c_in, c_out = problem.taps, problem.c_in, problem.c_out
        self._unpadded = None
        if problem.op == "weight_grad":
            c_in, c_out = (gathered_width(c, dtype, problem.has_table) for c in (c_in, c_out))
            if (c_in, c_out) != (problem.c_in, problem.c_out):
                self._unpadded = problem.c_in, problem.c_out
        self._shape = taps, c_in, c_out
        self._grad_shape = self._shape if problem.has_table else (c_in, c_out)
        self._blocks = ceil_div(c_in, config.block_in) * ceil_div(c_out, config.block_out)
        self._wanted_workers = config.split_k * gpu.multiprocessors // self._blocks
        self._scale = ScaleToHalf(c_in, c_out, gpu.multiprocessors) if scaled else None

        pointers = (dtype, dtype, torch.float32, *[torch.int32] * 3)
        if problem.op == "depthwise_weight_grad":
            function = _depthwise_weight_grad_kernel
            sizes, self._sizes = split_sizes(is_general, taps=taps, channels=c_out)
            constants: dict[str, object] = {"BLOCK": config.block_out}
        else:
            function = _weight_grad_kernel
            sizes, self._sizes = split_sizes(is_general, taps=taps, c_in=c_in, c_out=c_out)
            head, tail = config.head_and_tail
            constants = {
                "HAS_TABLE": problem.has_table,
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
            **sizes,
            BLOCK_PAIRS=config.block_rows,
            **constants,
        )
        blocks = (block for most, block in _SUM_BLOCKS if taps * c_in * c_out <= most)
        block = FEW_PARTIALS if is_general else next(blocks, FEW_PARTIALS)
        self._sum = SumPartials(torch.float32, c_out, taps, block)
        self.kernels = (
            self._multiply,
            self._sum.kernel,
            *(self._scale.kernels if self._scale else ()),
            *(pair_kernels() if problem.has_table else ()),
        )

    def __call__(self, a: torch.Tensor, b: torch.Tensor, kernel_map: KernelMap) -> torch.Tensor:
        taps, c_in, c_out = self._shape
        rows = kernel_map.spec.targets
        if self._unpadded:
            a = a if a.shape[1] == c_in else pad(a, (0, c_in - a.shape[1]))
            b = b if b.shape[1] == c_out else pad(b, (0, c_out - b.shape[1]))
        pairs = pair_ends = exponents = a  # a placeholder for pointers that are not read
        if kernel_map.table is not None:
            pairs, pair_ends = kernel_map.plan(pair_plan)
        if self._scale:
            a, b, exponents = self._scale(a, b)

        workers = max(taps, min(self._wanted_workers, taps * rows // _MIN_ROWS_PER_WORKER))
        grad = partials = allocate(a, self._grad_shape, torch.float32)
        if workers > taps:
            # The last `taps` values are for `_assign_pairs` to store where each tap's workers end.
            partials = allocate(a, (workers * c_in * c_out + taps,), torch.float32)
        tiles = ceil_div(rows, TILE.value)
        is_long = rows > 2 * _WINDOW_ROWS and workers > taps >= _MIN_TAPS_FOR_WINDOWS
        windows = ceil_div(rows, _WINDOW_ROWS) if is_long else 1
        for i in range(windows):
            window = tiles * i // windows, tiles * (i + 1) // windows
            pointers = a, b, partials, pairs, pair_ends, exponents
            self._multiply(workers * self._blocks, *pointers, rows, workers, *window, *self._sizes)
            if workers > taps:
                self._sum(partials, grad, workers, c_in * c_out, i > 0)
        if self._unpadded:
            return grad[:, : self._unpadded[0], : self._unpadded[1]].contiguous()
        return grad
