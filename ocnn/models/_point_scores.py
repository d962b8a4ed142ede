"""The end of a segmentation model: an interpolation at the query points, and then the head."""

from typing import Any

import torch
from torch import Tensor, nn

from ocnn._fusion import ChainLayers, ChainOperands, NotFusable, fusable, fuse, plain_state
from ocnn.modules import Conv1x1, Conv1x1BnRelu
from ocnn.nn import OctreeInterp
from ocnn.octree import Octree

_INTERP, _SEQUENTIAL = map(fusable, (OctreeInterp, nn.Sequential))


def interp_before_head(method: str, nempty: bool) -> OctreeInterp:
    """An interpolation that gives the head's batch norm no NaN, for `point_scores`."""
    interp = OctreeInterp(method, nempty)
    interp._fills_nan = False
    return interp


def point_scores(
    interp: OctreeInterp, head: nn.Sequential, data: Tensor, octree: Octree, depth: int, pts: Tensor
) -> Tensor:
    """`head(interp(...))`, with NaN for each query that `interp` would have refused on the CPU.

    The user may have replaced either module by any other.
    """

    def on_nodes(data: Tensor, chains: list[ChainOperands]) -> Tensor | None:
        if not chains[0].main[0].norm.training and torch.is_grad_enabled():
            return None  # Fusion would refuse it too, but only after the search.
        last: Any = head[1].linear
        return interp._through_head(data, octree, depth, pts, (chains, (last.weight, last.bias)))

    if (scores := fuse(data, _hidden_layers, interp, head, run=on_nodes)) is not None:
        return scores
    scores = head(interp(data, octree, depth, pts))
    if isinstance(interp, OctreeInterp):
        return interp._with_nan_filled(scores, pts, int(depth))
    return scores


def _hidden_layers(interp: OctreeInterp, head: nn.Sequential) -> list[ChainLayers]:
    """Those of the head's first block. Raises `NotFusable` unless the head may run on nodes."""
    if plain_state(interp, _INTERP)["method"] != "nearest" or interp._fills_nan:
        raise NotFusable("the interpolation before a head is linear, or was replaced")
    if len(children := plain_state(head, _SEQUENTIAL)["_modules"]) != 2:
        raise NotFusable("a head has other than two layers")
    block, last = children.values()
    plain_state(block, Conv1x1BnRelu)
    linear = plain_state(last, Conv1x1)["_modules"].get("linear")
    plain_state(linear, nn.Linear)
    if not {type(linear.weight), type(linear.bias)} <= {nn.Parameter, Tensor, type(None)}:
        raise NotFusable("a head's last weights are not plain tensors")
    return block._chains(None, 0)
