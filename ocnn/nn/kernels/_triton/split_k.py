"""Shares a long sum among programs, and adds up their partial results in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._launch import ceil_div
from ocnn.nn.kernels._triton.epilogue import Epilogue, finish, specialize_with_epilogue
from ocnn.nn.kernels._triton.plan import LANES


@triton.jit
def claim_pairs(
    pair_ends_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    window: tl.tensor,
    worker: tl.tensor,
    workers: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Gives each tap workers in proportion to its pairs, and says what `worker` is to do.

    `window` is (first, end, all): the TILEs of targets to cover, and how many there are.
    Returns (tap, first, stride, end): the worker takes blocks first, first + stride, ... below
    `end` of that tap's list. Interleaving makes all workers sweep through space together, so
    that they find each other's rows in the L2 cache. A spare worker gets no steps.

    Unless each tap has one worker, program 0 notes where each tap's workers end, behind their
    partial results of SIZE values.
    """
    taps = tl.arange(0, LANES)
    first_tile, end_tile, tiles = window
    counts_ptr = pair_ends_ptr + taps * tiles - 1
    before = tl.load(counts_ptr + first_tile, mask=(taps < TAPS) & (first_tile > 0), other=0)
    skipped = tl.cdiv(before, BLOCK_PAIRS)
    steps = (
        tl.cdiv(tl.load(counts_ptr + end_tile, mask=taps < TAPS, other=0), BLOCK_PAIRS) - skipped
    )
    at_least = (taps < TAPS).to(tl.int32)

    # Rounding each share up wastes workers, so try several loads between the ideal one and one
    # that is sure to fit, and take the lightest that does.
    total = tl.sum(steps)
    ideal = tl.maximum(tl.cdiv(total, workers), 1)
    safe = tl.minimum(tl.cdiv(total, tl.maximum(workers - TAPS, 1)), tl.max(steps))
    safe = tl.maximum(safe, ideal)
    loads = ideal + (safe - ideal) * tl.arange(1, 9) // 8
    needed = tl.sum(tl.maximum(tl.cdiv(steps[None, :], loads[:, None]), at_least[None, :]), 1)
    shares = tl.maximum(tl.cdiv(steps, tl.min(tl.where(needed <= workers, loads, safe))), at_least)

    ends = tl.cumsum(shares, 0)
    noted = (taps < TAPS) & (tl.program_id(0) == 0) & (workers > TAPS)
    tl.store(partials_ptr + workers.to(tl.int64) * SIZE + taps, ends.to(tl.float32), mask=noted)
    mine = ((ends - shares <= worker) & (worker < ends)).to(tl.int32)
    first, end = tl.sum(mine * (skipped + worker - ends + shares)), tl.sum(mine * (skipped + steps))
    return tl.sum(mine * taps), first, tl.maximum(tl.sum(mine * shares), 1), end


@triton.jit
def _sum_partials_kernel(
    partials_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    accumulate: tl.tensor,
    epilogue: tl.tensor,
    SEGMENTED: tl.constexpr,
    SIZE_MULTIPLE: tl.constexpr,
    BLOCK_PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    size = size // SIZE_MULTIPLE * SIZE_MULTIPLE  # No change, but the compiler can now vectorise.
    blocks = tl.cdiv(size, BLOCK)
    segment = tl.program_id(0) // blocks
    offsets = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    start, end = 0, partials
    if SEGMENTED:
        end_ptr = partials_ptr + partials.to(tl.int64) * size + segment
        start = tl.load(end_ptr - 1, mask=segment > 0, other=0.0).to(tl.int32)
        end = tl.load(end_ptr).to(tl.int32)

    acc = tl.zeros((BLOCK_PARTIALS, BLOCK), tl.float32)
    for first in range(start, end, BLOCK_PARTIALS):
        partial = (first + tl.arange(0, BLOCK_PARTIALS))[:, None]
        parts = partials_ptr + partial.to(tl.int64) * size + offsets[None, :]
        acc += tl.load(parts, mask=(partial < end) & (offsets < size)[None, :], other=0.0)
    total = tl.sum(acc, 0)
    if epilogue is not None:
        total = finish(total, offsets, offsets < size, offsets % width, width, epilogue)
    pointers, mask = out_ptr + segment.to(tl.int64) * size + offsets, offsets < size
    tl.store(pointers, total + tl.load(pointers, mask & (accumulate != 0), 0.0), mask)


class SumPartials:
    """Adds float32 partial results of shape (partials, ..., width) along their first axis.

    There is one sum for each of `segments` runs of partials. If there are several, their ends
    follow the last partial. `deep` suits many small partials.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        width: int,
        segments: int = 1,
        deep: bool = False,
        norm_dtype: torch.dtype | None = None,
    ) -> None:
        self._block = 64 if deep else 512
        self._width, self._segments = width, segments
        self.kernel = specialize_with_epilogue(
            _sum_partials_kernel,
            (torch.float32, dtype, *["i32"] * 4),
            dtype,
            norm_dtype,
            SEGMENTED=segments > 1,
            SIZE_MULTIPLE=4 if width % 4 == 0 else 1,
            BLOCK_PARTIALS=64 if deep else 4,
            BLOCK=self._block,
        )

    def __call__(
        self, partials: Tensor, out: Tensor, count: int, size: int, add: bool, *epilogue: Epilogue
    ) -> None:
        """Sums `count` partials of `size` values into `out`, or with `add` onto what it holds."""
        programs = self._segments * ceil_div(size, self._block)
        self.kernel(programs, partials, out, count, size, self._width, add, *epilogue)
