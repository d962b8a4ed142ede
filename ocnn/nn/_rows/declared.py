"""The rows that the layers of an octree read and write, as `deferrable` asks for them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ocnn._runtime import Level, RowsOfCall
from ocnn.octree import Octree


def to_depth(change: int | None) -> Callable[..., RowsOfCall]:
    """For a function of (data, octree, depth, nempty). With None, its result has a fixed shape."""

    def rows(data: Tensor, octree: Octree, depth: int, nempty: bool = False) -> RowsOfCall:
        written = None if change is None else Level(octree, depth + change, nempty)
        return [(data, Level(octree, depth, nempty))], [written]

    return rows


def between_modes(nempty: bool) -> Callable[..., RowsOfCall]:
    """For a function that goes from the rows of this mode to those of the other."""

    def rows(data: Tensor, octree: Octree, depth: int, val: Any = None) -> RowsOfCall:
        return [(data, Level(octree, depth, nempty))], [Level(octree, depth, not nempty)]

    return rows


def window_ends(octree: Octree, depth: int, stride: int, nempty: bool) -> tuple[Level, Level]:
    """The rows that a neighbour table names, and its own."""
    named = Level(octree, depth, nempty)
    return named, named if stride == 1 else Level(octree, depth - 1, True)
