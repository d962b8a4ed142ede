"""`activation((y - mean) / std * gamma + beta + residual)`, by the statistics of `y` itself."""

import triton
import triton.language as tl

from ocnn._kernels.epilogue import activate
from ocnn._kernels.norm.blocks import (
    INVERSE_STD,
    MEAN,
    PARTIAL_SUMS,
    PARTS_PER_LOAD,
    SCALE,
    SHIFT,
    block_rows,
    count_patches,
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
def load_vectors(epilogue: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, ...]:
    """Gamma, beta, the running mean and the running variance of this program's channels."""
    gamma_ptr, beta_ptr, mean_ptr, variance_ptr, _, _, _, _ = epilogue
    channels, _, channel, _, _ = share
    inside = channel < channels
    return (
        tl.load(gamma_ptr + channel, inside).to(tl.float32),
        tl.load(beta_ptr + channel, inside).to(tl.float32),
        tl.load(mean_ptr + channel, inside).to(tl.float32),
        tl.load(variance_ptr + channel, inside).to(tl.float32),
    )


@triton.jit
def store_statistics(
    stats_ptr: tl.tensor,
    share: tl.tensor,
    epilogue: tl.tensor,
    vectors: tl.tensor,
    batches_ptr: tl.tensor,
    momentum: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
) -> None:
    """Leaves the second pass its coefficients, and moves the running statistics."""
    _, _, mean_ptr, variance_ptr, _, eps, _, _ = epilogue
    gamma, beta, old_mean, old_variance = vectors
    channels, channel_block, channel, _, _ = share
    inside = channel < channels
    if channel_block == 0:
        tl.atomic_add(batches_ptr, 1, sem="relaxed")
    variance = tl.where(variance < 0, 0.0, variance)  # Unlike a maximum, it keeps a NaN.
    unbiased = variance * count / (count - 1)
    tl.store(mean_ptr + channel, (1 - momentum) * old_mean + momentum * mean, inside)
    tl.store(variance_ptr + channel, (1 - momentum) * old_variance + momentum * unbiased, inside)

    inverse_std = tl.rsqrt(variance + eps)
    store_stat(stats_ptr, MEAN, share, mean)
    store_stat(stats_ptr, INVERSE_STD, share, inverse_std)
    store_stat(stats_ptr, SCALE, share, gamma * inverse_std)
    store_stat(stats_ptr, SHIFT, share, beta)


@triton.jit
def forward_kernel(
    counters_ptr: tl.tensor,
    y_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batches_ptr: tl.tensor,
    epilogue: tl.tensor,
    momentum: tl.tensor,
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
    program, programs, is_second = begin_pass(counters_ptr, PASSES)
    share = program_share(program, programs, channels, MULTIPLE, BLOCK_CHANNELS)
    channels, _, channel, part, parts = share
    count, inside = true_rows(count_ptr, is_padded, rows), channel < channels

    if is_second:
        residual_ptr, _eps, has_residual, activation = epilogue[4:]
        patches = count_patches(rows, channels, LINES, STRIP)
        for turn in range(tl.cdiv(patches - program, programs) if PASSES == BOTH else 1):
            at, column = patch(
                patches - 1 - program - turn * programs, channels, repeats, LINES, STRIP
            )
            places, is_true, stat_ptr = at * channels + column, at < count, stats_ptr + column
            z = tl.load(y_ptr + places, is_true) - tl.load(stat_ptr + MEAN * channels)
            z = z * tl.load(stat_ptr + SCALE * channels) + tl.load(stat_ptr + SHIFT * channels)
            z += tl.load(residual_ptr + places, is_true & (has_residual != 0), 0.0)
            _weight, is_used = row_weights(repeats, at, count)
            tl.store(out_ptr + places, tl.where(is_used, activate(z, activation), 0.0), at < rows)
    else:
        # Only the last program needs these, but by then the whole GPU would wait for the loads.
        vectors = load_vectors(epilogue, share)
        # Squares are taken around the mean of some evenly spaced rows, so that a large mean
        # cancels no digits.
        samples = total_weight(repeats, count)
        spaced = tl.arange(0, BLOCK_ROWS)[:, None].to(tl.int64) * samples // BLOCK_ROWS
        if repeats is not None:
            spaced = tl.load(repeats[1] + spaced, spaced < samples, 0)
        sample = tl.load(y_ptr + spaced * channels + channel, inside, 0.0).to(tl.float32)
        origin = tl.sum(sample, 0, keep_dims=True) / BLOCK_ROWS
        total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        squares = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        for block in tl.range(part, tl.cdiv(count, BLOCK_ROWS), parts, num_stages=STAGES):
            row = block_rows(block, BLOCK_ROWS)
            mask = (row < count) & inside
            y = tl.load(y_ptr + row * channels + channel, mask)
            deviation = tl.where(mask, y - origin, 0.0)
            weight, _is_used = row_weights(repeats, row, count)
            total += weight * deviation
            squares += weight * deviation * deviation
        if submit_sums(counters_ptr, stats_ptr, share, total, squares):
            sums_ptr = stats_ptr + PARTIAL_SUMS * channels
            deviations, all_squares = total_sums(sums_ptr, share, PARTS_PER_LOAD)
            offset = deviations / samples
            mean, variance = origin + offset, all_squares / samples - offset * offset
            store_statistics(
                stats_ptr, share, epilogue, vectors, batches_ptr, momentum, samples, mean, variance
            )
        end_first_pass(counters_ptr, PASSES)
