"""The one forward pass behind every block of a convolution, a norm and perhaps a ReLU."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ocnn._fusion import (
    ChainLayers,
    NotFusable,
    StageLayers,
    fusable,
    fuse,
    plain_state,
)
from ocnn._ops import MappedConv
from ocnn._runtime import private
from ocnn.nn import OctreeConv, OctreeConvTriton, OctreeDeconv
from ocnn.octree import Octree

_CONVOLUTIONS = tuple(map(fusable, (OctreeConv, OctreeConvTriton, OctreeDeconv)))


class ConvNormBlock(nn.Module):
    """Holds and runs the children that `_steps` names.

    They are looked up on each call, so a child that was replaced or hooked does what it says.
    """

    # ("conv" or "deconv", "bn" or "gn"), and then "relu" if the block has one.
    _steps: ClassVar[tuple[str, ...]]
    # The class of the convolution, if it is one that takes the features alone.
    _pointwise: ClassVar[type[nn.Module] | None] = None

    def __init__(self, conv: nn.Module, norm: nn.Module) -> None:
        super().__init__()
        for name, child in zip(self._steps, (conv, norm, nn.ReLU(inplace=True)), strict=False):
            self.add_module(name, child)

    def _run(self, data: Tensor, octree: Octree | None = None, depth: int = 0) -> Tensor:
        conv_name, norm_name, *activations = self._steps
        if (fused := fuse(data, self._chains, octree, depth)) is not None:
            return fused
        conv, norm = getattr(self, conv_name), getattr(self, norm_name)
        data = conv(data) if self._pointwise else conv(data, octree, depth)
        if norm_name == "gn":
            if not self._pointwise and self.stride == 2:
                depth = depth + 1 if conv_name == "deconv" else depth - 1
            data = norm(data, octree, depth)
        else:
            data = norm(data)
        for name in activations:
            data = getattr(self, name)(data)
        return data

    def _chains(self, octree: Octree | None, depth: int) -> list[ChainLayers]:
        return [ChainLayers([self._stage(octree, depth)])]

    def _stage(self, octree: Octree | None, depth: int) -> StageLayers:
        """The children, as fusion takes them."""
        conv, norm, *activation = map(private.children_of(self).get, self._steps)
        if "bn" not in self._steps or None in activation:
            raise NotFusable("it has a group norm, or its activation was removed")
        if self._pointwise:
            linear = plain_state(conv, self._pointwise)[private.CHILDREN].get("linear")
            return StageLayers(linear, norm, *activation)
        return StageLayers(_mapped(conv, octree, depth), norm, *activation)


def _mapped(conv: Any, octree: Octree | None, depth: int) -> MappedConv:
    parameters = plain_state(conv, *_CONVOLUTIONS)[private.PARAMETERS]
    weights = parameters.get("weights")
    if weights is None or weights.shape != conv.weights_shape or parameters.get("bias") is not None:
        raise NotFusable("a convolution has a bias, or weights that do not fit it")
    kernel_map = conv._map(octree, depth, conv._pads_parents())
    return MappedConv(weights, None, kernel_map, conv._options())


class OctreeBlock(ConvNormBlock):
    """A block that needs the octree."""

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        """(rows at `depth`, in_channels) -> (rows at the output depth, out_channels)."""
        return self._run(data, octree, depth)


class RowBlock(ConvNormBlock):
    """A block that needs only the rows."""

    def forward(self, data: Tensor) -> Tensor:
        """(rows, in_channels) -> (rows, out_channels)."""
        return self._run(data)
