"""The results of building an octree, the same with PyTorch and with Triton."""

from typing import NamedTuple

from torch import Tensor


class Level(NamedTuple):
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
