"""Finds the row of a node from its key, or from a point in it, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Kernel, ceil_div, specialize, unaligned
from ocnn.octree._cells import MAX_BATCH_SIZE, Grid
from ocnn.octree._triton.keys import (
    BATCH_SHIFT,
    GRID_TYPES,
    any_axis,
    clamp,
    find_keys,
    interleave,
    renumber,
    to_position,
)

BLOCK = tl.constexpr(256)
SAMPLES = tl.constexpr(MAX_BATCH_SIZE)

_OUTSIDE = {"miss": 0, "clamp": 1, "wrap": 2}
CLAMP, WRAP = tl.constexpr(_OUTSIDE["clamp"]), tl.constexpr(_OUTSIDE["wrap"])

_LEVEL_TYPES = (torch.int64, unaligned(torch.int64), unaligned(torch.int32))
_QUERY_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


@triton.jit
def _key_kernel(
    rows_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    children_ptr: tl.tensor,
    query_ptr: tl.tensor,
    queries: tl.tensor,
    nodes: tl.tensor,
    nempty: tl.tensor,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(query_ptr + index, mask=index < queries, other=-1)
    row = renumber(find_keys(keys_ptr, nodes, key, index < queries), children_ptr, nempty)
    tl.store(rows_ptr + index, row.to(tl.int64), mask=index < queries)


@triton.jit
def _point_kernel(
    rows_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    children_ptr: tl.tensor,
    query_ptr: tl.tensor,
    x0: tl.tensor,
    y0: tl.tensor,
    z0: tl.tensor,
    cell_size: tl.tensor,
    queries: tl.tensor,
    nodes: tl.tensor,
    nempty: tl.tensor,
    depth: tl.tensor,
    outside: tl.tensor,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid, axis = index < queries, tl.arange(0, 4)[None, :]
    query = tl.load(query_ptr + index[:, None] * 4 + axis, mask=valid[:, None], other=0)
    position = to_position(query, axis, x0, y0, z0, cell_size)
    side = (1 << depth).to(tl.float64)
    if outside == WRAP:
        usable = tl.abs(position) < 2.0**63
        cell = tl.where(usable, position, 0.0).to(tl.int64) & ((1 << depth) - 1)
    else:
        usable = tl.where(outside == CLAMP, position, clamp(position, side)) == position
        cell = clamp(position, side - 1).to(tl.int64)

    sample = tl.sum(tl.where(axis == 3, query.to(tl.float64), 0.0), 1)
    wanted = valid & ~any_axis(~usable, axis) & (sample > -1) & (sample < SAMPLES)
    key = interleave(cell, axis) | tl.where(wanted, sample, 0.0).to(tl.int64) << BATCH_SHIFT
    row = renumber(find_keys(keys_ptr, nodes, key, wanted), children_ptr, nempty)
    tl.store(rows_ptr + index, row.to(tl.int64), mask=valid)


def key_kernel() -> Kernel:
    return specialize(_key_kernel, (*_LEVEL_TYPES, unaligned(torch.int64), "i64"))


def point_kernel(dtype: torch.dtype) -> Kernel:
    return specialize(_point_kernel, (*_LEVEL_TYPES, unaligned(dtype), *GRID_TYPES, "i64"))


def search_keys(keys: Tensor, children: Tensor, query: Tensor, nempty: bool) -> Tensor:
    """The int64 row of the node with each int64 key, or -1."""
    rows, queries = keys.new_empty(query.shape), query.numel()
    key_kernel()(
        ceil_div(queries, BLOCK.value),
        *(rows, keys, children, query.contiguous(), queries, keys.shape[0], int(nempty)),
    )
    return rows


def search_points(
    keys: Tensor,
    children: Tensor,
    depth: int,
    query: Tensor,
    grid: Grid,
    nempty: bool,
    outside: str,
) -> Tensor:
    """The int64 row (N,) of the node that holds each (x, y, z, sample) of `query`, or -1.

    `outside` says what happens to a point outside the octree's cube: it finds nothing ("miss"),
    moves to the boundary ("clamp"), or has its cell taken modulo 2^depth ("wrap").
    """
    query = (query if query.dtype in _QUERY_DTYPES else query.float()).contiguous()
    queries = query.shape[0]
    rows = keys.new_empty(queries)
    point_kernel(query.dtype)(
        ceil_div(queries, BLOCK.value),
        *(rows, keys, children, query, *grid),
        *(queries, keys.shape[0], int(nempty), depth, _OUTSIDE[outside]),
    )
    return rows
