"""Picks the tile plan of a launch. Designs that pick it here share it, as do a level's layers."""

from torch import Tensor

from ocnn._kernels.tiles.partition_plan import TAPS, partition_kernels, partition_plan
from ocnn._kernels.tiles.plan import (
    TILE,
    gathering_map,
    key_dtype,
    tile_kernels,
    tile_plan,
)
from ocnn._operands import KernelMap, Problem
from ocnn._runtime import Kernel

# With fewer rows there are too few tiles for sorting to group rows that have the same taps.
_MIN_ROWS_TO_SORT = 8 * TILE.value
# Sorting the rows takes about 50 microseconds on an H200, and four times as long on the host. It
# pays off once a layer does this many multiplications per tap (rows * c_in * c_out).
_WORK_TO_REPAY_SORT = 3 * 10**9
# Up to 8 taps, a key is one byte, and the sort takes a third of that time.
_TAPS_IN_A_BYTE, _BYTE_SORT_GAIN = 8, 3
# For a kernel with more than 9 taps, that threshold is divided by 48. A 3x3x3 kernel has about four
# times as many taps to skip, and about twelve convolutions of a level share one sorted plan.
_MAX_TAPS_OF_SMALL_KERNEL, _LARGE_KERNEL_SORT_GAIN = 9, 48


class TilePlanner:
    """For the ops "forward" and "adjoint". Its `kernels` belong among those of the launcher."""

    def __init__(self, problem: Problem) -> None:
        work_per_row = max(problem.c_in, 16) * max(problem.c_out, 16)
        work_to_sort = _WORK_TO_REPAY_SORT // (
            _LARGE_KERNEL_SORT_GAIN if problem.taps > _MAX_TAPS_OF_SMALL_KERNEL else 1
        )
        if problem.taps <= _TAPS_IN_A_BYTE:
            work_to_sort //= _BYTE_SORT_GAIN
        self._rows_to_sort = max(_MIN_ROWS_TO_SORT, work_to_sort // work_per_row)
        self._problem = problem

    def kernels(self) -> tuple[Kernel, ...]:
        op, _, taps, _, _ = self._problem
        if not self._problem.has_table:
            return ()
        # A table in several windows has longer keys.
        dtypes = dict.fromkeys(key_dtype(taps, 2**bits) for bits in range(14))
        may_be_partition = op == "adjoint" and taps == TAPS.value
        return (
            *dict.fromkeys(kernel for dtype in dtypes for kernel in tile_kernels(dtype)),
            *(partition_kernels() if may_be_partition else ()),
        )

    def sorts(self, rows: int) -> bool:
        return rows >= self._rows_to_sort

    def plan(self, kernel_map: KernelMap, transposed: bool, rows: int, groups: int = 1) -> Tensor:
        """The int32 matrix of tiles for a launch that writes `rows` rows."""
        if transposed and kernel_map.spec.partition:
            return kernel_map.plan(partition_plan)
        kernel_map, kind = gathering_map(kernel_map, transposed), (self.sorts(rows), groups)
        return kernel_map.derived(
            (tile_plan, kind), tile_plan, kernel_map.table, kernel_map.spec, *kind
        )
