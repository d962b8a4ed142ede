"""The two partitions that each multiply one half of every job, and share its weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ocnn._designs.ring._triton.output import SUM_OUTPUT, store_job
from ocnn._designs.ring._triton.pieces import no_totals, own_slots, pieces_of, store_totals
from ocnn._designs.ring._triton.primitives import count_bits, next_stage
from ocnn._kernels import TILE


@gluon.jit
def multiply(
    ring: gl.tensor,
    work: gl.tensor,
    IN_BLOCKS: gl.constexpr,
    C_OUT: gl.constexpr,
    BLOCK_OUT: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    plan, schedule, turns, count, output = work
    tiles_ptr, tiles, tile_size = plan
    HALF: gl.constexpr = ring[0].shape[1]
    turns -= (_load_job(schedule[0], turns - 1, turns)[0] < 0).to(gl.int32)
    at = 0, 0
    for out_block in range((C_OUT - 1) // BLOCK_OUT + 1):
        first, totals = out_block * BLOCK_OUT, no_totals(BLOCK_OUT // 32)
        job = _load_job(schedule[0], 0, turns)
        for turn in range(turns):
            coming = _load_job(schedule[0], turn + 1, turns)
            tile = 2 * job[0] + WHICH if HALF == TILE else job[0]
            rows_ptr = tiles_ptr + tile.to(gl.int64) * tile_size + WHICH * HALF % TILE
            row = gl.load(rows_ptr + own_slots(HALF), tile < tiles, -1)
            sums, at = _sum_taps(ring, at, job, IN_BLOCKS, WHICH)
            pieces = ()
            for part in gl.static_range(len(sums)):
                pieces += pieces_of(sums[part], True)
            place = row, first, count
            at, totals = store_job(ring, at, pieces, place, output, totals, C_OUT, WHICH)
            job = coming
        if output[1] >= SUM_OUTPUT:
            sums_ptr = output[5][1] + (2 * gl.program_id(0) + WHICH) * 2 * C_OUT
            store_totals(totals, first, sums_ptr, C_OUT)


@gluon.jit
def _load_job(jobs_ptr: gl.tensor, turn: gl.tensor, turns: gl.tensor) -> tuple[gl.tensor, ...]:
    job_ptr, job = jobs_ptr + (turn * gl.num_programs(0) + gl.program_id(0)) * 3, ()
    for field in gl.static_range(3):
        job += (gl.load(job_ptr + field, turn < turns, 0),)
    return job


@gluon.jit
def _sum_taps(
    ring: gl.tensor, at: gl.tensor, job: gl.tensor, IN_BLOCKS: gl.constexpr, WHICH: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Alternates between a run of this half's taps, and one tap that only the other half has."""
    rows, weights, full, empty = ring
    # A narrow tail would read the rows again for few products, so they then go through registers.
    IN_REGISTERS: gl.constexpr = len(weights) == 2 and weights[len(weights) - 1].shape[1] == 32
    # Starting a stage before the last has ended holds two of them, which a short ring cannot spare.
    OVERLAPS: gl.constexpr = full.shape[0] > 3 and not IN_REGISTERS
    sums = ()
    for part in gl.static_range(len(weights)):
        sums += (_zero_sums(rows, weights[part]),)
    left = job[1] | job[2]
    while left != 0:
        foreign = left & ~job[1 + WHICH]
        run = left & ((foreign & -foreign) - 1)
        left ^= run
        for step in range(count_bits(run) * IN_BLOCKS):
            mbarrier.wait(full.index(at[0]), at[1])
            sums = _multiply_stage(ring, sums, at[0], IN_REGISTERS, OVERLAPS, WHICH)
            if OVERLAPS:
                _release_previous(empty, at[0], step > 0)
            else:
                mbarrier.arrive(empty.index(at[0]))
            at = next_stage(at, full)
        if OVERLAPS:
            sums = _wait_for(sums, 0)
            _release_previous(empty, at[0], run != 0)
        for _ in range(gl.where(left != 0, IN_BLOCKS, 0)):
            mbarrier.wait(full.index(at[0]), at[1])
            mbarrier.arrive(empty.index(at[0]))
            at = next_stage(at, full)
        left &= left - 1
    return sums, at


@gluon.jit
def _release_previous(empty: gl.tensor, stage: gl.tensor, is_held: gl.tensor) -> None:
    # Triton would not carry a copy of `stage` from one iteration to the next, so it is recomputed.
    STAGES: gl.constexpr = empty.shape[0]
    mbarrier.arrive(empty.index(gl.where(stage == 0, STAGES, stage) - 1), pred=is_held)


@gluon.jit
def _zero_sums(rows: gl.tensor, weights: gl.tensor) -> gl.tensor:
    HALF: gl.constexpr = rows.shape[1]
    WIDTH: gl.constexpr = weights.shape[1]
    DEPTH: gl.constexpr = 256 // rows.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, DEPTH])
    return gl.zeros([HALF, WIDTH], gl.float32, layout)


@gluon.jit
def _multiply_stage(
    ring: gl.tensor,
    sums: gl.tensor,
    stage: gl.tensor,
    IN_REGISTERS: gl.constexpr,
    OVERLAPS: gl.constexpr,
    WHICH: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Returns when this stage's products have ended, or with OVERLAPS those of the one before."""
    rows, weights, full, _ = ring
    SLICES: gl.constexpr = weights[0].shape[0] // full.shape[0]
    PACKED: gl.constexpr = 32 // rows.dtype.primitive_bitwidth
    if not IN_REGISTERS:
        # By the PTX manual, `cp.async` writes through the generic proxy, and `wgmma` reads through
        # the asynchronous one. A barrier alone does not order the two.
        hopper.fence_async_shared()
    running = sums
    for i in gl.static_range(SLICES):
        a, started = rows.index((2 * stage + WHICH) * SLICES + i), ()
        if IN_REGISTERS:
            a = a.load(gl.DotOperandLayout(0, sums[0].type.layout, PACKED))
        for part in gl.static_range(len(sums)):
            if IN_REGISTERS:
                a = gl.convert_layout(
                    a, gl.DotOperandLayout(0, sums[part].type.layout, PACKED), assert_trivial=True
                )
            b = weights[part].index(stage * SLICES + i).permute([1, 0])
            started += (hopper.warpgroup_mma(a, b, running[part], is_async=True),)
        running = started
    return _wait_for(running, SLICES * len(sums) if OVERLAPS else 0)


@gluon.jit
def _wait_for(running: gl.tensor, UNFINISHED: gl.constexpr) -> tuple[gl.tensor, ...]:
    if len(running) == 1:
        return (hopper.warpgroup_mma_wait(UNFINISHED, deps=running),)
    else:
        return hopper.warpgroup_mma_wait(UNFINISHED, deps=running)
