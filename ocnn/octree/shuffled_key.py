"""Shuffled keys: one int64 that names a cell, and sorts siblings next to each other.

Bit i of x, y and z goes to bit 3i+2, 3i+1 and 3i of the key (a Morton code), and the index of the
sample starts at bit 48.
"""

from torch import Tensor

from ocnn._support import as_tensor, is_exporting
from ocnn.octree._cells import BATCH_SHIFT, MAX_BATCH_SIZE, as_depth, as_int, decode, spread

__all__ = ["key2xyz", "xyz2key"]


def xyz2key(
    x: Tensor, y: Tensor, z: Tensor, b: Tensor | int | None = None, depth: int = 16
) -> Tensor:
    """Encodes cell coordinates as keys.

    Args:
        x: The x coordinates, of any dtype. They are truncated toward zero and taken modulo 2^depth.
        y: The y coordinates, treated in the same way.
        z: The z coordinates, treated in the same way.
        b: The sample index of each cell, or one for all, below 32768. The range of a GPU tensor is
            not checked, because that would synchronise with the host.
        depth: The depth of the cells, at most 16.

    Returns:
        Int64 keys in the shape of the coordinates.

    Example:
        >>> x, y, z = torch.eye(3)
        >>> ocnn.octree.xyz2key(x, y, z)
        tensor([4, 2, 1])
    """
    last_cell = (1 << as_depth(depth)) - 1
    x, y, z = (as_tensor(axis, "a coordinate").long() & last_cell for axis in (x, y, z))
    key = spread(x) << 2 | spread(y) << 1 | spread(z)
    if b is None:
        return key
    sample = as_tensor(b, "b").long()
    if sample.is_cpu and not is_exporting() and sample.numel():
        for extreme in sample.aminmax():
            as_int(extreme, "the batch index b", 0, MAX_BATCH_SIZE - 1)
    if sample.dim():
        sample = sample.to(key.device)
    return key | sample << BATCH_SHIFT


def key2xyz(key: Tensor, depth: int = 16) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Decodes keys into cell coordinates. This is the inverse of `xyz2key`.

    Args:
        key: Keys of any shape.
        depth: The depth of the cells, at most 16.

    Returns:
        The int64 tensors `(x, y, z, b)`, each in the shape of `key`. `b` is the sample index.
    """
    return decode(as_tensor(key, "key").long(), as_depth(depth))
