"""Kernels that move rows: gather, scatter-add, their counts, max pooling, and means of runs.

Channel counts are run-time arguments, so one compilation serves a whole network.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Kernel, aligned_contiguous, ceil_div, specialize, unaligned

# The rows of one program. A gather with small programs is limited by how fast the GPU starts them.
GATHER_ROWS, POOL_ROWS = tl.constexpr(128), tl.constexpr(32)
BLOCK_CHANNELS = tl.constexpr(32)
_COUNTED_ENTRIES = tl.constexpr(512)
_RUN_ROWS = tl.constexpr(128)


@triton.jit
def _program_block(
    rows: tl.tensor,
    channels: tl.tensor,
    MULTIPLE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns (channel count, row indices, channel indices, mask) of this program's block."""
    # This keeps the value, and tells the compiler that it can vectorise.
    channels = channels // MULTIPLE * MULTIPLE
    channel_blocks = tl.cdiv(channels, WIDTH)
    row = (tl.program_id(0) // channel_blocks).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channel = (tl.program_id(0) % channel_blocks * WIDTH + tl.arange(0, WIDTH))[None, :]
    return channels, row, channel, (row < rows)[:, None] & (channel < channels)


@triton.jit
def _gather_kernel(
    gathered_ptr: tl.tensor,
    indexed_ptr: tl.tensor,
    index_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    MULTIPLE: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Computes `gathered[i] = indexed[index[i]]`, or its transpose, a scatter-add."""
    channels, row, channel, mask = _program_block(rows, channels, MULTIPLE, GATHER_ROWS, WIDTH)
    index = tl.load(index_ptr + row, mask=row < rows, other=-1).to(tl.int64)[:, None]
    gathered, indexed = (
        gathered_ptr + row[:, None] * channels + channel,
        indexed_ptr + index * channels + channel,
    )
    if TRANSPOSED:
        # Rows of zeros are skipped: those of the padding all name one row, and would queue for it.
        # A mask for each value would keep the atomics from being vectorised.
        value = tl.load(gathered, mask, 0.0).to(tl.float32)
        adds = tl.max((value != 0).to(tl.int32), 1, keep_dims=True) != 0
        tl.atomic_add(indexed, value, mask & (index >= 0) & adds, sem="relaxed")
    else:
        tl.store(gathered, tl.load(indexed, mask & (index >= 0), 0.0), mask)


@triton.jit
def _count_kernel(
    index_ptr: tl.tensor,
    places_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    points_ptr: tl.tensor,
    length_ptr: tl.tensor,
    is_padded: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    zero_rows: tl.tensor,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * _COUNTED_ENTRIES + tl.arange(0, _COUNTED_ENTRIES)
    is_true = entry < tl.load(length_ptr, mask=is_padded != 0, other=length)
    index = tl.load(index_ptr + entry, is_true, -1)
    place = tl.where(index >= 0, index, rows + entry.to(tl.int32) % zero_rows)
    is_lost = tl.zeros_like(is_true)
    for axis in tl.static_range(3):
        coordinate = tl.load(points_ptr + entry * 4 + axis, is_true & (index < 0), 0)
        is_lost |= ~(tl.abs(coordinate) < float("inf"))
    read = tl.where(is_lost, rows + zero_rows, place)
    tl.store(places_ptr + entry, tl.where(is_true, read, -1), entry < length)
    tl.store(sources_ptr + place, index, index >= 0)
    tl.atomic_add(counts_ptr + place, 1, is_true, sem="relaxed")


@triton.jit
def _max_pool_kernel(
    coarse_ptr: tl.tensor,
    fine_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    by_siblings: tl.tensor,
    TAPS: tl.constexpr,
    MULTIPLE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Stores the maximum of `TAPS` rows and its slot, which is the first one in a tie.

    The transposed kernel writes each coarse value to that slot, and zeros to the others.
    """
    channels, row, channel, mask = _program_block(
        rows, channels, MULTIPLE, POOL_ROWS, BLOCK_CHANNELS
    )
    offsets = row[:, None] * channels + channel
    if TRANSPOSED:
        best, winner = tl.load(coarse_ptr + offsets, mask), tl.load(slots_ptr + offsets, mask)
    else:
        best = tl.zeros((POOL_ROWS, BLOCK_CHANNELS), tl.float32)
        winner = tl.full((POOL_ROWS, BLOCK_CHANNELS), -1, tl.int32)
    for slot in tl.range(TAPS, loop_unroll_factor=8):
        entry = tl.where(by_siblings != 0, row, row * TAPS + slot)
        child = tl.load(table_ptr + entry, mask=row < rows, other=-1).to(tl.int64)[:, None]
        child = tl.where(by_siblings != 0, child * 8 + slot, child)
        fine, exists = fine_ptr + child * channels + channel, mask & (child >= 0)
        if TRANSPOSED:
            tl.store(fine, tl.where(winner == slot, best, tl.zeros_like(best)), exists)
        else:
            value = tl.load(fine, exists).to(tl.float32)
            # As in torch.max, a NaN beats every number.
            wins = exists & ((winner < 0) | (~(value <= best) & (best == best)))
            best, winner = tl.where(wins, value, best), tl.where(wins, slot, winner)
    if not TRANSPOSED:
        tl.store(coarse_ptr + offsets, best, mask)
        tl.store(slots_ptr + offsets, winner, mask)


@functools.cache
def gather_kernel(
    dtype: torch.dtype,
    index: torch.dtype,
    multiple: int,
    transposed: bool,
    width: int = BLOCK_CHANNELS.value,
) -> Kernel:
    types = dtype, torch.float32 if transposed else dtype, unaligned(index)
    return specialize(_gather_kernel, types, MULTIPLE=multiple, WIDTH=width, TRANSPOSED=transposed)


@functools.cache
def count_kernel(points: torch.dtype) -> Kernel:
    types = torch.int64, torch.int64, torch.int32, torch.int64
    return specialize(_count_kernel, (*types, unaligned(points), unaligned(torch.int32)))


@functools.cache
def max_pool_kernel(dtype: torch.dtype, multiple: int, transposed: bool, taps: int = 8) -> Kernel:
    types = dtype, dtype, _slot_dtype(taps), unaligned(torch.int32)
    return specialize(_max_pool_kernel, types, TAPS=taps, MULTIPLE=multiple, TRANSPOSED=transposed)


def _slot_dtype(taps: int) -> torch.dtype:
    return torch.int8 if taps <= 128 else torch.int32


def _multiple(matrix: Tensor) -> int:
    return 1 if matrix.shape[1] % 8 else 8


def _gather_kernel_for(data: Tensor, index: Tensor, transposed: bool) -> Kernel:
    """Class scores are narrow, and seldom a multiple of 8, so they get the widest access that fits.

    A narrower block still covers all channels, and lets one warp take several rows at a time.
    """
    multiple = math.gcd(data.shape[1], 8)
    width = 16 if multiple < 8 and data.shape[1] < 16 else BLOCK_CHANNELS.value
    return gather_kernel(data.dtype, index.dtype, multiple, transposed, width)


def _launch_over(
    kernel: Kernel,
    block_rows: tl.constexpr,
    matrix: Tensor,
    others: tuple[Tensor, ...],
    *flags: bool,
) -> None:
    rows, channels = matrix.shape
    programs = ceil_div(rows, block_rows.value) * ceil_div(channels, BLOCK_CHANNELS.value)
    kernel(programs, matrix, *others, rows, channels, *flags)


def gather_rows(data: Tensor, index: Tensor) -> Tensor:
    """`data[index]`, with zeros for -1."""
    out = data.new_empty(index.shape[0], data.shape[1])
    kernel = _gather_kernel_for(data, index, False)
    _launch_over(kernel, GATHER_ROWS, out, (aligned_contiguous(data), index.contiguous()))
    return out


def scatter_add_rows(data: Tensor, index: Tensor, rows: int) -> Tensor:
    """The transpose of `gather_rows`. It adds with float32 atomics, so the last bits can vary."""
    total = data.new_zeros(rows, data.shape[1], dtype=torch.float32)
    kernel = _gather_kernel_for(data, index, True)
    _launch_over(kernel, GATHER_ROWS, aligned_contiguous(data), (total, index.contiguous()))
    return total.to(data.dtype)


def count_reads(
    index: Tensor, points: Tensor, length: Tensor | None, rows: int, zero_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits `gather_rows` by an int64 index in two: by `sources`, and then by `places`.

    Between them lie `rows + zero_rows + 1` rows. Those that are read keep their place, all others
    are zeros, and the entries of -1 take the `zero_rows` in turn.

    Args:
        points: Floats (entries, 4). An entry of -1 whose x, y or z is not finite is counted like
            any other, but its place is the last row.
        length: The int32 number of true entries, if padding follows them. Its place is -1.

    Returns:
        `sources`, `places`, and the int32 count of each row.
    """
    entries, sources = index.shape[0], index.new_full((rows + zero_rows + 1,), -1)
    places, counts = torch.empty_like(index), torch.zeros_like(sources, dtype=torch.int32)
    extent = counts if length is None else length, length is not None, entries, rows, zero_rows
    programs = ceil_div(entries, _COUNTED_ENTRIES.value)
    tensors = aligned_contiguous(index), places, counts, sources, points.contiguous()
    count_kernel(points.dtype)(programs, *tensors, *extent)
    return sources, places, counts


def max_pool(data: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the maximum over the rows that each row of `table` names, and its slot.

    The table has the shape (R, taps), or (R,) if the rows are groups of eight siblings: entry g
    then stands for rows 8g to 8g + 7. Where it names no row, the maximum is 0 and the slot -1.
    """
    out = data.new_empty(table.shape[0], data.shape[1])
    taps = 8 if table.dim() == 1 else table.shape[1]
    slots = torch.empty_like(out, dtype=_slot_dtype(taps))
    kernel = max_pool_kernel(data.dtype, _multiple(data), False, taps)
    _launch_over(kernel, POOL_ROWS, out, (aligned_contiguous(data), slots, table), table.dim() == 1)
    return out, slots


def max_unpool(data: Tensor, slots: Tensor, table: Tensor, rows: int, is_padded: bool) -> Tensor:
    """The gradient of `max_pool`, for 8 taps that name each row but padding exactly once."""
    out = (data.new_zeros if is_padded else data.new_empty)(rows, data.shape[1])
    kernel = max_pool_kernel(data.dtype, _multiple(data), True)
    _launch_over(kernel, POOL_ROWS, aligned_contiguous(data), (out, slots, table), table.dim() == 1)
    return out


@triton.jit
def _start_of(keys_ptr: tl.tensor, rows: tl.tensor, shift: tl.tensor, run: tl.tensor) -> tl.tensor:
    """The first row that is in `run` or a later one."""
    first, span = 0, rows
    while span > 0:
        half = span >> 1
        is_before = tl.load(keys_ptr + first + half) >> shift < run
        first = tl.where(is_before, first + half + 1, first)
        span = tl.where(is_before, span - half - 1, half)
    return first


@triton.jit
def _mean_kernel(
    rows_ptr: tl.tensor,
    means_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    shift: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:
    channel_blocks = tl.cdiv(channels, BLOCK_CHANNELS)
    run = tl.program_id(0) // channel_blocks
    channel = tl.program_id(0) % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    start, end = _start_of(keys_ptr, rows, shift, run), _start_of(keys_ptr, rows, shift, run + 1)
    mean_ptrs = means_ptr + run.to(tl.int64) * channels + channel
    size = tl.maximum(end - start, 1)

    values = tl.zeros((_RUN_ROWS, BLOCK_CHANNELS), tl.float32)
    if TRANSPOSED:
        values += (tl.load(mean_ptrs, channel < channels).to(tl.float32) / size)[None, :]
    for first in range(start, end, _RUN_ROWS):
        row = (first + tl.arange(0, _RUN_ROWS))[:, None]
        pointers = rows_ptr + row.to(tl.int64) * channels + channel[None, :]
        mask = (row < end) & (channel < channels)[None, :]
        if TRANSPOSED:
            tl.store(pointers, values, mask)
        else:
            values += tl.load(pointers, mask, 0.0)
    if not TRANSPOSED:
        tl.store(mean_ptrs, tl.sum(values, 0) / size, channel < channels)


@functools.cache
def mean_kernel(dtype: torch.dtype, transposed: bool) -> Kernel:
    return specialize(_mean_kernel, (dtype, dtype, unaligned(torch.int64)), TRANSPOSED=transposed)


def run_means(data: Tensor, keys: Tensor, shift: int, runs: int, transposed: bool) -> Tensor:
    """Averages (rows, C) to (runs, C), or with `transposed` maps a gradient the other way.

    Row i belongs to run `keys[i] >> shift`, and the keys must be sorted. An empty run's mean is 0.
    One program loops over a whole run, so the kernel suits short runs.
    """
    rows, channels = keys.shape[0], data.shape[1]
    out = data.new_empty(rows if transposed else runs, channels)
    per_row, means = (
        (out, aligned_contiguous(data)) if transposed else (aligned_contiguous(data), out)
    )
    programs = runs * ceil_div(channels, BLOCK_CHANNELS.value)
    mean_kernel(data.dtype, transposed)(programs, per_row, means, keys, rows, channels, shift)
    return out
