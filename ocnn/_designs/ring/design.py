"""The ring design's limits, and how its configs are fitted to a problem."""

import torch

from ocnn._designs.design import Design, Launcher
from ocnn._designs.ring.config import RingConfig
from ocnn._operands import Problem
from ocnn._runtime import Gpu, ceil_div

# A tile with fewer taps is done before the ring has filled. One with more has no room for masks.
_TAPS = range(9, 30)
# The sum is never split, so a small level would leave multiprocessors idle. Each entry is the input
# channels and the output channels that a layer must have, and the rows that it must then exceed.
_ENOUGH_WORK = {
    "half": ((96, 104, 2**14), (64, 104, 2**15), (80, 80, 2**15), (32, 32, 2**17)),
    "tf32": ((128, 104, 2**14), (96, 96, 2**15)),
    "float32": (),
}
# The loads of one tap are unrolled.
_MAX_C_IN = 2048
# With more, a thread spills registers.
_MAX_SUMS_PER_THREAD = 128
# Beside the ring: the loader's indices, the barriers, and room to add up the sums of four warps.
_OTHER_SHARED_BYTES = 7 * 1024


class Ring(Design):
    name, version, config_type = RingConfig.design, 1, RingConfig

    def accepts(self, problem: Problem, rows: int, gpu: Gpu) -> bool:
        return (
            gpu.architecture == "sm_90"
            and problem.op in ("forward", "adjoint")
            and problem.taps in _TAPS
            and problem.c_in % 8 == problem.c_out % 8 == 0
            and problem.c_in <= _MAX_C_IN
            and self._has_enough_work(problem, rows)
        )

    def _has_enough_work(self, problem: Problem, rows: int) -> bool:
        return any(
            problem.c_in >= c_in and problem.c_out >= c_out and rows > fewest
            for c_in, c_out, fewest in _ENOUGH_WORK[problem.precision_class]
        )

    def fit(self, config: RingConfig, problem: Problem, gpu: Gpu) -> RingConfig:
        block_out = _cheapest(problem.c_out, config.allowed["block_out"], config.block_out, 48)
        block_rows = config.block_rows if block_out < _MAX_SUMS_PER_THREAD else 128
        limit = 32 if problem.precision == "tf32" else config.block_in
        if problem.c_in % 64 == 0:  # Rows of 128 bytes are copied fastest.
            limit = min(limit, 64)
        block_in = _cheapest(problem.c_in, config.allowed["block_in"], limit, 16)
        room = _stages_that_fit(block_rows, block_in, block_out, problem, gpu)
        return RingConfig(block_rows, block_in, block_out, min(config.stages, room))

    def is_feasible(self, config: RingConfig, problem: Problem, gpu: Gpu) -> bool:
        room = _stages_that_fit(config.block_rows, config.block_in, config.block_out, problem, gpu)
        sums = config.block_rows * config.block_out
        return sums <= 256 * _MAX_SUMS_PER_THREAD and config.stages <= room

    def launcher(
        self, problem: Problem, config: RingConfig, gpu: Gpu, norm_dtype: torch.dtype | None
    ) -> Launcher:
        from ocnn._designs.ring._triton.kernel import RingLauncher

        return RingLauncher(problem, config, gpu, norm_dtype)


def _stages_that_fit(rows: int, block_in: int, block_out: int, problem: Problem, gpu: Gpu) -> int:
    stage_bytes = (rows + block_out) * block_in * problem.dtype.itemsize
    return (gpu.shared_memory - _OTHER_SHARED_BYTES) // stage_bytes


def _cheapest(channels: int, widths: tuple[int, ...], limit: int, overhead: int) -> int:
    """The width of block that covers the channels best, if each costs so many channels more."""
    allowed = (width for width in widths if width <= limit)
    return min(allowed, key=lambda width: ceil_div(channels, width) * (width + overhead))
