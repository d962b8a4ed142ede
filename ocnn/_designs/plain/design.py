"""The plain design's limits, and how its configs are fitted to a problem and a GPU."""

import dataclasses
import math
from collections.abc import Callable

import torch

from ocnn._designs.design import Config, Design, Launcher
from ocnn._designs.plain.config import BLOCK_WIDTHS, PlainConfig
from ocnn._operands import MapSpec, Problem
from ocnn._runtime import Gpu

# The widths of table that its plans hold. No design is offered any other.
TABLE_TAPS = range(2, 32)
# With more accumulators, a thread spills registers, which costs more than a larger tile gains.
_MAX_ACCUMULATORS_PER_THREAD = 192


class Plain(Design):
    name, version, config_type = PlainConfig.design, 1, PlainConfig

    def accepts(self, problem: Problem, rows: int, gpu: Gpu) -> bool:
        return True

    def fit(self, config: PlainConfig, problem: Problem, gpu: Gpu) -> PlainConfig:
        """Shrinks the blocks, which are upper limits, to cover the channels closely."""
        if problem.op.startswith("depthwise"):
            block_out = min(1 << config.block_out.bit_length() - 1, _power_of_two(problem.c_out))
            return dataclasses.replace(config, block_in=16, block_out=block_out)

        blocks = math.ceil(problem.c_out / config.block_out)
        block_out = next(width for width in BLOCK_WIDTHS if width * blocks >= problem.c_out)
        block_in = min(config.block_in, _power_of_two(problem.c_in))
        # Halve `block_in` while it would add much padding. A weight gradient keeps it, because it
        # gathers its other operand again for each block, which costs more than the padding.
        while (
            problem.op != "weight_grad"
            and block_in > 32
            and -problem.c_in % block_in * 8 > problem.c_in
            and -problem.c_in % block_in >= 32
        ):
            block_in //= 2
        # The files' stage counts use half of the stages to prefetch indices. A 1x1x1 convolution
        # has no indices.
        halved = not problem.has_table and problem.op != "weight_grad"
        stages = (config.stages + 1) // 2 if halved else config.stages
        return dataclasses.replace(config, block_in=block_in, block_out=block_out, stages=stages)

    def is_feasible(self, config: PlainConfig, problem: Problem, gpu: Gpu) -> bool:
        if config.variant != "plain" and (problem.op, problem.precision) != ("weight_grad", "tf32"):
            return False
        if gpu.vendor != "amd" and config.vendor_options:
            return False
        if problem.op.startswith("depthwise"):
            return config.block_out.bit_count() == 1
        return (
            _accumulators(config, problem)
            <= _MAX_ACCUMULATORS_PER_THREAD * config.warps * gpu.warp_size
            and _shared_memory(config, problem, gpu) <= gpu.shared_memory
        )

    def launcher(
        self, problem: Problem, config: PlainConfig, gpu: Gpu, norm_dtype: torch.dtype | None
    ) -> Launcher:
        from ocnn._designs.plain._triton.launchers import launcher_for

        return launcher_for(problem, config, gpu, norm_dtype)

    def general_launcher(
        self, problem: Problem, gpu: Gpu, default_config: Callable[[Problem, Gpu], Config]
    ) -> Launcher:
        """The stand-in for any design, on a few kernels that serve all layers."""
        from ocnn._designs.plain._triton.launchers import general_launcher

        return general_launcher(problem, gpu, default_config)


def pair_plan(table: torch.Tensor, spec: MapSpec) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight gradient's plan, for those who time it alone."""
    from ocnn._designs.plain._triton.weight_grad import pair_plan

    return pair_plan(table, spec)


def _accumulators(config: PlainConfig, problem: Problem) -> int:
    height = config.block_in if problem.op == "weight_grad" else config.block_rows
    return height * config.block_out


def _shared_memory(config: PlainConfig, problem: Problem, gpu: Gpu) -> int:
    """Bytes in the operands' buffers, a close lower bound of what Triton allocates."""
    if problem.op == "weight_grad":
        elements = config.block_rows * (config.block_in + config.block_out)
        buffers = max(1, config.stages - 1)
    else:
        elements = config.block_in * (config.block_rows + config.block_out)
        buffers = max(1, (config.stages - 1) // (2 if problem.has_table else 1))
    # Asynchronous matrix units hold one more buffer.
    asynchronous = gpu.architecture in ("sm_90", "sm_100") and problem.precision != "float32"
    buffers += asynchronous and config.warps % 4 == 0 and config.stages > 2
    return buffers * elements * (2 if config.variant == "scaled_half" else problem.dtype.itemsize)


def _power_of_two(channels: int) -> int:
    return max(16, 1 << (channels - 1).bit_length())
