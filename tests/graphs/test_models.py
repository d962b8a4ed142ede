"""Graphed models equal eager ones in outputs, each gradient and running statistics."""

import pytest
import torch
from torch import nn as tnn
from torch.nn import functional

from ocnn import models, modules, nn
from tests.conftest import INTERPRETED
from tests.graphs.conftest import DEVICE, ON_GPU
from tests.graphs.support import DEPTH, GRADIENTS, VALUES, C, assert_same_steps, scene, step, twins
from tests.layers.catalogue import CHANNELS, OPERATORS
from tests.layers.support import both_modes
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")

# A norm subtracts these again.
IDLE_BIASES = "conv1.bias", "skip.bias"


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
def test_steps_of_changing_size(name, nempty, replayed):
    graphed, eager = twins((SEGMENTERS | CLASSIFIERS)[name](nempty))
    arguments, samples = (3, 8) if name in CLASSIFIERS else (4, 3)
    sizes = (60, 20, 300, 90) if ON_GPU else (8, 30, 12)
    scenes = (scene(points, nempty, samples)[:arguments] for points in sizes)
    assert_same_steps(graphed, eager, scenes)
    with torch.inference_mode():
        for points in 30, 12:
            inputs = scene(points, nempty, samples)[:arguments]
            assert_close(graphed.eval()(*inputs), eager.eval()(*inputs), VALUES)
    assert len(replayed) == len(sizes)


class OneOperator(tnn.Module):
    def __init__(self, operator, nempty):
        super().__init__()
        self.scale = tnn.Parameter(torch.rand(CHANNELS))
        self.gain = tnn.Parameter(torch.rand(()))
        self.operator, self.nempty = operator, nempty

    def forward(self, data, octree, depth, points):
        # The shift makes the padding differ from zero, so that it shows if it leaks.
        x = nn.octree_max_pool(data, octree, depth, self.nempty) * self.scale + 3
        mode = () if isinstance(self.operator, tnn.Module) else (self.nempty,)
        return self.operator(x, octree, depth - 1, *mode) * self.gain


WITH_PARAMETERS = {
    "group_norm": lambda nempty: nn.OctreeGroupNorm(CHANNELS, 2, nempty),
    "instance_norm": lambda nempty: nn.OctreeInstanceNorm(CHANNELS, nempty),
    "drop_path": lambda nempty: nn.OctreeDropPath(1e-12, nempty),
    "group_conv": lambda nempty: nn.OctreeGroupConv(CHANNELS, CHANNELS, 2, 1, nempty, True, 2),
    "dilated": lambda nempty: nn.OctreeConv(CHANNELS, CHANNELS, 3, 1, nempty, dilation=2),
    "deconv": lambda nempty: nn.OctreeDeconv(CHANNELS, CHANNELS, 3, 2, nempty, use_bias=True),
}


@both_modes
@pytest.mark.parametrize("name", [n for n in OPERATORS | WITH_PARAMETERS if n != "align"])
def test_each_layer_keeps_padding_out(name, nempty):
    operator = WITH_PARAMETERS[name](nempty) if name in WITH_PARAMETERS else OPERATORS[name]
    graphed, eager = twins(OneOperator(operator, nempty))
    scenes = (scene(points, nempty, channels=CHANNELS) for points in (9, 40, 15))
    assert_same_steps(graphed, eager, scenes)


@pytest.mark.triton
@both_modes
def test_the_kernels_keep_padding_out(nempty, monkeypatch):
    """Also in the interpreter, on a model and a padding small enough for it."""
    monkeypatch.setattr("ocnn._graphs.pool._SPARE_ROWS", 10)
    # The finest level's table then follows from its parent's, and coarse levels are searched.
    monkeypatch.setattr("ocnn.octree._levels.neighbors._MAX_PADDED_NODES_TO_SEARCH", 150)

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
    assert_same_steps(graphed, eager, (scene(n, nempty, 2, depth=DEPTH - 1) for n in (3, 9, 4)))


@pytest.mark.triton
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_block_that_is_written_by_hand_is_one_fused_step(training, replayed, caplog, monkeypatch):
    monkeypatch.setattr("ocnn._graphs.pool._SPARE_ROWS", 10)
    caplog.set_level("DEBUG", "ocnn.fusion")

    class Block(tnn.Module):
        def __init__(self):
            super().__init__()
            self.conv1 = nn.OctreeConv(C, C, "311", nempty=True, use_bias=True)
            self.conv2, self.skip = nn.OctreeConv(C, C, "131", nempty=True), tnn.Linear(C, C)
            self.norms = tnn.ModuleList(tnn.BatchNorm1d(C) for _ in range(4))
            for bias in self.conv1.bias, self.skip.bias:
                bias.detach().normal_()

        def forward(self, x, octree, depth, points):
            y = self.norms[0](self.conv1(x, octree, depth)).relu_()
            y = self.norms[1](self.conv2(y, octree, depth))
            y += self.norms[2](self.skip(x))
            return functional.relu(self.norms[3](torch.relu(y)))

    graphed, eager = twins(Block().train(training))
    for points in 9, 4, 6:
        inputs, found = scene(points, True, 2, depth=DEPTH - 1), []
        for model in graphed, eager:
            with torch.set_grad_enabled(training):
                out, grads = step(model, *inputs) if training else (model(*inputs), ())
            names = ["x", *dict(model.named_parameters())]
            read = [g for g, n in zip(grads, names, strict=False) if n not in IDLE_BIASES]
            found.append([out, *model.buffers(), *read])
        assert_each_close(*found, GRADIENTS)
    steps = [step for step in replayed[-1].steps if step.op.role != "count"]
    assert [len(step.members) for step in steps] == [9 + 3 * training, 2]
    assert "not fused" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_follows_the_weights_as_they_change(dtype):
    graphed, eager = twins(PlainUNet(True))
    for points in 300, 200, 250:
        with torch.autocast(DEVICE.type, dtype):
            got, want = graphed(*scene(points)), eager(*scene(points))
        assert got.dtype == want.dtype
        assert_close(got, want, ("layers", dtype))
        for model, out in (graphed, got), (eager, want):
            out.float().sum().backward()
            with torch.no_grad():
                model.head.weight.add_(1)
