"""Prepares the ring kernel's operands, and launches it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ocnn._designs.ring._triton import output
from ocnn._designs.ring._triton.kernel import REGISTERS, ring_kernel
from ocnn._designs.ring._triton.schedule import schedule, schedule_kernels
from ocnn._designs.ring._triton.weights import arrange_kernel
from ocnn._designs.ring.config import RingConfig
from ocnn._kernels import TilePlanner, given_sums_kernels, specialize_with_epilogue
from ocnn._operands import NO_ACTIVATION, Epilogue, KernelMap, NormTape, Problem
from ocnn._runtime import Gpu, Kernel, TensorMap, allocate, ceil_div, specialize, unaligned

_STORE, _AFFINE = output.STORE.value, output.AFFINE.value
_SUM_OUTPUT, _SUM_GRADIENT = output.SUM_OUTPUT.value, output.SUM_GRADIENT.value


class _Output(NamedTuple):
    """What the kernel does with its products. `output.py` describes the modes."""

    mode: int
    term: Tensor | None = None
    overwrites_term: bool = False
    activation: int = NO_ACTIVATION
    true_rows: Tensor | None = None
    norm: NormTape | None = None


class RingLauncher:
    """A `SummingLauncher` for the ops "forward" and "adjoint"."""

    def __init__(
        self, problem: Problem, config: RingConfig, gpu: Gpu, norm_dtype: torch.dtype | None
    ) -> None:
        self._problem, self._programs = problem, gpu.multiprocessors
        self._jobs = config.block_rows, gpu.multiprocessors
        self._planner, dtype = TilePlanner(problem), problem.dtype
        self._width = width = min(config.block_in & -config.block_in, 128 // dtype.itemsize)
        slices = ceil_div(problem.c_in, config.block_in) * config.block_in // width
        padded_out = ceil_div(problem.c_out, config.block_out) * config.block_out
        self._arranged_rows = problem.taps * slices * padded_out
        self._sizes = problem.taps, problem.c_in, problem.c_out, slices, config.block_out

        types = dtype, dtype, torch.float32, torch.float32, "i32", "i32"
        self._arrange = specialize_with_epilogue(
            arrange_kernel, types, dtype, norm_dtype, WIDTH=width
        )
        self._multiply = _specialize(problem, config, width)
        self.kernels = (
            self._multiply,
            self._arrange,
            *schedule_kernels(),
            *self._planner.kernels(),
            *(() if norm_dtype else given_sums_kernels(dtype, torch.float32)),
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
        wanted = _Output(_STORE if bias is None else _AFFINE)
        for one in epilogue:
            term = one.residual if one.has_residual else None
            wanted = _Output(_AFFINE, term, one.may_overwrite_residual, one.activation)
        return self._launch(x, weights, bias, kernel_map, transposed, wanted, *epilogue)[0]

    def output_with_sums(
        self,
        x: Tensor,
        weights: Tensor,
        kernel_map: KernelMap,
        transposed: bool,
        count: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        wanted = _Output(_SUM_OUTPUT, true_rows=count)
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
            wanted = _Output(_STORE if added is None else _AFFINE, added, True)
        else:
            wanted = _Output(_SUM_GRADIENT, added, True, NO_ACTIVATION, norm.true_rows, norm)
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
        spec, c_out = kernel_map.spec, self._problem.c_out
        rows = spec.sources if transposed else spec.targets
        mode, term, overwrites_term, activation, count, norm = wanted
        key = schedule, transposed and not spec.symmetric, self._planner.sorts(rows), self._jobs
        plan, found, lengths = kernel_map.derived(key, self._plans, kernel_map, transposed, rows)

        # A pointer that is not read is given any tensor.
        arranged = vectors = sums = allocate(x, (self._arranged_rows, self._width), x.dtype)
        if has_vectors := mode == _AFFINE:
            vectors = allocate(x, (2, c_out), torch.float32)
        if has_sums := mode >= _SUM_OUTPUT:
            sums = allocate(x, (2 * self._programs, 2, c_out), torch.float32)
        operands = weights, arranged, x if bias is None else bias, vectors, bias is not None
        layout = transposed, transposed and spec.symmetric, *self._sizes
        self._arrange(self._arranged_rows // 32, *operands, has_vectors, *epilogue, *layout)

        y = term if term is not None and overwrites_term else allocate(x, (rows, c_out), x.dtype)
        matrices = x if term is None else term, *((x, x) if norm is None else (norm.out, norm.y))
        results = y, mode, activation, term is not None, matrices, (vectors, sums)
        extent = x if count is None else count, count is not None, rows
        work = plan, found, *extent, *lengths
        self._multiply(self._programs, x, arranged, arranged, results, *work)
        return y, sums if has_sums else None

    def _plans(self, kernel_map: KernelMap, transposed: bool, rows: int) -> tuple[tuple, ...]:
        """The tiles and their schedule, with their sizes, as the kernel takes them."""
        tiles = self._planner.plan(kernel_map, transposed, rows)
        found = schedule(tiles, kernel_map.spec.taps, *self._jobs)
        return (tiles, *tiles.shape), found, (len(found.jobs), found.codes.shape[1])


def _specialize(problem: Problem, config: RingConfig, width: int) -> Kernel:
    dtype, index, head = problem.dtype, torch.int32, 1 << config.block_out.bit_length() - 1
    maps = (TensorMap(dtype, height, width) for height in (head, config.block_out - head or head))
    results = dtype, "i32", "i32", "i32", (dtype,) * 3, (torch.float32,) * 2
    # A thread of the loader keeps the address of each row that it copies from.
    has_many_rows = config.block_rows * width * dtype.itemsize > 128 * 128
    return specialize(
        ring_kernel,
        (dtype, *maps, results, (index, "i32", "i32"), (index,) * 4, unaligned(index)),
        (("num_warps", 4), ("maxnreg", REGISTERS.value)),
        C_IN=problem.c_in,
        C_OUT=problem.c_out,
        HALF=config.block_rows // 2,
        BLOCK_IN=config.block_in,
        BLOCK_OUT=config.block_out,
        STAGES=config.stages,
        LOADER_REGISTERS=104 if has_many_rows else 72,
    )
