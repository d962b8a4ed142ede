"""Pickled clouds, octrees, layers and models, and an exported program, with their outputs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ocnn import dataset, graphed, models, modules, nn, spconv, tuning
from ocnn.octree import Octree, Points, merge_octrees, merge_points

_DEPTH = 4
# A prime, so that a transposed or shifted weight matrix gives other outputs.
_PERIOD = 53


def _narrow_unet() -> torch.nn.Module:
    """An instance of `UNet` itself, since a subclass could not be unpickled without this file."""
    stock = models.UNet.config_network

    def narrow(self: models.UNet) -> None:
        stock(self)
        self.encoder_channel, self.decoder_channel = [4, 4, 8], [8, 8, 4]
        self.encoder_blocks, self.decoder_blocks = [2, 1], [1, 1]

    with mock.patch.object(models.UNet, "config_network", narrow):
        return models.UNet(4, 3, nempty=True)


def _spconv_network() -> torch.nn.Module:
    """It has a layer of each kind that holds parameters or settings."""
    branches = spconv.ConcatTable().add(spconv.SparseReLU()).add(spconv.SubMConv3d(3, 2, 1))
    return spconv.SparseSequential(
        spconv.SubMConv3d(4, 3, 3, indice_key="same", algo=spconv.ConvAlgo.Native),
        spconv.SparseBatchNorm(3),
        spconv.SparseConv3d(3, 4, 3, 2, 1, bias=False, indice_key="down"),
        spconv.SparseInverseConv3d(4, 3, 3, "down"),
        branches,
        spconv.JoinTable(),
        spconv.SparseConvTranspose3d(5, 2, 2, 2),
        spconv.SparseMaxPool3d(2),
        spconv.SparseAvgPool3d(2),
        spconv.ToDense(),
    )


def _case(cls: type, inputs: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return {cls.__name__: (partial(cls, *args, **kwargs), inputs)}


# For each class, a function that makes an instance, and the key of its arguments in `_inputs`.
# Image2Shape is absent because it needs torchvision, and OctreeBatchNorm because it is PyTorch's.
# The tests compare old pickles with these instances, so add entries but do not change any.
MODULES: dict[str, tuple[Callable[[], torch.nn.Module], str]] = {
    **_case(nn.DropPath, "rows", 0.3),
    **_case(nn.Octree2Voxel, "all nodes"),
    **_case(nn.OctreeAvgPool, "non-empty", [3], 2, nempty=True),
    **_case(nn.OctreeConv, "non-empty", 4, 3, nempty=True, use_bias=True),
    **_case(nn.OctreeConvK1, "rows", 4, 3, True),
    **_case(nn.OctreeConvK2, "all nodes", 4, 3),
    **_case(nn.OctreeConvTriton, "all nodes", 4, 3),
    **_case(nn.OctreeDWConv, "non-empty", 4, [3, 1, 3], nempty=True),
    **_case(nn.OctreeDeconv, "non-empty", 4, 3, [3], 2, nempty=True),
    **_case(nn.OctreeDeconvK2, "non-empty", 4, 3, nempty=True),
    **_case(nn.OctreeDropPath, "non-empty", 0.3, nempty=True),
    **_case(nn.OctreeGlobalPool, "non-empty", nempty=True),
    **_case(nn.OctreeGroupConv, "non-empty", 4, 6, nempty=True, group=2),
    **_case(nn.OctreeGroupNorm, "non-empty", 4, 2, nempty=True),
    **_case(nn.OctreeInstanceNorm, "all nodes", 4),
    **_case(nn.OctreeInterp, "queries", "linear", nempty=True),
    **_case(nn.OctreeMaxPool, "non-empty", nempty=True),
    **_case(nn.OctreeMaxUnpool, "pooled", nempty=True),
    **_case(nn.OctreeNorm, "non-empty", 4, "group_norm"),
    **_case(nn.OctreeUpsample, "non-empty", "linear", nempty=True),
    **_case(modules.Conv1x1, "rows", 4, 3, True),
    **_case(modules.Conv1x1Bn, "rows", 4, 3),
    **_case(modules.Conv1x1BnRelu, "rows", 4, 3),
    **_case(modules.Conv1x1Gn, "non-empty", 4, 8, 2, nempty=True),
    **_case(modules.Conv1x1GnRelu, "non-empty", 4, 8, 2, nempty=True),
    **_case(modules.FcBnRelu, "rows", 4, 3),
    **_case(modules.InputFeature, "octree", "NDLPF", nempty=True),
    **_case(modules.OctreeConvBn, "non-empty", 4, 3, [2], nempty=True),
    **_case(modules.OctreeConvBnRelu, "non-empty", 4, 3, nempty=True),
    **_case(modules.OctreeConvGn, "non-empty", 4, 8, 2, stride=2, nempty=True),
    **_case(modules.OctreeConvGnRelu, "non-empty", 4, 8, 2, nempty=True),
    **_case(modules.OctreeDeconvBnRelu, "non-empty", 4, 3, [2], 2, nempty=True),
    **_case(modules.OctreeDeconvGnRelu, "non-empty", 4, 8, 2, nempty=True),
    **_case(modules.OctreeResBlock, "non-empty", 4, 8, 2, nempty=True),
    **_case(modules.OctreeResBlock2, "non-empty", 4, 4, nempty=True),
    **_case(modules.OctreeResBlockGn, "non-empty", 4, 8, 1, 1, nempty=True, group=2),
    **_case(modules.OctreeResBlocks, "non-empty", 4, 8, 2, nempty=True),
    **_case(models.AutoEncoder, "shape", 4, 4, _DEPTH, 3),
    **_case(models.HRNet, "leaves", 4, 3, 2, nempty=True),
    **_case(models.LeNet, "leaves", 4, 3, 2, nempty=True),
    **_case(models.OUNet, "two shapes", 4, 4, _DEPTH, 3),
    **_case(models.ResNet, "leaves", 4, 3, 1, 2, nempty=True),
    **_case(models.SegNet, "queries", 4, 3, 2, nempty=True),
    "UNet": (_narrow_unet, "queries"),
    "graphed": (lambda: graphed(modules.OctreeConvBnRelu(4, 3, nempty=True)), "non-empty"),
    "spconv": (_spconv_network, "voxels"),
}

# Objects that only hold settings. A DataLoader pickles the first two for its workers.
SETTINGS: dict[str, Callable[[], object]] = {
    "Transform": partial(dataset.Transform, 4, 2, True, [0, 0, 90], [1, 1, 5], 0.2, True, 0.1, 0.5),
    "CollateBatch": partial(dataset.CollateBatch, True),
    "Shape": partial(tuning.Shape, 4, 8, 1000, 2, 2),
    "Tuned": partial(tuning.Tuned, "forward float16 27x4x8", 1000, "64x16x16", 0.1, 0.2),
}


def write() -> None:
    """Writes into the working directory."""
    inputs = _inputs()
    torch.save(inputs, "inputs.pt")
    for folder in ("geometry", "modules", "settings"):
        Path(folder).mkdir()
    for name, value in geometry().items():
        _save(f"geometry/{name}", value, observe_geometry(value))
    for name, make_settings in SETTINGS.items():
        _save(f"settings/{name}", make_settings(), {})
    for name, (make, key) in MODULES.items():
        module = _with_varied_state(make()).eval()
        _save(f"modules/{name}", module, call(module, inputs[key]), inputs=key)
    _export(_with_varied_state(_narrow_unet()), *inputs["queries"])


def _save(stem: str, value: object, outputs: dict[str, Tensor], **more: str) -> None:
    torch.save(value, f"{stem}.pt")
    torch.save({"outputs": outputs, **more}, f"{stem}.expected")


def _clouds() -> list[Points]:
    def cloud(count: int) -> Points:
        xyz = (torch.rand(count, 3) - 0.4) * torch.tensor([1.4, 0.6, 0.2])
        normals = torch.nn.functional.normalize(torch.randn(count, 3))
        return Points(xyz, normals, torch.randn(count, 2), torch.randint(5, (count, 1)))

    return [cloud(40), cloud(25)]


def _batch(clouds: list[Points]) -> Octree:
    octrees = [Octree(_DEPTH, 2) for _ in clouds]
    for octree, cloud in zip(octrees, clouds, strict=True):
        octree.build_octree(cloud)
    batch = merge_octrees(octrees)
    batch.construct_all_neigh()
    return batch


def geometry() -> dict[str, Points | Octree]:
    """Random clouds and octrees, made in each of the usual ways."""
    clouds = _clouds()
    georeferenced = [c.points.double() * 20 + torch.tensor([7e5, 6e6, 50]) for c in clouds]
    return {
        "cloud": clouds[0],
        "merged clouds": merge_points(clouds),
        "merged octrees": _batch(clouds),
        "octree from points": Octree.from_points(georeferenced, voxel_size=2.0),
    }


def observe_geometry(value: Points | Octree) -> dict[str, Tensor]:
    """What a cloud or an octree holds, and what can be derived from it."""
    if isinstance(value, Points):
        fields = ["points", "normals", "features", "labels", "batch_id", "batch_npt"]
        parts = [part.points for part in value.split_points()]
        return tensors_in({name: getattr(value, name) for name in fields} | {"parts": parts})
    fields = ["keys", "children", "points", "normals", "features", "nnum", "nnum_nempty"]
    fields += ["batch_nnum", "batch_nnum_nempty", "leaf_of_point", "query_points"]
    # Relative to the first point, since an error of a whole cell is tiny beside a map coordinate.
    centers, points = value.cell_centers(value.depth, True), value.to_points().points
    derived = {
        "neighbors": value.get_neigh(value.depth, "333", 1, True),
        "offsets": value.get_input_feature("L", True),
        "origin": points[0],
        "to_points": points - points[0],
        "centers": centers - points[0],
    }
    return tensors_in({name: getattr(value, name) for name in fields} | derived)


def _inputs() -> dict[str, tuple]:
    clouds = _clouds()
    octree, merged = _batch(clouds), merge_points(clouds)
    assert merged.batch_id is not None

    def level(depth: int, nempty: bool) -> tuple[Tensor, Octree, int]:
        return torch.randn(len(octree.key(depth, nempty)), 4), octree, depth

    pooled, indices = nn.octree_max_pool(*level(_DEPTH, True), True, True)
    voxels = torch.stack(octree.xyzb(_DEPTH - 1, True), 1).roll(1, 1).int()
    return {
        "rows": (torch.randn(10, 4),),
        "all nodes": level(_DEPTH - 1, False),
        "non-empty": level(_DEPTH - 1, True),
        "leaves": level(_DEPTH, True),
        "queries": (*level(_DEPTH, True), torch.cat([merged.points, merged.batch_id], 1)),
        "pooled": (pooled, indices, octree, _DEPTH - 1),
        "octree": (octree,),
        "shape": (octree, False),
        "two shapes": (octree, _batch(clouds[::-1])),
        "voxels": (torch.randn(len(voxels), 4), voxels, [2 ** (_DEPTH - 1)] * 3, len(clouds)),
    }


@torch.no_grad()
def call(module: torch.nn.Module, inputs: tuple) -> dict[str, Tensor]:
    """The tensors that a module returns, by name."""
    if isinstance(module, spconv.SparseModule):
        inputs = (spconv.SparseConvTensor(*inputs),)
    return tensors_in({"output": module(*inputs)})


def tensors_in(values: dict[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """Copies of the tensors in nested dicts and lists, keyed by the path to each."""
    found = {}
    for key, value in values.items():
        if isinstance(value, Tensor):
            found[f"{prefix}{key}"] = value.detach().clone()
        elif isinstance(value, dict | list | tuple):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            found |= tensors_in(items, f"{prefix}{key}.")
    return found


@torch.no_grad()
def make_compressible(tensor: Tensor) -> None:
    """Repeats the first values throughout, so that a large tensor takes little room in a zip."""
    flat = tensor.view(-1)
    flat.copy_(flat[torch.arange(len(flat)) % _PERIOD])


def _with_varied_state(module: torch.nn.Module) -> torch.nn.Module:
    """New norms and biases hold only ones or zeros, which would hide a mix-up among them."""
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            if tensor.min() == tensor.max():
                tensor += 0.2 * (torch.rand_like(tensor) - 0.5)
            make_compressible(tensor)
    return module


class _OnFixedOctree(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, *rest: Any) -> None:
        super().__init__()
        self.model, self.rest = model, rest

    def forward(self, data: Tensor) -> Tensor:
        return self.model(data, *self.rest)


def _export(unet: torch.nn.Module, data: Tensor, *rest: Any) -> None:
    model = _OnFixedOctree(unet, *rest).eval()
    program = torch.export.export(model, (data,))
    for node in program.graph.nodes:
        # Stack traces would record the paths of this machine.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, "unet.pt2")
    output = model(data.requires_grad_())
    (gradient,) = torch.autograd.grad(output.square().sum(), data)
    torch.save(tensors_in({"data": data, "output": output, "gradient": gradient}), "unet.expected")
