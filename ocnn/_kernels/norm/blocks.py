"""What both directions share: how programs divide the matrix, and how their sums are combined."""

import triton
import triton.language as tl

from ocnn._kernels.passes import OWN_COUNTERS

# The float32 `stats` buffer has one column for each channel. These are its first rows, and each
# program's two partial sums follow. The forward pass writes the first four and the backward pass
# the others.
MEAN, INVERSE_STD, SCALE, SHIFT, GRAD_MEAN, GRAD_SLOPE, PARTIAL_SUMS = map(tl.constexpr, range(7))
# The whole GPU waits for the one program that adds up the partial sums. So it keeps several small
# loads in flight, which together cover about as many parts as there are multiprocessors.
PARTS_PER_LOAD, _LOADS = tl.constexpr(16), tl.constexpr(9)


@triton.jit
def program_share(
    program: tl.tensor,
    programs: tl.tensor,
    channels: tl.tensor,
    MULTIPLE: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """(channels, channel block, its channels as a row, part, parts) for this program.

    Part p takes the row blocks p, p + parts and so on, so that all sweep the matrix together.
    """
    channels = channels // MULTIPLE * MULTIPLE  # No change, but the compiler can now vectorise.
    channel_blocks = tl.cdiv(channels, BLOCK_CHANNELS)
    channel_block = program % channel_blocks
    channel = channel_block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    return channels, channel_block, channel, program // channel_blocks, programs // channel_blocks


@triton.jit
def _line(channels: tl.tensor, STRIP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows and the strips of a *line*: the fewest rows that are a whole number of strips."""
    common = tl.minimum(channels & -channels, STRIP)
    return STRIP // common, channels // common


@triton.jit
def count_patches(
    rows: tl.tensor, channels: tl.tensor, LINES: tl.constexpr, STRIP: tl.constexpr
) -> tl.tensor:
    rows_of_line, strips = _line(channels, STRIP)
    return tl.cdiv(rows, rows_of_line * LINES) * strips


@triton.jit
def patch(
    index: tl.tensor,
    channels: tl.tensor,
    repeats: tl.tensor,
    LINES: tl.constexpr,
    STRIP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows and the channels of what the second pass takes at a time: one strip of some lines.

    A strip is whole cache lines at any width, and a thread still keeps to the same channels.
    With weights, STRIP divides the channels, so that the rows are a column.
    """
    rows_of_line, strips = _line(channels, STRIP)
    line, place = (
        block_rows(index // strips, LINES),
        index % strips * STRIP + tl.arange(0, STRIP)[None, :],
    )
    if repeats is None:
        return line * rows_of_line + place // channels, place % channels
    else:
        return line, place


@triton.jit
def true_rows(count_ptr: tl.tensor, is_padded: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(count_ptr.to(tl.pointer_type(tl.int32)), mask=is_padded != 0, other=rows)


@triton.jit
def total_weight(repeats: tl.tensor, count: tl.tensor) -> tl.tensor:
    if repeats is not None:
        _, _, count_ptr, is_padded, length = repeats
        count = true_rows(count_ptr, is_padded, length)
    return count


@triton.jit
def row_weights(repeats: tl.tensor, row: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """The weights of these rows, and which of them are written as other than zeros."""
    if repeats is None:
        return 1.0, row < count
    else:
        # Loaded as a column, they would make the compiler pass whole tiles through shared memory.
        flat = tl.reshape(row, (row.shape[0],))
        weight = tl.load(repeats[0] + flat, flat < count, 0)[:, None]
        return weight.to(tl.float32), weight > 0


@triton.jit
def block_rows(block: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """The rows of a block, as an int64 column."""
    return (tl.arange(0, BLOCK_ROWS)[:, None] + block * BLOCK_ROWS).to(tl.int64)


@triton.jit
def load_stat(stats_ptr: tl.tensor, stat: tl.tensor, share: tl.tensor) -> tl.tensor:
    channels, _, channel, _, _ = share
    return tl.load(stats_ptr + stat * channels + channel, mask=channel < channels, other=0.0)


@triton.jit
def store_stat(stats_ptr: tl.tensor, stat: tl.tensor, share: tl.tensor, value: tl.tensor) -> None:
    channels, _, channel, _, _ = share
    tl.store(stats_ptr + stat * channels + channel, value, mask=channel < channels)


@triton.jit
def _column_sums(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The column sums of both tiles, in one reduction."""
    return tl.split(tl.sum(tl.join(first, second), 0, keep_dims=True))


@triton.jit
def submit_sums(
    counters_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    share: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> tl.tensor:
    """Stores the column sums of two tiles. True if all other parts have stored theirs already."""
    _, channel_block, _, part, parts = share
    first_sums, second_sums = _column_sums(first, second)
    store_stat(stats_ptr, PARTIAL_SUMS + 2 * part, share, first_sums)
    store_stat(stats_ptr, PARTIAL_SUMS + 2 * part + 1, share, second_sums)
    tl.debug_barrier()
    arrivals_ptr = counters_ptr + OWN_COUNTERS + channel_block
    is_last = tl.atomic_add(arrivals_ptr, 1, sem="acq_rel") == parts - 1
    tl.store(arrivals_ptr, 0, mask=is_last)
    return is_last


@triton.jit
def total_sums(
    sums_ptr: tl.tensor, share: tl.tensor, PARTS_PER_LOAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two sums over all parts."""
    channels, _, channel, _, parts = share
    first = tl.zeros((PARTS_PER_LOAD, channel.shape[1]), tl.float32)
    second = tl.zeros((PARTS_PER_LOAD, channel.shape[1]), tl.float32)
    for start in range(0, parts, _LOADS * PARTS_PER_LOAD):
        for load in tl.static_range(_LOADS):
            part = start + load * PARTS_PER_LOAD + tl.arange(0, PARTS_PER_LOAD)[:, None]
            pointers = sums_ptr + 2 * part * channels + channel
            mask = (part < parts) & (channel < channels)
            # Past the L1 cache, since other multiprocessors wrote them during this launch.
            first += tl.load(pointers, mask, 0.0, cache_modifier=".cg")
            second += tl.load(pointers + channels, mask, 0.0, cache_modifier=".cg")
    return _column_sums(first, second)
