"""The convolution as one persistent program for each multiprocessor, in three partitions of warps.

One partition fills a ring of stages in shared memory, without a pause between jobs, and the other
two multiply. A stage has two barriers, which say that it is full and that it is empty. Gluon's
shapes are powers of two, so a stage holds its input channels as *slices*, and its weights as a head
and perhaps a tail of output channels.

A small kernel first lays the weights out as the ring reads them, so that one kernel serves both
directions. That is (taps, output blocks, input blocks, BLOCK_OUT, WIDTH), padded with zeros. Each
32 output channels are ordered so that a thread's sums are those of 8 neighbouring channels.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ocnn._designs.ring._triton import output
from ocnn._designs.ring._triton.loading import load
from ocnn._designs.ring._triton.multiplying import multiply
from ocnn._designs.ring._triton.pieces import THREADS
from ocnn._designs.ring._triton.schedule import schedule, schedule_kernels
from ocnn._designs.ring.config import RingConfig
from ocnn._kernels import TilePlanner, given_sums_kernels, scale_and_shift, specialize_with_epilogue
from ocnn._operands import NO_ACTIVATION, Epilogue, KernelMap, NormTape, Problem
from ocnn._runtime import Gpu, Kernel, TensorMap, allocate, ceil_div, specialize, unaligned

# What a thread gets on average. The partitions then trade them.
REGISTERS = gl.constexpr(168)

_STORE, _AFFINE = output.STORE.value, output.AFFINE.value
_SUM_OUTPUT, _SUM_GRADIENT = output.SUM_OUTPUT.value, output.SUM_GRADIENT.value


@triton.jit
def arrange_kernel(
    w_ptr: tl.tensor,
    arranged_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    has_bias: tl.tensor,
    wants_vectors: tl.tensor,
    epilogue: tl.tensor,
    transposed: tl.tensor,
    mirrored: tl.tensor,
    taps: tl.tensor,
    c_in: tl.tensor,
    c_out: tl.tensor,
    in_blocks: tl.tensor,
    block_out: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """A program moves 32 by WIDTH weights. Some also fold the bias and the norm together."""
    program, pieces = tl.program_id(0), block_out // 32
    out_blocks = tl.cdiv(c_out, block_out)
    in_block, rest = program // pieces % in_blocks, program // pieces // in_blocks
    tap = rest // out_blocks
    # This keeps the values, and tells the compiler that it can vectorise.
    c_in, c_out = c_in // 8 * 8, c_out // 8 * 8
    channel, column = tl.arange(0, 32), tl.arange(0, WIDTH)[None, :]
    outs = (rest % out_blocks * pieces + program % pieces) * 32 + channel
    ins = in_block * WIDTH + column
    mask = (outs < c_out)[:, None] & (ins < c_in)

    place = (channel // 2 % 4 * 8 + channel // 8 * 2 + channel % 2)[:, None]
    targets = arranged_ptr + program.to(tl.int64) * (32 * WIDTH) + place * WIDTH + column
    w_ptr += tl.where(mirrored != 0, taps - 1 - tap, tap).to(tl.int64) * c_in * c_out
    if transposed:
        tl.store(targets, tl.load(w_ptr + outs[:, None] * c_in + ins, mask, 0.0))
    else:
        tl.store(targets, tl.load(w_ptr + ins * c_out + outs[:, None], mask, 0.0))

    if (wants_vectors != 0) & (tap == 0) & (in_block == 0):
        shift = tl.load(bias_ptr + outs, (outs < c_out) & (has_bias != 0), 0.0)
        scale = tl.full((32,), 1.0, tl.float32)
        if epilogue is not None:
            scale, norm_shift = scale_and_shift(outs, c_out, epilogue)
            shift = shift * scale + norm_shift
        tl.store(vectors_ptr + outs, scale, outs < c_out)
        tl.store(vectors_ptr + c_out + outs, shift, outs < c_out)


@gluon.jit
def ring_kernel(
    x_ptr: gl.tensor,
    head_map: gl.tensor,
    tail_map: gl.tensor,
    output: gl.tensor,
    plan: gl.tensor,
    schedule: gl.tensor,
    count_ptr: gl.tensor,
    is_padded: gl.tensor,
    targets: gl.tensor,
    turns: gl.tensor,
    capacity: gl.tensor,
    C_IN: gl.constexpr,
    C_OUT: gl.constexpr,
    HALF: gl.constexpr,
    BLOCK_IN: gl.constexpr,
    BLOCK_OUT: gl.constexpr,
    STAGES: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
) -> None:
    """`plan` is the tiles, their number and their size. `output.py` describes `output`."""
    WIDTH: gl.constexpr = head_map.block_type.shape[1]
    SLICES: gl.constexpr = BLOCK_IN // WIDTH
    IN_BLOCKS: gl.constexpr = (C_IN - 1) // BLOCK_IN + 1
    maps = (head_map,) if head_map.block_type.shape[0] == BLOCK_OUT else (head_map, tail_map)
    rows, weights = _slices(head_map, 2 * STAGES * SLICES, HALF), ()
    for part in gl.static_range(len(maps)):
        weights += (_slices(maps[part], STAGES * SLICES, maps[part].block_type.shape[0]),)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), THREADS + 1)  # Each thread's rows, and the weights.
        mbarrier.init(empty.index(stage), 2)
    hopper.fence_async_shared()

    ring, count = (rows, weights, full, empty), gl.load(count_ptr, is_padded != 0, targets)
    work = plan, schedule, turns, count, output
    gl.warp_specialize(
        [
            (multiply, (ring, work, IN_BLOCKS, C_OUT, BLOCK_OUT, gl.constexpr(0))),
            (multiply, (ring, work, IN_BLOCKS, C_OUT, BLOCK_OUT, gl.constexpr(1))),
            (load, (ring, (x_ptr, maps, capacity), work, C_IN, C_OUT, BLOCK_OUT)),
        ],
        [4, 4],
        [(3 * REGISTERS - LOADER_REGISTERS) // 2, LOADER_REGISTERS],
    )


@gluon.jit
def _slices(tensor_map: gl.tensor, COUNT: gl.constexpr, HEIGHT: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = tensor_map.block_type.shape[1]
    return gl.allocate_shared_memory(tensor_map.dtype, [COUNT, HEIGHT, WIDTH], tensor_map.layout)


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
