"""Reads the features of a level at arbitrary points, or at the nodes of a finer level."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ocnn._dtypes import sum_dtype
from ocnn.nn._gather import blend_rows, check_floating, gather_rows
from ocnn.nn._locate import as_query, trilinear_stencil
from ocnn.nn.octree_pool import _check_children
from ocnn.octree import Octree
from ocnn.octree._derived import check_rows, derived, level_record
from ocnn.octree._grid import CELL_UNITS, Grid, as_box, grid_of, in_cells
from ocnn.octree._search import rows_of_points

__all__ = [
    "OctreeInterp",
    "OctreeUpsample",
    "octree_linear_pts",
    "octree_nearest_pts",
    "octree_nearest_upsample",
]


def octree_nearest_pts(
    data: Tensor,
    octree: Octree,
    depth: int,
    pts: Tensor,
    nempty: bool = False,
    bound_check: bool = False,
) -> Tensor:
    """The features of the node that holds each query, or zeros. (rows, C) -> (N, C).

    `pts` is as for `OctreeInterp`, with coordinates in cells, from 0 to 2^depth.
    """
    return _interpolate("nearest", data, octree, depth, pts, CELL_UNITS, nempty, bound_check)


def octree_linear_pts(
    data: Tensor,
    octree: Octree,
    depth: int,
    pts: Tensor,
    nempty: bool = False,
    bound_check: bool = False,
) -> Tensor:
    """Trilinear interpolation between the centres of the nodes that exist. (rows, C) -> (N, C).

    `pts` is as for `OctreeInterp`, with coordinates in cells, from 0 to 2^depth. The weights of the
    corners that exist are scaled to sum to one; a query with none gets zeros. Differentiable in
    `data` and `pts`.
    """
    return _interpolate("linear", data, octree, depth, pts, CELL_UNITS, nempty, bound_check)


def octree_nearest_upsample(
    data: Tensor, octree: Octree, depth: int, nempty: bool = False
) -> Tensor:
    """Copies each node's features to its children: rows of `depth` -> rows of `depth + 1`."""
    check_rows(data, octree, depth, nempty)
    _check_children(octree, depth)
    if nempty:
        fine = depth + 1
        rows = derived(octree, fine, "parent_ranks", lambda: octree.nempty_index(fine) >> 3)
    else:
        parents = octree.nempty_index(depth)
        rows = derived(
            octree, depth, "parent_rows", lambda: parents.unsqueeze(1).expand(-1, 8).flatten()
        )
    return gather_rows(data, rows)


class OctreeInterp(nn.Module):
    """`octree_linear_pts` or `octree_nearest_pts` as a layer, by `method`: 'linear' or 'nearest'.

    Queries are (N, 4): x, y, z and the index of the sample. With `rescale_pts` they are in the
    coordinates of the cloud, and otherwise in cells.

    Nothing is read across a wall of the box, and a query on the upper wall belongs to the last
    cell. One outside the box is moved to the wall, as `Octree.build_octree` moves such a point,
    unless `bound_check` is set: then it is left where it is, and finds nothing out there. A NaN
    coordinate is a ValueError on the CPU; on a GPU, where the check would make the host wait, it
    finds nothing.
    """

    def __init__(
        self,
        method: str = "linear",
        nempty: bool = False,
        bound_check: bool = False,
        rescale_pts: bool = True,
    ) -> None:
        super().__init__()
        _check_method(method)
        self.method = method
        self.nempty = nempty
        self.bound_check = bound_check
        self.rescale_pts = rescale_pts

    def forward(
        self,
        data: Tensor,
        octree: Octree,
        depth: int,
        pts: Tensor,
        bbmin: float | Sequence[float] | Tensor = -1,
        bbmax: float | Sequence[float] | Tensor = 1,
    ) -> Tensor:
        """(rows, C) -> (N, C). `bbmin` and `bbmax` are the box that the octree was built in."""
        grid = grid_of(as_box(bbmin, bbmax), int(depth)) if self.rescale_pts else CELL_UNITS
        return _interpolate(
            self.method, data, octree, depth, pts, grid, self.nempty, self.bound_check
        )

    def extra_repr(self) -> str:
        return (
            f"method={self.method}, nempty={self.nempty}, bound_check={self.bound_check}, "
            f"rescale_pts={self.rescale_pts}"
        )


class OctreeUpsample(nn.Module):
    """Interpolates at the centres of a finer level's nodes. `method` is 'linear' or 'nearest'."""

    def __init__(self, method: str = "linear", nempty: bool = False) -> None:
        super().__init__()
        _check_method(method)
        self.method = method
        self.nempty = nempty

    def forward(
        self, data: Tensor, octree: Octree, depth: int, target_depth: int | None = None
    ) -> Tensor:
        """Rows of `depth` -> rows of `target_depth`, by default `depth + 1`."""
        check_rows(data, octree, depth, self.nempty)
        depth = int(depth)
        target = depth + 1 if target_depth is None else operator.index(target_depth)
        if target < depth:
            raise ValueError(
                f"target_depth={target} is coarser than depth={depth}. To go there, pool instead."
            )
        if self.method == "nearest" or target == depth:
            for level in range(depth, target):
                data = octree_nearest_upsample(data, octree, level, self.nempty)
            return data

        check_floating(data, "Linear interpolation")
        dtype = sum_dtype(data.dtype)

        def stencil() -> tuple[Tensor, Tensor]:
            *cell, sample = octree.xyzb(target, self.nempty)
            centres = (torch.stack(cell, dim=1).to(dtype) + 0.5) * 2.0 ** (depth - target)
            return trilinear_stencil(octree, depth, centres, sample, self.nempty, dtype)

        key = ("upsampling", level_record(octree, depth).token, self.nempty, dtype)
        return blend_rows(data, *derived(octree, target, key, stencil))

    def extra_repr(self) -> str:
        return f"method={self.method}, nempty={self.nempty}"


def _interpolate(
    method: str,
    data: Tensor,
    octree: Octree,
    depth: int,
    pts: Tensor,
    grid: Grid,
    nempty: bool,
    bound_check: bool,
) -> Tensor:
    check_rows(data, octree, depth, nempty)
    pts, depth = as_query(pts, data.device), int(depth)
    if method == "nearest":
        rows = rows_of_points(level_record(octree, depth), pts, grid, nempty, clamp=not bound_check)
        return gather_rows(data, rows)
    check_floating(data, "Linear interpolation")
    position, dtype = in_cells(pts[:, :3], grid), sum_dtype(data.dtype)
    if not bound_check:
        position = position.clamp(0, 2**depth)
    return blend_rows(data, *trilinear_stencil(octree, depth, position, pts[:, 3], nempty, dtype))


def _check_method(method: str) -> None:
    if method not in ("linear", "nearest"):
        raise ValueError(f"Unknown interpolation method {method!r}. Use 'linear' or 'nearest'.")
