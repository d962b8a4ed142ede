"""The partition that fills the ring: rows by `cp.async`, and weights by the copy engine.

It has one warp for each scheduler, and nothing hides their waits. So it reads its indices well
ahead, and computes each address once for all the copies of a step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ocnn._designs.ring._triton.output import SUM_GRADIENT
from ocnn._designs.ring._triton.primitives import copy_block, copy_rows, next_stage, reinterpret
from ocnn._designs.ring._triton.schedule import CHUNK, HAS_TAP, OWN_ROWS
from ocnn._kernels import LANES


@gluon.constexpr_function
def _rows_in_runs(width: int, run: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, run], [32 * run // width, width // run], [4, 1], [1, 0])


@gluon.jit
def load(
    ring: gl.tensor,
    inputs: gl.tensor,
    work: gl.tensor,
    C_IN: gl.constexpr,
    C_OUT: gl.constexpr,
    BLOCK_OUT: gl.constexpr,
) -> None:
    x_ptr, maps, capacity = inputs
    plan, schedule, _, count, output = work
    _, steps_ptr, codes_ptr, starts_ptr = schedule
    HALF: gl.constexpr = ring[0].shape[1]
    WIDTH: gl.constexpr = ring[0].shape[2]
    copying: gl.constexpr = _rows_in_runs(WIDTH, 128 // ring[0].dtype.primitive_bitwidth)
    fetching: gl.constexpr = _rows_in_runs(HALF, 4)
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, copying))[None, :]
    tiles_ptr = plan[0] + gl.arange(0, HALF, gl.SliceLayout(0, fetching))[None, :]
    steps = gl.load(steps_ptr + gl.program_id(0))
    codes_ptr += gl.program_id(0) * (capacity // CHUNK)  # A word has the codes of a chunk.
    starts_ptr += gl.program_id(0) * capacity * 2
    starts_ptr += gl.arange(0, 2 * CHUNK, gl.SliceLayout(1, fetching))[:, None]
    # A chunk's indices are fetched with wide loads, and handed on through shared memory.
    whole: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    held = gl.allocate_shared_memory(gl.int32, [2 * CHUNK, HALF], whole)
    halves = reinterpret(held, gl.int32, [2 * CHUNK, HALF], gl.SwizzledSharedLayout(1, 1, 1, [0]))

    OUT_BLOCKS: gl.constexpr = (C_OUT - 1) // BLOCK_OUT + 1
    at = 0, 1
    for out_block in range(OUT_BLOCKS):
        next_codes = gl.load(codes_ptr)
        fetched = gl.load(tiles_ptr + gl.load(starts_ptr).to(gl.int64) * LANES)
        starts = gl.load(starts_ptr + 2 * CHUNK)
        for chunk in range(gl.cdiv(steps, CHUNK)):
            held.store(fetched)
            codes, next_codes = next_codes, gl.load(codes_ptr + chunk + 1)
            fetched = gl.load(tiles_ptr + starts.to(gl.int64) * LANES)
            starts = gl.load(starts_ptr + 2 * CHUNK * (chunk + 2))
            for i in range(gl.minimum(CHUNK, steps - chunk * CHUNK)):
                code, indices = codes >> 8 * i, ()
                for half in gl.static_range(2):
                    index = halves.index(2 * i + half).load(gl.SliceLayout(1, copying))
                    indices += (index[:, None],)
                step, tap = (code, indices, columns), code & HAS_TAP - 1
                if tap != OWN_ROWS:
                    weights = maps, tap * OUT_BLOCKS + out_block
                    at = _load_tap(ring, at, step, x_ptr, weights, C_IN, BLOCK_OUT)
                else:
                    first = out_block * BLOCK_OUT
                    at = _load_operands(ring, at, step, output, first, count, C_OUT, BLOCK_OUT)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _load_tap(
    ring: gl.tensor,
    at: gl.tensor,
    step: gl.tensor,
    x_ptr: gl.tensor,
    weights: gl.tensor,
    C_IN: gl.constexpr,
    BLOCK_OUT: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    rows, weight_rings, full, empty = ring
    code, sources, columns = step
    maps, slab = weights
    SLICES: gl.constexpr = weight_rings[0].shape[0] // full.shape[0]
    WIDTH: gl.constexpr = rows.shape[2]
    BLOCKS: gl.constexpr = (C_IN - 1) // (SLICES * WIDTH) + 1
    BYTES: gl.constexpr = SLICES * BLOCK_OUT * WIDTH * rows.dtype.primitive_bitwidth // 8
    pointers = ()
    for half in gl.static_range(2):
        pointers += (x_ptr + columns + sources[half].to(gl.uint32).to(gl.int64) * C_IN,)
    for block in gl.static_range(BLOCKS):
        stage, phase = at
        mbarrier.wait(empty.index(stage), phase)
        mbarrier.expect(full.index(stage), BYTES)
        for i in gl.static_range(SLICES):
            for part in gl.static_range(len(maps)):
                row = ((slab * BLOCKS + block) * SLICES + i) * BLOCK_OUT
                corner = [row + part * weight_rings[0].shape[1], 0]
                target = weight_rings[part].index(stage * SLICES + i)
                copy_block(maps[part], corner, full.index(stage), target)
        for half in gl.static_range(2):
            if (code & HAS_TAP << half) != 0:
                for i in gl.static_range(block * SLICES, (block + 1) * SLICES):
                    mask = sources[half] >= 0
                    if (i + 1) * WIDTH > C_IN:
                        mask &= columns < C_IN - i * WIDTH
                    slot = rows.index((2 * stage + half) * SLICES + i % SLICES)
                    copy_rows(slot, pointers[half] + i * WIDTH, mask, cache_modifier=".cg")
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
        at = next_stage(at, full)
    return at


@gluon.jit
def _load_operands(
    ring: gl.tensor,
    at: gl.tensor,
    step: gl.tensor,
    output: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    C_OUT: gl.constexpr,
    BLOCK_OUT: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Sends the job's rows of what `output.py` reads, with zeros for rows that are not true ones.

    The ring leaves too little L1 cache to keep enough plain loads in flight.
    """
    rows, weight_rings, full, empty = ring
    code, targets, columns = step
    _, mode, _, has_term, matrices, _ = output
    SLICES: gl.constexpr = weight_rings[0].shape[0] // full.shape[0]
    WIDTH: gl.constexpr = rows.shape[2]
    NEEDED: gl.constexpr = (BLOCK_OUT - 1) // WIDTH + 1
    for operand in range(1 - has_term, gl.where(mode == SUM_GRADIENT, 3, 1)):
        matrix_ptr = gl.where(operand == 0, matrices[0], matrices[1])
        matrix_ptr = gl.where(operand == 2, matrices[2], matrix_ptr) + first + columns
        pointers, masks = (), ()
        for half in gl.static_range(2):
            target = gl.where((code & HAS_TAP << half) != 0, targets[half], -1).to(gl.uint32)
            pointers += (matrix_ptr + target.to(gl.int64) * C_OUT,)
            masks += (target < count.to(gl.uint32),)
        for block in gl.static_range(0, NEEDED, SLICES):
            stage, phase = at
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.arrive(full.index(stage))  # In the place of the weights.
            for half in gl.static_range(2):
                for i in gl.static_range(block, min(block + SLICES, NEEDED)):
                    mask = masks[half]
                    if C_OUT % (NEEDED * WIDTH) != 0 or BLOCK_OUT % WIDTH != 0:
                        mask &= columns < C_OUT - i * WIDTH - first
                    slot = rows.index((2 * stage + half) * SLICES + i % SLICES)
                    copy_rows(slot, pointers[half] + i * WIDTH, mask, cache_modifier=".cg")
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            at = next_stage(at, full)
    return at
