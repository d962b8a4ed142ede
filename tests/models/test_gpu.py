"""Every layer, block and model on the GPU, in each precision, against the CPU in float64.

Layers meet the ordinary tolerances. Blocks and models meet them in their outputs, and wider ones in
each gradient, with the oracle's ReLUs following the GPU's. Models are compared in eval mode: with
batch statistics, a freshly initialised deep network amplifies rounding until, on the CPU too, its
bfloat16 gradient is unrelated to the float64 one. Blocks are shallow, and are compared in training.
"""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch

from ocnn import models, modules, nn
from tests.layers.catalogue import CHANNELS, every_operator
from tests.layers.support import both_modes, build, clouds, features, queries
from tests.relu_masks import record_relus, replay_relus
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.gpu
GPU = "cuda"
DEPTH = 3
# Each new pair of channel counts costs a kernel compilation, so the layers share one.
C = 16


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request, monkeypatch):
    monkeypatch.setattr(nn.kernels.config, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return getattr(torch, request.param)


def scene(nempty, channels, dtype, depth=DEPTH, octree_depth=4):
    """Inputs on the CPU. The features are exact in `dtype`, so both sides start alike."""
    samples = clouds((60, 30, 45, 20))
    octree = build(samples, octree_depth)
    return SimpleNamespace(
        data=features(octree, depth, nempty, channels, dtype),
        octree=octree,
        depth=depth,
        pts=queries(samples),
    )


def on_nodes(layer, s):
    return layer(s.data, s.octree, s.depth)


def on_rows(layer, s):
    return layer(s.data)


def at_points(layer, s):
    return layer(s.data, s.octree, s.depth, s.pts)


def run(layer, call, inputs, device, dtype):
    """The output, and the gradients of the input and of each parameter for a fixed cotangent."""
    stored = torch.promote_types(dtype, torch.float32)
    layer, s = copy.deepcopy(layer).to(device, stored), copy.deepcopy(inputs)
    s.octree.normals[-1] = s.octree.normals[-1].to(stored)
    s.octree, s.pts = s.octree.to(device), s.pts.to(device)
    s.data = s.data.to(device, torch.promote_types(dtype, s.data.dtype)).requires_grad_()
    with torch.autocast(device, dtype if dtype != stored else None, enabled=dtype != stored):
        out = call(layer, s)
    if isinstance(out, dict):
        out = torch.cat([x.flatten() for x in (out["signal"], *out["logits"].values())])
    assert out.device.type == device
    signs = torch.randint(2, out.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    out.backward(signs.to(out))
    gradients = [] if s.data.grad is None else [s.data.grad]
    if parameters := list(layer.parameters()):
        assert {parameter.grad.dtype for parameter in parameters} == {stored}
        gradients += [parameter.grad for parameter in parameters]
    return out, gradients


def assert_agrees(layer, call, inputs, dtype, gradients=None):
    """`gradients` names wider tolerances for them."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(parameter.to(dtype))
    with record_relus() as masks:
        got, got_gradients = run(layer, call, inputs, GPU, dtype)
    with replay_relus(masks):
        want, want_gradients = run(layer, call, inputs, "cpu", torch.float64)
    assert_close(got, want, dtype)
    assert_each_close(got_gradients, want_gradients, (gradients, dtype) if gradients else dtype)


def table(*rows):
    """Parametrises `make` from rows of a class and its arguments."""
    ids = ["-".join([cls.__name__, *map(str, arguments)]) for cls, *arguments in rows]
    return pytest.mark.parametrize("make", [functools.partial(*row) for row in rows], ids=ids)


@both_modes
@every_operator
def test_operators(operator, nempty, dtype):
    def call(_, s):
        return operator(s.data, s.octree, s.depth, nempty)

    assert_agrees(torch.nn.Module(), call, scene(nempty, CHANNELS, dtype), dtype)


@both_modes
@table(
    (nn.OctreeConv, C, C, 3, 1),
    (nn.OctreeConv, C, C, 2, 2),
    (nn.OctreeConvTriton, C, C),
    (nn.OctreeDeconv, C, C, 3, 1),
    (nn.OctreeDeconv, C, C, 2, 2),
    (nn.OctreeConvK2, C, C),
    (nn.OctreeDeconvK2, C, C),
    (nn.OctreeDWConv, C),
)
def test_convolutions(make, nempty, dtype):
    layer = make(nempty=nempty, use_bias=True)
    torch.nn.init.normal_(layer.bias)
    assert_agrees(layer, on_nodes, scene(nempty, C, dtype), dtype)


@both_modes
def test_group_convolution(nempty, dtype):
    layer = nn.OctreeGroupConv(2 * C, 2 * C, nempty=nempty, group=2)
    assert_agrees(layer, on_nodes, scene(nempty, 2 * C, dtype), dtype)


@both_modes
def test_norm_wrapper_and_drop_path(nempty, dtype):
    inputs = scene(nempty, C, dtype)
    assert_agrees(nn.OctreeNorm(C, "group_norm"), on_nodes, inputs, dtype)
    # The devices draw different numbers, so they agree only if the outcome is certain.
    assert_agrees(nn.OctreeDropPath(1e-12, nempty), on_nodes, inputs, dtype)


@table(
    (nn.OctreeConvK1, C, C),
    (nn.OctreeBatchNorm, C),
    (nn.DropPath, 1e-12),
    (modules.Conv1x1, C, C),
    (modules.Conv1x1Bn, C, C),
)
def test_layers_on_rows(make, dtype):
    assert_agrees(make(), on_rows, scene(False, C, dtype), dtype)


@table((modules.Conv1x1BnRelu, C, C), (modules.FcBnRelu, C, C))
def test_blocks_on_rows(make, dtype):
    assert_agrees(make(), on_rows, scene(False, C, dtype), dtype, "layers")


@both_modes
@table(
    (modules.OctreeConvBn, C, C),
    (modules.OctreeConvBnRelu, C, C, 2, 2),
    (modules.OctreeDeconvBnRelu, C, C, 2, 2),
    (modules.OctreeConvGn, C, C, 2),
    (modules.OctreeConvGnRelu, C, C, 2, 2, 2),
    (modules.OctreeDeconvGnRelu, C, C, 2, 2, 2),
    (modules.Conv1x1Gn, C, C, 2),
    (modules.Conv1x1GnRelu, C, C, 2),
    (modules.OctreeResBlock, C, 4 * C, 2),
    (modules.OctreeResBlock2, C, C, 2),
    (modules.OctreeResBlockGn, C, C, 1, 1),
    (modules.OctreeResBlocks, C, C, 1, 1),
)
def test_blocks(make, nempty, dtype):
    inputs = scene(nempty, C, dtype)
    assert_agrees(make(nempty=nempty), on_nodes, inputs, dtype, "layers")


@both_modes
def test_input_feature(nempty):
    layer, octree = modules.InputFeature("NDLP", nempty), build()
    assert_close(layer(octree.to(GPU)), layer(octree))


def assert_model_works(model, call, inputs, dtype):
    inputs.data = inputs.data.float()
    assert_agrees(model.eval(), call, inputs, dtype, "switching")
    out, gradients = run(model.train(), call, inputs, GPU, dtype)
    assert all(x.isfinite().all() and x.any() for x in (out, *gradients))


@both_modes
@table((models.LeNet, C, 5, 2), (models.ResNet, C, 5, 1, 2), (models.HRNet, C, 5, 2))
def test_classifiers(make, nempty, dtype):
    assert_model_works(make(nempty=nempty), on_nodes, scene(nempty, C, dtype, 4), dtype)


@both_modes
def test_segnet(nempty, dtype):
    # When rounding lets another sibling win, unpooling moves a whole value and the output jumps.
    # So the winners of the first run, which is the GPU's, are used for unpooling in the others.
    model, winners = models.SegNet(C, 5, 2, nempty=nempty), {}

    def keep_first_winners(pool, arguments, result):
        pooled, indices = result
        return pooled, winners.setdefault(arguments[2], indices).to(indices.device)

    for pool in model.pools:
        pool.register_forward_hook(keep_first_winners)
    assert_model_works(model, at_points, scene(nempty, C, dtype, 4), dtype)


@both_modes
def test_unet(nempty, dtype):
    model = models.UNet(32, 5, nempty=nempty)
    assert_model_works(model, at_points, scene(nempty, 32, dtype, 4), dtype)


GENERATORS = {
    "AutoEncoder": ((3, 4, DEPTH, 2, "N"), lambda m, s, grow: m(s.octree, grow)),
    "OUNet": ((3, 4, DEPTH, 2, "N"), lambda m, s, grow: m(s.octree, None if grow else s.octree)),
    "Image2Shape": ((4, DEPTH), lambda m, s, grow: m(s.data, s.octree, grow)),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_generators(name, dtype, vision):
    arguments, call = GENERATORS[name]
    model, inputs = getattr(models, name)(*arguments), scene(False, C, dtype, DEPTH, DEPTH)
    inputs.data = torch.randn(4, 3, 64, 64).to(dtype)
    assert_model_works(model, functools.partial(call, grow=False), inputs, dtype)
    # A generated octree hangs on every logit's sign, so it cannot be compared between devices.
    out, _ = run(model, functools.partial(call, grow=True), inputs, GPU, dtype)
    assert out.isfinite().all()
