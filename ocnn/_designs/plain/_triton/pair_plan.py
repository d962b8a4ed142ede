"""The pair plan lists, for each tap, the (source, target) rows that it joins, in target order.

Padding is -1. The number of taps is an argument, so one compilation serves every table.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ocnn._kernels import LANES, TILE, load_rows
from ocnn._operands import MapSpec
from ocnn._runtime import Kernel, ceil_div, specialize, unaligned

_TABLE = unaligned(torch.int32)  # It may be some columns of a wider one.


class PairPlan(NamedTuple):
    pairs: torch.Tensor  # (taps, 2, capacity): sources then targets, padded to a whole TILE
    ends: torch.Tensor  # (taps, blocks): how many pairs lie in or before each TILE of targets


@triton.jit
def _count_pairs_kernel(
    table_ptr: tl.tensor, counts_ptr: tl.tensor, rows: tl.tensor, taps: tl.tensor, stride: tl.tensor
) -> None:
    tap = tl.arange(0, LANES)
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    count = tl.sum((load_rows(table_ptr, row, row < rows, taps, stride) >= 0).to(tl.int32), 0)
    tl.store(counts_ptr + tap * tl.num_programs(0) + tl.program_id(0), count, mask=tap < taps)


@triton.jit
def _list_pairs_kernel(
    table_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    rows: tl.tensor,
    taps: tl.tensor,
    stride: tl.tensor,
) -> None:
    block, blocks = tl.program_id(0), tl.num_programs(0)
    capacity = blocks.to(tl.int64) * TILE
    tap, slot = tl.arange(0, LANES), tl.arange(0, TILE)
    row = block * TILE + slot
    sources = load_rows(table_ptr, row, row < rows, taps, stride)
    present = sources >= 0
    start = tl.load(ends_ptr + tap * blocks + block - 1, mask=(tap < taps) & (block > 0), other=0)
    lists_ptr = (pairs_ptr + tap * 2 * capacity)[None, :]
    pair_ptr = lists_ptr + start[None, :] + tl.cumsum(present.to(tl.int32), 0) - 1
    tl.store(pair_ptr, sources, mask=present)
    tl.store(pair_ptr + capacity, row[:, None], mask=present)

    if block == blocks - 1:
        count = tl.load(ends_ptr + tap * blocks + block, mask=tap < taps, other=0)
        after = count[None, :] + slot[:, None]
        padding = after < (tl.cdiv(count, TILE) * TILE)[None, :]
        tl.store(lists_ptr + after, -1, mask=padding)
        tl.store(lists_ptr + after + capacity, -1, mask=padding)


@functools.cache
def pair_kernels() -> tuple[Kernel, Kernel]:
    return (
        specialize(_count_pairs_kernel, (_TABLE, torch.int32)),
        specialize(_list_pairs_kernel, (_TABLE, torch.int32, torch.int32)),
    )


def pair_plan(table: torch.Tensor, spec: MapSpec) -> PairPlan:
    rows, taps = spec.targets, spec.taps
    count_pairs, list_pairs = pair_kernels()
    blocks = ceil_div(rows, TILE.value)
    ends = table.new_empty(taps, blocks)
    count_pairs(blocks, table, ends, rows, taps, table.stride(0))
    ends.cumsum_(1)
    # Allocate for a table with no missing neighbour, since only the device knows the true length.
    pairs = table.new_empty(taps, 2, blocks * TILE.value)
    list_pairs(blocks, table, ends, pairs, rows, taps, table.stride(0))
    return PairPlan(pairs, ends)
