"""The gradients of `forward_kernel`, for y, gamma, beta and the residual."""

import triton
import triton.language as tl

from ocnn._kernels.epilogue import RELU, activate_backward
from ocnn._kernels.norm.blocks import (
    GRAD_MEAN,
    GRAD_SLOPE,
    INVERSE_STD,
    MEAN,
    PARTIAL_SUMS,
    PARTS_PER_LOAD,
    SCALE,
    SHIFT,
    block_rows,
    count_patches,
    load_stat,
    patch,
    program_share,
    row_weights,
    store_stat,
    submit_sums,
    total_sums,
    total_weight,
    true_rows,
)
from ocnn._kernels.passes import BOTH, begin_pass, end_first_pass


@triton.jit
def store_gradients(
    stats_ptr: tl.tensor,
    share: tl.tensor,
    grad_gamma_ptr: tl.tensor,
    grad_beta_ptr: tl.tensor,
    count: tl.tensor,
    inverse_std: tl.tensor,
    grad_beta: tl.tensor,
    product: tl.tensor,
) -> None:
    """Stores those of gamma and beta, and leaves the second pass its coefficients."""
    channels, _, channel, _, _ = share
    grad_gamma = product * inverse_std
    tl.store(grad_gamma_ptr + channel, grad_gamma, channel < channels)
    tl.store(grad_beta_ptr + channel, grad_beta, channel < channels)
    store_stat(stats_ptr, GRAD_MEAN, share, grad_beta / count)
    store_stat(stats_ptr, GRAD_SLOPE, share, grad_gamma * inverse_std / count)


@triton.jit
def backward_kernel(
    counters_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    more_grad_ptr: tl.tensor,
    y_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    grad_gamma_ptr: tl.tensor,
    grad_beta_ptr: tl.tensor,
    grad_stride: tl.tensor,
    has_more_grad: tl.tensor,
    has_residual: tl.tensor,
    activation: tl.tensor,
    count_ptr: tl.tensor,
    is_padded: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    repeats: tl.tensor,
    MULTIPLE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    LINES: tl.constexpr,
    STRIP: tl.constexpr,
    STAGES: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    """The output's gradient is `grad`, plus `more_grad` if there is a residual and a second term.

    With a residual, the first pass stores the gradient of the activation's input, which is also
    the residual's, and the second reads only that. Without one, both passes recompute the
    activation's input from y, which saves reading the output.
    """
    program, programs, is_second = begin_pass(counters_ptr, PASSES)
    share = program_share(program, programs, channels, MULTIPLE, BLOCK_CHANNELS)
    channels, _, channel, part, parts = share
    count, inside = true_rows(count_ptr, is_padded, rows), channel < channels
    adds = has_residual != 0

    if is_second:
        if adds:
            grad_ptr, grad_stride = grad_residual_ptr, channels
        grad_stride = grad_stride // MULTIPLE * MULTIPLE
        patches = count_patches(rows, channels, LINES, STRIP)
        for turn in range(tl.cdiv(patches - program, programs) if PASSES == BOTH else 1):
            at, column = patch(
                patches - 1 - program - turn * programs, channels, repeats, LINES, STRIP
            )
            places, is_true, stat_ptr = at * channels + column, at < count, stats_ptr + column
            passed = tl.load(grad_ptr + at * grad_stride + column, is_true).to(tl.float32)
            offset = tl.load(y_ptr + places, is_true) - tl.load(stat_ptr + MEAN * channels)
            factor = tl.load(stat_ptr + SCALE * channels)
            if has_residual == 0:
                z = offset * factor + tl.load(stat_ptr + SHIFT * channels)
                passed = activate_backward(passed, z, activation)
            weight, is_used = row_weights(repeats, at, count)
            passed -= weight * tl.load(stat_ptr + GRAD_MEAN * channels)
            passed -= weight * offset * tl.load(stat_ptr + GRAD_SLOPE * channels)
            tl.store(grad_y_ptr + places, tl.where(is_used, passed * factor, 0.0), at < rows)
            tl.store(grad_residual_ptr + places, 0.0, (at >= count) & (at < rows) & adds)
    else:
        mean = load_stat(stats_ptr, MEAN, share)
        scale, shift = load_stat(stats_ptr, SCALE, share), load_stat(stats_ptr, SHIFT, share)
        stride = grad_stride // MULTIPLE * MULTIPLE
        inverse_std = load_stat(stats_ptr, INVERSE_STD, share)
        grads = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        products = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        blocks = tl.cdiv(count, BLOCK_ROWS)
        if adds:
            for block in tl.range(part, blocks, parts, num_stages=STAGES):
                row = block_rows(block, BLOCK_ROWS)
                offsets, mask = row * channels + channel, (row < count) & inside
                grad = tl.load(grad_ptr + row * stride + channel, mask, 0.0).to(tl.float32)
                grad += tl.load(more_grad_ptr + offsets, mask & (has_more_grad != 0), 0.0)
                centred = tl.load(y_ptr + offsets, mask, 0.0) - mean
                out = tl.load(out_ptr + offsets, mask & (activation == RELU), 0.0)
                stored = activate_backward(grad, out, activation).to(y_ptr.dtype.element_ty)
                tl.store(grad_residual_ptr + offsets, stored, mask)
                grads += stored
                products += stored * centred
        else:
            for block in tl.range(part, blocks, parts, num_stages=STAGES):
                row = block_rows(block, BLOCK_ROWS)
                mask = (row < count) & inside
                grad = tl.load(grad_ptr + row * stride + channel, mask, 0.0).to(tl.float32)
                centred = tl.load(y_ptr + row * channels + channel, mask, 0.0) - mean
                grad = activate_backward(grad, centred * scale + shift, activation)
                grads += grad
                products += grad * centred
        if submit_sums(counters_ptr, stats_ptr, share, grads, products):
            sums_ptr, samples = stats_ptr + PARTIAL_SUMS * channels, total_weight(repeats, count)
            grad_beta, product = total_sums(sums_ptr, share, PARTS_PER_LOAD)
            store_gradients(
                stats_ptr,
                share,
                grad_gamma_ptr,
                grad_beta_ptr,
                samples,
                inverse_std,
                grad_beta,
                product,
            )
        end_first_pass(counters_ptr, PASSES)
