"""The buffers that a graph reads a call's arguments from, and the octree that stands on them."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from ocnn._graphs.call import Call
from ocnn._graphs.capacity import Extent
from ocnn._graphs.refusal import NotGraphable
from ocnn.octree import Octree
from ocnn.octree._core import PaddedLevels

_Getter = Callable[[Octree], Tensor]


class Buffer:
    """Holds one tensor after another at one address, each followed by zeros."""

    def __init__(self, like: Tensor, rows: int | None) -> None:
        """With `rows` None, the tensors all have the shape of `like`."""
        self.tensor = like.new_zeros(like.shape if rows is None else (rows, *like.shape[1:]))
        self._rows_in_use = None if rows is None else 0

    def load(self, source: Tensor | None) -> None:
        """Call it without gradients. None stands for zeros."""
        if source is None:
            self.tensor.zero_()
        elif self._rows_in_use is None:
            self.tensor.copy_(source)
        else:
            rows = source.shape[0]
            self.tensor[:rows].copy_(source)
            if rows < self._rows_in_use:
                self.tensor[rows : self._rows_in_use].zero_()
            self._rows_in_use = rows


class PaddedInputs:
    """Room for the arguments of every call of one kind whose counts are below `capacities`."""

    def __init__(self, call: Call, capacities: list[int]) -> None:
        self.capacities = capacities
        self.counts = torch.empty(len(capacities), dtype=torch.int32, device=call.device)
        level_capacities, batch_size = capacities[: len(call.depths) + 1], call.octree.batch_size
        self.levels = PaddedLevels(call.depths, level_capacities, batch_size, call.device)
        self.tensors = {i: self.buffer(t, call.extents.get(i)) for i, t in call.tensors.items()}
        # What the model has asked the octree for, other than its levels.
        self.signals: dict[Hashable, tuple[_Getter, Buffer]] = {}
        self.load(call)

    def buffer(self, like: Tensor, extent: Extent | None) -> Buffer:
        return Buffer(like, None if extent is None else extent.rows(self.capacities))

    @torch.no_grad()
    def load(self, call: Call) -> None:
        counts = torch.tensor(call.counts, dtype=torch.int32, device="cpu")
        self.counts.copy_(counts, non_blocking=True)
        self.levels.load(call.octree)
        for position, buffer in self.tensors.items():
            buffer.load(call.leaves[position])
        for get, buffer in self.signals.values():
            buffer.load(get(call.octree))

    def arguments(self, call: Call, tensors: dict[int, Tensor]) -> tuple[tuple, dict[str, Any]]:
        """The call's arguments with these tensors, and with a padded octree that has no tables."""
        octree = PaddedOctree(self, call)
        leaves = [
            octree if leaf is call.octree else tensors.get(position, leaf)
            for position, leaf in enumerate(call.leaves)
        ]
        return tree_unflatten(leaves, call.structure)


class PaddedOctree(Octree):
    """Stands for a call's octree. It refuses whatever a graph could not redo for another one."""

    def __init__(self, inputs: PaddedInputs, call: Call) -> None:
        records = inputs.levels.records()
        levels = [records.get(depth) for depth in range(len(call.octree.keys))]
        settings = ("depth", "full_depth", "start_depth", "batch_size", "device")
        vars(self).update(
            {name: getattr(call.octree, name) for name in settings},
            keys=tuple(level and level.keys for level in levels),
            children=tuple(level and level.children for level in levels),
            _records=records,
            _neighs=[None] * len(levels),
            _pending_neighs=set(),
            _inputs=inputs,
            _call=call,
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotGraphable(f"it reads octree.{name}, which changes from call to call")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise NotGraphable(f"it sets octree.{name}")

    def octree_split(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotGraphable("it grows its octree")

    octree_grow = octree_grow_full = build_octree = merge_octrees = octree_split

    def get_input_feature(self, feature: str, nempty: bool = False) -> Tensor:
        above = self.depth - vars(self)["_call"].depths.start
        extent = Extent(above + 1) if nempty else Extent(above, 8 if above else 1)
        return self._signal(
            (feature, nempty), lambda o: o.get_input_feature(feature, nempty), extent
        )

    @property
    def query_points(self) -> Tensor | None:  # type: ignore[override]
        return self._of_points("query_points")

    @property
    def leaf_of_point(self) -> Tensor | None:  # type: ignore[override]
        return self._of_points("leaf_of_point")

    def _of_points(self, name: str) -> Tensor | None:
        extent = vars(self)["_call"].points_extent
        return extent and self._signal(name, lambda octree: getattr(octree, name), extent)

    def _signal(self, key: Hashable, get: _Getter, extent: Extent) -> Tensor:
        """What `get` gives for the true octree, which from now on is loaded for every call."""
        inputs, call = vars(self)["_inputs"], vars(self)["_call"]
        if key not in inputs.signals:
            signal = get(call.octree)
            if signal.requires_grad:
                raise NotGraphable("it takes features from its octree that need gradients")
            inputs.signals[key] = get, inputs.buffer(signal, extent)
            inputs.signals[key][1].load(signal)
        # A copy, because the model is free to edit new features in place.
        tensor = inputs.signals[key][1].tensor
        return tensor if isinstance(key, str) else tensor.clone()
