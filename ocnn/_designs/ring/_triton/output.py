"""What a multiplying partition does with a job's sums, straight from its registers.

It works on *pieces* of 32 channels, of the shape (rows of a thread, THREADS, 8). Each of four
neighbouring threads has 8 channels of the same rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ocnn import _operands
from ocnn._designs.ring._triton.primitives import added, gated, prefetch, rounded, swap_lanes

# STORE: only that. AFFINE: scale, shift, add a matrix and activate. SUM_OUTPUT: also sum the
# values and their squares, for the norm that follows. SUM_GRADIENT: add a matrix, pass back through
# the activation of the norm before, and make the two sums of that norm's backward pass.
STORE, AFFINE, SUM_OUTPUT, SUM_GRADIENT = map(gl.constexpr, range(4))
THREADS = gl.constexpr(128)
_RELU = gl.constexpr(_operands.RELU)
_PIECE = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 32, 1], [1, 4, 1], [2, 1, 0]))


@gluon.constexpr_function
def _per_thread(values: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, values], [32, 1], [4, 1], [1, 0])


@gluon.jit
def _threads() -> gl.tensor:
    return gl.arange(0, THREADS, gl.SliceLayout(0, gl.SliceLayout(2, _PIECE)))[None, :]


@gluon.jit
def own_slots(HALF: gl.constexpr) -> gl.tensor:
    """The rows of a half whose sums the matrix instruction leaves in each thread."""
    own = gl.arange(0, HALF // 32, gl.SliceLayout(1, gl.SliceLayout(2, _PIECE)))[:, None]
    return own // 2 * 64 + own % 2 * 8 + _threads() // 32 * 16 + _threads() % 32 // 4


@gluon.jit
def pieces_of(sums: gl.tensor) -> tuple[gl.tensor, ...]:
    """Cuts up the result of the matrix instruction. No value leaves its register."""
    HALF: gl.constexpr = sums.shape[0]
    WIDTH: gl.constexpr = sums.shape[1]
    if WIDTH == 32:
        piece = sums.reshape([HALF // 64, 4, 2, 8, 4, 4, 2]).permute([0, 2, 1, 3, 5, 4, 6])
        piece = piece.reshape([HALF // 32, THREADS, 8])
        return (gl.convert_layout(piece, _PIECE, assert_trivial=True),)
    else:
        left, right = gl.split(sums.reshape([HALF, 2, WIDTH // 2]).permute([0, 2, 1]))
        return pieces_of(left) + pieces_of(right)


@gluon.jit
def no_totals(PIECES: gl.constexpr) -> tuple[gl.tensor, ...]:
    """For each piece, a thread keeps both sums of one channel, over the rows of its warp."""
    totals = ()
    for _ in gl.static_range(PIECES):
        totals += (gl.zeros([THREADS, 2], gl.float32, _per_thread(2)),)
    return totals


@gluon.jit
def _column_sums(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """In each of three rounds, a thread hands half of its channels to another, and adds the rest."""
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
    totals: gl.tensor, first: gl.tensor, c_out: gl.tensor, sums_ptr: gl.tensor
) -> None:
    for i in gl.static_range(len(totals)):
        total = gl.sum(totals[i].reshape([4, 32, 2]), 0)
        lane = gl.arange(0, 32, gl.SliceLayout(1, total.type.layout))[:, None]
        which = gl.arange(0, 2, gl.SliceLayout(0, total.type.layout))[None, :]
        channel = first + 32 * i + lane % 4 * 8 + lane // 4
        gl.store(sums_ptr + which * c_out + channel, total, channel < c_out)


@gluon.jit
def prefetch_operands(
    row: gl.tensor, first: gl.tensor, output: gl.tensor, C_OUT: gl.constexpr, PIECES: gl.constexpr
) -> None:
    """The rows that `store_pieces` will read come from DRAM, and nothing would hide that wait."""
    _, mode, _, _, term, norm = output
    term_ptr, has_term, _ = term
    if (has_term != 0) | (mode == SUM_GRADIENT):
        for i in gl.static_range(0, PIECES, 4):
            piece = i + _threads() % 4
            offsets = row.to(gl.uint32).to(gl.int64) * C_OUT + (first + 32 * piece)
            mask = (row >= 0) & (piece < PIECES) & (first + 32 * piece < C_OUT)
            prefetch(term_ptr + offsets, mask & (has_term != 0))
            prefetch(norm[0] + offsets, mask & (mode == SUM_GRADIENT))
            prefetch(norm[1] + offsets, mask & (mode == SUM_GRADIENT))


@gluon.jit
def store_pieces(
    pieces: gl.tensor,
    row: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    output: gl.tensor,
    totals: gl.tensor,
    C_OUT: gl.constexpr,
    CHAINS: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Stores the channels from `first` on of these rows, and returns the new totals."""
    y_ptr, mode, activation, vectors_ptr, term, norm = output
    has_earlier = term[2]
    DTYPE: gl.constexpr = y_ptr.dtype.element_ty
    own = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, _PIECE)))[None, :][:, None, :]
    channel, row = first + (_threads() % 4 * 8)[:, :, None] + own, row[:, :, None]
    offsets = row.to(gl.uint32).to(gl.int64) * C_OUT + channel
    insides, masks = (), ()
    for i in gl.static_range(len(pieces)):
        insides += ((channel + 32 * i < C_OUT) | (C_OUT % (32 * len(pieces)) == 0),)
        masks += ((row >= 0) & insides[i],)

    if CHAINS:
        joined = ()
        for i in gl.static_range(len(pieces)):
            joined += (
                pieces[i] + gl.load(y_ptr + offsets + 32 * i, masks[i] & (has_earlier != 0), 0.0),
            )
        pieces = joined

    if mode == SUM_GRADIENT:
        totals = _store_gradient(pieces, offsets, masks, row < count, output, totals)
    elif mode == SUM_OUTPUT:
        totals = _store_summed(pieces, y_ptr + offsets, masks, row < count, totals)
    elif mode == AFFINE:
        _store_affine(pieces, offsets, masks, vectors_ptr + channel, insides, output, C_OUT)
    else:
        for i in gl.static_range(len(pieces)):
            gl.store(y_ptr + offsets + 32 * i, rounded(pieces[i], DTYPE), masks[i])
    return totals


@gluon.jit
def _store_summed(
    pieces: gl.tensor, pointers: gl.tensor, masks: gl.tensor, is_true: gl.tensor, totals: gl.tensor
) -> tuple[gl.tensor, ...]:
    new_totals = ()
    for i in gl.static_range(len(pieces)):
        y = rounded(gl.where(is_true, pieces[i], 0.0), pointers.dtype.element_ty)
        gl.store(pointers + 32 * i, y, masks[i])
        y = y.to(gl.float32)
        new_totals += (totals[i] + _column_sums(y, y * y),)
    return new_totals


@gluon.jit
def _store_affine(
    pieces: gl.tensor,
    offsets: gl.tensor,
    masks: gl.tensor,
    vectors_ptr: gl.tensor,
    insides: gl.tensor,
    output: gl.tensor,
    C_OUT: gl.constexpr,
) -> None:
    y_ptr, _, activation, _, term, _ = output
    results = ()
    for i in gl.static_range(len(pieces)):
        scale = gl.load(vectors_ptr + 32 * i, insides[i])
        shift = gl.load(vectors_ptr + C_OUT + 32 * i, insides[i])
        results += (rounded(pieces[i] * scale + shift, y_ptr.dtype.element_ty),)
    if term[1] != 0:
        results = _plus_term(results, term[0] + offsets, masks)
    for i in gl.static_range(len(pieces)):
        z = results[i]
        if activation == _RELU:
            z = gated(z, z)
        gl.store(y_ptr + offsets + 32 * i, z, masks[i])


@gluon.jit
def _plus_term(pieces: gl.tensor, pointers: gl.tensor, masks: gl.tensor) -> tuple[gl.tensor, ...]:
    results = ()
    for i in gl.static_range(len(pieces)):
        results += (added(pieces[i], gl.load(pointers + 32 * i, masks[i], 0.0)),)
    return results


@gluon.jit
def _store_gradient(
    pieces: gl.tensor,
    offsets: gl.tensor,
    masks: gl.tensor,
    is_true: gl.tensor,
    output: gl.tensor,
    totals: gl.tensor,
) -> tuple[gl.tensor, ...]:
    """Reads one matrix at a time, so that all its loads are in flight together."""
    y_ptr, _, _, _, term, norm = output
    grads, passed, new_totals = (), (), ()
    for i in gl.static_range(len(pieces)):
        grads += (rounded(pieces[i], y_ptr.dtype.element_ty),)
    if term[1] != 0:
        grads = _plus_term(grads, term[0] + offsets, masks)
    for i in gl.static_range(len(pieces)):
        passed += (gated(grads[i], gl.load(norm[1] + offsets + 32 * i, masks[i] & is_true, 0.0)),)
    inputs = ()
    for i in gl.static_range(len(pieces)):
        inputs += (gl.load(norm[0] + offsets + 32 * i, masks[i] & is_true, 0.0),)
    for i in gl.static_range(len(pieces)):
        gl.store(y_ptr + offsets + 32 * i, passed[i], masks[i])
        grad = passed[i].to(gl.float32)
        new_totals += (totals[i] + _column_sums(grad, grad * inputs[i].to(gl.float32)),)
    return new_totals
