"""The distinct voxels of a sparse tensor."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._runtime import Route, TensorCache, choose_route, outside_inference_mode
from ocnn._support import find_true
from ocnn._voxels.box import Box

T = TypeVar("T")

_births = itertools.count()


class Repeats(NamedTuple):
    """Between rows of which some name the same cell, and their voxels. Both are int64."""

    first_rows: Tensor
    voxel_of_row: Tensor

    @classmethod
    def none(cls, voxels: "VoxelSet") -> "Repeats":
        return cls(*(torch.arange(len(voxels), device=voxels.device) for _ in range(2)))


class VoxelSet:
    """Distinct cells in some order, on any number of axes. It never changes.

    Attributes:
        box: One that holds all the cells.
        stride: For each axis, the side of a cell in the finest units. A map is between cells, and
            does not read it.
    """

    def __init__(
        self,
        cells: Tensor,
        keys: Tensor | None,
        voxel_of_key: Tensor | None,
        box: Box,
        stride: tuple[int, ...],
        leads: bool = False,
    ) -> None:
        """Without `keys`, the cells must be sorted. `leads` is as for a `TensorCache`."""
        self.box, self.stride, self.device = box, stride, cells.device
        self._own, self._cache = (cells, keys, voxel_of_key), TensorCache(cells.device, leads)
        self._token, self._birth = object(), next(_births)
        self._cache.get("own", tuple, self._own)

    @classmethod
    @outside_inference_mode
    def of_rows(
        cls, cells: Tensor, box: Box, stride: tuple[int, ...]
    ) -> tuple["VoxelSet", Repeats | None]:
        """The voxels in the order of their first rows. Counting them is one wait for the GPU.

        Args:
            cells: Whole numbers (rows, 1 + axes) inside the box. They are copied.
        """
        box.check(stride)
        cells = cells.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
        keys, order = box.keys_of(cells).sort(stable=True)
        is_new = keys[1:] != keys[:-1]
        if (count := int(is_new.sum()) + 1) >= len(keys):
            return cls(cells, keys, order.int(), box, stride), None
        is_first = pad(is_new, (1, 0), value=True)
        starts = find_true(is_first, count)
        first_rows, key_of_voxel = order[starts].sort()
        voxel_of_key = key_of_voxel.argsort()
        voxel_of_row = torch.empty_like(order).scatter_(
            0, order, voxel_of_key[is_first.cumsum(0) - 1]
        )
        voxels = cls(cells[first_rows], keys[starts], voxel_of_key.int(), box, stride)
        return voxels, Repeats(first_rows, voxel_of_row)

    @classmethod
    def of_keys(cls, keys: Tensor, box: Box, stride: tuple[int, ...]) -> "VoxelSet":
        """The voxels at distinct, sorted keys."""
        return cls(cells_at(keys, box), keys, None, box, stride)

    @classmethod
    @outside_inference_mode
    def union(cls, sets: Sequence["VoxelSet"]) -> "VoxelSet":
        """The voxels that any of some sets of one stride has, sorted."""
        box = Box.around_all([voxels.box for voxels in sets if len(voxels)] or [sets[0].box])
        box.check(sets[0].stride)
        keys = box.keys_of(torch.cat([voxels.cells for voxels in sets]))
        return cls.of_keys(keys.unique(), box, sets[0].stride)

    def subset(self, rows: Tensor) -> "VoxelSet":
        """The voxels at some distinct rows, in that order."""
        return self.of_rows(self.cells[rows], self.box, self.stride)[0]

    def __len__(self) -> int:
        return self._own[0].shape[0]

    @property
    def is_sorted(self) -> bool:
        return self._own[2] is None

    @property
    def cells(self) -> Tensor:
        """Contiguous int32 (voxels, 1 + axes), with the sample first. Do not edit them."""
        return self._cache.get("own", tuple, self._own)[0]

    def tensors(self) -> tuple[Any, ...]:
        """The cells, their sorted keys, and each key's int32 voxel or None if they are in order.

        They may be read on the current stream, whichever stream wrote them.
        """
        cells, keys, order = self._cache.get("own", tuple, self._own)
        return (
            cells,
            self._cache.get("keys", self.box.keys_of, cells) if keys is None else keys,
            order,
        )

    def derived(self, other: "VoxelSet", key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """`build(self, other, *args)`, kept for as long as the younger of the two sets lives.

        The older one may be an input that outlives many steps.
        """
        keeper = self if self._birth > other._birth else other
        return keeper._cache.get((key, self._token, other._token), build, self, other, *args)


def cells_at(keys: Tensor, box: Box) -> Tensor:
    """Int32 (keys, 1 + axes)."""
    if len(keys) and choose_route(keys.device) is Route.TRITON:
        from ocnn._voxels._triton import cells_of

        return cells_of(keys, box)
    columns, rest = [], keys
    for low, length in zip(box.origin[::-1], box.extent[::-1], strict=True):
        columns.append(rest % length + low)
        rest = rest // length
    return torch.stack(columns[::-1], 1).int()
