"""Lays the weights out as the ring reads them, so that one kernel serves both directions.

The result is (taps, output blocks, input blocks, BLOCK_OUT, WIDTH), padded with zeros. Within each
32 output channels, the order is such that a thread's sums are those of 8 neighbouring channels.
"""

import triton
import triton.language as tl

from ocnn._kernels import scale_and_shift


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
