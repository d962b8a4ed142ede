"""Shuffled keys: one int64 that names a cell, and sorts siblings next to each other.

Bit i of x, y and z goes to bit 3i+2, 3i+1 and 3i of the key (a Morton code), and the index of the
sample starts at bit 48.
"""

from torch import Tensor

from ocnn.octree import _keys
from ocnn.octree._checks import MAX_BATCH_SIZE, as_depth, as_int, as_tensor

__all__ = ["key2xyz", "xyz2key"]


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
    x, y, z = (as_tensor(axis, "a coordinate").long() & last_cell for axis in (x, y, z))
    key = _keys.spread(x) << 2 | _keys.spread(y) << 1 | _keys.spread(z)
    if b is None:
        return key
    sample = as_tensor(b, "b").long()
    if sample.is_cpu and sample.numel():
        for extreme in sample.aminmax():
            as_int(extreme, "the batch index b", 0, MAX_BATCH_SIZE - 1)
    if sample.dim():
        sample = sample.to(key.device)
    return key | sample << _keys.BATCH_SHIFT


def key2xyz(key: Tensor, depth: int = 16) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Decodes the keys of level `depth` into int64 `(x, y, z, b)`, each shaped like `key`."""
    return _keys.decode(as_tensor(key, "key").long(), as_depth(depth))
