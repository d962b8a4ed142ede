"""Carries features from one octree to another by matching keys."""

from torch import Tensor

from ocnn.nn._arguments import check_tensors
from ocnn.nn._gather import gather_rows
from ocnn.octree import Octree
from ocnn.octree._checks import ShapeError
from ocnn.octree._derived import check_rows
from ocnn.octree._keys import find_keys

__all__ = ["octree_align", "search_value"]


def search_value(value: Tensor, key: Tensor, query: Tensor) -> Tensor:
    """The rows of `value` whose key equals each query, and zeros where there is none.

    `value` is (N, C), `key` is (N,) in ascending order, `query` is (M,); the result is (M, C).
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
    """Features on `octree` -> features on `octree_query`, zero where only that has the node."""
    check_rows(value, octree, depth, nempty)
    return search_value(value, octree.key(depth, nempty), octree_query.key(depth, nempty))
