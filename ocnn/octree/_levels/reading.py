"""Reading levels: finding their nodes, and turning those into network input, points or centres.

A search gives an int64 row, or -1 where there is no node. A *signal* is one of the octree's
per-node attributes `points`, `normals` and `features`.
"""

import torch
from torch import Tensor

from ocnn._runtime import needs_grad
from ocnn._support import ShapeError
from ocnn.octree._cells import (
    CELL_UNITS,
    UNIT_BOX,
    Grid,
    find_keys,
    from_cells,
    in_cells,
    sample_bits,
)
from ocnn.octree._levels.neighbors import nempty_rows
from ocnn.octree._levels.record import LevelRecord
from ocnn.octree._levels.store import LevelStore, level_keys, level_record, nempty_index, row_count
from ocnn.octree.points import Points
from ocnn.octree.shuffled_key import key2xyz, xyz2key

# The letters of `get_input_feature` that need each signal.
_LETTERS_OF_SIGNAL = {"normals": set("ND"), "points": set("DLP"), "features": set("F")}


def rows_of_keys(level: LevelRecord, query: Tensor, nempty: bool) -> Tensor:
    """The node with each int64 key."""
    if level.suits_kernels():
        from ocnn.octree._triton import search_keys

        return search_keys(level.keys, level.children, query, nempty)
    rows = find_keys(level.keys, query)
    return nempty_rows(rows, level.ranks()) if nempty else rows


def rows_of_cells(level: LevelRecord, query: Tensor, nempty: bool) -> Tensor:
    """The node at each (x, y, z, sample) of `query` (N, 4), in cell units modulo 2^depth."""
    if level.suits_kernels():
        from ocnn.octree._triton import search_points

        return search_points(
            level.keys, level.children, level.depth, query, CELL_UNITS, nempty, "wrap"
        )
    keys = _keys_of(query[:, :3].long(), query[:, 3], level.depth)
    if query.is_floating_point():
        keys.masked_fill_(~query.isfinite().all(1), -1)
    return rows_of_keys(level, keys, nempty)


def rows_of_points(
    level: LevelRecord, query: Tensor, grid: Grid, nempty: bool, clamp: bool
) -> Tensor:
    """The node that holds each (x, y, z, sample) of `query` (N, 4).

    The cube's upper boundary counts as inside. With `clamp`, a point outside the cube is moved to
    the boundary. Without it, such a point finds no node.
    """
    if level.suits_kernels():
        from ocnn.octree._triton import search_points

        return search_points(
            level.keys,
            level.children,
            level.depth,
            query,
            grid,
            nempty,
            "clamp" if clamp else "miss",
        )
    position, depth = in_cells(query.detach()[:, :3], grid), level.depth
    inside = position.clamp(0, 2**depth)
    keys = _keys_of(inside.long().clamp_(0, 2**depth - 1).to(query.device), query[:, 3], depth)
    unmatched = position.isnan() if clamp else inside != position
    return rows_of_keys(level, keys.masked_fill_(unmatched.any(1).to(query.device), -1), nempty)


def _keys_of(cells: Tensor, sample: Tensor, depth: int) -> Tensor:
    x, y, z = cells.unbind(1)
    return xyz2key(x, y, z, depth=depth) | sample_bits(sample)


def _leaf_signal(octree: LevelStore, name: str) -> Tensor | None:
    signal, rows = getattr(octree, name)[octree.depth], row_count(octree, octree.depth, True)
    if signal is not None and (signal.dim() != 2 or signal.shape[0] != rows):
        raise ShapeError(
            f"octree.{name}[{octree.depth}] has shape {tuple(signal.shape)}, but depth "
            f"{octree.depth} has {rows} non-empty nodes; assign one row for each (nempty=True)"
        )
    return signal


def input_feature(octree: LevelStore, feature: str, nempty: bool) -> Tensor:
    if not isinstance(feature, str):
        raise TypeError(f"feature must be a string such as 'ND', got {feature!r}")
    letters, depth = set(feature.upper()), octree.depth
    if not letters or not letters <= set("NDLPF"):
        raise ValueError(f"feature must be made of the letters N, D, L, P and F, got {feature!r}")
    nodes = row_count(octree, depth, False)

    def signal(name: str) -> Tensor:
        values = _leaf_signal(octree, name)
        if values is None:
            raise ValueError(
                f"feature {feature!r} needs {name}, and the octree has none at depth {depth}; "
                f"build it from Points that have {name}, or choose other letters"
            )
        return values

    signals = {name: signal(name) for name, uses in _LETTERS_OF_SIGNAL.items() if letters & uses}
    level = level_record(octree, depth)
    # If the stored rows only need to be concatenated, PyTorch is as fast and compiles nothing.
    only_copies = nempty and "points" not in signals
    if not only_copies and level.suits_kernels() and _suit_kernel(signals, level.keys.device):
        from ocnn.octree._triton import assemble_input

        return assemble_input(letters, signals, level.children, level.depth, nempty)

    def offset() -> Tensor:
        return signals["points"].frac() - 0.5

    channels = {
        "N": lambda: signals["normals"],
        "D": lambda: (offset() * signals["normals"]).sum(1, keepdim=True),
        "L": offset,
        "P": lambda: signals["points"] * 2.0 ** (1 - depth) - 1,
        "F": lambda: signals["features"],
    }
    parts = {letter: make() for letter, make in channels.items() if letter in letters}
    data = torch.cat(list(parts.values()), 1)
    # Georeferenced coordinates need float64, but should not promote float32 normals and features.
    stored = {parts[letter].dtype for letter in letters & set("NF")}
    if data.dtype == torch.float64 and stored and torch.float64 not in stored:
        data = data.float()
    if data.dtype == torch.float64 and octree.leaf_of_point is not None:
        # `from_points` stores float64 positions whatever the dtype of its input.
        data = data.to(torch.get_default_dtype())
    if nempty:
        return data
    return data.new_zeros(nodes, data.shape[1]).index_copy_(0, nempty_index(level), data)


def _suit_kernel(signals: dict[str, Tensor], device: torch.device) -> bool:
    """Whether the Triton kernel accepts these signals. The user may have assigned any tensor."""
    return all(
        values.dtype == torch.float32
        and values.device == device
        and (name == "features" or values.shape[1] == 3)
        and not needs_grad(values)
        for name, values in signals.items()
    )


def leaf_points(octree: LevelStore, rescale: bool) -> Points:
    depth = octree.depth
    *xyz, sample = key2xyz(level_keys(octree, depth, True), depth)
    means = _leaf_signal(octree, "points")
    points = torch.stack(xyz, 1) + 0.5 if means is None else means
    if rescale and octree._boxes is not None:
        # Use the dtype of the stored means. Leaves that were grown later have no means of their
        # own, but need the same precision.
        like = next((stored for stored in reversed(octree.points) if stored is not None), points)
        points = from_cells(points, sample, octree._boxes, depth).to(like.dtype).to(like.device)
    elif rescale:
        points = points * 2.0 ** (1 - depth) - 1
    normals, features = _leaf_signal(octree, "normals"), _leaf_signal(octree, "features")
    return Points(points, normals, features, batch_id=sample, batch_size=octree.batch_size)


def cell_centers(octree: LevelStore, depth: int, nempty: bool) -> Tensor:
    *xyz, sample = key2xyz(level_keys(octree, depth, nempty), depth)
    boxes = octree._boxes or [UNIT_BOX] * octree.batch_size
    return from_cells(torch.stack(xyz, 1).float() + 0.5, sample, boxes, depth)
