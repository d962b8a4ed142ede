"""An octree as plain data, for pickling, copying and moving. Neighbour tables are left out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ocnn.octree._cells import FORMAT_VERSION, check_format
from ocnn.octree._levels.record import LevelRecord
from ocnn.octree._levels.store import LevelStore, built_depths, follows_parent, level_record
from ocnn.octree._levels.writing import COUNTS, TENSOR_LISTS, read_level, store_level

_SETTINGS = ("depth", "full_depth", "batch_size", "start_depth", "device", "_boxes")
# Attributes that ocnn 2.x saved, and that are now computed on demand.
_COMPUTED = (
    *("neighs", "nempty_masks", "nempty_indices", "nempty_neighs"),
    *("lut_parent", "lut_child", "lut_kernel"),
)
_POINT_LOOKUPS = ("leaf_of_point", "query_points")
_CACHES = ("_records", "_neighs", "_pending_neighs")


def get_state(octree: LevelStore, with_extras: bool = True) -> dict[str, Any]:
    """The state as lists, numbers and tensors. Extras are attributes that the user has added."""
    names = vars(octree) if with_extras else (*_SETTINGS, *TENSOR_LISTS, *COUNTS, *_POINT_LOOKUPS)
    state = {name: getattr(octree, name) for name in names if name not in _CACHES}
    built = built_depths(octree)
    filled = {depth for depth, table in enumerate(octree._neighs) if table is not None}
    return state | {
        "_format": FORMAT_VERSION,
        "_counted": [depth for depth in built if level_record(octree, depth).counted],
        "_linked": [depth for depth in built if follows_parent(octree, depth)],
        "_with_neighs": sorted(filled | octree._pending_neighs),
    }


def compacted(state: dict[str, Any]) -> dict[str, Any]:
    """Copies the levels that are views of a shared buffer, as each would pickle all of it."""

    def compact(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.untyped_storage().nbytes() <= tensor.nbytes:
            return tensor
        return tensor.clone()

    return state | {name: list(map(compact, state[name])) for name in ("keys", "children")}


def set_state(
    octree: LevelStore, state: dict[str, Any], convert: Callable[[Tensor], Tensor]
) -> None:
    """Fills `octree` from a state of any version, passing the levels' tensors through `convert`."""
    from_2x = "_format" not in state
    state = _upgraded(state) if from_2x else dict(state)
    check_format(state.pop("_format"), "octree")
    counted, linked = state.pop("_counted"), state.pop("_linked")
    state["_pending_neighs"] = set(state.pop("_with_neighs"))
    state["_neighs"], state["_records"] = [None] * len(state["keys"]), {}
    for name in TENSOR_LISTS:
        state[name] = [None if tensor is None else convert(tensor) for tensor in state[name]]
    for name in _POINT_LOOKUPS:
        state[name] = None if state.get(name) is None else convert(state[name])
    for name in COUNTS:  # torch.load's map_location moves these too, but they belong on the host.
        state[name] = state[name].to("cpu", torch.int64, copy=True)
    vars(octree).update(state)

    for depth in built_depths(octree):
        keys, children = octree.keys[depth], octree.children[depth]
        octree.device = keys.device
        nempty_count = int(octree.nnum_nempty[depth]) if depth in counted else None
        parent = octree._records[depth - 1] if depth in linked else None
        octree._records[depth] = LevelRecord(depth, keys, children, nempty_count, parent)
        if from_2x:  # Count again: ocnn 2.x fills the counts per sample only when it merges.
            store_level(octree, depth, read_level(octree, depth))


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Converts the state of an octree saved by ocnn 2.x to the current format."""
    by_sample = torch.zeros(len(old["keys"]), int(old["batch_size"]), dtype=torch.int64)
    return {name: value for name, value in old.items() if name not in _COMPUTED} | {
        "start_depth": old.get("start_depth", 0),
        "batch_size": int(old["batch_size"]),
        "device": torch.device(old["device"]),
        "batch_nnum": by_sample,
        "batch_nnum_nempty": by_sample,
        "_boxes": old.get("_boxes"),
        "_format": FORMAT_VERSION,
        "_counted": [],
        "_linked": [],
        "_with_neighs": [d for d, t in enumerate(old.get("neighs", ())) if t is not None],
    }
