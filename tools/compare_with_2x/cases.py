"""Every layer, block and model with a small input, written against the API that both share.

The inputs stay clear of the documented differences: no point is near the lower walls, so nothing
can wrap around in ocnn 2.3.3, and queries are fresh tensors, which it may overwrite.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ocnn
from ocnn import models, modules, nn
from ocnn.octree import Octree, Points, merge_octrees

DEPTH = 5
# Moves some queries beyond the upper wall.
_STRETCH = torch.tensor([1.1, 1, 1, 1])


class Scene:
    """A batch of three clouds, and seeded inputs on it in torch's default dtype."""

    def __init__(self, nempty: bool) -> None:
        self.nempty = nempty
        self.leaves: list[Tensor] = []
        self._generator = torch.Generator().manual_seed(1)
        self._clouds = [self._cloud(size) for size in (90, 40, 60)]
        self.octree = self._batch(self._clouds)

    def _cloud(self, size: int) -> Points:
        xyz = torch.rand(size, 3, generator=self._generator) * torch.tensor([1.4, 0.7, 0.3]) - 0.45
        return Points(xyz, self.noise(size, 3), self.noise(size, 2))

    @staticmethod
    def _batch(clouds: list[Points]) -> Octree:
        octrees = [Octree(DEPTH, 2) for _ in clouds]
        for octree, cloud in zip(octrees, clouds, strict=True):
            octree.build_octree(cloud)
        batch = merge_octrees(octrees)
        batch.construct_all_neigh()
        return batch

    def other_octree(self) -> Octree:
        return self._batch(self._clouds[::-1])

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def leaf(self, value: Tensor) -> Tensor:
        """Marks an input whose gradient is compared."""
        self.leaves.append(value.requires_grad_())
        return value.clone()

    def on(self, channels: int, depth: int = 4, nempty: bool | None = None) -> tuple:
        """The usual arguments: data, octree and depth."""
        rows = len(self.octree.key(depth, self.nempty if nempty is None else nempty))
        return self.leaf(self.noise(rows, channels)), self.octree, depth

    def query(self, depth: int | None = None) -> Tensor:
        """Points near the clouds; in cells if `depth` is given."""
        xyz = torch.cat([cloud.points for cloud in self._clouds])
        xyz = xyz + 0.01 * self.noise(len(xyz), 3)
        sample = torch.cat([torch.full((c.npt, 1), i) for i, c in enumerate(self._clouds)])
        return torch.cat([xyz if depth is None else (xyz + 1) * 2 ** (depth - 1), sample], 1)


class Case(NamedTuple):
    name: str
    make: Callable[[], Callable]  # A layer, or a function.
    arguments: Callable[[Scene], tuple]
    nempty: bool
    dtype: torch.dtype = torch.float64
    tolerance: float = 1e-9

    @property
    def title(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name}, {'non-empty' if self.nempty else 'all'} nodes, {dtype}"


def all_cases() -> list[Case]:
    cases = list(_without_modes())
    for nempty in (False, True):
        for group in (_convolutions, _functions, _layers, _blocks, _models):
            cases += group(nempty)
    return cases


def _layer(nempty: bool, cls: type, *args: Any, run: Any = None, **kwargs: Any) -> Case:
    """A layer with `nempty`. By default its first argument is its number of input channels."""
    shown = [*map(str, args), *(f"{k}={getattr(v, '__name__', v)}" for k, v in kwargs.items())]
    make = functools.partial(cls, *args, **kwargs, nempty=nempty)
    name = f"{cls.__name__}({', '.join(shown)})"
    return Case(name, make, run or (lambda s: s.on(args[0])), nempty)


def _function(
    nempty: bool, function: Callable, run: Callable[[Scene], tuple], note: str = ""
) -> Case:
    return Case(f"{function.__name__} {note}".strip(), lambda: function, run, nempty)


def _in_float32(case: Case, tolerance: float = 1e-5) -> Case:
    return case._replace(dtype=torch.float32, tolerance=tolerance)


def _convolutions(ne: bool) -> Iterator[Case]:
    shapes = [([3], 1), ([3], 2), ([2], 1), ([2], 2), ([3, 1, 1], 1), ([1, 3, 3], 2)]
    for kernel, stride in shapes:
        yield _layer(ne, nn.OctreeConv, 3, 5, kernel, stride, use_bias=True)
        yield _layer(ne, nn.OctreeDeconv, 3, 5, kernel, stride, use_bias=True)
        yield _layer(ne, nn.OctreeDWConv, 3, kernel, stride, use_bias=True)
    yield _layer(ne, nn.OctreeConv, 3, 5, method="explicit_gemm")
    yield _layer(ne, nn.OctreeConvK2, 3, 5, use_bias=True)
    yield _layer(ne, nn.OctreeDeconvK2, 3, 5, use_bias=True)
    yield _layer(ne, nn.OctreeGroupConv, 4, 6, use_bias=True, group=2)
    # Their Triton layer runs only on a GPU, so on their side its plain twin does the arithmetic.
    triton = nn.OctreeConv if ocnn.__version__.startswith("2.") else nn.OctreeConvTriton
    yield _layer(ne, triton, 4, 8, use_bias=True)._replace(name="OctreeConvTriton(4, 8)")

    def weighted(shape: tuple[int, ...], *channels: int) -> Callable[[Scene], tuple]:
        def arguments(s: Scene) -> tuple:
            data, *level = s.on(3)
            return data, s.leaf(s.noise(*shape)), *level, *channels, [3], 1, ne, int(2e8)

        return arguments

    conv, dwconv = (importlib.import_module(f"ocnn.nn.octree_{n}") for n in ("conv", "dwconv"))
    for name, module, run in [
        ("octree_conv", conv, weighted((27, 3, 5), 3, 5)),
        ("octree_deconv", conv, weighted((27, 5, 3), 3, 5)),
        ("octree_dwconv", dwconv, weighted((27, 1, 3), 3)),
    ]:
        yield _function(ne, getattr(module, name), run)._replace(name=name)


def _unpool_arguments(s: Scene) -> tuple:
    _, indices = nn.octree_max_pool(s.on(3)[0], s.octree, 4, s.nempty, True)
    return s.on(3, 3)[0], indices, s.octree, 3


def _functions(ne: bool) -> Iterator[Case]:
    def columns(s: Scene) -> tuple:
        table = s.octree.get_neigh(4, "333", 2, ne)
        return s.leaf(s.noise(*table.shape, 3)), s.octree, 4, "333", 2, ne

    def keyed(s: Scene) -> tuple:
        return s.on(3)[0], s.octree.key(4, ne), s.other_octree().key(4, ne)

    upsample = importlib.import_module("ocnn.nn.octree_interp").octree_nearest_upsample
    yield _function(ne, nn.octree2col, lambda s: (*s.on(3), "313", 1, ne))
    yield _function(ne, nn.col2octree, columns)
    yield _function(ne, nn.octree2voxel, lambda s: (*s.on(3), ne))
    yield _function(ne, nn.octree_max_pool, lambda s: (*s.on(3), ne, True))
    yield _function(ne, nn.octree_max_unpool, lambda s: (*_unpool_arguments(s), ne))
    yield _in_float32(_function(ne, nn.octree_avg_pool, lambda s: (*s.on(3), "333", 1, ne)))
    yield _function(ne, nn.octree_global_pool, lambda s: (*s.on(3), ne))
    yield _function(ne, nn.search_value, keyed)
    yield _function(ne, nn.octree_align, lambda s: (*s.on(3)[:2], s.other_octree(), 4, ne))
    yield _function(ne, upsample, lambda s: (*s.on(3), ne))
    for read in (nn.octree_nearest_pts, nn.octree_linear_pts):
        yield _function(ne, read, lambda s: (*s.on(3), s.leaf(s.query(4)), ne))
        yield _function(ne, read, lambda s: (*s.on(3), s.query(4) * _STRETCH, ne, True), "bounded")


def _layers(ne: bool) -> Iterator[Case]:
    def plain(s: Scene) -> tuple:
        return s.on(8)

    yield _layer(ne, nn.Octree2Voxel, run=plain)
    yield _layer(ne, nn.OctreeMaxPool, run=plain)
    yield _layer(ne, nn.OctreeMaxUnpool, run=_unpool_arguments)
    yield _in_float32(_layer(ne, nn.OctreeAvgPool, [2], 2, run=plain))
    yield _in_float32(_layer(ne, nn.OctreeAvgPool, [3], 2, run=plain))
    yield _layer(ne, nn.OctreeGlobalPool, run=plain)
    for method in ("linear", "nearest"):
        yield _layer(ne, nn.OctreeInterp, method, run=lambda s: (*s.on(3), s.query()))
        yield _layer(ne, nn.OctreeUpsample, method, run=plain)
        two_levels = _layer(ne, nn.OctreeUpsample, method, run=lambda s: (*s.on(3, 3), 5))
        yield two_levels._replace(name=f"{two_levels.name} by two levels")
    yield _layer(ne, nn.OctreeGroupNorm, 16, 2)
    yield _layer(ne, nn.OctreeGroupNorm, 16, 32)
    yield _layer(ne, nn.OctreeInstanceNorm, 6)
    yield _layer(ne, nn.OctreeDropPath, 0.4, run=plain)
    # In 2.3.3 this wrapper's group norm takes only non-empty rows, and its instance norm only all.
    for kind in ("batch_norm", "group_norm" if ne else "instance_norm"):
        yield Case(f"OctreeNorm({kind})", functools.partial(nn.OctreeNorm, 8, kind), plain, ne)


def _blocks(ne: bool) -> Iterator[Case]:
    for stride in (1, 2):
        for block in (modules.OctreeConvBn, modules.OctreeConvBnRelu, modules.OctreeDeconvBnRelu):
            yield _layer(ne, block, 3, 8, stride=stride)
        for grouped in (modules.OctreeConvGn, modules.OctreeConvGnRelu, modules.OctreeDeconvGnRelu):
            yield _layer(ne, grouped, 3, 8, 2, stride=stride)
        yield _layer(ne, modules.OctreeResBlock, 8, 16, stride)
    yield _layer(ne, modules.Conv1x1Gn, 3, 8, 2)
    yield _layer(ne, modules.Conv1x1GnRelu, 3, 8, 2)
    yield _layer(ne, modules.InputFeature, "NDLPF", run=lambda s: (s.octree,))
    # 2.3.3 fails on stride 2 in these two blocks, and on a projection of non-empty rows in Gn.
    yield _layer(ne, modules.OctreeResBlock2, 8, 8)
    yield _layer(ne, modules.OctreeResBlock2, 4, 8)
    yield _layer(ne, modules.OctreeResBlockGn, 16 if ne else 8, 16, group=2)
    yield _layer(ne, modules.OctreeResBlocks, 8, 16, 2)
    yield _layer(ne, modules.OctreeResBlocks, 4, 8, 2, 1, resblk=modules.OctreeResBlock2)
    yield _layer(ne, modules.OctreeResBlocks, 8, 16, 2, use_checkpoint=True)


def _models(ne: bool) -> Iterator[Case]:
    def nodes(s: Scene) -> tuple:
        return s.on(4, DEPTH)

    def points(s: Scene) -> tuple:
        return *s.on(4, DEPTH), s.query()

    resnet = _layer(ne, models.ResNet, 4, 10, 2, 3, run=nodes)
    unet = _layer(ne, models.UNet, 4, 10, run=points)
    yield from (resnet, unet)
    # In float32 a rounding error can flip a ReLU or a maximum, which moves whole gradients.
    yield from (_in_float32(resnet, 2e-2), _in_float32(unet, 2e-2))
    yield _layer(ne, models.UNet, 4, 10, "nearest", run=points if ne else nodes)
    yield _layer(ne, models.LeNet, 4, 10, 3, run=nodes)
    yield _layer(ne, models.HRNet, 4, 10, run=nodes)
    if not ne:  # 2.3.3 fails on the other mode.
        yield _layer(ne, models.SegNet, 4, 10, 3, run=points)


def _without_modes() -> Iterator[Case]:
    def case(cls: type, args: tuple, run: Callable[[Scene], tuple], note: str = "") -> Case:
        return Case(f"{cls.__name__}{args}{note}", functools.partial(cls, *args), run, False)

    def rows(s: Scene) -> tuple:
        return s.on(4)[:1]

    def images(s: Scene) -> Tensor:
        return s.leaf(s.noise(3, 3, 16, 16))

    yield _function(False, nn.octree_pad, lambda s: (*s.on(3, nempty=True), 2.0))
    yield _function(False, nn.octree_depad, lambda s: s.on(3))
    yield case(nn.OctreeBatchNorm, (4,), rows)
    yield case(nn.DropPath, (0.3,), rows)
    yield case(nn.OctreeConvK1, (4, 6, True), rows)
    yield case(modules.Conv1x1, (4, 6, True), rows)
    for block in (modules.Conv1x1Bn, modules.Conv1x1BnRelu, modules.FcBnRelu):
        yield case(block, (4, 6), rows)
    yield case(models.AutoEncoder, (4, 4, DEPTH), lambda s: (s.octree, False))
    yield case(models.AutoEncoder, (4, 4, DEPTH), lambda s: (s.octree, True), " generating")
    yield case(models.OUNet, (4, 4, DEPTH), lambda s: (s.octree, s.other_octree()))
    yield case(models.OUNet, (4, 4, DEPTH), lambda s: (s.octree,), " generating")
    yield case(models.Image2Shape, (4, DEPTH), lambda s: (images(s), s.octree))
    yield case(models.Image2Shape, (4, 3), lambda s: (images(s), None, True), " generating")
