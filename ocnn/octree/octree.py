"""The octree: which cells of a cube are occupied, level by level, for a batch of samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from ocnn.octree import (
    _build,
    _derived,
    _from_points,
    _grid,
    _levels,
    _merge,
    _neighbors,
    _search,
    _signals,
    _state,
)
from ocnn.octree._checks import (
    ShapeError,
    as_batch_size,
    as_depth,
    as_int,
    as_tensor,
    check_full_level,
)
from ocnn.octree._keys import BATCH_SHIFT
from ocnn.octree._modes import outside_inference_mode
from ocnn.octree._records import LevelRecord
from ocnn.octree._tensors import resolve_device
from ocnn.octree.points import Points
from ocnn.octree.shuffled_key import key2xyz

__all__ = ["Octree", "init_octree", "merge_octrees"]

_T = TypeVar("_T")


class _Computed(Generic[_T]):
    """A property that subclasses may assign over, as they could a plain attribute."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        return self if instance is None else self.compute(instance)  # type: ignore[return-value]


class Octree:
    """A batch of octrees, stored as one sorted array of nodes for each level.

    A non-empty node has all eight children, so a level holds empty nodes too. Features are
    (rows, channels) tensors with a row for each node, or for each non-empty node if `nempty`.

    Args:
        depth: the finest level, which has 2^depth cells a side; at most 16.
        full_depth: levels up to this one hold every cell, occupied or not.
        batch_size: the number of samples; at most 32768.
        device: where levels are grown. `build_octree` adopts the device of its points.
        start_depth: coarser levels are left out.

    Attributes:
        keys: by depth, ascending int64 (nnum,) keys, or None for a level that is absent.
        children: by depth, int32 (nnum,): -1 for an empty node, else its rank r among the
            non-empty ones. Its children are rows 8r to 8r + 7 of the next level.
        points, normals, features: by depth, a row for each non-empty node, or None. Building
            fills the finest level, with the points in cell units.
        nnum, nnum_nempty: CPU int64 (depth + 1,), the nodes and non-empty nodes of each level.
        batch_nnum, batch_nnum_nempty: CPU int64 (depth + 1, batch_size), the same by sample.
        leaf_of_point: int64 (N,), the row of each point given to `from_points` among the
            non-empty leaves as they were built. None for an octree that was made in another way.
        query_points: float32 (N, 4), those points as the `query_pts` of a model: x, y and z with
            the cube mapped to [-1, 1], and the sample. None like `leaf_of_point`.
    """

    # Subclasses copy another octree's __dict__ and then share these containers with it, so all
    # state lives there, and splitting and growing write in place.
    keys: list[Any]
    children: list[Any]
    points: list[Any]
    normals: list[Any]
    features: list[Any]
    nnum: Tensor
    nnum_nempty: Tensor
    batch_nnum: Tensor
    batch_nnum_nempty: Tensor
    leaf_of_point: Tensor | None = None
    query_points: Tensor | None = None
    _records: dict[int, LevelRecord]
    _neighs: list[Any]
    _pending_neighs: set[int]
    _boxes: list[_grid.Box] | None  # One for each sample; None if all are [-1, 1]³.

    @outside_inference_mode
    def __init__(
        self,
        depth: int,
        full_depth: int = 2,
        batch_size: int = 1,
        device: torch.device | str = "cpu",
        start_depth: int = 0,
        **kwargs: Any,
    ) -> None:
        self.depth = as_depth(depth)
        self.full_depth = as_int(full_depth, f"full_depth (with depth={depth})", 0, self.depth)
        self.start_depth = as_int(start_depth, f"start_depth (with depth={depth})", 0, self.depth)
        self.batch_size = as_batch_size(batch_size)
        self.device = torch.device("cpu" if device is None else device)
        if self.start_depth <= self.full_depth:
            check_full_level(self.full_depth, self.batch_size)
        _levels.replace_levels(self, {})

    @outside_inference_mode
    def reset(self) -> None:
        """Removes every level, and keeps the settings."""
        _levels.replace_levels(self, {})

    # Making levels

    @classmethod
    @outside_inference_mode
    def from_points(
        cls,
        clouds: _from_points.Cloud | Iterable[_from_points.Cloud],
        *,
        voxel_size: float | None = None,
        depth: int | None = None,
        full_depth: int = 2,
    ) -> Self:
        """The octree of one cloud or of a batch, in any units and at any distance from the origin.

        Each cloud gets a cube of its own, and no point is moved or dropped. `leaf_of_point` and
        `query_points` lead back to the points, in the order given; `cell_centers` and `to_points`
        lead back to their coordinates.

        Args:
            clouds: a `Points`, which may be a batch; an (N, 3) or (B, N, 3) tensor or array; or
                a list of single clouds.
            voxel_size: the side of a leaf, in the clouds' units. Its faces lie on the multiples
                of `voxel_size`.
            depth: without `voxel_size`, each cloud is centred and fills 2^depth leaves along its
                longest side. With it, the default is the least depth that holds every cloud and
                leaves four levels below `full_depth`.
            full_depth: as in the constructor.
        """
        placed = _from_points.place(clouds, voxel_size, depth, full_depth)
        octree = cls(placed.depth, full_depth, placed.cloud.batch_size)
        octree.leaf_of_point = octree.build_octree(placed.cloud, 0, 2**placed.depth)
        octree.query_points, octree._boxes = _from_points.query_points(placed), placed.boxes
        return octree

    @outside_inference_mode
    def build_octree(self, point_cloud: Points, bbmin: Any = -1.0, bbmax: Any = 1.0) -> Tensor:
        """Replaces the levels with those of a cloud, and averages its fields in the leaves.

        The octree divides the cube that has the corner `bbmin` and the box's longest side. A point
        outside it goes to the nearest cell, with a warning. Gradients flow from the leaves'
        points, normals and features back to the cloud.

        Args:
            point_cloud: points with the same `batch_size` as the octree.
            bbmin: the lower corner of the box, a number or three.
            bbmax: the upper corner.

        Returns:
            int64 (N,), the row of each point among the non-empty leaves.
        """
        if not isinstance(point_cloud, Points):
            kind = type(point_cloud).__name__
            raise TypeError(f"build_octree takes a Points, got {kind}; wrap it as Points(xyz)")
        cloud = point_cloud._map(lambda field: field)
        cloud._check_shapes()
        cloud.batch_size = as_batch_size(cloud.batch_size)
        if cloud.batch_size != self.batch_size:
            raise ValueError(
                f"the points have batch_size={cloud.batch_size} but the octree has "
                f"{self.batch_size}; create it with Octree(..., batch_size={cloud.batch_size})"
            )
        cloud._check_has_ids()
        box = _grid.as_box(bbmin, bbmax)
        built = _build.build(cloud, box, self.depth, self.full_depth, self.start_depth)
        self._replace_levels(built.levels, {self.depth: built.signals}, [box] * cloud.batch_size)
        return built.leaf_of_point

    @outside_inference_mode
    def merge_octrees(self, octrees: Iterable[Octree]) -> Self:
        """Makes this octree the batch of `octrees`, which hold one sample each, and returns it."""
        samples = _as_octrees(octrees)
        _merge.check_mergeable(samples)
        first = samples[0]
        depths = [depth for depth in _derived.built_depths(first) if depth <= first.depth]
        levels = {depth: _merge.merged_level(samples, depth) for depth in depths}
        signals = {depth: _merge.merged_signals(samples, depth) for depth in depths}
        boxes = [(sample._boxes or [_grid.UNIT_BOX])[0] for sample in samples]
        leaf_of_point, query_points = _merge.merged_ways_back(samples)
        self.depth, self.full_depth = first.depth, first.full_depth
        self.start_depth, self.batch_size = first.start_depth, len(samples)
        self._replace_levels(levels, signals, boxes)
        self.leaf_of_point, self.query_points = leaf_of_point, query_points
        return self

    @outside_inference_mode
    def octree_grow_full(self, depth: int, update_neigh: bool = True) -> None:
        """Fills a level, from `start_depth` to `full_depth`, with every cell, all non-empty."""
        depth = as_int(depth, "the depth of a full level", self.start_depth, self.full_depth)
        linked = _levels.is_full(self, depth - 1)
        level = _levels.full_level(depth, self.batch_size, self.device, linked)
        self._store_grown(depth, level, update_neigh)

    @outside_inference_mode
    def octree_split(self, split: Tensor, depth: int) -> None:
        """Says which nodes of a level are non-empty. `octree_grow` then makes their children.

        Args:
            split: (nnum[depth],) zeros and ones. If all are zero, node 0 is kept non-empty.
        """
        depth = as_depth(depth)
        _levels.store_level(self, depth, _levels.split_level(self, depth, split))

    @outside_inference_mode
    def octree_grow(self, depth: int, update_neigh: bool = True) -> None:
        """Makes a level from the non-empty nodes above it. It may lie one below `self.depth`."""
        depth = as_depth(depth)
        if depth == 0:
            raise ValueError("depth 0 has no level above it to grow from; call octree_grow_full")
        level = _levels.grown_level(self, depth)
        if depth > self.depth or depth == len(self.keys):
            _levels.append_level(self)
            self.depth = max(self.depth, depth)
        self._store_grown(depth, level, update_neigh)

    @classmethod
    def init_like(cls, octree: Octree, device: torch.device | str | None = None) -> Self:
        """An unbuilt octree with the settings of `octree`."""
        device = octree.device if device is None else device
        return cls(octree.depth, octree.full_depth, octree.batch_size, device, octree.start_depth)

    @classmethod
    def init_octree(
        cls,
        depth: int,
        full_depth: int = 2,
        batch_size: int = 1,
        device: torch.device | str = "cpu",
        start_depth: int = 0,
    ) -> Self:
        """An octree that has only its full levels, for a decoder to split and grow."""
        octree = cls(depth, full_depth, batch_size, device, start_depth)
        if start_depth > full_depth:
            raise ValueError(
                f"start_depth={start_depth} is above full_depth={full_depth}, which leaves no "
                "full level to grow from"
            )
        for level in range(start_depth, full_depth + 1):
            octree.octree_grow_full(level)
        return octree

    # Reading levels

    def key(self, depth: int, nempty: bool = False) -> Tensor:
        """Int64 (rows,), the ascending keys of a level."""
        return _derived.level_keys(self, depth, nempty)

    def xyzb(self, depth: int, nempty: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The cell coordinates and the sample of each node, as four int64 (rows,) tensors."""
        return key2xyz(self.key(depth, nempty), depth)

    def cell_centers(self, depth: int, nempty: bool = False) -> Tensor:
        """Float64 (rows, 3), each node's centre in the coordinates the octree was built from."""
        return _signals.cell_centers(self, depth, nempty)

    def batch_id(self, depth: int, nempty: bool = False) -> Tensor:
        """Int64 (rows,), the sample of each node."""
        return self.key(depth, nempty) >> BATCH_SHIFT

    def nempty_mask(self, depth: int, reset: bool = False) -> Tensor:
        """Bool (nnum,), which nodes are non-empty. It is cached.

        Edits to `children` are noticed. Pass `reset` after those that torch cannot see, made
        through `.data` or a numpy view; it drops all that was derived from the level.
        """
        self._forget(depth, reset)
        return _derived.nempty_mask(_derived.level_record(self, depth))

    def nempty_index(self, depth: int, reset: bool = False) -> Tensor:
        """Int64 (nnum_nempty,), the rows of the non-empty nodes. Cached like `nempty_mask`."""
        self._forget(depth, reset)
        return _derived.nempty_index(_derived.level_record(self, depth))

    def search_key(self, query: Tensor, depth: int, nempty: bool = False) -> Tensor:
        """The int64 row of the node with each key, or -1; shaped like `query`."""
        query = self._as_query(query, depth)
        if query.is_floating_point():
            raise TypeError(f"query must hold int64 keys from xyz2key, got dtype {query.dtype}")
        return _search.rows_of_keys(_derived.level_record(self, depth), query.long(), nempty)

    def search_xyzb(self, query: Tensor, depth: int, nempty: bool = False) -> Tensor:
        """The int64 row (N,) of the node at each (x, y, z, sample) of `query` (N, 4), or -1.

        Coordinates are in cell units. As in `xyz2key`, they are taken modulo 2^depth.
        """
        query = self._as_query(query, depth)
        if query.dim() != 2 or query.shape[1] != 4:
            raise ShapeError(f"query must have shape (N, 4): x, y, z, sample; got {query.shape}")
        return _search.rows_of_cells(_derived.level_record(self, depth), query, nempty)

    def get_input_feature(self, feature: str, nempty: bool = False) -> Tensor:
        """The leaves' signals as network input (rows, channels), with zeros for empty nodes.

        Args:
            feature: letters in any case and order. The channels always come in this order:
                N, the normal (3); D, the offset along the normal (1); L, the offset from the
                cell's centre in cell units (3); P, the position in [-1, 1] (3); F, the features.
        """
        return _signals.input_feature(self, feature, nempty)

    def to_points(self, rescale: bool = True) -> Points:
        """One point for each non-empty leaf: its mean position if it has one, else its centre.

        Args:
            rescale: return the coordinates that the octree was built from, not cell units.
        """
        return _signals.leaf_points(self, rescale)

    # Neighbours

    def get_neigh(
        self, depth: int, kernel: str = "333", stride: int = 1, nempty: bool = False
    ) -> Tensor:
        """Int64 (rows, K): the row of the node under each tap of a kernel, or -1 if there is none.

        Args:
            kernel: the size along x, y and z: '333', '222', '311', '131', '113', '331', '313' or
                '133'. Size 3 covers offsets -1 to 1 and size 2 covers 0 and 1; z runs fastest.
            stride: 1 gives a row for each node. 2 gives one for each non-empty node of the level
                above, centred on its first child.
            nempty: leave out empty nodes, as rows and as neighbours.
        """
        table = _neighbors.neighbor_table(self, depth, kernel, stride, nempty)
        if kernel != "333" or stride != 1:
            return table.long()
        return _derived.derived(self, depth, ("neigh", bool(nempty)), table.long)

    def nempty_neigh(self, depth: int, reset: bool = False) -> Tensor:
        """`get_neigh(depth, nempty=True)`. Cached like `nempty_mask`."""
        self._forget(depth, reset)
        return Octree.get_neigh(self, depth, nempty=True)

    def remap_nempty_neigh(self, neigh: Tensor, depth: int) -> Tensor:
        """Renumbers a table's entries among the non-empty nodes, in place, and returns it."""
        children = _derived.level_record(self, depth).children
        return neigh.copy_(_neighbors.nempty_rows(neigh, children))

    def construct_neigh(self, depth: int) -> None:
        """Makes `neighs[depth]` available. Layers and `get_neigh` do not need this call."""
        _derived.level_record(self, depth)
        self._pending_neighs.add(as_depth(depth))

    # Every way to find neighbours gives the same table, so the octree picks the fastest itself.
    construct_neigh_full_depth = construct_neigh
    construct_neigh_by_parent = construct_neigh
    construct_neigh_by_search = construct_neigh

    def construct_all_neigh(self) -> None:
        """`construct_neigh` for every level below the root."""
        for depth in _derived.built_depths(self) or [self.depth]:  # Unbuilt: raise the error.
            if depth > 0:
                self.construct_neigh(depth)

    @property
    def neighs(self) -> list[Any]:
        """By depth, the int64 (nnum, 27) table of each level given to `construct_neigh`, or None.

        Reading this builds the tables. Layers use their own, which are a fraction of the size.
        """
        for depth in sorted(self._pending_neighs):
            if _derived.is_built(self, depth):
                self._neighs.extend([None] * (depth + 1 - len(self._neighs)))
                self._neighs[depth] = Octree.get_neigh(self, depth)
        self._pending_neighs.clear()
        return self._neighs

    @neighs.setter
    def neighs(self, tables: list[Any]) -> None:
        self._neighs, self._pending_neighs = tables, set()

    @_Computed
    def nempty_masks(self) -> list[Tensor | None]:
        """By depth, the cached result of `nempty_mask`, or None."""
        return self._cached("nempty_mask")

    @_Computed
    def nempty_indices(self) -> list[Tensor | None]:
        """By depth, the cached result of `nempty_index`, or None."""
        return self._cached("nempty_index")

    @_Computed
    def nempty_neighs(self) -> list[Tensor | None]:
        """By depth, the cached result of `nempty_neigh`, or None."""
        return self._cached(("neigh", True))

    @_Computed
    def lut_parent(self) -> Tensor:
        """Int64 (8, 27), by slot and offset: the column of the neighbour's parent."""
        return _neighbors.sibling_luts(resolve_device(self.device), "333")[0].long()

    @_Computed
    def lut_child(self) -> Tensor:
        """Int64 (8, 27), by slot and offset: the slot of the neighbour."""
        return _neighbors.sibling_luts(resolve_device(self.device), "333")[1].long()

    @_Computed
    def lut_kernel(self) -> dict[str, Tensor]:
        """For each kernel but '333', the columns of the 3x3x3 table that it covers."""
        kernels = [kernel for kernel in _neighbors.KERNELS if kernel != "333"]
        return {kernel: _neighbors.kernel_columns(kernel).to(self.device) for kernel in kernels}

    # Moving and saving

    @outside_inference_mode
    def to(self, device: torch.device | str, non_blocking: bool = False) -> Octree:
        """This octree if it is on `device` already, else a plain `Octree` there, without tables."""
        device = resolve_device(device)
        if device == resolve_device(self.device):
            return self
        moved, state = Octree.__new__(Octree), _state.get_state(self, with_extras=False)
        _state.set_state(moved, state, lambda tensor: tensor.to(device, non_blocking=non_blocking))
        moved.device = device
        return moved

    def cuda(self, non_blocking: bool = False) -> Octree:
        """`to('cuda')`."""
        return self.to("cuda", non_blocking)

    def cpu(self) -> Octree:
        """`to('cpu')`."""
        return self.to("cpu")

    @outside_inference_mode
    def pin_memory(self) -> Self:
        """A copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        pinned = type(self).__new__(type(self))
        _state.set_state(pinned, _state.get_state(self), lambda tensor: tensor.pin_memory())
        return pinned

    def __getstate__(self) -> dict[str, Any]:
        return _state.compacted(_state.get_state(self))

    @outside_inference_mode
    def __setstate__(self, state: dict[str, Any]) -> None:
        _state.set_state(self, state, lambda t: t.clone() if t.is_inference() else t)

    def __repr__(self) -> str:
        counts = f"nnum={self.nnum.tolist()}, nnum_nempty={self.nnum_nempty.tolist()}"
        return (
            f"{type(self).__name__}(depth={self.depth}, full_depth={self.full_depth}, "
            f"batch_size={self.batch_size}, start_depth={self.start_depth}, "
            f"device='{self.device}', {counts if _derived.built_depths(self) else 'not built'})"
        )

    def _replace_levels(
        self,
        levels: dict[int, _levels.Level],
        signals: dict[int, dict[str, Any]],
        boxes: list[_grid.Box],
    ) -> None:
        _levels.replace_levels(self, levels)
        for depth, level_signals in signals.items():
            for name, signal in level_signals.items():
                getattr(self, name)[depth] = signal
        self._boxes = None if set(boxes) == {_grid.UNIT_BOX} else boxes

    def _store_grown(self, depth: int, level: _levels.Level, update_neigh: bool) -> None:
        _levels.store_level(self, depth, level)
        if update_neigh:
            self.construct_neigh(depth)

    def _forget(self, depth: int, reset: bool) -> None:
        if reset:
            self._records.pop(as_depth(depth), None)
            _levels.unlink_below(self, as_depth(depth))

    def _cached(self, key: Any) -> list[Tensor | None]:
        return [
            _derived.level_record(self, d).entries.get(key) if _derived.is_built(self, d) else None
            for d in range(len(self.keys))
        ]

    def _as_query(self, query: Tensor, depth: int) -> Tensor:
        device = _derived.level_record(self, depth).keys.device
        query = as_tensor(query, "query", device)
        if query.device != device:
            raise ValueError(
                f"query is on device {query.device} but the octree is on {device}; move one of them"
            )
        return query


def merge_octrees(octrees: Iterable[Octree]) -> Octree:
    """A new batch from octrees that hold one sample each and have the same settings."""
    return Octree(depth=0, full_depth=0).merge_octrees(octrees)


def init_octree(
    depth: int,
    full_depth: int = 2,
    batch_size: int = 1,
    device: torch.device | str = "cpu",
    start_depth: int = 0,
) -> Octree:
    """An octree that has only its full levels, for a decoder to split and grow."""
    return Octree.init_octree(depth, full_depth, batch_size, device, start_depth)


def _as_octrees(octrees: Iterable[Octree]) -> list[Octree]:
    samples = list(octrees) if isinstance(octrees, Iterable) else None
    if samples is None or not all(isinstance(sample, Octree) for sample in samples):
        raise TypeError("merge_octrees takes a list of Octree")
    if not samples:
        raise ValueError("merge_octrees needs at least one octree, got an empty list")
    return samples


torch.serialization.add_safe_globals([Octree])
