"""Graphed models equal eager ones in outputs, each gradient and running statistics."""

from unittest import mock

import pytest
import torch
from torch import nn as tnn
from torch.nn import functional

from ocnn import models, modules, nn
from ocnn._graphs.checks import watcher
from tests.conftest import INTERPRETED
from tests.graphs.conftest import DEVICE, ON_GPU
from tests.graphs.support import DEPTH, VALUES, C, assert_same_step, is_replayed, scene, step, twins
from tests.layers.catalogue import CHANNELS, OPERATORS
from tests.layers.support import both_modes
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


class SmallUNet(models.UNet):
    def config_network(self):
        super().config_network()
        self.encoder_channel = self.decoder_channel = [C, C, C]
        self.encoder_blocks, self.decoder_blocks, self.head_channel = [2, 1], [1, 1], C


class PlainUNet(tnn.Module):
    """Convolutions, batch norms and ReLUs, with a residual and a concatenation."""

    def __init__(self, nempty):
        super().__init__()
        self.stem, self.inner = (nn.OctreeConv(C, C, nempty=nempty) for _ in "ab")
        self.down = nn.OctreeConv(C, C, 2, 2, nempty)
        self.up = nn.OctreeDeconv(C, C, 2, 2, nempty)
        self.norms = tnn.ModuleList(tnn.BatchNorm1d(C) for _ in range(3))
        self.bare_norm = tnn.BatchNorm1d(C, affine=False, track_running_stats=False)
        self.head, self.interp = tnn.Linear(2 * C, 5), nn.OctreeInterp("linear", nempty)

    def forward(self, data, octree, depth, points):
        skip = self.norms[0](self.stem(data, octree, depth)).relu_()
        x = functional.relu(self.norms[1](self.down(skip, octree, depth)))
        x = torch.relu(x + self.norms[2](self.inner(x, octree, depth - 1)))
        x = torch.cat([skip, self.bare_norm(self.up(x, octree, depth - 1))], 1)
        return self.head(self.interp(x, octree, depth, points))


class NextNet(tnn.Module):
    """A depthwise convolution, layer norm and a gated perceptron, on features from the octree."""

    def __init__(self, nempty):
        super().__init__()
        self.nempty, self.embed = nempty, tnn.Linear(3, C)
        self.depthwise = nn.OctreeDWConv(C, nempty=nempty, use_bias=True)
        self.mlp = tnn.Sequential(tnn.LayerNorm(C), tnn.Linear(C, 4 * C), tnn.GELU())
        self.out, self.scale = tnn.Linear(2 * C, C, bias=False), tnn.Parameter(torch.rand(C))
        self.point_norm = tnn.BatchNorm1d(C)

    def forward(self, data, octree, depth, points):
        x = data + self.embed(octree.get_input_feature("L", self.nempty).to(data.dtype))
        value, gate = self.mlp(self.depthwise(x, octree, depth)).chunk(2, dim=-1)
        rows, channels = gate.shape
        gate = gate.reshape(rows, 2, channels // 2).softmax(-1).view(x.size(0), -1)
        x = x + self.scale * self.out(value * gate)
        x = x if self.nempty else nn.octree_depad(x, octree, depth)
        return self.point_norm(x[octree.leaf_of_point]) + points[:, :1]


class GroupNormClassifier(tnn.Module):
    def __init__(self, nempty):
        super().__init__()
        self.nempty, self.block = nempty, modules.OctreeResBlockGn(C, C, 2, 1, nempty, 2)
        self.down = nn.OctreeConv(C, C, 3, 2, nempty, use_bias=True)
        self.head = tnn.Sequential(tnn.BatchNorm1d(C), tnn.SiLU(), tnn.Linear(C, 5))

    def forward(self, data, octree, depth, points):
        x = self.down(self.block(data, octree, depth), octree, depth - 1).tanh()
        return self.head(nn.octree_global_pool(x, octree, depth - 2, self.nempty))


def without_dropout(model):
    for layer in model.modules():
        if isinstance(layer, tnn.Dropout):
            layer.p = 0.0
    return model


def small_hrnet(nempty):
    model = models.HRNet(C, 5, 2, nempty=nempty)
    for branches in model.branches:
        for blocks in branches.resblocks:
            del blocks.resblks[1:]
    return model


SEGMENTERS = {
    "unet": lambda nempty: SmallUNet(C, 5, "nearest", nempty),
    "unet-linear": lambda nempty: SmallUNet(C, 5, "linear", nempty),
    "segnet": lambda nempty: models.SegNet(C, 5, 2, nempty=nempty),
    "plain": PlainUNet,
    "next": NextNet,
    "group-norm": GroupNormClassifier,
}
CLASSIFIERS = {
    "resnet": lambda nempty: models.ResNet(C, 5, 1, 2, nempty),
    "lenet": lambda nempty: models.LeNet(C, 5, 2, nempty),
    "hrnet": small_hrnet,
}


@both_modes
@pytest.mark.parametrize("name", SEGMENTERS | CLASSIFIERS)
def test_steps_of_changing_size(name, nempty):
    graphed, eager = twins(without_dropout((SEGMENTERS | CLASSIFIERS)[name](nempty)))
    arguments, samples = (3, 8) if name in CLASSIFIERS else (4, 3)
    for points in (60, 20, 300, 90) if ON_GPU else (30, 8):
        assert_same_step(graphed, eager, *scene(points, nempty, samples)[:arguments])
    with torch.inference_mode():
        for points in 30, 12:
            inputs = scene(points, nempty, samples)[:arguments]
            assert_close(graphed.eval()(*inputs), eager.eval()(*inputs), VALUES)


class OneOperator(tnn.Module):
    def __init__(self, operator, nempty):
        super().__init__()
        self.scale = tnn.Parameter(torch.rand(CHANNELS))
        self.operator, self.nempty = operator, nempty

    def forward(self, data, octree, depth, points):
        # The shift makes the padding differ from zero, so that it shows if it leaks.
        x = nn.octree_max_pool(data, octree, depth, self.nempty) * self.scale + 3
        mode = () if isinstance(self.operator, tnn.Module) else (self.nempty,)
        return self.operator(x, octree, depth - 1, *mode)


WITH_PARAMETERS = {
    "group_norm": lambda nempty: nn.OctreeGroupNorm(CHANNELS, 2, nempty),
    "instance_norm": lambda nempty: nn.OctreeInstanceNorm(CHANNELS, nempty),
    "drop_path": lambda nempty: nn.OctreeDropPath(1e-12, nempty),
    "group_conv": lambda nempty: nn.OctreeGroupConv(CHANNELS, CHANNELS, 2, 1, nempty, True, 2),
    "dilated": lambda nempty: nn.OctreeConv(CHANNELS, CHANNELS, 3, 1, nempty, dilation=2),
    "deconv": lambda nempty: nn.OctreeDeconv(CHANNELS, CHANNELS, 3, 2, nempty, use_bias=True),
}


@both_modes
@pytest.mark.parametrize(
    "name", [n for n in OPERATORS | WITH_PARAMETERS if "interp" not in n and n != "align"]
)
def test_each_layer_keeps_padding_out(name, nempty):
    operator = WITH_PARAMETERS[name](nempty) if name in WITH_PARAMETERS else OPERATORS[name]
    graphed, eager = twins(OneOperator(operator, nempty))
    for points in 40, 15:
        assert_same_step(graphed, eager, *scene(points, nempty, channels=CHANNELS))


@pytest.mark.triton
@both_modes
def test_the_kernels_keep_padding_out(nempty, monkeypatch):
    """Also in the interpreter, on a model and a padding small enough for it."""
    monkeypatch.setattr("ocnn._graphs.capacity._SPARE_ROWS", 10)
    # The finest level's table then follows from its parent's, and coarse levels are searched.
    monkeypatch.setattr("ocnn.octree._core.neighbors._MAX_PADDED_NODES_TO_SEARCH", 150)

    class Net(tnn.Module):
        def __init__(self):
            super().__init__()
            self.block = modules.OctreeResBlock(C, C, 2, 1, nempty)
            self.block.conv3x3.conv = nn.OctreeConv(C, C, "311", nempty=nempty)
            # 36 taps run as two groups, which is slow in the interpreter.
            size = (2, 1, 1) if INTERPRETED else (2, 3, 6)
            self.wide = nn.OctreeConv(C, C, size, nempty=nempty)
            self.up, self.norm = nn.OctreeDeconv(C, C, 2, 2, nempty), tnn.BatchNorm1d(C)

        def forward(self, data, octree, depth, points):
            data = self.wide(self.block(data, octree, depth), octree, depth - 1)
            return self.norm(self.up(data, octree, depth - 1))

    graphed, eager = twins(Net())
    for points in 9, 4:
        assert_same_step(graphed, eager, *scene(points, nempty, 2, depth=DEPTH - 1))


@pytest.mark.triton
@pytest.mark.parametrize("classes, bias", [(1, True), (13, False), (20, True), (100, True)])
def test_a_narrow_head_runs_on_the_kernels(classes, bias, monkeypatch):
    monkeypatch.setattr("ocnn._graphs.capacity._SPARE_ROWS", 10)
    spy = mock.Mock(wraps=watcher.convolve_rows)
    monkeypatch.setattr(watcher, "convolve_rows", spy)

    class Head(tnn.Linear):
        def forward(self, data, octree, depth, points):
            return super().forward(data)

    graphed, exact = twins(Head(24, classes, bias))
    for points in 90, 50:
        data, *rest = scene(points, channels=24)
        with torch.autocast(DEVICE.type, torch.float16):
            got, got_grads = step(graphed, data, *rest)
        want, want_grads = step(exact.double(), data.double(), *rest)
        assert spy.called and is_replayed(got) and got.dtype == torch.float16
        assert_each_close([got, *got_grads], [want, *want_grads], torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_follows_the_weights_as_they_change(dtype):
    graphed, eager = twins(PlainUNet(True))
    for points in 300, 200:
        with torch.autocast(DEVICE.type, dtype):
            got, want = graphed(*scene(points)), eager(*scene(points))
        assert got.dtype == want.dtype
        assert_close(got, want, ("layers", dtype))
        for model, out in (graphed, got), (eager, want):
            out.float().sum().backward()
            with torch.no_grad():
                model.head.weight.add_(1)
