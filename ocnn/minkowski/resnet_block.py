"""The two residual blocks. On the Triton kernels, each runs as one op."""

from typing import Any, ClassVar

from torch import nn

from ocnn._fusion import ChainLayers, NotFusable, StageLayers, fusable, fuse, plain_state
from ocnn._geometry import PerAxis
from ocnn._runtime import outside_compiled_graphs, private
from ocnn.minkowski._features import check_input
from ocnn.minkowski.convolution import MinkowskiConvolution
from ocnn.minkowski.layers import MinkowskiBatchNorm, MinkowskiReLU
from ocnn.minkowski.manager import CoordinateMapKey
from ocnn.minkowski.tensor import SparseTensor

__all__ = ["BasicBlock", "Bottleneck"]

_SEQUENTIAL = fusable(nn.Sequential)


class _Block(nn.Module):
    expansion: ClassVar[int]
    # The kernel size of each convolution. The first of size 3 has the stride.
    _sizes: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        widths = [inplanes, planes, planes, planes * self.expansion]
        for i, size in enumerate(self._sizes):
            window = size, stride if i == self._sizes.index(3) else 1, dilation if size > 1 else 1
            conv = MinkowskiConvolution(widths[i], widths[i + 1], *window, dimension=dimension)
            self.add_module(f"conv{i + 1}", conv)
            self.add_module(f"norm{i + 1}", MinkowskiBatchNorm(widths[i + 1], momentum=bn_momentum))
        self.relu, self.downsample = MinkowskiReLU(inplace=True), downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        check_input(x, self, SparseTensor)
        if (out := self._fused(x)) is not None:
            return out
        out = x
        for i, (conv, norm) in enumerate(self._pairs()):
            out = norm(conv(self.relu(out) if i else out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)

    def _pairs(self) -> list[tuple[Any, Any]]:
        numbers = range(1, len(self._sizes) + 1)
        return [(getattr(self, f"conv{i}"), getattr(self, f"norm{i}")) for i in numbers]

    @outside_compiled_graphs
    def _fused(self, x: SparseTensor) -> SparseTensor | None:
        key = x._key

        def chains() -> list[ChainLayers]:
            nonlocal key
            relu = plain_state(self.relu, MinkowskiReLU)[private.CHILDREN].get("module")
            shortcut = []
            if self.downsample is not None:
                shortcut = [
                    tuple(plain_state(self.downsample, _SEQUENTIAL)[private.CHILDREN].values())
                ]
            if relu is None or any(len(pair) != 2 for pair in shortcut):
                raise NotFusable("it has no ReLU, or its shortcut is no convolution and norm")
            key, main = _stages(self._pairs(), relu, x)
            shortcut_key, projection = _stages(shortcut, None, x)
            if key != shortcut_key:
                raise NotFusable("its two branches give different rows")
            return [ChainLayers(main, projection)]

        features = fuse(x._F, chains)
        return None if features is None else x._with(features, key)


def _stages(pairs: Any, relu: Any, x: SparseTensor) -> tuple[CoordinateMapKey, list[StageLayers]]:
    key, stages = x._key, []
    for conv, norm in pairs:
        plain_state(conv, MinkowskiConvolution)
        if conv._expands or conv.dimension != x.D or conv.kernel.shape != conv._shape:
            raise NotFusable("a convolution makes new voxels, or does not fit its input")
        key, mapped = conv._mapped(x._manager, key, conv.kernel, conv.bias)
        batch_norm = plain_state(norm, MinkowskiBatchNorm)[private.CHILDREN].get("bn")
        stages.append(StageLayers(mapped, batch_norm, relu))
    return key, stages


@fusable
class BasicBlock(_Block):
    """Two convolutions of size 3 with their norms. `downsample` is the shortcut, if any."""

    expansion, _sizes = 1, (3, 3)


@fusable
class Bottleneck(_Block):
    """Convolutions of the sizes 1, 3 and 1, of which the last has four times `planes` channels."""

    expansion, _sizes = 4, (1, 3, 1)
