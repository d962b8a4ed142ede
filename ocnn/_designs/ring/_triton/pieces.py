"""A half of a job in a partition's registers, as *pieces* of 32 channels.

A piece has the shape (rows of a thread, THREADS, 8). Each of four neighbouring threads has 8
channels of the same rows, which are the rows that the matrix instruction gives them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ocnn._designs.ring._triton.primitives import next_stage, swap_lanes

THREADS = gl.constexpr(128)


@gluon.constexpr_function
def _piece() -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 8], [1, 32, 1], [1, 4, 1], [2, 1, 0])


@gluon.constexpr_function
def _per_thread(values: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, values], [32, 1], [4, 1], [1, 0])


@gluon.constexpr_function
def _side_by_side(rows: int, width: int) -> gl.DistributedLinearLayout:
    """One piece or two, as a matrix."""
    registers = (
        [[0, 1], [0, 2], [0, 4], [8, 0]] + [[0, 32]] * (width > 32) + [[64, 0]] * (rows > 64)
    )
    lanes, warps = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, width])


@gluon.jit
def _threads() -> gl.tensor:
    return gl.arange(0, THREADS, gl.SliceLayout(0, gl.SliceLayout(2, _piece())))[None, :]


@gluon.jit
def own_slots(HALF: gl.constexpr) -> gl.tensor:
    """Which rows of the half each thread has."""
    own = gl.arange(0, HALF // 32, gl.SliceLayout(1, gl.SliceLayout(2, _piece())))[:, None]
    return (own // 2 * 64 + own % 2 * 8 + _threads() // 32 * 16 + _threads() % 32 // 4)[:, :, None]


@gluon.jit
def own_channels() -> gl.tensor:
    """Which channels of a piece each thread has."""
    own = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, _piece())))[None, :][:, None, :]
    return (_threads() % 4 * 8)[:, :, None] + own


@gluon.jit
def pieces_of(matrix: gl.tensor, IS_PRODUCT: gl.constexpr) -> tuple[gl.tensor, ...]:
    """No value leaves its register. A product's channels are in the order of `arrange_kernel`."""
    HALF: gl.constexpr = matrix.shape[0]
    WIDTH: gl.constexpr = matrix.shape[1]
    if WIDTH > 32:
        left, right = gl.split(matrix.reshape([HALF, 2, WIDTH // 2]).permute([0, 2, 1]))
        return pieces_of(left, IS_PRODUCT) + pieces_of(right, IS_PRODUCT)
    else:
        if IS_PRODUCT:
            matrix = matrix.reshape([HALF, 4, 4, 2]).permute([0, 2, 1, 3])
        piece = matrix.reshape([HALF // 64, 4, 2, 8, 32]).permute([0, 2, 1, 3, 4])
        piece = piece.reshape([HALF // 32, THREADS, 8])
        return (gl.convert_layout(piece, _piece(), assert_trivial=True),)


@gluon.jit
def receive_pieces(
    ring: gl.tensor, at: gl.tensor, PIECES: gl.constexpr, WHICH: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Takes one of the loader's operands off the ring. Returns it, and the next stage."""
    rows, weights, full, empty = ring
    SLICES: gl.constexpr = weights[0].shape[0] // full.shape[0]
    NEEDED: gl.constexpr = (32 * PIECES - 1) // rows.shape[2] + 1
    layout: gl.constexpr = _side_by_side(rows.shape[1], rows.shape[2])
    pieces = ()
    for block in gl.static_range(0, NEEDED, SLICES):
        stage, phase = at
        mbarrier.wait(full.index(stage), phase)
        for i in gl.static_range(min(SLICES, NEEDED - block)):
            pieces += pieces_of(rows.index((2 * stage + WHICH) * SLICES + i).load(layout), False)
        mbarrier.arrive(empty.index(stage))
        at = next_stage(at, full)
    return pieces, at


@gluon.jit
def no_totals(PIECES: gl.constexpr) -> tuple[gl.tensor, ...]:
    """For each piece, a thread keeps two sums of one channel, over the rows of its warp."""
    totals = ()
    for _ in gl.static_range(PIECES):
        totals += (gl.zeros([THREADS, 2], gl.float32, _per_thread(2)),)
    return totals


@gluon.jit
def column_sums(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """In each of three rounds, a thread hands half of its channels over, and adds to the rest."""
    sums = gl.join(gl.sum(first, 0), gl.sum(second, 0)).permute([0, 2, 1]).reshape([THREADS, 16])
    for level in gl.static_range(3):
        even, odd = gl.split(sums.reshape([THREADS, 8 >> level, 2]))
        even = gl.convert_layout(even, _per_thread(8 >> level), assert_trivial=True)
        odd = gl.convert_layout(odd, _per_thread(8 >> level), assert_trivial=True)
        thread = gl.arange(0, THREADS, gl.SliceLayout(1, _per_thread(8 >> level)))[:, None]
        keeps_odd = (thread & 4 << level) != 0
        received = swap_lanes(gl.where(keeps_odd, even, odd), 4 << level)
        sums = gl.where(keeps_odd, odd, even) + received
    return sums


@gluon.jit
def store_totals(
    totals: gl.tensor, first: gl.tensor, sums_ptr: gl.tensor, C_OUT: gl.constexpr
) -> None:
    for i in gl.static_range(len(totals)):
        total = gl.sum(totals[i].reshape([4, 32, 2]), 0)
        lane = gl.arange(0, 32, gl.SliceLayout(1, total.type.layout))[:, None]
        which = gl.arange(0, 2, gl.SliceLayout(0, total.type.layout))[None, :]
        channel = first + 32 * i + lane % 4 * 8 + lane // 4
        gl.store(sums_ptr + which * C_OUT + channel, total, channel < C_OUT)
