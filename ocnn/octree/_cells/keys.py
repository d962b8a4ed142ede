"""Arithmetic on keys, and what building an octree makes of them, with PyTorch or with Triton.

`shuffled_key` describes the layout of a key. Nothing here checks its arguments.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ocnn._runtime import Mode, current_mode, device_constant
from ocnn.octree._cells.checks import MAX_BATCH_SIZE, MAX_DEPTH

BATCH_SHIFT = 3 * MAX_DEPTH
_CELL_BITS = (1 << BATCH_SHIFT) - 1
# The masks of a coordinate's 16 bits after each step of spreading them apart. The bits then lie in
# runs of 16, 8, 4, 2 and 1.
_RUNS = (0xFFFF, 0x0000FF0000FF, 0x00F00F00F00F, 0x0C30C30C30C3, 0x249249249249)
Z_BITS = _RUNS[-1]


class LevelData(NamedTuple):
    """A level ready to be stored. The counts have one entry for each sample.

    It is `linked` if its rows 8r to 8r + 7 are the children of non-empty node r of the level above.
    """

    keys: Tensor
    children: Tensor
    nodes: list[int]
    nempty_nodes: list[int]
    linked: bool


class Grouping(NamedTuple):
    """N points grouped into M occupied cells. All three are int64."""

    order: Tensor  # (N,), the indices of the points, sorted by leaf
    offsets: Tensor  # (M + 1,), where each leaf starts in `order`
    of_point: Tensor  # (N,), the leaf of each point


def spread(coordinates: Tensor) -> Tensor:
    """Moves bit i of int64 values in [0, 2^16) to bit 3i."""
    if current_mode() is Mode.COMPILED:
        return _spread_by_shifts(coordinates)
    return _spread_bits(coordinates.device).take(coordinates)


def decode(keys: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The x, y, z and sample of int64 keys."""
    # Round the depth up to a multiple of three, so that keys of a deeper level decode as they do in
    # ocnn 2.x.
    bits = min(9 * -(-depth // 3), BATCH_SHIFT)
    if current_mode() is Mode.COMPILED:
        x, y, z = (_gather_by_shifts((keys & (1 << bits) - 1) >> shift) for shift in (2, 1, 0))
        return x, y, z, keys >> BATCH_SHIFT
    table = _gathered_bits(keys.device)
    packed = torch.zeros_like(keys)
    for low in range(0, bits, 12):
        chunk = keys >> low & (1 << min(12, bits - low)) - 1
        packed.add_(table.take(chunk), alpha=1 << low // 3)
    return packed >> 32, packed >> 16 & 0xFFFF, packed & 0xFFFF, keys >> BATCH_SHIFT


def sample_bits(sample: Tensor) -> Tensor:
    """The sample bits of a key. They are negative for an index out of range, and match no node."""
    return sample.long().clamp(-1, MAX_BATCH_SIZE) << BATCH_SHIFT


def child_keys(parent_keys: Tensor) -> Tensor:
    """The keys (8n,) of the children of n nodes."""
    first = (parent_keys & _CELL_BITS) << 3 | parent_keys & ~_CELL_BITS
    return (first[:, None] + torch.arange(8, device=first.device)).flatten()


def full_keys(depth: int, batch_size: int, device: torch.device) -> Tensor:
    """The keys (batch_size * 8^depth,) of every cell of a level."""
    samples = torch.arange(batch_size, device=device)[:, None]
    return torch.arange(8**depth, device=device).add(samples, alpha=1 << BATCH_SHIFT).flatten()


def find_keys(keys: Tensor, query: Tensor) -> Tensor:
    """The int64 position of each query in the ascending `keys`, or -1."""
    if not keys.numel():
        return torch.full_like(query, -1, dtype=torch.int64)
    # Under `torch.jit.trace` a size is a tensor on the CPU, which a GPU's `clamp_` refuses.
    last = (int(keys.numel()) if torch.jit.is_tracing() else keys.numel()) - 1
    rows = torch.searchsorted(keys, query.contiguous()).clamp_(max=last)
    return rows.masked_fill_(keys.take(rows) != query, -1)


def _spread_by_shifts(bits: Tensor) -> Tensor:
    for step in range(4):
        bits = (bits | bits << (16 >> step)) & _RUNS[step + 1]
    return bits


def _gather_by_shifts(bits: Tensor) -> Tensor:
    """Moves bit 3i to bit i, and drops the others."""
    bits = bits & Z_BITS
    for step in reversed(range(4)):
        bits = (bits | bits >> (16 >> step)) & _RUNS[step]
    return bits


# In eager mode, the shifts and masks take a dozen launches. A lookup in these tables takes one.
@device_constant
def _spread_bits() -> Tensor:
    return _spread_by_shifts(torch.arange(2**MAX_DEPTH))


@device_constant
def _gathered_bits() -> Tensor:
    """For 12 bits of a key, the 4 bits of each axis, packed as x << 32 | y << 16 | z."""
    x, y, z = (_gather_by_shifts(torch.arange(4096) >> shift) for shift in (2, 1, 0))
    return x << 32 | y << 16 | z
