"""The octree: which cells of a cube are occupied, level by level, for a batch of samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from ocnn._geometry import KERNEL_NAMES, named_geometry
from ocnn._runtime import outside_inference_mode
from ocnn._support import ShapeError, as_tensor, resolve_device
from ocnn.octree._cells import (
    BATCH_SHIFT,
    UNIT_BOX,
    Box,
    LevelData,
    as_batch_size,
    as_box,
    as_depth,
    as_int,
    check_full_level,
    kept_in_cell,
)
from ocnn.octree._levels import (
    build,
    neighbors,
    placement,
    reading,
    state,
    store,
    writing,
)
from ocnn.octree.points import Points
from ocnn.octree.shuffled_key import key2xyz

__all__ = ["Octree", "init_octree", "merge_octrees"]

_T = TypeVar("_T")


class _Computed(Generic[_T]):
    """A computed attribute that, unlike a property, an instance can override by assignment."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        return self if instance is None else self.compute(instance)  # type: ignore[return-value]


class Octree(store.LevelStore):
    """A batch of octrees, stored as one sorted array of nodes for each level.

    A non-empty node has all eight children, so a level holds empty nodes too. Features are (rows,
    channels) tensors with a row for each node, or for each non-empty node if `nempty`.

    A new octree has no levels. Fill it with `build_octree`, or use `from_points` or `init_octree`
    to create and fill one in a single call.

    Args:
        depth: The depth of the finest level, which has 2^depth cells along each axis. At most 16.
        full_depth: Levels up to this depth hold every cell, occupied or not.
        batch_size: The number of samples, at most 32768.
        device: The device on which levels are grown. `build_octree` uses that of its points.
        start_depth: Levels coarser than this depth are left out.
        **kwargs: Ignored.

    Attributes:
        keys: For each depth, the sorted int64 keys (nnum,), or None if the level is absent.
        children: For each depth, int32 (nnum,): -1 for an empty node, and otherwise its index r
            among the non-empty nodes. Its children are rows 8r to 8r + 7 of the next level.
        points: For each depth, a position in cell units for each non-empty node, or None. Building
            fills the finest level with the mean of each leaf's points.
        normals: Like `points`, with the unit normal of each leaf, if the cloud has normals.
        features: Like `points`, with the mean features of each leaf, if the cloud has features.
        nnum: The number of nodes of each level, as CPU int64 (depth + 1,).
        nnum_nempty: The number of non-empty nodes of each level, in the same form.
        batch_nnum: `nnum` for each sample, as CPU int64 (depth + 1, batch_size).
        batch_nnum_nempty: `nnum_nempty` for each sample, in the same form.
        leaf_of_point: For each point given to `from_points`, its row among the non-empty leaves at
            that time, as int64 (N,). Merging keeps it. None for an octree built in another way.
        query_points: The same points as the `query_pts` of a model, as float32 (N, 4): x, y and z
            with the cube mapped to [-1, 1], and the sample index. None if `leaf_of_point` is.

    Example:
        >>> cloud = ocnn.octree.Points(torch.tensor([[-0.9, -0.9, -0.9], [0.9, 0.9, 0.9]]))
        >>> octree = ocnn.octree.Octree(depth=3, full_depth=1)
        >>> leaf_of_point = octree.build_octree(cloud)
        >>> octree.nnum.tolist(), octree.nnum_nempty.tolist()
        ([1, 8, 16, 16], [1, 2, 2, 2])
    """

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
        writing.replace_levels(self, {})

    @outside_inference_mode
    def reset(self) -> None:
        """Removes every level, and keeps the settings."""
        writing.replace_levels(self, {})

    # Making levels

    @classmethod
    @outside_inference_mode
    def from_points(
        cls,
        clouds: placement.Cloud | Iterable[placement.Cloud],
        *,
        voxel_size: float | None = None,
        depth: int | None = None,
        full_depth: int = 2,
    ) -> Self:
        """Builds the octree of a cloud or a batch, in any units and at any position.

        Each cloud gets its own cube, so no point is clamped or dropped. `leaf_of_point` and
        `query_points` have a row for each point, in the order given. `cell_centers` and `to_points`
        return the clouds' own coordinates. Give `voxel_size`, `depth` or both.

        Args:
            clouds: A `Points`, which may be a batch; a tensor or array of shape (N, 3) or (B, N,
                3); or a list of single clouds.
            voxel_size: The side of a leaf, in the clouds' units. The leaves' faces lie on its
                multiples.
            depth: The depth of the finest level. Without `voxel_size`, each cloud is centred and
                spans 2^depth leaves along its longest side. With it, the default is the smallest
                depth that holds every cloud and is at least `full_depth + 4`.
            full_depth: Levels up to this depth hold every cell.

        Returns:
            A new octree on the device of the clouds.

        Example:
            >>> xyz = torch.tensor([[10.1, 0.1, 0.1], [12.1, 0.1, 0.1], [10.2, 0.1, 0.1]])
            >>> octree = ocnn.octree.Octree.from_points(xyz, voxel_size=0.5)
            >>> octree.leaf_of_point
            tensor([0, 1, 0])
            >>> octree.cell_centers(octree.depth, nempty=True).tolist()
            [[10.25, 0.25, 0.25], [12.25, 0.25, 0.25]]
        """
        cloud, device = placement.as_batch(clouds)
        return cls._of_placed(
            placement.place(cloud, voxel_size, depth, full_depth), full_depth, device
        )

    @classmethod
    @outside_inference_mode
    def from_voxels(
        cls,
        coordinates: Tensor,
        features: Tensor | None = None,
        *,
        batch_size: int | None = None,
        depth: int | None = None,
        full_depth: int = 2,
    ) -> Self:
        """Builds the octree whose non-empty leaves are the given voxels, at their own coordinates.

        `leaf_of_point` is the way back: `data[octree.leaf_of_point]` has the caller's rows. Rows
        that name one voxel share a leaf, which holds the mean of their features.

        Args:
            coordinates: Whole numbers from 0 to 65,535, of shape (N, 3) for one sample. For a
                batch they are (N, 4), with the sample first, as in spconv.
            features: Of shape (N, C), for `get_input_feature("F")`.
            batch_size: By default, one more than the highest sample.
            depth: The depth of the finest level. The default is the smallest that holds every
                voxel and is at least `full_depth + 4`.
            full_depth: Levels up to this depth hold every cell.

        Returns:
            A new octree on the device of the coordinates.

        Example:
            >>> voxels = torch.tensor([[9, 0, 0], [1, 2, 3]])
            >>> octree = ocnn.octree.Octree.from_voxels(voxels, torch.tensor([[5.0], [7.0]]))
            >>> octree.get_input_feature("F", nempty=True)[octree.leaf_of_point].tolist()
            [[5.0], [7.0]]
        """
        voxels = as_tensor(coordinates, "coordinates")
        placed = placement.place_voxels(voxels, features, batch_size, depth, full_depth)
        return cls._of_placed(placed, full_depth, voxels.device)

    @classmethod
    def _of_placed(
        cls, placed: placement.PlacedCloud, full_depth: int, device: torch.device
    ) -> Self:
        octree = cls(placed.depth, full_depth, placed.cloud.batch_size)
        octree.leaf_of_point = octree.build_octree(placed.cloud, 0, 2**placed.depth)
        octree.query_points, octree._boxes = placement.query_points(placed), placed.boxes
        if octree.device != device:  # It was built on the CPU, for a device without float64.
            means = octree.points[octree.depth]
            octree.points[octree.depth] = kept_in_cell(means.float(), means.floor().float())
            state.set_state(octree, state.get_state(octree), lambda tensor: tensor.to(device))
        return octree

    @outside_inference_mode
    def build_octree(self, point_cloud: Points, bbmin: Any = -1.0, bbmax: Any = 1.0) -> Tensor:
        """Replaces the levels with those of a cloud, and averages its fields in the leaves.

        The octree divides the cube whose lower corner is `bbmin` and whose side is the box's
        longest. A point outside that cube goes to the nearest cell, with a warning. It is a
        ValueError if over a tenth of them lie more than a quarter of the side outside. Gradients
        flow from the leaves' points, normals and features back to the cloud.

        Args:
            point_cloud: Points with the same `batch_size` as the octree.
            bbmin: The lower corner of the box: one number or three.
            bbmax: The upper corner of the box.

        Returns:
            The row of each point among the non-empty leaves, as int64 (N,).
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
        box = as_box(bbmin, bbmax)
        built = build.build(cloud, box, self.depth, self.full_depth, self.start_depth)
        self._replace_levels(built.levels, {self.depth: built.signals}, [box] * cloud.batch_size)
        return built.leaf_of_point

    @outside_inference_mode
    def merge_octrees(self, octrees: Iterable[Octree]) -> Self:
        """Replaces this octree's levels and settings with those of a batch of octrees.

        Args:
            octrees: Built octrees of one sample each, with the same depths and device.

        Returns:
            This octree.
        """
        samples = _as_octrees(octrees)
        build.check_mergeable(samples)
        first = samples[0]
        depths = [depth for depth in store.built_depths(first) if depth <= first.depth]
        new_levels = {depth: build.merged_level(samples, depth) for depth in depths}
        new_signals = {depth: build.merged_signals(samples, depth) for depth in depths}
        boxes = [(sample._boxes or [UNIT_BOX])[0] for sample in samples]
        leaf_of_point, query_points = build.merged_point_lookups(samples)
        self.depth, self.full_depth = first.depth, first.full_depth
        self.start_depth, self.batch_size = first.start_depth, len(samples)
        self._replace_levels(new_levels, new_signals, boxes)
        self.leaf_of_point, self.query_points = leaf_of_point, query_points
        return self

    @outside_inference_mode
    def octree_grow_full(self, depth: int, update_neigh: bool = True) -> None:
        """Fills a level with every cell, and marks all of them as non-empty.

        Args:
            depth: The depth of the level, from `start_depth` to `full_depth`.
            update_neigh: If True, also calls `construct_neigh` for the level.
        """
        depth = as_int(depth, "the depth of a full level", self.start_depth, self.full_depth)
        linked = writing.is_full(self, depth - 1)
        level = writing.full_level(depth, self.batch_size, self.device, linked)
        self._store_grown(depth, level, update_neigh)

    @outside_inference_mode
    def octree_split(self, split: Tensor, depth: int) -> None:
        """Sets which nodes of a level are non-empty. `octree_grow` then creates their children.

        Args:
            split: For each node, 1 if it is non-empty and 0 if not, of shape (nnum[depth],). If all
                are 0, node 0 is made non-empty, so that the next level has rows.
            depth: The depth of the level.

        Example:
            >>> octree = ocnn.octree.init_octree(depth=2, full_depth=1)
            >>> octree.octree_split(torch.tensor([1, 0, 0, 0, 0, 0, 0, 1]), depth=1)
            >>> octree.octree_grow(2)
            >>> octree.nnum.tolist()
            [1, 8, 16]
        """
        depth = as_depth(depth)
        writing.store_level(self, depth, writing.split_level(self, depth, split))

    @outside_inference_mode
    def octree_grow(self, depth: int, update_neigh: bool = True) -> None:
        """Creates a level with eight children for each non-empty node of the level above.

        The new nodes are all non-empty until `octree_split` is called on them.

        Args:
            depth: The depth of the new level. It may be `self.depth + 1`, which deepens the octree.
            update_neigh: If True, also calls `construct_neigh` for the level.
        """
        depth = as_depth(depth)
        if depth == 0:
            raise ValueError("depth 0 has no level above it to grow from; call octree_grow_full")
        level = writing.grown_level(self, depth)
        if depth > self.depth or depth == len(self.keys):
            writing.append_level(self)
            self.depth = max(self.depth, depth)
        self._store_grown(depth, level, update_neigh)

    @classmethod
    def init_like(cls, octree: Octree, device: torch.device | str | None = None) -> Self:
        """Returns an octree without levels that has the settings of another.

        Args:
            octree: The octree whose depths and batch size are copied.
            device: The device of the new octree. By default, that of `octree`.
        """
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
        """Returns an octree that has only its full levels, for a decoder to split and grow.

        Args:
            depth: The depth that the octree is meant to reach.
            full_depth: The depth of the last full level.
            batch_size: The number of samples.
            device: The device of the levels.
            start_depth: The depth of the first level, at most `full_depth`.
        """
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
        """Returns the keys of a level in ascending order, as int64 (rows,).

        Args:
            depth: The depth of the level.
            nempty: If True, only the non-empty nodes count as rows.
        """
        return store.level_keys(self, depth, nempty)

    def xyzb(self, depth: int, nempty: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns each node's cell coordinates and sample index, as four int64 (rows,) tensors.

        Args:
            depth: The depth of the level.
            nempty: If True, only the non-empty nodes count as rows.
        """
        return key2xyz(self.key(depth, nempty), depth)

    def cell_centers(self, depth: int, nempty: bool = False) -> Tensor:
        """Returns each node's centre in the original coordinates, as float64 (rows, 3).

        Args:
            depth: The depth of the level.
            nempty: If True, only the non-empty nodes count as rows.
        """
        return reading.cell_centers(self, depth, nempty)

    def batch_id(self, depth: int, nempty: bool = False) -> Tensor:
        """Returns each node's sample index, as int64 (rows,).

        Args:
            depth: The depth of the level.
            nempty: If True, only the non-empty nodes count as rows.
        """
        return self.key(depth, nempty) >> BATCH_SHIFT

    def nempty_mask(self, depth: int, reset: bool = False) -> Tensor:
        """Returns which nodes of a level are non-empty, as bool (nnum,). The result is cached.

        Args:
            depth: The depth of the level.
            reset: If True, first drops what is cached for the level. That is needed only after
                `children` was edited through `.data` or a NumPy view. Other edits are detected.
        """
        self._forget(depth, reset)
        return store.nempty_mask(store.level_record(self, depth))

    def nempty_index(self, depth: int, reset: bool = False) -> Tensor:
        """Returns the rows of the non-empty nodes, as int64 (nnum_nempty,). The result is cached.

        Args:
            depth: The depth of the level.
            reset: If True, first drops what is cached for the level. See `nempty_mask`.
        """
        self._forget(depth, reset)
        return store.nempty_index(store.level_record(self, depth))

    def search_key(self, query: Tensor, depth: int, nempty: bool = False) -> Tensor:
        """Finds nodes by their keys.

        Args:
            query: Integer keys of any shape, as `xyz2key` makes them.
            depth: The depth of the level.
            nempty: If True, only the non-empty nodes count as rows.

        Returns:
            The int64 row of each node, or -1 where there is none, in the shape of `query`.
        """
        query = self._as_query(query, depth)
        if query.is_floating_point():
            raise TypeError(f"query must hold int64 keys from xyz2key, got dtype {query.dtype}")
        return reading.rows_of_keys(store.level_record(self, depth), query.long(), nempty)

    def search_xyzb(self, query: Tensor, depth: int, nempty: bool = False) -> Tensor:
        """Finds nodes by their cell coordinates.

        Args:
            query: Rows of x, y, z and the sample index, of shape (N, 4). Coordinates are in cell
                units, and are taken modulo 2^depth as in `xyz2key`.
            depth: The depth of the level.
            nempty: If True, only the non-empty nodes count as rows.

        Returns:
            The row of each node, or -1 where there is none, as int64 (N,).
        """
        query = self._as_query(query, depth)
        if query.dim() != 2 or query.shape[1] != 4:
            raise ShapeError(f"query must have shape (N, 4): x, y, z, sample; got {query.shape}")
        return reading.rows_of_cells(store.level_record(self, depth), query, nempty)

    def get_input_feature(self, feature: str, nempty: bool = False) -> Tensor:
        """Assembles a network's input features from the data stored in the leaves.

        Args:
            feature: Letters that select the channels, in any case and order. The channels always
                come in this order: N, the normal (3 channels); D, the offset from the cell's centre
                along the normal (1); L, the offset from the cell's centre in cell units (3); P, the
                position in [-1, 1] (3); F, the cloud's features.
            nempty: If True, only the non-empty nodes count as rows.

        Returns:
            Features of shape (rows of the finest level, channels), with zeros for empty nodes.

        Example:
            >>> octree = ocnn.utils.build_example_octree()
            >>> octree.get_input_feature("ND", nempty=True).shape
            torch.Size([3, 4])
        """
        return reading.input_feature(self, feature, nempty)

    def to_points(self, rescale: bool = True) -> Points:
        """Converts the non-empty leaves to a point cloud.

        Args:
            rescale: If True, returns the coordinates that the octree was built from. If False,
                returns cell units.

        Returns:
            A cloud with one point for each non-empty leaf, and the leaves' normals and features.
            The point is the leaf's mean position if that is stored, and otherwise its centre.
        """
        return reading.leaf_points(self, rescale)

    # Neighbours

    def get_neigh(
        self, depth: int, kernel: str = "333", stride: int = 1, nempty: bool = False
    ) -> Tensor:
        """Returns the neighbour table of a level. It may be cached, so copy it before editing it.

        Args:
            depth: The depth of the level.
            kernel: The sizes along x, y and z: '333', '222', '311', '131', '113', '331', '313' or
                '133'. Size 3 covers the offsets -1 to 1, and size 2 covers 0 and 1.
            stride: 1 gives a row for each node. 2 gives one for each non-empty node of the level
                above, with offsets counted from its first child.
            nempty: If True, leaves out the empty nodes, both as rows and as neighbours.

        Returns:
            An int64 table (rows, taps) with the row of the node at each offset of the kernel, or -1
            where there is none. Along a row, the z offset changes fastest.

        Example:
            >>> octree = ocnn.octree.init_octree(depth=1, full_depth=1)
            >>> octree.get_neigh(1, kernel="113")[:2]
            tensor([[-1,  0,  1],
                    [ 0,  1, -1]])
        """
        table = neighbors.neighbor_table(self, depth, kernel, stride, nempty)
        if kernel != "333" or stride != 1:
            return table.long()
        return store.derived(self, depth, ("neigh", bool(nempty)), table.long)

    def nempty_neigh(self, depth: int, reset: bool = False) -> Tensor:
        """Returns `get_neigh(depth, nempty=True)`. The result is cached.

        Args:
            depth: The depth of the level.
            reset: If True, first drops what is cached for the level. See `nempty_mask`.
        """
        self._forget(depth, reset)
        return Octree.get_neigh(self, depth, nempty=True)

    def remap_nempty_neigh(self, neigh: Tensor, depth: int) -> Tensor:
        """Converts a table's entries from rows among all nodes to rows among the non-empty ones.

        Args:
            neigh: The table, which is changed in place. Entries for empty nodes become -1.
            depth: The depth of the level.

        Returns:
            `neigh`.
        """
        children = store.level_record(self, depth).children
        return neigh.copy_(neighbors.nempty_rows(neigh, children))

    def construct_neigh(self, depth: int) -> None:
        """Makes `neighs[depth]` available. Layers and `get_neigh` do not need this call.

        Args:
            depth: The depth of the level.
        """
        store.level_record(self, depth)
        self._pending_neighs.add(as_depth(depth))

    # All methods of finding neighbours give the same table, so these are aliases and the octree
    # picks the method itself.
    construct_neigh_full_depth = construct_neigh
    construct_neigh_by_parent = construct_neigh
    construct_neigh_by_search = construct_neigh

    def construct_all_neigh(self) -> None:
        """Calls `construct_neigh` for every level except the root."""
        # Without any level, ask for the finest one so that the usual error is raised.
        for depth in store.built_depths(self) or [self.depth]:
            if depth > 0:
                self.construct_neigh(depth)

    @property
    def neighs(self) -> list[Any]:
        """For each depth, the int64 (nnum, 27) table if `construct_neigh` was called, or None.

        Reading this attribute builds the tables. Layers use their own, much smaller ones.
        """
        for depth in sorted(self._pending_neighs):
            if store.is_built(self, depth):
                self._neighs.extend([None] * (depth + 1 - len(self._neighs)))
                self._neighs[depth] = Octree.get_neigh(self, depth)
        self._pending_neighs.clear()
        return self._neighs

    @neighs.setter
    def neighs(self, tables: list[Any]) -> None:
        self._neighs, self._pending_neighs = tables, set()

    @_Computed
    def nempty_masks(self) -> list[Tensor | None]:
        """For each depth, the cached result of `nempty_mask`, or None."""
        return self._cached("nempty_mask")

    @_Computed
    def nempty_indices(self) -> list[Tensor | None]:
        """For each depth, the cached result of `nempty_index`, or None."""
        return self._cached("nempty_index")

    @_Computed
    def nempty_neighs(self) -> list[Tensor | None]:
        """For each depth, the cached result of `nempty_neigh`, or None."""
        return self._cached(("neigh", True))

    @_Computed
    def lut_parent(self) -> Tensor:
        """Int64 (8, 27): for child i and tap k, the neighbour's parent as a tap of i's parent."""
        return neighbors.sibling_luts(resolve_device(self.device), named_geometry("333"))[0].long()

    @_Computed
    def lut_child(self) -> Tensor:
        """Int64 (8, 27): for child i and tap k, the neighbour's index among its eight siblings."""
        return neighbors.sibling_luts(resolve_device(self.device), named_geometry("333"))[1].long()

    @_Computed
    def lut_kernel(self) -> dict[str, Tensor]:
        """For each kernel but '333', the columns of the 3x3x3 table that it covers."""
        kernels = [kernel for kernel in KERNEL_NAMES if kernel != "333"]
        return {
            kernel: neighbors.kernel_columns(named_geometry(kernel)).to(self.device)
            for kernel in kernels
        }

    # Moving and saving

    @outside_inference_mode
    def to(self, device: torch.device | str, non_blocking: bool = False) -> Octree:
        """Moves the octree to a device.

        Args:
            device: The target device.
            non_blocking: Passed to `torch.Tensor.to`.

        Returns:
            This octree if it is already there, and otherwise a copy. The copy is a plain `Octree`,
            even for a subclass, and has neither cached tables nor attributes that were added.
        """
        device = resolve_device(device)
        if device == resolve_device(self.device):
            return self
        moved, saved = Octree.__new__(Octree), state.get_state(self, with_extras=False)
        state.set_state(moved, saved, lambda tensor: tensor.to(device, non_blocking=non_blocking))
        moved.device = device
        return moved

    def cuda(self, non_blocking: bool = False) -> Octree:
        """Returns `self.to("cuda")`.

        Args:
            non_blocking: Passed to `torch.Tensor.to`.
        """
        return self.to("cuda", non_blocking)

    def cpu(self) -> Octree:
        """Returns `self.to("cpu")`."""
        return self.to("cpu")

    @outside_inference_mode
    def pin_memory(self) -> Self:
        """Returns a copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        pinned = type(self).__new__(type(self))
        state.set_state(pinned, state.get_state(self), lambda tensor: tensor.pin_memory())
        return pinned

    def __getstate__(self) -> dict[str, Any]:
        return state.compacted(state.get_state(self))

    @outside_inference_mode
    def __setstate__(self, saved: dict[str, Any]) -> None:
        state.set_state(self, saved, lambda t: t.clone() if t.is_inference() else t)

    def __repr__(self) -> str:
        counts = f"nnum={self.nnum.tolist()}, nnum_nempty={self.nnum_nempty.tolist()}"
        return (
            f"{type(self).__name__}(depth={self.depth}, full_depth={self.full_depth}, "
            f"batch_size={self.batch_size}, start_depth={self.start_depth}, "
            f"device='{self.device}', {counts if store.built_depths(self) else 'not built'})"
        )

    def _replace_levels(
        self,
        new_levels: dict[int, LevelData],
        new_signals: dict[int, dict[str, Any]],
        boxes: list[Box],
    ) -> None:
        writing.replace_levels(self, new_levels)
        for depth, level_signals in new_signals.items():
            for name, signal in level_signals.items():
                getattr(self, name)[depth] = signal
        self._boxes = None if set(boxes) == {UNIT_BOX} else boxes

    def _store_grown(self, depth: int, level: LevelData, update_neigh: bool) -> None:
        writing.store_level(self, depth, level)
        if update_neigh:
            self.construct_neigh(depth)

    def _forget(self, depth: int, reset: bool) -> None:
        if reset:
            self._records.pop(as_depth(depth), None)
            writing.unlink_below(self, as_depth(depth))

    def _cached(self, key: Any) -> list[Tensor | None]:
        return [
            store.level_record(self, d).cache.peek(key) if store.is_built(self, d) else None
            for d in range(len(self.keys))
        ]

    def _as_query(self, query: Tensor, depth: int) -> Tensor:
        device = store.level_record(self, depth).keys.device
        query = as_tensor(query, "query", device)
        if query.device != device:
            raise ValueError(
                f"query is on device {query.device} but the octree is on {device}; move one of them"
            )
        return query


def merge_octrees(octrees: Iterable[Octree]) -> Octree:
    """Merges octrees into a batch.

    Args:
        octrees: Built octrees of one sample each, with the same depths and device.

    Returns:
        A new octree in which sample i is the i-th of `octrees`.

    Example:
        >>> octree = ocnn.utils.build_example_octree()
        >>> ocnn.octree.merge_octrees([octree, octree]).batch_size
        2
    """
    return Octree(depth=0, full_depth=0).merge_octrees(octrees)


def init_octree(
    depth: int,
    full_depth: int = 2,
    batch_size: int = 1,
    device: torch.device | str = "cpu",
    start_depth: int = 0,
) -> Octree:
    """Returns an octree that has only its full levels, for a decoder to split and grow.

    Args:
        depth: The depth that the octree is meant to reach.
        full_depth: The depth of the last full level.
        batch_size: The number of samples.
        device: The device of the levels.
        start_depth: The depth of the first level, at most `full_depth`.
    """
    return Octree.init_octree(depth, full_depth, batch_size, device, start_depth)


def _as_octrees(octrees: Iterable[Octree]) -> list[Octree]:
    samples = list(octrees) if isinstance(octrees, Iterable) else None
    if samples is None or not all(isinstance(sample, Octree) for sample in samples):
        raise TypeError("merge_octrees takes a list of Octree")
    if not samples:
        raise ValueError("merge_octrees needs at least one octree, got an empty list")
    return samples


torch.serialization.add_safe_globals([Octree])
