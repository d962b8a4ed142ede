"""Deals a tile plan to the persistent programs, without synchronising with the host.

A *job* is one tile or two neighbouring ones, and has two halves. A program does one job in each
*turn*. A *step* is one tap of a job, and is left out if neither half has that tap. Each job ends
with a step that names its output rows in the place of input rows.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._kernels import LANES, MASKS, TILE
from ocnn._runtime import Kernel, ceil_div, specialize

# The loader reads this many steps at a time, and up to two such chunks past the last.
CHUNK = tl.constexpr(4)
# A step's code is its tap, plus HAS_TAP if the first half has it and 2 * HAS_TAP for the second.
HAS_TAP = tl.constexpr(LANES.value)
OWN_ROWS = tl.constexpr(LANES.value - 1)  # The tap of a job's last step.
# Jobs are balanced in runs of at most so many, which keeps the programs near each other in the
# table, and so in the L2 cache.
_RUN = tl.constexpr(1024)
_MAX_PROGRAMS = tl.constexpr(256)
_TURNS_AT_ONCE = tl.constexpr(32)


class Schedule(NamedTuple):
    jobs: Tensor  # (turns, programs, 3): a job's number or -1, and each half's taps as a bit mask
    counts: Tensor  # (programs,): how many steps each has
    codes: Tensor  # (programs, capacity), in bytes
    starts: Tensor  # (programs, capacity, 2): where each half's input rows are, in units of LANES


@triton.jit
def _taps_of_halves(
    plan: tl.tensor, job: tl.tensor, exists: tl.tensor, has_pairs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    tiles_ptr, tiles, tile_size = plan
    tile = job << has_pairs
    masks_ptr = tiles_ptr + tile.to(tl.int64) * tile_size + TILE + MASKS
    first, second = tl.load(masks_ptr, exists, 0), tl.load(masks_ptr + 1, exists, 0)
    masks_ptr, exists = masks_ptr + tile_size, exists & (has_pairs != 0) & (tile + 1 < tiles)
    of_next = tl.load(masks_ptr, exists, 0) | tl.load(masks_ptr + 1, exists, 0)
    return first | second * has_pairs, of_next | second * (1 - has_pairs)


@triton.jit
def _count_bits(mask: tl.tensor) -> tl.tensor:
    mask -= mask >> 1 & 0x55555555
    mask = (mask & 0x33333333) + (mask >> 2 & 0x33333333)
    return (mask + (mask >> 4) & 0x0F0F0F0F) % 255


@triton.jit
def _deal_kernel(
    jobs_ptr: tl.tensor,
    plan: tl.tensor,
    has_pairs: tl.tensor,
    turns: tl.tensor,
    programs: tl.tensor,
) -> None:
    """Deals one run. In each turn, the dearest jobs that are left go to the idlest programs."""
    run, runs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    first_turn, end_turn = (
        (turns * run // runs).to(tl.int32),
        (turns * (run + 1) // runs).to(tl.int32),
    )
    first_job, place = first_turn * programs, tl.arange(0, _RUN)
    exists = first_job + place < tl.minimum(end_turn * programs, plan[1] + has_pairs >> has_pairs)
    first, second = _taps_of_halves(plan, first_job + place, exists, has_pairs)
    # A step loads weights even if only one half uses them, and storing a job takes about a step.
    cost = 2 * _count_bits(first | second) + _count_bits(first) + _count_bits(second) + 4
    ranking = tl.sort(tl.where(exists, cost * _RUN + _RUN - 1 - place, 0), descending=True)

    # Each entry is a program's load, with its number in the low bits.
    rank = tl.arange(0, _MAX_PROGRAMS)
    loads = tl.where(rank < programs, rank, 1 << 30)
    for turn in range(first_turn, end_turn):
        at = tl.minimum((turn - first_turn) * programs + rank, _RUN - 1)
        entry = tl.where(rank < programs, tl.gather(ranking, at, 0), 0)
        job = tl.where(entry > 0, first_job + _RUN - 1 - entry % _RUN, -1)
        # Each run starts at another program, so that the dearest jobs do not all meet in one.
        program = (loads % _MAX_PROGRAMS + first_turn) % programs
        tl.store(jobs_ptr + (turn * programs + program) * 3, job, rank < programs)
        loads = tl.sort(loads + entry // _RUN * _MAX_PROGRAMS)


@triton.jit
def _list_steps_kernel(
    jobs_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    plan: tl.tensor,
    has_pairs: tl.tensor,
    turns: tl.tensor,
    capacity: tl.tensor,
) -> None:
    """Lays the steps of one program's jobs end to end."""
    program, tap = tl.program_id(0), tl.arange(0, LANES)[None, :]
    codes_ptr += program * capacity
    starts_ptr += program * capacity * 2
    tile_size, earlier, count = plan[2] // LANES, (1 << tap) - 1, 0
    for first_turn in range(0, turns, _TURNS_AT_ONCE):
        turn = first_turn + tl.arange(0, _TURNS_AT_ONCE)[:, None]
        job_ptr = jobs_ptr + (turn * tl.num_programs(0) + program) * 3
        job = tl.load(job_ptr, turn < turns, -1)
        first, second = _taps_of_halves(plan, job, job >= 0, has_pairs)
        tl.store(job_ptr + 1, first, turn < turns)
        tl.store(job_ptr + 2, second, turn < turns)

        either, is_end = first | second, (tap == OWN_ROWS) & (job >= 0)
        steps, is_step = _count_bits(either) + (job >= 0), is_end | ((either >> tap & 1) != 0)
        step, code = count + tl.cumsum(steps, 0) - steps + _count_bits(either & earlier), tap
        for half in tl.static_range(2):
            own, tile = second if half else first, (job << has_pairs) + half * has_pairs
            column = _count_bits(tl.where(has_pairs != 0, own, either) & earlier)
            start = tile * tile_size + half * (1 - has_pairs) * (TILE // 2 // LANES)
            start += tl.where(is_end, 0, (column + 1) * (TILE // LANES) + 1)
            has_tap = tl.where(is_end, tile < plan[1], own >> tap & 1)
            tl.store(starts_ptr + 2 * step + half, start * has_tap, is_step)
            code += has_tap * (HAS_TAP << half)
        tl.store(codes_ptr + step, code, is_step)
        count += tl.sum(steps)
    tl.store(counts_ptr + program, count)
    tl.store(codes_ptr + count + tap, 0, tap < 3 * CHUNK)
    tl.store(starts_ptr + 2 * count + tap, 0, tap < 6 * CHUNK)


@functools.cache
def schedule_kernels() -> tuple[Kernel, Kernel]:
    plan = torch.int32, "i32", "i32"
    return (
        specialize(_deal_kernel, (torch.int32, plan), (("num_warps", 8),)),
        specialize(_list_steps_kernel, (torch.int32, torch.int32, torch.int8, torch.int32, plan)),
    )


def schedule(tiles: Tensor, taps: int, block_rows: int, programs: int) -> Schedule:
    """For tiles of at most `taps` taps, in jobs of `block_rows` rows."""
    deal, list_steps = schedule_kernels()
    plan, has_pairs = (tiles, *tiles.shape), int(block_rows > TILE.value)
    turns = ceil_div(len(tiles), programs << has_pairs)
    capacity = (ceil_div(turns * (taps + 1), CHUNK.value) + 3) * CHUNK.value
    found = Schedule(
        tiles.new_empty(turns, programs, 3),
        tiles.new_empty(programs),
        tiles.new_empty(programs, capacity, dtype=torch.int8),
        tiles.new_empty(programs, capacity, 2),
    )
    deal(ceil_div(turns, _RUN.value // programs), found.jobs, plan, has_pairs, turns, programs)
    list_steps(programs, *found, plan, has_pairs, turns, capacity)
    return found
