"""Building blocks and checks that several models share, and the end of a segmentation model."""

from typing import Any

import torch
from torch import Tensor, nn

from ocnn._fusion import ChainLayers, ChainOperands, NotFusable, fusable, fuse, plain_state
from ocnn._runtime import private
from ocnn.modules import Conv1x1, Conv1x1BnRelu, OctreeConvBnRelu, OctreeDeconvBnRelu
from ocnn.nn import OctreeInterp
from ocnn.octree import Octree

_INTERP, _SEQUENTIAL = map(fusable, (OctreeInterp, nn.Sequential))


def down(in_channels: int, out_channels: int, nempty: bool = False) -> nn.Module:
    """A convolution of size 2 and stride 2 with batch norm and ReLU: one level coarser."""
    return OctreeConvBnRelu(in_channels, out_channels, [2], 2, nempty)


def up(in_channels: int, out_channels: int, nempty: bool = False) -> nn.Module:
    """A transposed convolution of size 2 and stride 2 with batch norm and ReLU: one level finer."""
    return OctreeDeconvBnRelu(in_channels, out_channels, [2], 2, nempty)


def head(in_channels: int, out_channels: int, hidden_channels: int = 64) -> nn.Sequential:
    """A two-layer perceptron that is applied to each row of features separately."""
    return nn.Sequential(
        Conv1x1BnRelu(in_channels, hidden_channels),
        Conv1x1(hidden_channels, out_channels, use_bias=True),
    )


def doubling_widths(stages: int, last: int) -> list[int]:
    """The channels of each stage: `last` in the last, half as many in each before, at least 4."""
    if stages < 1:
        raise ValueError(f"A model needs at least one stage, but stages={stages}.")
    return [max(last >> halvings, 4) for halvings in reversed(range(stages))]


def check_depth(model: nn.Module, depth: int, least: int) -> None:
    """Raises a ValueError if the input is too shallow for the model's downsampling steps."""
    if depth < least:
        raise ValueError(
            f"This {type(model).__name__} needs an input depth of at least {least}, but got depth "
            f"{depth}. Build a deeper octree, or use fewer stages."
        )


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
    if len(children := plain_state(head, _SEQUENTIAL)[private.CHILDREN]) != 2:
        raise NotFusable("a head has other than two layers")
    block, last = children.values()
    plain_state(block, Conv1x1BnRelu)
    linear = plain_state(last, Conv1x1)[private.CHILDREN].get("linear")
    plain_state(linear, nn.Linear)
    if not {type(linear.weight), type(linear.bias)} <= {nn.Parameter, Tensor, type(None)}:
        raise NotFusable("a head's last weights are not plain tensors")
    return block._chains(None, 0)
