"""The reduction of split-K: adds up the partial results of several programs in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._kernels import apply_epilogue, specialize_with_epilogue
from ocnn._operands import Epilogue
from ocnn._runtime import ceil_div

FEW_PARTIALS = 4, 512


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
    # This keeps the value, and tells the compiler that it can vectorise.
    size = size // SIZE_MULTIPLE * SIZE_MULTIPLE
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
        total = apply_epilogue(total, offsets, offsets < size, offsets % width, width, epilogue)
    pointers, mask = out_ptr + segment.to(tl.int64) * size + offsets, offsets < size
    tl.store(pointers, total + tl.load(pointers, mask & (accumulate != 0), 0.0), mask)


class SumPartials:
    """Adds float32 partial results of shape (partials, ..., width) along their first axis.

    The partials form `segments` consecutive groups, and each group is summed separately. With more
    than one group, the index at which each ends is stored after the last partial, as a float32.
    `block` is the partials and the values that a program adds at a time.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        width: int,
        segments: int = 1,
        block: tuple[int, int] = FEW_PARTIALS,
        norm_dtype: torch.dtype | None = None,
    ) -> None:
        depth, self._block = block
        self._width, self._segments = width, segments
        self.kernel = specialize_with_epilogue(
            _sum_partials_kernel,
            (torch.float32, dtype, *["i32"] * 4),
            dtype,
            norm_dtype,
            options=(("num_warps", 8 if depth > 64 else 4),),
            SEGMENTED=segments > 1,
            SIZE_MULTIPLE=4 if width % 4 == 0 else 1,
            BLOCK_PARTIALS=depth,
            BLOCK=self._block,
        )

    def __call__(
        self, partials: Tensor, out: Tensor, count: int, size: int, add: bool, *epilogue: Epilogue
    ) -> None:
        """Sums `count` partials of `size` values into `out`. With `add`, accumulates onto it."""
        programs = self._segments * ceil_div(size, self._block)
        self.kernel(programs, partials, out, count, size, self._width, add, *epilogue)
