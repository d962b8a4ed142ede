"""The convolution as one persistent program for each multiprocessor, in three partitions of warps.

One partition fills a ring of stages in shared memory, without a pause between jobs: rows by
`cp.async`, and weights by the copy engine. The other two each multiply one half of every job, and
share its weights. A stage has two barriers, which say that it is full and that it is empty.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ocnn._designs.ring._triton.output import (
    SUM_OUTPUT,
    THREADS,
    no_totals,
    own_slots,
    pieces_of,
    prefetch_operands,
    store_pieces,
    store_totals,
)
from ocnn._designs.ring._triton.primitives import (
    copy_block,
    copy_rows,
    count_bits,
    next_stage,
    reinterpret,
)
from ocnn._designs.ring._triton.schedule import CHUNK, HAS_TAP
from ocnn._kernels import LANES, TILE


@gluon.jit
def ring_kernel(
    x_ptr: gl.tensor,
    head_map: gl.tensor,
    tail_map: gl.tensor,
    output: gl.tensor,
    extent: gl.tensor,
    plan: gl.tensor,
    schedule: gl.tensor,
    turns: gl.tensor,
    capacity: gl.tensor,
    C_IN: gl.constexpr,
    C_OUT: gl.constexpr,
    HALF: gl.constexpr,
    BLOCK_IN: gl.constexpr,
    BLOCK_OUT: gl.constexpr,
    STAGES: gl.constexpr,
    CHAINS: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
) -> None:
    """Shapes are powers of two, so a stage is *slices* of inputs, by a head and a tail of outputs."""
    WIDTH: gl.constexpr = head_map.block_type.shape[1]
    SLICES: gl.constexpr = BLOCK_IN // WIDTH
    maps = (head_map,) if head_map.block_type.shape[0] == BLOCK_OUT else (head_map, tail_map)
    shared: gl.constexpr = head_map.layout
    rows = gl.allocate_shared_memory(head_map.dtype, [2 * STAGES * SLICES, HALF, WIDTH], shared)
    weights = ()
    for part in gl.static_range(len(maps)):
        weights += (_weights_ring(maps[part], STAGES * SLICES),)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), THREADS + 1)  # Each thread's rows, and the weights.
        mbarrier.init(empty.index(stage), 2)
    hopper.fence_async_shared()

    ring, work = (rows, weights, full, empty), (plan, schedule[0], turns, extent, output)
    gl.warp_specialize(
        [
            (_multiply, (ring, work, C_IN, C_OUT, BLOCK_IN, BLOCK_OUT, CHAINS, gl.constexpr(0))),
            (_multiply, (ring, work, C_IN, C_OUT, BLOCK_IN, BLOCK_OUT, CHAINS, gl.constexpr(1))),
            (_load, (ring, x_ptr, maps, plan[0], schedule, capacity, C_IN, C_OUT, BLOCK_OUT)),
        ],
        [4, 4],
        [(504 - LOADER_REGISTERS) // 2, LOADER_REGISTERS],
    )


@gluon.jit
def _weights_ring(tensor_map: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    HEIGHT: gl.constexpr = tensor_map.block_type.shape[0]
    WIDTH: gl.constexpr = tensor_map.block_type.shape[1]
    return gl.allocate_shared_memory(tensor_map.dtype, [COUNT, HEIGHT, WIDTH], tensor_map.layout)


@gluon.jit
def _load(
    ring: gl.tensor,
    x_ptr: gl.tensor,
    maps: gl.tensor,
    tiles_ptr: gl.tensor,
    schedule: gl.tensor,
    capacity: gl.tensor,
    C_IN: gl.constexpr,
    C_OUT: gl.constexpr,
    BLOCK_OUT: gl.constexpr,
) -> None:
    """The loading partition. It has no other warps to hide its waits, so it must have few."""
    rows, _, full, empty = ring
    STAGES: gl.constexpr = full.shape[0]
    SLICES: gl.constexpr = rows.shape[0] // (2 * STAGES)
    HALF: gl.constexpr = rows.shape[1]
    WIDTH: gl.constexpr = rows.shape[2]
    IN_BLOCKS: gl.constexpr = (C_IN - 1) // (SLICES * WIDTH) + 1
    RUN: gl.constexpr = 128 // rows.dtype.primitive_bitwidth
    copying: gl.constexpr = gl.BlockedLayout(
        [1, RUN], [32 * RUN // WIDTH, WIDTH // RUN], [4, 1], [1, 0]
    )
    fetching: gl.constexpr = gl.BlockedLayout([1, 4], [128 // HALF, HALF // 4], [4, 1], [1, 0])
    ins = gl.arange(0, WIDTH, gl.SliceLayout(0, copying))[None, :]
    tiles_ptr += gl.arange(0, HALF, gl.SliceLayout(0, fetching))[None, :]

    # Indices come from DRAM. So they are fetched a chunk ahead, and handed on in shared memory.
    held = gl.allocate_shared_memory(
        gl.int32, [2 * CHUNK, HALF], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    halves = reinterpret(held, gl.int32, [2 * CHUNK, HALF], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    _, counts_ptr, codes_ptr, starts_ptr = schedule
    count = gl.load(counts_ptr + gl.program_id(0))
    codes_ptr += gl.program_id(0) * (capacity // CHUNK)  # A word has the codes of a chunk.
    starts_ptr += gl.program_id(0) * capacity * 2
    starts_ptr += gl.arange(0, 2 * CHUNK, gl.SliceLayout(1, fetching))[:, None]

    stage, phase, out_blocks = 0, 1, gl.cdiv(C_OUT, BLOCK_OUT)
    for out_block in range(out_blocks):
        next_codes = gl.load(codes_ptr)
        fetched = gl.load(tiles_ptr + gl.load(starts_ptr).to(gl.int64) * LANES)
        starts = gl.load(starts_ptr + 2 * CHUNK)
        for chunk in range(gl.cdiv(count, CHUNK)):
            held.store(fetched)
            codes, next_codes = next_codes, gl.load(codes_ptr + chunk + 1)
            fetched = gl.load(tiles_ptr + starts.to(gl.int64) * LANES)
            starts = gl.load(starts_ptr + 2 * CHUNK * (chunk + 2))
            for step in range(gl.minimum(CHUNK, count - chunk * CHUNK)):
                code, sources, pointers = codes >> 8 * step, (), ()
                for half in gl.static_range(2):
                    source = halves.index(2 * step + half).load(gl.SliceLayout(1, copying))[:, None]
                    sources += (source,)
                    pointers += (x_ptr + ins + source.to(gl.uint32).to(gl.int64) * C_IN,)
                first = ((code & HAS_TAP - 1) * out_blocks + out_block) * IN_BLOCKS
                # Unrolled, since a copy whose address must be computed waits for the one before.
                for block in gl.static_range(IN_BLOCKS):
                    mbarrier.wait(empty.index(stage), phase)
                    _copy_weights(ring, maps, stage, first + block, SLICES, BLOCK_OUT)
                    for half in gl.static_range(2):
                        if (code & HAS_TAP << half) != 0:
                            for i in gl.static_range(SLICES):
                                mask = sources[half] >= 0
                                if (block * SLICES + i + 1) * WIDTH > C_IN:
                                    mask &= ins < C_IN - (block * SLICES + i) * WIDTH
                                target = rows.index((2 * stage + half) * SLICES + i)
                                at = pointers[half] + (block * SLICES + i) * WIDTH
                                copy_rows(target, at, mask, cache_modifier=".cg")
                    async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
                    stage, phase = next_stage(stage, phase, STAGES)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _copy_weights(
    ring: gl.tensor,
    maps: gl.tensor,
    stage: gl.tensor,
    block: gl.tensor,
    SLICES: gl.constexpr,
    BLOCK_OUT: gl.constexpr,
) -> None:
    rows, weights, full, _ = ring
    ROW_BYTES: gl.constexpr = rows.shape[2] * rows.dtype.primitive_bitwidth // 8
    mbarrier.expect(full.index(stage), SLICES * BLOCK_OUT * ROW_BYTES)
    for i in gl.static_range(SLICES):
        for part in gl.static_range(len(maps)):
            row = (block * SLICES + i) * BLOCK_OUT + part * weights[0].shape[1]
            copy_block(
                maps[part], [row, 0], full.index(stage), weights[part].index(stage * SLICES + i)
            )


@gluon.jit
def _load_job(jobs_ptr: gl.tensor, turn: gl.tensor, turns: gl.tensor) -> tuple[gl.tensor, ...]:
    job_ptr, exists = jobs_ptr + (turn * gl.num_programs(0) + gl.program_id(0)) * 3, turn < turns
    return (
        gl.load(job_ptr, exists, -1),
        gl.load(job_ptr + 1, exists, 0),
        gl.load(job_ptr + 2, exists, 0),
    )


@gluon.jit
def _output_rows(
    plan: gl.tensor, job: gl.tensor, HALF: gl.constexpr, WHICH: gl.constexpr
) -> gl.tensor:
    tiles_ptr, tiles, tile_size = plan
    tile = 2 * job + WHICH if HALF == TILE else job
    rows_ptr = tiles_ptr + tile.to(gl.int64) * tile_size + WHICH * HALF % TILE
    return gl.load(rows_ptr + own_slots(HALF), (job >= 0) & (tile < tiles), -1)


@gluon.jit
def _multiply(
    ring: gl.tensor,
    work: gl.tensor,
    C_IN: gl.constexpr,
    C_OUT: gl.constexpr,
    BLOCK_IN: gl.constexpr,
    BLOCK_OUT: gl.constexpr,
    CHAINS: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    """The partition that multiplies half WHICH of each job. It reads its schedule two jobs ahead."""
    plan, jobs_ptr, turns, extent, output = work
    HALF: gl.constexpr = ring[0].shape[1]
    PIECES: gl.constexpr = BLOCK_OUT // 32
    count_ptr, is_padded, rows = extent
    count = gl.load(count_ptr, is_padded != 0, rows)
    stage, phase = 0, 0
    for out_block in range(gl.cdiv(C_OUT, BLOCK_OUT)):
        first, totals = out_block * BLOCK_OUT, no_totals(PIECES)
        job, coming = _load_job(jobs_ptr, 0, turns), _load_job(jobs_ptr, 1, turns)
        row = _output_rows(plan, job[0], HALF, WHICH)
        for turn in range(turns):
            later = _load_job(jobs_ptr, turn + 2, turns)
            next_row = _output_rows(plan, coming[0], HALF, WHICH)
            prefetch_operands(row, first, output, C_OUT, PIECES)
            sums, stage, phase = _sum_taps(
                ring, job, stage, phase, (C_IN - 1) // BLOCK_IN + 1, WHICH
            )
            pieces = ()
            for part in gl.static_range(len(sums)):
                pieces += pieces_of(sums[part])
            totals = store_pieces(pieces, row, first, count, output, totals, C_OUT, CHAINS)
            job, coming, row = coming, later, next_row
        if output[1] >= SUM_OUTPUT:
            sums_ptr = output[5][2] + (2 * gl.program_id(0) + WHICH) * 2 * C_OUT
            store_totals(totals, first, C_OUT, sums_ptr)


@gluon.jit
def _sum_taps(
    ring: gl.tensor,
    job: gl.tensor,
    stage: gl.tensor,
    phase: gl.tensor,
    IN_BLOCKS: gl.constexpr,
    WHICH: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Alternates between a run of this half's taps, and one tap that only the other half has."""
    rows, weights, full, empty = ring
    STAGES: gl.constexpr = full.shape[0]
    # A narrow tail would read the rows again for few products, so they then go through registers.
    IN_REGISTERS: gl.constexpr = len(weights) == 2 and weights[len(weights) - 1].shape[1] == 32
    # Starting a stage before the last has ended holds two of them, which a short ring cannot spare.
    OVERLAPS: gl.constexpr = STAGES > 3 and not IN_REGISTERS
    sums = ()
    for part in gl.static_range(len(weights)):
        sums += (_zero_sums(rows, weights[part]),)
    left = job[1] | job[2]
    while left != 0:
        foreign = left & ~job[1 + WHICH]
        run = left & ((foreign & -foreign) - 1)
        left ^= run
        for step in range(count_bits(run) * IN_BLOCKS):
            mbarrier.wait(full.index(stage), phase)
            sums = _multiply_stage(ring, sums, stage, IN_REGISTERS, OVERLAPS, WHICH)
            if OVERLAPS:
                mbarrier.arrive(empty.index(gl.where(stage == 0, STAGES, stage) - 1), pred=step > 0)
            else:
                mbarrier.arrive(empty.index(stage))
            stage, phase = next_stage(stage, phase, STAGES)
        if OVERLAPS:
            sums = _wait_for(sums, 0)
            mbarrier.arrive(empty.index(gl.where(stage == 0, STAGES, stage) - 1), pred=run != 0)
        for _ in range(gl.where(left != 0, IN_BLOCKS, 0)):
            mbarrier.wait(full.index(stage), phase)
            mbarrier.arrive(empty.index(stage))
            stage, phase = next_stage(stage, phase, STAGES)
        left &= left - 1
    return sums, stage, phase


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
        # `cp.async` writes through the generic proxy, and `wgmma` reads through the asynchronous one.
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
