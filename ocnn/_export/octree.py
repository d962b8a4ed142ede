"""An octree whose levels are computed by the graph that is being exported.

Its counts of nodes are symbols with no value. So a model that would turn one into a Python number,
or branch on it, fails while it is traced, and cannot be frozen to one cloud.

The cloud is placed in the cube as `Octree.from_points` and `build_octree` place it. They read its
bounds as Python numbers. Here, all that depends on the cloud stays a tensor.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ocnn._geometry import named_geometry
from ocnn._runtime import private
from ocnn.octree import Octree, Points
from ocnn.octree._cells import Box, grid_of, in_cells
from ocnn.octree._levels import LevelRecord, queries_at, row_count, use_records

# A point that rounding has moved this share of the cube's side out of it still counts as inside.
_ROUNDING = 5e-6

T = TypeVar("T")

# Up to here, the entries of a 3x3x3 table can be counted in int32.
_MAX_LEAVES = 2**26


class SymbolicPlacement(NamedTuple):
    """Where the points lie in the octree's cube, and where the cube lies. All are float64."""

    position: Tensor  # (N, 3), in cell units, from 0 to 2^depth
    corner: Tensor  # (3,), in the cloud's units
    cell_size: Tensor  # ()


def on_lattice(xyz: Tensor, depth: int, voxel_size: float) -> SymbolicPlacement:
    """With the leaves' faces on multiples of `voxel_size`. A cloud that is too wide is refused."""
    size = torch.tensor(voxel_size, dtype=torch.float64)
    scaled = xyz / size
    first = scaled.floor().amin(0)
    cells = scaled.floor() - first
    reason = f"the cloud spans more than {2**depth} cells of {voxel_size:g}: cut it into tiles"
    position = refusing(below(scaled - first, cells + 1), (cells >= 2**depth).any(), reason)
    return SymbolicPlacement(position, first * size, size)


def filling_cube(xyz: Tensor, depth: int) -> SymbolicPlacement:
    """Centred, and spanning the cube along its longest side."""
    low, high = xyz.amin(0), xyz.amax(0)
    side = (high - low).amax(0)
    side = side.where(side > 0, 1.0)
    margin = (side - (high - low)) / 2
    position = ((xyz - low + margin) / side).clamp(0, 1) * 2**depth
    return SymbolicPlacement(position, low - margin, side / 2**depth)


def in_box(xyz: Tensor, depth: int, box: Box, reason: str) -> SymbolicPlacement:
    """In a cube that is fixed. A cloud with a point outside it is refused for this `reason`."""
    grid = grid_of(box, depth)
    position = in_cells(xyz, grid)
    is_outside = ((position / 2**depth - 0.5).abs() > 0.5 + _ROUNDING).any()
    numbers = torch.tensor(grid, dtype=torch.float64)
    position = refusing(position.clamp(0, 2**depth), is_outside, reason)
    return SymbolicPlacement(position, numbers[:3], numbers[3])


def query_points(position: Tensor, depth: int) -> Tensor:
    """`Octree.query_points` for positions in cell units."""
    return torch.nn.functional.pad(queries_at(position, depth), (0, 1))


def below(position: Tensor, face: Tensor) -> Tensor:
    """Steps back what lies on its cell's upper `face`, as `kept_in_cell` does."""
    # ONNX has no nextafter, but for a positive number this difference rounds to the one before it.
    # As a single product it would be lost, since onnxruntime takes the factor for 1.
    return torch.minimum(position, face - face * (torch.finfo(face.dtype).eps / 2))


@torch.library.custom_op("ocnn::refusing", mutates_args=())
def refusing(value: Tensor, condition: Tensor, reason: str) -> Tensor:
    """`value`, unless the scalar `condition` is true. Then it raises an error with the `reason`.

    Neither PyTorch nor ONNX has an operator that makes an exported graph fail.
    """
    if condition:
        raise ValueError(reason)
    return value.clone()


@refusing.register_fake
def _(value: Tensor, condition: Tensor, reason: str) -> Tensor:
    return torch.empty_like(value)


class SymbolicOctree(Octree):
    """What `Octree.build_octree` makes of one cloud, in operators that ONNX has.

    Args:
        dtype: That of the leaves' mean positions.
    """

    def __init__(
        self,
        cloud: Points,
        placed: SymbolicPlacement,
        depth: int,
        full_depth: int,
        dtype: torch.dtype,
    ) -> None:
        # `Octree.__init__` would store the counts, which are properties here.
        self.depth, self.full_depth, self.start_depth = depth, full_depth, 0
        self.batch_size, self.device, self._placed = 1, cloud.device, placed
        cells = placed.position.long().clamp(0, 2**depth - 1)
        leaves, leaf_of_point = _unique(_keys_of(cells, depth))
        use_records(self, _levels(leaves, depth, full_depth))
        self.leaf_of_point = leaf_of_point

        def total(values: Tensor) -> Tensor:
            zeros = values.new_zeros(leaves.shape[0], values.shape[1])
            return zeros.scatter_add(0, leaf_of_point[:, None].expand_as(values), values)

        coarser: list[Any] = [None] * depth
        sizes = total(torch.ones_like(cells[:, :1]))
        mean = (total(placed.position) / sizes).to(dtype)
        # All the points of a leaf write the same cell.
        index = leaf_of_point[:, None].expand_as(cells)
        corner = cells.new_zeros(leaves.shape[0], 3).scatter(0, index, cells)
        normals, features = cloud.normals, cloud.features
        self.points = [*coarser, below(mean, (corner + 1).to(dtype))]
        self.normals = [*coarser, None if normals is None else normalize(total(normals))]
        self.features = [*coarser, None if features is None else total(features) / sizes]

    def cell_centers(self, depth: int, nempty: bool = False) -> Tensor:
        cells = torch.stack(self.xyzb(depth, nempty)[:3], 1).double()
        size = self._placed.cell_size * 2 ** (self.depth - depth)
        return self._placed.corner + (cells + 0.5) * size

    def _counts(self, nempty: bool) -> Tensor:
        rows = (row_count(self, depth, nempty) for depth in range(self.depth + 1))
        return torch.cat([torch.full((1,), count) for count in rows])

    def _no_boxes(self) -> NoReturn:
        raise ValueError("the corner of the cube depends on the cloud; use octree.cell_centers")

    # As properties, these are in the graph only if the model reads them.
    nnum: Any = property(lambda self: self._counts(False))
    nnum_nempty: Any = property(lambda self: self._counts(True))
    batch_nnum: Any = property(lambda self: self.nnum[:, None])
    batch_nnum_nempty: Any = property(lambda self: self.nnum_nempty[:, None])
    _boxes: Any = property(_no_boxes)


class _SymbolicRecord(LevelRecord):
    """A level that layers use as in eager mode, so that the building of its tables is traced."""

    symbolic = counted = True

    def __init__(
        self, depth: int, keys: Tensor, nempty_index: Tensor, parent: LevelRecord | None
    ) -> None:
        self.depth, self.keys, self.parent, self.token = depth, keys, parent, object()
        self.nempty_count = nempty_index.shape[0]
        ranks = torch.arange(self.nempty_count, dtype=torch.int32)
        self.children = torch.full_like(keys, -1, dtype=torch.int32).scatter(0, nempty_index, ranks)
        self.cache: Any = _Cache()
        # Finding these rows again would give their count a second symbol.
        self.derive("nempty_index", lambda: nempty_index)
        if parent is None:  # The root is its own only neighbour, which saves tracing a search.
            table = torch.tensor([[-1] * 13 + [0] + [-1] * 13], dtype=torch.int32)
            self.derive(("neighbors", named_geometry("333"), True), lambda: table)

    def is_unedited(self) -> bool:
        return True


class _Cache:
    """A `TensorCache` that also keeps traced tensors. It does not outlive the trace."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        if key not in self._values:
            self._values[key] = build(*args)
        return self._values[key]

    def peek(self, key: Hashable) -> Any:
        return self._values.get(key)


def _levels(leaves: Tensor, depth: int, full_depth: int) -> dict[int, LevelRecord]:
    """Every level, from the sorted keys of the non-empty leaves."""
    occupied, nempty_index = {depth: leaves}, {}
    for d in range(depth, full_depth, -1):
        occupied[d - 1], parent = _unique(occupied[d] >> 3)
        nempty_index[d] = parent * 8 + (occupied[d] & 7)
    nempty_index[full_depth] = occupied[full_depth]  # In a full level, a node's key is its row.

    levels: dict[int, LevelRecord] = {}
    for d in range(depth + 1):
        if d <= full_depth:
            keys = torch.arange(8**d)
        else:
            keys = (occupied[d - 1][:, None] * 8 + torch.arange(8)).flatten()
        levels[d] = _SymbolicRecord(d, keys, nempty_index.get(d, keys), levels.get(d - 1))
    return levels


def _keys_of(cells: Tensor, depth: int) -> Tensor:
    """`xyz2key` in three operators, where its shifts and masks would take fifty."""
    # Read as octal digits, the bits of a number lie three apart.
    spread = torch.tensor([int(f"{coordinate:b}", 8) for coordinate in range(2**depth)])
    return (spread[cells] * torch.tensor([4, 2, 1])).sum(1)


def _unique(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in ascending order, and the position of each key among them."""
    distinct, position = torch.unique(keys, return_inverse=True)
    private.check(distinct.shape[0] >= 1)
    private.check(distinct.shape[0] <= _MAX_LEAVES)
    return distinct, position
