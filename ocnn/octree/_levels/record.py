"""What is known about a level, and how a compiled graph finds it again.

Programs replace `keys[d]` and `children[d]`, or edit them in place, without telling the octree. So
the record of each level remembers which tensors it describes, and is discarded once they differ.
Records refer to tensors and to the record above, never to the octree, so that memory is freed
without the collector.

A graph from `torch.compile` or `torch.export` holds no records, only the two tensors and the
counts. It hands them to operators, which look the record up when they run. So one graph serves
every octree, whatever is cached, and shares its tables with eager code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ocnn._runtime import Route, TensorCache, choose_route, private

T = TypeVar("T")

# For operators that look records up. A replayed CUDA graph would keep the first octree's tables.
LOOKUP_TAGS = (torch.Tag.cudagraph_unsafe,)

_by_address: WeakValueDictionary[tuple, LevelRecord] = WeakValueDictionary()
# The records of levels that have outlived their octree, each kept for as long as its `children`.
_orphans = WeakTensorKeyDictionary()


class LevelRecord:
    """One version of a level's keys and children.

    Attributes:
        nempty_count: the number of non-empty nodes, if known.
        counted: the level is as the octree wrote it, so the octree's counts are right.
        parent: the counted level that this one was made from, unless it has been rewritten.
        padded: the level ends in padding, and `nempty_count` is a capacity; see `padded.py`.
        symbolic: the level is computed in the graph that is being exported, and so are its tables.
        cache: the derived data.
        token: stands for this version in the keys of data that other levels derive from it.
    """

    traced = padded = symbolic = False

    def __init__(
        self,
        depth: int,
        keys: Tensor,
        children: Tensor,
        nempty_count: int | None = None,
        parent: LevelRecord | None = None,
    ) -> None:
        self.depth, self.keys, self.children = depth, keys, children
        self.versions = _version(keys), _version(children)
        self.nempty_count, self.counted = nempty_count, nempty_count is not None
        self.parent = parent if parent is not None and parent.counted else None
        self.cache = TensorCache(keys.device)
        self.token = object()
        with suppress(RuntimeError):  # The tensors of `torch.func` have no address.
            _by_address[_address(depth, keys, children)] = self

    def is_unedited(self) -> bool:
        try:
            return self.versions == (
                private.version_of(self.keys),
                private.version_of(self.children),
            )
        except RuntimeError:  # The general way is slower, and every layer comes here twice.
            return all(map(_has_version, (self.keys, self.children), self.versions))

    def rows(self, nempty: bool) -> int:
        """The number of nodes, or of non-empty nodes."""
        if not nempty:
            return self.keys.shape[0]
        if self.nempty_count is None:
            self.nempty_count = int((self.children >= 0).sum())
        return self.nempty_count

    def ranks(self) -> Tensor:
        """`children`, safe to use as rows: a program that empties a node seldom renumbers."""
        return self.children if self.counted else self.derive("ranks", self._renumbered)

    def _renumbered(self) -> Tensor:
        return _ranks_of(self.children >= 0).int()

    def derive(self, key: Hashable, build: Callable[[], T]) -> T:
        """The result of `build()`, which depends on this level alone, kept under `key`."""
        return self.cache.get(key, build)

    def suits_kernels(self) -> bool:
        """Whether Triton kernels can read the level. They trust it, so an edited one is out."""
        return (
            choose_route(self.keys.device) is Route.TRITON
            and self.counted
            and self.keys.dtype == torch.int64
            and self.children.dtype == torch.int32
            and self.keys.is_contiguous()
            and self.children.is_contiguous()
        )


class TracedRecord(LevelRecord):
    """Stands for a record while a graph is compiled. It neither reads nor fills any cache."""

    # A graph break can hand one to eager code, which then sees a level with no known history.
    traced, counted, parent, token = True, False, None, None

    def __init__(
        self, depth: int, keys: Tensor, children: Tensor, nempty_count: int | None, ranked: bool
    ) -> None:
        self.depth, self.keys, self.children = depth, keys, children
        self.nempty_count, self.ranked = nempty_count, ranked

    def ranks(self) -> Tensor:
        return self.children if self.ranked else self._renumbered()

    def derive(self, key: Hashable, build: Callable[[], T]) -> T:
        return build()


def find_record(depth: int, keys: Tensor, children: Tensor) -> LevelRecord:
    """The record of the level that a running graph was given, or a new one if that is gone."""
    address = _address(depth, keys, children)
    record = _by_address.get(address)
    if record and record.is_unedited() and _address(depth, record.keys, record.children) == address:
        return record
    nempty = children >= 0
    holds_ranks = torch.equal(children.long(), _ranks_of(nempty))
    count = int(nempty.sum()) if holds_ranks else None
    # Aliases, since a value that held its own key would never be freed.
    record = _orphans[children] = LevelRecord(depth, keys.detach(), children.detach(), count)
    return record


def check_traced_rows(rows: int, traced_rows: int, depth: int) -> None:
    """A graph takes its sizes from the last count, which cannot know of edits made since."""
    if rows != traced_rows:
        raise ValueError(
            f"the compiled graph expects {traced_rows} rows at depth {depth}, but the level now "
            f"gives {rows}; after editing `children` in place, call octree.nempty_index(depth) "
            "for that level outside the compiled code"
        )


def _ranks_of(nempty: Tensor) -> Tensor:
    return torch.where(nempty, nempty.cumsum(0) - 1, -1)


def _address(depth: int, keys: Tensor, children: Tensor) -> tuple:
    # Not the tensors' identity: autograd and compilers hand over aliases.
    return depth, keys.data_ptr(), children.data_ptr(), keys.numel(), keys.get_device()


def _version(tensor: Tensor) -> int | Tensor:
    """The count of edits. An inference tensor has none, so a copy of it stands in.

    An octree never makes such tensors itself, but a program may assign them.
    """
    return tensor.clone() if tensor.is_inference() else private.version_of(tensor)


def _has_version(tensor: Tensor, version: int | Tensor) -> bool:
    return (
        torch.equal(tensor, version)
        if isinstance(version, Tensor)
        else private.version_of(tensor) == version
    )
