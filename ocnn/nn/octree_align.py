"""Carries features from one octree to another by matching keys."""

from torch import Tensor

from ocnn._ops import gather_rows
from ocnn._support import ShapeError, check_tensors
from ocnn.octree import Octree
from ocnn.octree._cells import find_keys
from ocnn.octree._levels import check_rows

__all__ = ["octree_align", "search_value"]


def search_value(value: Tensor, key: Tensor, query: Tensor) -> Tensor:
    """Looks up rows by key.

    Args:
        value: Rows of shape (N, C).
        key: The key of each row, of shape (N,), in ascending order.
        query: The keys to look up, of shape (M,).

    Returns:
        A tensor (M, C) with the row of each query, or zeros if its key is absent.

    Example:
        >>> value = torch.tensor([[1.0], [2.0]])
        >>> ocnn.nn.search_value(value, torch.tensor([3, 7]), torch.tensor([7, 5])).tolist()
        [[2.0], [0.0]]
    """
    check_tensors(value=value, key=key, query=query)
    if key.is_floating_point() != query.is_floating_point():
        raise TypeError(
            f"key is {key.dtype} and query is {query.dtype}, and comparing them would round the "
            "keys. Keep both as int64."
        )
    if key.dim() != 1 or query.dim() != 1 or value.shape[0] != key.shape[0]:
        raise ShapeError(
            "search_value needs one key per row: value (N, C), key (N,) and query (M,), but the "
            f"shapes are {tuple(value.shape)}, {tuple(key.shape)} and {tuple(query.shape)}."
        )
    if not value.device == key.device == query.device:
        raise ValueError(
            f"value, key and query are on {value.device}, {key.device} and {query.device}. "
            "Move them to one device."
        )
    return gather_rows(value, find_keys(key.contiguous(), query))


def octree_align(
    value: Tensor, octree: Octree, octree_query: Octree, depth: int, nempty: bool = False
) -> Tensor:
    """Copies features to the nodes of another octree that have the same keys.

    Args:
        value: Features of shape (rows of `octree`, C).
        octree: The octree that the features belong to.
        octree_query: The octree to copy them to.
        depth: The depth of the features in both octrees.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Returns:
        Features of shape (rows of `octree_query`, C), with zeros for nodes that `octree` lacks.
    """
    check_rows(value, octree, depth, nempty)
    return search_value(value, octree.key(depth, nempty), octree_query.key(depth, nempty))
