"""Prepares the ring kernel's operands, and launches it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ocnn._designs.ring._triton import output
from ocnn._designs.ring._triton.kernel import ring_kernel
from ocnn._designs.ring._triton.schedule import Schedule, schedule, schedule_kernels
from ocnn._designs.ring._triton.weights import arrange_kernel
from ocnn._designs.ring.design import RingConfig
from ocnn._kernels import TilePlanner, given_sums_kernels, specialize_with_epilogue
from ocnn._operands import NO_ACTIVATION, Epilogue, KernelMap, NormTape, Problem
from ocnn._runtime import Gpu, TensorMap, allocate, ceil_div, specialize, unaligned


class _Output(NamedTuple):
    """What the kernel does with its sums. `output.py` describes the modes."""

    mode: int
    activation: int = NO_ACTIVATION
    added: Tensor | None = None
    count: Tensor | None = None
    norm: NormTape | None = None


class RingLauncher:
    """A `SummingLauncher` for the ops "forward" and "adjoint"."""

    def __init__(
        self, problem: Problem, config: RingConfig, gpu: Gpu, norm_dtype: torch.dtype | None
    ) -> None:
        self._problem, self._config, self._programs = problem, config, gpu.multiprocessors
        self._planner, dtype = TilePlanner(problem), problem.dtype
        self._width = width = min(config.block_in & -config.block_in, 128 // dtype.itemsize)
        self._in_blocks = ceil_div(problem.c_in, config.block_in) * config.block_in // width
        padded_out = ceil_div(problem.c_out, config.block_out) * config.block_out
        self._arranged_rows = problem.taps * self._in_blocks * padded_out

        single, index = torch.float32, torch.int32
        types = dtype, dtype, single, single, "i32", "i32"
        self._arrange = specialize_with_epilogue(
            arrange_kernel, types, dtype, norm_dtype, WIDTH=width
        )
        head = 1 << config.block_out.bit_length() - 1
        maps = (
            TensorMap(dtype, height, width) for height in (head, config.block_out - head or head)
        )
        results = dtype, "i32", "i32", single, (dtype, "i32", "i32"), (dtype, dtype, single)
        extent, plan = (unaligned(index), "i32", "i32"), (index, "i32", "i32")
        # A thread of the loader keeps the address of each row that it copies from.
        has_many_rows = config.block_rows * width * dtype.itemsize > 128 * 128
        self._multiply = specialize(
            ring_kernel,
            (dtype, *maps, results, extent, plan, (index,) * 4),
            (("num_warps", 4), ("maxnreg", 168)),
            C_IN=problem.c_in,
            C_OUT=problem.c_out,
            HALF=config.block_rows // 2,
            BLOCK_IN=config.block_in,
            BLOCK_OUT=config.block_out,
            STAGES=config.stages,
            CHAINS=config.groups > 1,
            LOADER_REGISTERS=104 if has_many_rows else 72,
        )
        self.kernels = (
            self._multiply,
            self._arrange,
            *schedule_kernels(),
            *self._planner.kernels(config.groups),
            *(() if norm_dtype else given_sums_kernels(dtype, single)),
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
        wanted = _Output(output.STORE.value if bias is None else output.AFFINE.value)
        for one in epilogue:
            residual = one.residual if one.has_residual else None
            wanted = _Output(output.AFFINE.value, one.activation, residual)
        return self._launch(x, weights, bias, kernel_map, transposed, wanted, *epilogue)[0]

    def output_with_sums(
        self,
        x: Tensor,
        weights: Tensor,
        kernel_map: KernelMap,
        transposed: bool,
        count: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        wanted = _Output(output.SUM_OUTPUT.value, count=count)
        return self._launch(x, weights, None, kernel_map, transposed, wanted)

    def gradient_with_sums(
        self,
        grad: Tensor,
        weights: Tensor,
        kernel_map: KernelMap,
        transposed: bool,
        added: Tensor | None,
        norm: NormTape | None,
    ) -> tuple[Tensor, Tensor | None]:
        if norm is None:
            wanted = _Output(
                output.STORE.value if added is None else output.AFFINE.value, added=added
            )
        else:
            wanted = _Output(output.SUM_GRADIENT.value, NO_ACTIVATION, added, norm.true_rows, norm)
        return self._launch(grad, weights, None, kernel_map, transposed, wanted)

    def _launch(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
        wanted: _Output,
        *epilogue: Epilogue,
    ) -> tuple[Tensor, Tensor | None]:
        (_, _, taps, c_in, c_out), config, spec = self._problem, self._config, kernel_map.spec
        mode, activation, added, count, norm = wanted
        rows = spec.sources if transposed else spec.targets
        tiles = self._planner.plan(kernel_map, transposed, rows, config.groups)
        key = transposed and not spec.symmetric, self._planner.sorts(rows)
        launches = kernel_map.derived(
            (schedule, key, config.groups, config.block_rows), self._schedules, tiles
        )

        # A pointer that is not read is given any tensor.
        arranged = vectors = sums = allocate(x, (self._arranged_rows, self._width), x.dtype)
        if is_affine := mode == output.AFFINE.value:
            vectors = allocate(x, (2, c_out), torch.float32)
        if has_sums := mode >= output.SUM_OUTPUT.value:
            sums = allocate(x, (2 * self._programs, 2, c_out), torch.float32)
        pointers = weights, arranged, x if bias is None else bias, vectors
        order = transposed, transposed and spec.symmetric
        sizes = taps, c_in, c_out, self._in_blocks, config.block_out
        self._arrange(
            self._arranged_rows // 32,
            *pointers,
            bias is not None,
            is_affine,
            *epilogue,
            *order,
            *sizes,
        )

        y = allocate(x, (rows, c_out), x.dtype)
        of_norm = (x, x, sums) if norm is None else (norm.y, norm.out, sums)
        extent = x if count is None else count, count is not None, rows
        for group, (part, found) in enumerate(launches):
            is_last = group == config.groups - 1
            of_added = x if added is None else added, is_last and added is not None, group > 0
            results = (
                y,
                mode if is_last else output.STORE.value,
                activation,
                vectors,
                of_added,
                of_norm,
            )
            lengths = found.jobs.shape[0], found.codes.shape[1]
            self._multiply(
                self._programs,
                x,
                arranged,
                arranged,
                results,
                extent,
                (part, *part.shape),
                found,
                *lengths,
            )
        return y, sums if has_sums else None

    def _schedules(self, tiles: Tensor) -> list[tuple[Tensor, Schedule]]:
        config, taps = self._config, ceil_div(self._problem.taps, self._config.groups)
        return [
            (part, schedule(part, taps, config.block_rows, self._programs))
            for part in tiles.chunk(config.groups)
        ]
