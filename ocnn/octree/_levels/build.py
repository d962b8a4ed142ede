"""Builds the levels of an octree from points, or those of a batch from its samples' octrees.

The points are sorted once, by a *code*: the key with the sample index moved down to sit right above
the cell's bits. Shifting a leaf's code gives the code of any ancestor, so one pass builds all
sparse levels, with a number of launches that does not depend on the depth. The host synchronises
twice, to read the number of leaves and the sizes of the levels.

That is the PyTorch route. `_triton.levels` gives the same levels with one synchronisation.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, pad

from ocnn._runtime import Route, choose_route, needs_grad
from ocnn._support import find_true, float64_device, float_dtype, sum_dtype, upload, widened
from ocnn.octree._cells import (
    BATCH_SHIFT,
    Box,
    Grouping,
    LevelData,
    as_batch_size,
    batch_id_error,
    check_level_size,
    child_keys,
    grid_of,
    in_cells,
    invalid_batch_ids,
    kept_in_cell,
    report_strays,
    spread,
)
from ocnn.octree._levels.store import (
    LevelStore,
    built_depths,
    follows_parent,
    level_record,
    row_count,
)
from ocnn.octree._levels.writing import SIGNALS, full_level
from ocnn.octree.points import Points, _concatenate


class _Leaves(NamedTuple):
    codes: Tensor  # (M,), ascending
    grouping: Grouping
    position: Tensor  # (N, 3), in cell units


class Built(NamedTuple):
    levels: dict[int, LevelData]
    signals: dict[str, Tensor]  # of the finest level
    leaf_of_point: Tensor


def build(cloud: Points, box: Box, depth: int, full_depth: int, start_depth: int) -> Built:
    """Levels `start_depth` to `depth` of a cloud's octree, and the means in its leaves."""
    xyz = cloud.points
    if (device := float64_device(xyz.device)) != xyz.device:
        return _moved(build(cloud.to(device), box, depth, full_depth, start_depth), xyz.device)
    suits_kernels = cloud.npt and xyz.is_floating_point() and not needs_grad(xyz)
    if suits_kernels and choose_route(xyz.device) is Route.TRITON:
        return _build_with_kernels(cloud, box, depth, full_depth, start_depth)
    leaves = _find_leaves(cloud, depth, box)
    levels = _build_levels(leaves.codes, depth, full_depth, start_depth, cloud.batch_size)
    signals = {"points": _mean_position(leaves, sum_dtype(xyz.dtype), depth)}
    for name, values in _fields(cloud).items():
        signals[name] = _field_mean(name, values, leaves.grouping)
    return Built(levels, signals, leaves.grouping.of_point)


def _moved(built: Built, device: torch.device) -> Built:
    levels = {
        depth: level._replace(keys=level.keys.to(device), children=level.children.to(device))
        for depth, level in built.levels.items()
    }
    signals = {name: signal.to(device) for name, signal in built.signals.items()}
    return Built(levels, signals, built.leaf_of_point.to(device))


def _build_with_kernels(
    cloud: Points, box: Box, depth: int, full_depth: int, start_depth: int
) -> Built:
    from ocnn.octree._triton import build_levels, leaf_means, load_common_kernels

    xyz, grid = widened(cloud.points).contiguous(), grid_of(box, depth)
    load_common_kernels(xyz.device, xyz.dtype)
    levels, grouping = build_levels(cloud, xyz, box, depth, full_depth, start_depth)
    signals = {"points": leaf_means("points", xyz, grouping, grid, depth)}
    for name, values in _fields(cloud).items():
        if needs_grad(values):
            signals[name] = _field_mean(name, values, grouping)
        else:
            means = leaf_means(name, widened(values), grouping, grid, depth)
            signals[name] = means.to(float_dtype(values))
    return Built(levels, signals, grouping.of_point)


def _fields(cloud: Points) -> dict[str, Tensor]:
    fields = {"normals": cloud.normals, "features": cloud.features}
    return {name: values for name, values in fields.items() if values is not None}


def _find_leaves(cloud: Points, depth: int, box: Box) -> _Leaves:
    """Groups the points by cell. Those outside the box go to the nearest cell."""
    side = 2**depth
    position = in_cells(cloud.points, grid_of(box, depth))
    leaves, (lowest, highest) = _group_by_cell(cloud, position, depth)
    if lowest >= 0 and highest <= side:  # False for NaN too.
        return leaves
    # A box computed from the points themselves may miss them by a rounding error.
    outside = ((position.detach() / side - 0.5).abs() > 0.5 + 1e-12).any(1)
    non_finite = ~cloud.points.isfinite().all(1)
    report_strays(cloud.points, int(non_finite.sum()), int(outside.sum()), box, stacklevel=6)
    return _group_by_cell(cloud, position.clamp(0, side), depth)[0]


def _group_by_cell(cloud: Points, position: Tensor, depth: int) -> tuple[_Leaves, list[float]]:
    """Returns the leaves, and the minimum and maximum of `position`, with one synchronisation."""
    x, y, z = spread(_cells(position, depth)).unbind(1)
    codes = z.add(y, alpha=2).add_(x, alpha=4)
    checks = list((position.detach() if cloud.npt else position.new_zeros(1)).aminmax())
    if cloud.batch_id is not None:
        checks.append(invalid_batch_ids(cloud.batch_id, cloud.batch_size).double())
        codes.add_(cloud.batch_id.flatten().long(), alpha=8**depth)
    if cloud.batch_size * 8**depth <= 2**31:
        codes = codes.int()  # This halves the passes of the radix sort.

    codes, order = codes.sort(stable=True)
    starts_leaf = codes != codes.roll(1)
    starts_leaf[:1].fill_(True)
    count, lowest, highest, *bad_ids = torch.stack([starts_leaf.sum().double(), *checks]).tolist()
    if any(bad_ids):
        raise batch_id_error(int(bad_ids[0]), cloud.batch_size)

    starts = find_true(starts_leaf, int(count))
    of_point = torch.empty_like(order).scatter_(0, order, starts_leaf.cumsum(0).sub_(1))
    offsets = pad(starts, (0, 1), value=len(order))
    grouping = Grouping(order, offsets, of_point)
    return _Leaves(codes.index_select(0, starts).long(), grouping, position), [lowest, highest]


def _cells(position: Tensor, depth: int) -> Tensor:
    """The cell of each position. The upper boundary is in the last cell, and even NaN gets one."""
    return position.long().clamp_(0, 2**depth - 1)


def _build_levels(
    leaf_codes: Tensor, depth: int, full_depth: int, start_depth: int, batch_size: int
) -> dict[int, LevelData]:
    """Levels `start_depth` to `depth` of the octree that has the given occupied leaves."""
    device = leaf_codes.device
    levels = {d: full_level(d, batch_size, device) for d in range(start_depth, full_depth + 1)}
    top = max(full_depth, start_depth - 1)
    nodes = _occupied_nodes(leaf_codes, depth, top, batch_size)
    sizes = [sum(counts) for counts in nodes.counts]

    if top in levels:  # In a full level, a node's code is its row.
        children = torch.full_like(levels[top].children, -1)
        children.scatter_(0, nodes.codes[: sizes[0]], nodes.ranks[: sizes[0]])
        levels[top] = levels[top]._replace(children=children, nempty_nodes=nodes.counts[0])
    if top == depth:
        return levels

    # Each non-empty node above the leaves has eight children in the next level.
    level_sizes = [8 * size for size in sizes[:-1]]
    check_level_size(max(level_sizes))
    keys = child_keys(nodes.keys[: sum(sizes[:-1])])
    children = torch.full_like(keys, -1, dtype=torch.int32)
    rows = (nodes.codes[sizes[0] :] & 7).add_(nodes.parents, alpha=8)
    children.scatter_(0, rows, nodes.ranks[sizes[0] :])
    # Copy the parts. Views would share one version counter, which is how edits are detected, and
    # pickling any of them would save the whole buffer.
    level_keys = torch.ops.aten.split_with_sizes_copy(keys, level_sizes)
    level_children = torch.ops.aten.split_with_sizes_copy(children, level_sizes)
    for i, (above, here) in enumerate(zip(nodes.counts, nodes.counts[1:], strict=False)):
        counts = [8 * count for count in above]
        levels[top + 1 + i] = LevelData(level_keys[i], level_children[i], counts, here, True)
    return levels


class _Nodes(NamedTuple):
    """The occupied nodes of several levels, the coarsest level first."""

    codes: Tensor
    keys: Tensor
    ranks: Tensor  # int32, the position within the node's level
    parents: Tensor  # the parent's position in this list, for nodes below the first level
    counts: list[list[int]]  # by level and sample


def _occupied_nodes(leaf_codes: Tensor, depth: int, top: int, batch_size: int) -> _Nodes:
    device, leaves = leaf_codes.device, leaf_codes.shape[0]
    shifts = torch.arange(3 * (depth - top), -1, -3, device=device)
    samples = leaf_codes >> 3 * depth

    # starts_node[l, i] says whether leaf i is the first leaf of its ancestor in level top + l.
    starts_node = (leaf_codes ^ leaf_codes.roll(1)) >= (1 << shifts)[:, None]
    starts_node[:, :1].fill_(True)
    starts_node = starts_node.flatten()
    nodes_before = pad(starts_node, (1, 0)).cumsum(0)

    sample_starts = torch.searchsorted(samples, torch.arange(batch_size + 1, device=device))
    level_starts = torch.arange(len(shifts), device=device)[:, None] * leaves
    bounds = nodes_before.take(level_starts + sample_starts)
    counts = bounds.diff().tolist()

    total = sum(map(sum, counts))
    position = find_true(starts_node, total)
    level = position // max(leaves, 1)
    leaf = position.sub(level, alpha=leaves)
    shift, leaf_code = shifts.take(level), leaf_codes.take(leaf)
    keys = ((leaf_code & 8**depth - 1) >> shift).add_(samples.take(leaf), alpha=1 << BATCH_SHIFT)
    ranks = torch.arange(total, device=device) - bounds[:, 0].take(level)
    parents = nodes_before.take(position[sum(counts[0]) :] - (leaves - 1)) - 1
    return _Nodes(leaf_code >> shift, keys, ranks.int(), parents, counts)


class _LeafSum(torch.autograd.Function):
    """Sums rows by leaf in a fixed order, which `index_add` does not do on a GPU.

    It has its own backward pass, because that of `embedding_bag` sorts the indices again and is not
    differentiable.
    """

    @staticmethod
    def forward(values: Tensor, order: Tensor, offsets: Tensor, of_point: Tensor) -> Tensor:
        # On a CPU index_add keeps the order too, and in float64 it is seven times as fast.
        if not values.numel() or (values.is_cpu and values.dtype == torch.float64):
            sums = values.new_zeros(len(offsets) - 1, values.shape[1])
            return sums.index_add_(0, of_point, values)
        return embedding_bag(order, values.detach().contiguous(), offsets[:-1], mode="sum")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # Save a copy, since `build_octree` returns this tensor and the caller may edit it.
        ctx.of_point = inputs[3].clone() if inputs[0].requires_grad else None

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad.index_select(0, ctx.of_point), None, None, None


def _mean_position(leaves: _Leaves, dtype: torch.dtype, depth: int) -> Tensor:
    order, offsets, _ = leaves.grouping
    mean = (_LeafSum.apply(leaves.position, *leaves.grouping) / offsets.diff()[:, None]).to(dtype)
    first_points = order.index_select(0, offsets[:-1])
    corner = _cells(leaves.position.index_select(0, first_points), depth).to(dtype)
    # The mean must stay inside its cell, because input features use its fractional part as the
    # position within the cell.
    return kept_in_cell(mean, corner)


def _field_mean(name: str, values: Tensor, grouping: Grouping) -> Tensor:
    """The unit normal or the mean feature of each leaf."""
    total = _LeafSum.apply(widened(values), *grouping)
    mean = normalize(total) if name == "normals" else total / grouping.offsets.diff()[:, None]
    return mean.to(float_dtype(values))


def check_mergeable(octrees: Sequence[LevelStore]) -> None:
    as_batch_size(len(octrees))
    expected = _settings(octrees[0])
    for i, octree in enumerate(octrees):
        if octree.batch_size != 1:
            raise ValueError(
                f"octree {i} is already a batch (batch_size={octree.batch_size}); "
                "only octrees of one sample can be merged"
            )
        for name, value in _settings(octree).items():
            if value != expected[name]:
                raise ValueError(
                    f"octrees to merge must agree in {name}, but octree 0 has {expected[name]} "
                    f"and octree {i} has {value}"
                )


def _settings(octree: LevelStore) -> dict[str, object]:
    built = built_depths(octree)
    if not built:
        raise ValueError("an octree to merge is not built yet; call build_octree on it first")
    return {
        "depth": octree.depth,
        "full_depth": octree.full_depth,
        "start_depth": octree.start_depth,
        "device": octree.keys[built[0]].device,
        "built depths": built,
    }


def merged_level(octrees: Sequence[LevelStore], depth: int) -> LevelData:
    records = [level_record(octree, depth) for octree in octrees]
    nodes = [record.keys.shape[0] for record in records]
    nempty_nodes = [row_count(octree, depth, True) for octree in octrees]
    check_level_size(sum(nodes))
    keys = torch.cat([record.keys for record in records])
    children = torch.cat([record.ranks() for record in records]).int()

    first_ranks = [0, *accumulate(nempty_nodes[:-1])]
    sizes, offsets = upload([nodes, first_ranks], torch.int32, keys.device)
    sample = torch.repeat_interleave(sizes, output_size=len(keys))
    keys.add_(sample.long(), alpha=1 << BATCH_SHIFT)
    children.add_(offsets.index_select(0, sample).mul_(children >= 0))
    linked = all(follows_parent(octree, depth) for octree in octrees)
    return LevelData(keys, children, nodes, nempty_nodes, linked)


def merged_signals(octrees: Sequence[LevelStore], depth: int) -> dict[str, Tensor | None]:
    rows = [row_count(octree, depth, True) for octree in octrees]
    return {
        name: _concatenate(name, [getattr(octree, name)[depth] for octree in octrees], rows)
        for name in SIGNALS
    }


def merged_point_lookups(
    octrees: Sequence[LevelStore],
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """`leaf_of_point` and `query_points` of the batch, if all of its samples have them."""
    leaves, queries = [], []
    start: Tensor | int = 0
    for index, octree in enumerate(octrees):
        if octree.leaf_of_point is None or octree.query_points is None:
            return None, None
        leaves.append(octree.leaf_of_point + start)
        queries.append(pad(octree.query_points[:, :3], (0, 1), value=index))
        # The node count at `octree.depth` would be wrong if the octree has grown deeper since it
        # was built from its points.
        if len(leaves[-1]):
            start = leaves[-1].max() + 1
    return torch.cat(leaves), torch.cat(queries)
