"""Shuffled keys: one int64 that names a cell, and sorts siblings next to each other.

Bit i of x, y and z goes to bit 3i+2, 3i+1 and 3i of the key (a Morton code), and the index of the
sample starts at bit 48.
"""

import torch
from torch import Tensor

from ocnn.octree._checks import MAX_BATCH_SIZE, MAX_DEPTH, as_depth, as_int, as_tensor
from ocnn.octree._tensors import device_constant

__all__ = ["key2xyz", "xyz2key"]

_BATCH_SHIFT = 3 * MAX_DEPTH
_CELL_BITS = (1 << _BATCH_SHIFT) - 1
# Where the 16 bits of a coordinate lie as they are spread: in runs of 16, 8, 4, 2 and 1.
_RUNS = (0xFFFF, 0x0000FF0000FF, 0x00F00F00F00F, 0x0C30C30C30C3, 0x249249249249)
_Z_BITS = _RUNS[-1]


def xyz2key(
    x: Tensor, y: Tensor, z: Tensor, b: Tensor | int | None = None, depth: int = 16
) -> Tensor:
    """Encodes cell coordinates as int64 keys of the same shape.

    Args:
        x: coordinates of any type. They are truncated toward zero and taken modulo 2^depth.
        y: likewise.
        z: likewise.
        b: the sample of each cell, or one for all, below 32768. The range of a GPU tensor is not
            checked, because that would make the host wait.
        depth: the level of the cells, at most 16.
    """
    last_cell = (1 << as_depth(depth)) - 1
    x, y, z = (_spread(as_tensor(axis, "a coordinate").long() & last_cell) for axis in (x, y, z))
    key = x << 2 | y << 1 | z
    if b is None:
        return key
    sample = as_tensor(b, "b").long()
    if sample.is_cpu and sample.numel():
        for extreme in sample.aminmax():
            as_int(extreme, "the batch index b", 0, MAX_BATCH_SIZE - 1)
    if sample.dim():
        sample = sample.to(key.device)
    return key | sample << _BATCH_SHIFT


def key2xyz(key: Tensor, depth: int = 16) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Decodes the keys of level `depth` into int64 `(x, y, z, b)`, each shaped like `key`."""
    bits = min(9 * -(-as_depth(depth) // 3), _BATCH_SHIFT)
    key = as_tensor(key, "key").long()
    if torch.compiler.is_compiling():
        x, y, z = (_gather_by_shifts((key & (1 << bits) - 1) >> shift) for shift in (2, 1, 0))
        return x, y, z, key >> _BATCH_SHIFT
    table = _gathered_bits(key.device)
    packed = torch.zeros_like(key)
    for low in range(0, bits, 12):
        chunk = key >> low & (1 << min(12, bits - low)) - 1
        packed.add_(table.take(chunk), alpha=1 << low // 3)
    return packed >> 32, packed >> 16 & 0xFFFF, packed & 0xFFFF, key >> _BATCH_SHIFT


def _spread(coordinates: Tensor) -> Tensor:
    """Moves bit i of int64 values in [0, 2^16) to bit 3i."""
    if torch.compiler.is_compiling():
        return _spread_by_shifts(coordinates)
    return _spread_bits(coordinates.device).take(coordinates)


def _child_keys(parent_keys: Tensor) -> Tensor:
    """The keys (8n,) of the children of n nodes."""
    first = (parent_keys & _CELL_BITS) << 3 | parent_keys & ~_CELL_BITS
    return (first[:, None] + torch.arange(8, device=first.device)).flatten()


def _full_keys(depth: int, batch_size: int, device: torch.device) -> Tensor:
    """The keys (batch_size * 8^depth,) of every cell of a level."""
    samples = torch.arange(batch_size, device=device)[:, None]
    return torch.arange(8**depth, device=device).add(samples, alpha=1 << _BATCH_SHIFT).flatten()


def _find_keys(keys: Tensor, query: Tensor) -> Tensor:
    """The int64 position of each query in the ascending `keys`, or -1."""
    if not keys.numel():
        return torch.full_like(query, -1)
    rows = torch.searchsorted(keys, query.contiguous()).clamp_(max=keys.numel() - 1)
    return rows.masked_fill_(keys.take(rows) != query, -1)


def _spread_by_shifts(bits: Tensor) -> Tensor:
    for step in range(4):
        bits = (bits | bits << (16 >> step)) & _RUNS[step + 1]
    return bits


def _gather_by_shifts(bits: Tensor) -> Tensor:
    """Moves bit 3i to bit i, and drops the others."""
    bits = bits & _Z_BITS
    for step in reversed(range(4)):
        bits = (bits | bits >> (16 >> step)) & _RUNS[step]
    return bits


# Unless a compiler fuses them, shifts and masks take a dozen launches, and these tables one.
@device_constant
def _spread_bits() -> Tensor:
    return _spread_by_shifts(torch.arange(2**MAX_DEPTH))


@device_constant
def _gathered_bits() -> Tensor:
    """For 12 bits of a key, the 4 bits of each axis, packed as x << 32 | y << 16 | z."""
    x, y, z = (_gather_by_shifts(torch.arange(4096) >> shift) for shift in (2, 1, 0))
    return x << 32 | y << 16 | z
