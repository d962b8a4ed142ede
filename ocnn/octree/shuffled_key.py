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


def xyz2key(
    x: Tensor, y: Tensor, z: Tensor, b: Tensor | int | None = None, depth: int = 16
) -> Tensor:
    """Encodes cell coordinates as int64 keys of the same shape.

    Args:
        x, y, z: coordinates of any type. They are truncated toward zero and taken modulo 2^depth.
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
    table = _gathered_bits(key.device)
    packed = torch.zeros_like(key)
    for low in range(0, bits, 12):
        chunk = key >> low & (1 << min(12, bits - low)) - 1
        packed.add_(table.take(chunk), alpha=1 << low // 3)
    return packed >> 32, packed >> 16 & 0xFFFF, packed & 0xFFFF, key >> _BATCH_SHIFT


def _spread(coordinates: Tensor) -> Tensor:
    """Moves bit i of int64 values in [0, 2^16) to bit 3i."""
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


# Shifts and masks would take a dozen launches for what these tables do in one.
@device_constant
def _spread_bits() -> Tensor:
    byte = torch.tensor([sum((v >> i & 1) << 3 * i for i in range(8)) for v in range(256)])
    return (byte[:, None] << 24 | byte).flatten()


@device_constant
def _gathered_bits() -> Tensor:
    """For 12 bits of a key, the 4 bits of each axis, packed as x << 32 | y << 16 | z."""
    chunk, bit = torch.arange(4096)[:, None], torch.arange(12)
    return ((chunk >> bit & 1) << (bit % 3 * 16 + bit // 3)).sum(1)
