"""Reads the features of a level at arbitrary points, or at the nodes of a finer level."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ocnn._fusion import ChainOperands, run_head
from ocnn._ops import blend_rows, gather_rows
from ocnn._runtime import Level, RowsOfCall, deferrable
from ocnn._support import check_floating, sum_dtype
from ocnn.nn._queries import (
    as_query,
    check_queries,
    host_can_check,
    lost_queries,
    trilinear_stencil,
)
from ocnn.nn._rows import to_depth
from ocnn.octree import Octree
from ocnn.octree._cells import CELL_UNITS, Grid, as_box, grid_of, in_cells
from ocnn.octree._levels import check_parents, check_rows, derived, level_record, rows_of_points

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
    """Reads the features of the node that contains each query point.

    Args:
        data: Features of shape (rows, C).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        pts: Queries of shape (N, 4): x, y and z in cell units, from 0 to 2^depth, and the sample
            index.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        bound_check: If False, a query outside the cube is first moved to its boundary.

    Returns:
        Features of shape (N, C), with zeros where no node contains the query.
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
    """Interpolates features trilinearly between the centres of the nodes around each query point.

    The weights of the nodes that exist are scaled to sum to one. The result is differentiable with
    respect to both `data` and `pts`.

    Args:
        data: Features of shape (rows, C).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        pts: Queries of shape (N, 4): x, y and z in cell units, from 0 to 2^depth, and the sample
            index.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        bound_check: If False, a query outside the cube is first moved to its boundary.

    Returns:
        Features of shape (N, C), with zeros where none of the eight surrounding nodes exists.
    """
    return _interpolate("linear", data, octree, depth, pts, CELL_UNITS, nempty, bound_check)


@deferrable(to_depth(1))
def octree_nearest_upsample(
    data: Tensor, octree: Octree, depth: int, nempty: bool = False
) -> Tensor:
    """Copies each node's features to its children.

    Args:
        data: Features of shape (rows, C).
        octree: The octree that the features belong to.
        depth: The depth of the input features.
        nempty: If True, features have a row for each non-empty node only, not for every node.

    Returns:
        Features of shape (rows at `depth + 1`, C).
    """
    check_rows(data, octree, depth, nempty)
    check_parents(octree, depth + 1)
    if nempty:
        fine = depth + 1
        rows = derived(octree, fine, "parent_ranks", lambda: octree.nempty_index(fine) >> 3)
    else:

        def parent_rows() -> Tensor:
            return octree.nempty_index(depth).unsqueeze(1).expand(-1, 8).flatten()

        rows = derived(octree, depth, "parent_rows", parent_rows)
    return gather_rows(data, rows)


class OctreeInterp(nn.Module):
    """Reads the features of a level at arbitrary query points.

    Coordinates do not wrap around the boundary of the octree's cube, and a query on an upper face
    belongs to the last cell. A query that is NaN or infinite raises a ValueError on the CPU, and
    so do, without `bound_check`, queries that `Octree.build_octree` would refuse as far outside. On
    a GPU and in a recorded graph the host cannot check. The row of a query that is not finite is
    then NaN, or zeros for integer features, and passes no gradient back.

    Args:
        method: 'linear' for `octree_linear_pts`, or 'nearest' for `octree_nearest_pts`.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        bound_check: If False, a query outside the cube is moved to the boundary, as
            `Octree.build_octree` moves such a point. If True, it stays where it is, and cells
            outside the cube count as missing.
        rescale_pts: If True, queries are in the coordinates of the box that is passed to `forward`.
            If False, they are in cell units.

    Example:
        >>> octree = ocnn.octree.Octree.from_points(torch.rand(100, 3), depth=5)
        >>> data = octree.get_input_feature("P", nempty=True)
        >>> interp = ocnn.nn.OctreeInterp("nearest", nempty=True)
        >>> interp(data, octree, 5, octree.query_points).shape
        torch.Size([100, 3])
    """

    # A model whose head has a batch norm unsets this, since one NaN would reach all its rows.
    _fills_nan = True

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
        """Interpolates the features at the query points.

        Args:
            data: Features of shape (rows, C).
            octree: The octree that the features belong to.
            depth: The depth of the input features.
            pts: Queries of shape (N, 4): x, y, z and the sample index.
            bbmin: The lower corner of the box that was given to `Octree.build_octree`. Keep the
                default for `Octree.query_points`.
            bbmax: The upper corner of that box.

        Returns:
            Features of shape (N, C), with zeros where a query finds no node.
        """
        return _interpolate(
            self.method,
            data,
            octree,
            depth,
            pts,
            self._grid(depth, bbmin, bbmax),
            self.nempty,
            self.bound_check,
            self._fills_nan,
        )

    def _grid(self, depth: int, bbmin: Any = -1, bbmax: Any = 1) -> Grid:
        return grid_of(as_box(bbmin, bbmax), int(depth)) if self.rescale_pts else CELL_UNITS

    def _through_head(
        self,
        data: Tensor,
        octree: Octree,
        depth: int,
        pts: Tensor,
        head: tuple[list[ChainOperands], tuple[Tensor, Any]],
    ) -> Tensor | None:
        """`run_head` on what a nearest `forward` reads."""
        grid = self._grid(depth)
        return _nearest_head(data, *head, octree, depth, pts, grid, self.nempty, self.bound_check)

    def _with_nan_filled(self, result: Tensor, pts: Tensor, depth: int) -> Tensor:
        """Does to a model's result what `forward` has left undone."""
        return _fill_nan(result, pts, depth)

    def extra_repr(self) -> str:
        return (
            f"method={self.method}, nempty={self.nempty}, bound_check={self.bound_check}, "
            f"rescale_pts={self.rescale_pts}"
        )


class OctreeUpsample(nn.Module):
    """Upsamples features by interpolating them at the centres of a finer level's nodes.

    Args:
        method: 'linear' for trilinear interpolation, or 'nearest' to copy each ancestor's features.
        nempty: If True, features have a row for each non-empty node only, not for every node.
    """

    def __init__(self, method: str = "linear", nempty: bool = False) -> None:
        super().__init__()
        _check_method(method)
        self.method = method
        self.nempty = nempty

    def forward(
        self, data: Tensor, octree: Octree, depth: int, target_depth: int | None = None
    ) -> Tensor:
        """Upsamples the features.

        Args:
            data: Features of shape (rows, C).
            octree: The octree that the features belong to.
            depth: The depth of the input features.
            target_depth: The depth of the output, at least `depth`. By default, `depth + 1`.

        Returns:
            Features of shape (rows at `target_depth`, C).
        """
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
        return _upsample(data, octree, depth, target, self.nempty)

    def extra_repr(self) -> str:
        return f"method={self.method}, nempty={self.nempty}"


@deferrable(
    lambda data, octree, depth, target, nempty: to_depth(target - depth)(
        data, octree, depth, nempty
    )
)
def _upsample(data: Tensor, octree: Octree, depth: int, target: int, nempty: bool) -> Tensor:
    check_floating(data, "Linear interpolation")
    dtype = sum_dtype(data.dtype)

    def stencil() -> tuple[Tensor, Tensor]:
        *cell, sample = octree.xyzb(target, nempty)
        centres = (torch.stack(cell, dim=1).to(dtype) + 0.5) * 2.0 ** (depth - target)
        return trilinear_stencil(octree, depth, centres, sample, nempty, dtype)

    key = ("upsampling", level_record(octree, depth).token, nempty, dtype)
    return blend_rows(data, *derived(octree, target, key, stencil))


@deferrable(lambda result, pts, depth: ([(result, len(pts)), (pts, len(pts))], [len(pts)]))
def _fill_nan(result: Tensor, pts: Tensor, depth: int) -> Tensor:
    pts = as_query(pts, result.device, depth)
    return result if host_can_check(pts) else torch.where(lost_queries(pts), torch.nan, result)


def _rows_at_points(
    method: str,
    data: Tensor,
    octree: Octree,
    depth: int,
    pts: Tensor,
    grid: Grid,
    nempty: bool,
    *_: bool,
) -> RowsOfCall:
    return [(data, Level(octree, depth, nempty)), (pts, len(pts))], [len(pts)]


@deferrable(_rows_at_points)
def _interpolate(
    method: str,
    data: Tensor,
    octree: Octree,
    depth: int,
    pts: Tensor,
    grid: Grid,
    nempty: bool,
    bound_check: bool,
    fills_nan: bool = True,
) -> Tensor:
    check_rows(data, octree, depth, nempty)
    depth = int(depth)
    pts, lost = _screened(as_query(pts, data.device, depth), grid, depth, bound_check, fills_nan)
    out = _read(method, data, octree, depth, pts, grid, nempty, bound_check)
    if lost is None:
        return out
    fill = torch.nan if out.is_floating_point() else False  # It keeps any dtype, even bool.
    return torch.where(lost.view(-1, *[1] * (out.dim() - 1)), fill, out)


@deferrable(
    lambda data, chains, last, *query: _rows_at_points("nearest", data, *query), role="chains"
)
def _nearest_head(
    data: Tensor,
    chains: list[ChainOperands],
    last: tuple[Tensor, Any],
    octree: Octree,
    depth: int,
    pts: Tensor,
    grid: Grid,
    nempty: bool,
    bound_check: bool,
) -> Tensor | None:
    check_rows(data, octree, depth, nempty)
    depth = int(depth)
    pts, _ = _screened(as_query(pts, data.device, depth), grid, depth, bound_check, False)
    rows = rows_of_points(level_record(octree, depth), pts, grid, nempty, clamp=not bound_check)
    return run_head(data, rows, pts.detach(), chains, last)


def _screened(
    pts: Tensor, grid: Grid, depth: int, bound_check: bool, fills_nan: bool
) -> tuple[Tensor, Tensor | None]:
    """The queries to search for, and the mask of the results to fill with NaN, if any."""
    if host_can_check(pts):
        check_queries(pts, grid, depth, bound_check)
        return pts, None
    if fills_nan:
        return pts, lost_queries(pts)
    # NaN finds no node, whereas an infinity would be moved to a face.
    return pts.nan_to_num(torch.nan, torch.nan, torch.nan), None


def _read(
    method: str,
    data: Tensor,
    octree: Octree,
    depth: int,
    pts: Tensor,
    grid: Grid,
    nempty: bool,
    bound_check: bool,
) -> Tensor:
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
