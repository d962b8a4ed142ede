"""The convolution as one persistent program for each multiprocessor, in three partitions of warps.

One partition fills a ring of stages in shared memory, without a pause between jobs, and the other
two multiply. A stage has two barriers, which say that it is full and that it is empty. Gluon's
shapes are powers of two, so a stage holds its input channels as *slices*, and its weights as a head
and perhaps a tail of output channels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ocnn._designs.ring._triton.loading import load
from ocnn._designs.ring._triton.multiplying import multiply
from ocnn._designs.ring._triton.pieces import THREADS

# What a thread gets on average. The partitions then trade them.
REGISTERS = gl.constexpr(168)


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
