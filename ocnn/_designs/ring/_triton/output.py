"""What a multiplying partition does with a job's products, straight from its registers.

The kernel's `output` is (y, mode, activation, whether there is a term, matrices, floats). The
matrices are the term to add, and a norm's output and input. The floats are a scale and a shift for
each channel, and the room for sums. One compilation has all the modes:

- STORE does no more.
- AFFINE scales, shifts, adds the term and activates.
- SUM_OUTPUT also sums the values and their squares, for the norm that follows.
- SUM_GRADIENT adds the term, passes back through the norm's ReLU, and makes the norm's two sums.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ocnn import _operands
from ocnn._designs.ring._triton.pieces import column_sums, own_channels, receive_pieces
from ocnn._designs.ring._triton.primitives import added, gated, rounded

STORE, AFFINE, SUM_OUTPUT, SUM_GRADIENT = map(gl.constexpr, range(4))
_RELU = gl.constexpr(_operands.RELU)


@gluon.jit
def store_job(
    ring: gl.tensor,
    at: gl.tensor,
    pieces: gl.tensor,
    place: gl.tensor,
    output: gl.tensor,
    totals: gl.tensor,
    C_OUT: gl.constexpr,
    WHICH: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """`place` is (rows, first channel, true rows). Returns the next stage and the totals."""
    y_ptr, mode, activation, has_term, _, floats = output
    row, first, count = place
    DTYPE: gl.constexpr = y_ptr.dtype.element_ty
    channel = first + own_channels()
    offsets = row.to(gl.uint32).to(gl.int64) * C_OUT + channel
    scale_ptr, shift_ptr = floats[0] + channel, floats[0] + C_OUT + channel
    insides, masks = (), ()
    for i in gl.static_range(len(pieces)):
        insides += ((channel + 32 * i < C_OUT) | (C_OUT % (32 * len(pieces)) == 0),)
        masks += ((row >= 0) & insides[i],)

    if mode == SUM_GRADIENT:
        grads, at = _plus_term(ring, at, _rounded(pieces, DTYPE), has_term, WHICH)
        at, totals = _store_gradient(ring, at, grads, y_ptr + offsets, masks, totals, WHICH)
    elif mode == SUM_OUTPUT:
        totals = _store_summed(pieces, y_ptr + offsets, masks, row < count, totals)
    elif mode == AFFINE:
        results = ()
        for i in gl.static_range(len(pieces)):
            z = pieces[i] * gl.load(scale_ptr + 32 * i, insides[i])
            results += (rounded(z + gl.load(shift_ptr + 32 * i, insides[i]), DTYPE),)
        results, at = _plus_term(ring, at, results, has_term, WHICH)
        for i in gl.static_range(len(pieces)):
            result = gated(results[i], results[i]) if activation == _RELU else results[i]
            gl.store(y_ptr + offsets + 32 * i, result, masks[i])
    else:
        for i in gl.static_range(len(pieces)):
            gl.store(y_ptr + offsets + 32 * i, rounded(pieces[i], DTYPE), masks[i])
    return at, totals


@gluon.jit
def _rounded(pieces: gl.tensor, DTYPE: gl.constexpr) -> tuple[gl.tensor, ...]:
    results = ()
    for i in gl.static_range(len(pieces)):
        results += (rounded(pieces[i], DTYPE),)
    return results


@gluon.jit
def _plus_term(
    ring: gl.tensor, at: gl.tensor, pieces: gl.tensor, has_term: gl.tensor, WHICH: gl.constexpr
) -> tuple[gl.tensor, ...]:
    if has_term != 0:
        term, at = receive_pieces(ring, at, len(pieces), WHICH)
        results = ()
        for i in gl.static_range(len(pieces)):
            results += (added(pieces[i], term[i]),)
        pieces = results
    return pieces, at


@gluon.jit
def _store_summed(
    pieces: gl.tensor, pointers: gl.tensor, masks: gl.tensor, is_true: gl.tensor, totals: gl.tensor
) -> tuple[gl.tensor, ...]:
    new_totals = ()
    for i in gl.static_range(len(pieces)):
        y = rounded(gl.where(is_true, pieces[i], 0.0), pointers.dtype.element_ty)
        gl.store(pointers + 32 * i, y, masks[i])
        y = y.to(gl.float32)
        new_totals += (totals[i] + column_sums(y, y * y),)
    return new_totals


@gluon.jit
def _store_gradient(
    ring: gl.tensor,
    at: gl.tensor,
    grads: gl.tensor,
    pointers: gl.tensor,
    masks: gl.tensor,
    totals: gl.tensor,
    WHICH: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    passed, new_totals = (), ()
    norm_output, at = receive_pieces(ring, at, len(grads), WHICH)
    for i in gl.static_range(len(grads)):
        passed += (gated(grads[i], norm_output[i]),)
        gl.store(pointers + 32 * i, passed[i], masks[i])
    norm_input, at = receive_pieces(ring, at, len(grads), WHICH)
    for i in gl.static_range(len(grads)):
        grad = passed[i].to(gl.float32)
        new_totals += (totals[i] + column_sums(grad, grad * norm_input[i].to(gl.float32)),)
    return at, new_totals
