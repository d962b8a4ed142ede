"""Limits, and the conversion and checking of arguments."""

import operator
from typing import Any

import numpy as np
from torch import Tensor

from ocnn._support import ShapeError

MAX_DEPTH = 16
MAX_BATCH_SIZE = 32768
# Keys and children take 12 bytes a node: 1.6 GB at this size, before any table or feature.
MAX_FULL_NODES = 2**27
# Rows are int32, and the table builder adds 8 to them.
MAX_LEVEL_NODES = 2**31 - 16
# The format version of pickled octrees and point clouds. Pickles of ocnn 2.x have none.
FORMAT_VERSION = 1


def as_int(value: Any, name: str, low: int, high: int) -> int:
    """`value` as a Python int in [low, high]. Numpy and tensor scalars are accepted."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {number}")
    return number


def as_depth(depth: Any) -> int:
    return as_int(depth, "depth", 0, MAX_DEPTH)


def as_batch_size(batch_size: Any) -> int:
    # Accept whole floats, since `batch_id.max() + 1` is a float if the ids are floats.
    if isinstance(batch_size, Tensor | np.floating | float) and float(batch_size).is_integer():
        batch_size = int(batch_size)
    return as_int(batch_size, "batch_size", 1, MAX_BATCH_SIZE)


def max_batch_size(full_depth: int) -> int:
    """The most samples of an octree whose levels are full down to this depth."""
    return min(MAX_BATCH_SIZE, MAX_FULL_NODES // 8**full_depth)


def check_full_level(depth: int, batch_size: int) -> None:
    if batch_size > max_batch_size(depth):
        nodes = batch_size * 8**depth
        raise ValueError(
            f"full_depth={depth} with batch_size={batch_size} allocates {nodes:,} nodes whatever "
            f"the points are, above the limit of {MAX_FULL_NODES:,}; lower full_depth (2 is usual)"
        )


def check_level_size(nodes: int) -> None:
    if nodes > MAX_LEVEL_NODES:
        raise ValueError(
            f"a level of {nodes:,} nodes is above the limit of {MAX_LEVEL_NODES:,}; "
            "use a smaller depth or batch"
        )


def invalid_batch_ids(batch_id: Tensor, batch_size: int) -> Tensor:
    """How many ids are not whole numbers in [0, batch_size), as a 0-dim tensor."""
    return (batch_id.long().clamp(0, batch_size - 1) != batch_id).sum()


def batch_id_error(count: int, batch_size: int) -> ShapeError:
    return ShapeError(
        f"{count} values of batch_id are not whole numbers from 0 to {batch_size - 1}; "
        f"pass batch_size (now {batch_size}) as the number of samples"
    )


def check_format(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this {what} was saved in format version {version}, and this release of ocnn reads "
            f"up to version {FORMAT_VERSION}; upgrade ocnn to load it"
        )
