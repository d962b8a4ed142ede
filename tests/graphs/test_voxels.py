"""Models for spconv and for MinkowskiEngine, as their toolboxes write them."""

import pytest
import torch
from torch import nn as tnn

import ocnn.minkowski as ME
from benchmarks.libraries import Widths
from benchmarks.libraries.minkunet import MinkUNet
from benchmarks.libraries.spconv_models import Backbone, UNet
from benchmarks.scenes import CHANNELS
from ocnn import spconv
from ocnn._voxels import Reach
from tests.graphs.conftest import DEVICE, ON_GPU
from tests.graphs.support import DTYPE, GRADIENTS, VALUES, is_replayed, twins
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")

WIDTHS = Widths([8, 8, 16], [16, 8, 8], [1, 2], [1, 1], 8)
SIZES = (3000, 2000, 2500, 2100, 9000, 2200) if ON_GPU else (130, 100, 90, 120, 450, 110)
SIDE = 32 if ON_GPU else 12


def voxels(count):
    """Unsorted, and in a box that differs from batch to batch."""
    generator = torch.Generator().manual_seed(count)
    shape = 2, SIDE, SIDE - count % 7, 6
    cells = torch.randperm(torch.Size(shape).numel(), generator=generator)[:count]
    inputs = {
        "indices": torch.stack(torch.unravel_index(cells, shape), 1).int(),
        "features": torch.randn(count, CHANNELS, generator=generator).to(DTYPE),
        "voxel_of_point": torch.randint(count, (count + 50,), generator=generator),
    }
    return {name: tensor.to(DEVICE) for name, tensor in inputs.items()} | {"batch_size": 2}


class MinkowskiByHand(tnn.Module):
    """Each step in a module, a residual with `+=`, and a pooled gate, which runs between graphs."""

    def __init__(self):
        super().__init__()
        self.stem = ME.MinkowskiConvolution(CHANNELS, 8, 3, bias=True, dimension=3)
        self.conv1, self.conv2 = (ME.MinkowskiConvolution(8, 8, 3, dimension=3) for _ in "ab")
        self.norm1, self.norm2 = (ME.MinkowskiBatchNorm(8) for _ in "ab")
        self.relu, self.pool = ME.MinkowskiReLU(True), ME.MinkowskiAvgPooling(2, 2, dimension=3)
        self.mean, self.gate = ME.MinkowskiGlobalPooling(), ME.MinkowskiBroadcastMultiplication()
        self.up = ME.MinkowskiGenerativeConvolutionTranspose(8, 8, 2, 2, dimension=3)

    def forward(self, inputs):
        x = self.pool(self.stem(ME.SparseTensor(inputs["features"], inputs["indices"])))
        out = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        out += x
        out = self.up(self.relu(out))
        return self.gate(out, self.mean(out))


MODELS = {
    "unet": lambda: UNet(spconv, WIDTHS, 5, is_minkunet=False),
    "minkunet": lambda: UNet(spconv, WIDTHS, 3, is_minkunet=True),
    "backbone": lambda: Backbone(spconv, [SIDE, SIDE, 16]),
    "minkowski": lambda: MinkUNet(WIDTHS),
    "minkowski by hand": MinkowskiByHand,
}


def tensors_of(result):
    """The features that the loss reads, and then all other tensors."""
    if isinstance(result, dict):
        sparse = [result["encoded"], *result["scales"].values()]
        return [x.features for x in sparse] + [x.indices for x in sparse] + [sparse[0].dense()]
    return [result] if isinstance(result, torch.Tensor) else [result.F, result.C]


def step(model, count):
    out, *others = tensors_of(model(voxels(count)))
    weights = torch.arange(out.numel(), device=DEVICE).view(out.shape).sin()
    grads = torch.autograd.grad((out * weights).sum(), list(model.parameters()))
    # A bias before a norm has no gradient but rounding.
    is_read = (".conv" not in n or "bias" not in n for n, _ in model.named_parameters())
    return [out, *others, *model.buffers()], [
        g for g, read in zip(grads, is_read, strict=True) if read
    ]


@pytest.mark.parametrize("name", MODELS)
def test_steps_of_changing_size(name, replayed):
    graphed, eager = twins(MODELS[name]())
    for count in SIZES:
        (got, got_grads), (want, want_grads) = step(graphed, count), step(eager, count)
        assert_each_close(got, want, VALUES)
        assert_each_close(got_grads, want_grads, GRADIENTS)
    assert len(replayed) == len(SIZES) - 1
    with torch.inference_mode():
        for count in SIZES[:3]:
            got, want = (tensors_of(model.eval()(voxels(count))) for model in (graphed, eager))
            assert_each_close(got, want, VALUES)
    assert len(replayed) == len(SIZES) + 1


@pytest.mark.parametrize("name", ["unet", "backbone", "minkowski by hand"])
def test_no_norm_sum_or_relu_is_left_outside_a_fused_stage(name, replayed):
    model = twins(MODELS[name]())[0]
    for _ in range(2):
        model(voxels(SIZES[0]))
    left = {step.op.role for step in replayed[0].steps if not step.members}
    assert not left & {"norm", "count", "add", "relu"}


class Strided(tnn.Module):
    """Its grid is as tight as can be, so that the strided layers drop or clip voxels at its end."""

    def __init__(self):
        super().__init__()
        self.stem = spconv.SubMConv3d(CHANNELS, 4, (1, 1, 3))
        self.down = spconv.SparseConv3d(4, 4, 2, 2, indice_key="down")
        self.wide = spconv.SparseConvTranspose3d(4, 4, (2, 1, 3), 2, (0, 0, 1))
        self.up = spconv.SparseInverseConv3d(4, 4, 2, "down")

    def forward(self, inputs, margin=1):
        indices = inputs["indices"]
        shape = [last + margin for last in indices[:, 1:].amax(0).tolist()]
        x = self.down(self.stem(spconv.SparseConvTensor(inputs["features"], indices, shape, 2)))
        return self.up(x), self.wide(x)


def assert_same_sets(graphed, eager, *arguments):
    for got, want in zip(graphed(*arguments), eager(*arguments), strict=True):
        assert torch.equal(got.indices, want.indices) and got.spatial_shape == want.spatial_shape
        assert_close(got.features, want.features, VALUES)


@pytest.mark.parametrize("where", [pytest.param("kernels", marks=pytest.mark.triton), "anywhere"])
@torch.no_grad()
def test_a_graph_finds_the_voxels_in_a_grid_that_changes(where, captures, monkeypatch):
    monkeypatch.setattr("ocnn._graphs.pool._SPARE_ROWS", 30)
    graphed, eager = twins(Strided())
    for count in 30, 30, 26, 27:
        assert_same_sets(graphed, eager, voxels(count))
    with monkeypatch.context() as patch:
        patch.setattr(Reach, "of", None)
        assert len(graphed(voxels(25))[1].features) > 25
    assert captures() == 1


@torch.no_grad()
def test_a_derived_set_or_a_key_that_outgrows_its_room(captures, monkeypatch):
    monkeypatch.setattr("ocnn._graphs.pool._SPARE_ROWS", 4)
    graphed, eager = twins(Strided())
    block = torch.ones(2, 4, 4, 4).nonzero().int().to(DEVICE)
    inputs = {"indices": block, "features": torch.randn(128, CHANNELS).to(DEVICE, DTYPE)}
    for _ in range(3):
        assert_same_sets(graphed, eager, inputs)
    inputs["indices"] = block * block.new_tensor([1, 2, 2, 2])
    assert_same_sets(graphed, eager, inputs)
    assert captures() == 2
    inputs["indices"] = block * block.new_tensor([1, 900, 900, 900])
    for _ in range(2):
        assert_same_sets(graphed, eager, inputs)
    assert captures() == 3


def test_a_returned_level_gets_the_gradient_that_comes_through_later_ones():
    found = []
    for model in twins(MODELS["backbone"]()):
        for count in SIZES[:2]:
            result = model(voxels(count))
            early = result["scales"][2].features
            early.retain_grad()
            (result["encoded"].features.sin().sum() + early.square().mean()).backward()
        found.append(early)
    assert is_replayed(found[0])
    assert_close(found[0].grad, found[1].grad, GRADIENTS)


def test_a_layer_that_is_usually_skipped_sees_edited_indices():
    class Mirrors(tnn.Module):
        def __init__(self):
            super().__init__()
            self.convs = tnn.ModuleList(spconv.SubMConv3d(CHANNELS, CHANNELS, 3) for _ in "abc")

        def forward(self, inputs, mirrors):
            x = spconv.SparseConvTensor(inputs["features"], inputs["indices"], [SIDE] * 3, 2)
            x = self.convs[1](self.convs[0](x))
            if mirrors:
                x.indices[:, 1] = SIDE - 1 - x.indices[:, 1]
            return self.convs[2](x).features

    graphed, eager = twins(Mirrors())
    for mirrors in False, False, False, False, True:
        assert_close(*(model(voxels(SIZES[0]), mirrors) for model in (graphed, eager)), VALUES)


def test_a_batch_with_repeated_or_no_voxels():
    graphed, eager = twins(MODELS["minkunet"]().eval())
    batches = [voxels(count) for count in SIZES[:2] * 2]
    batches[2]["indices"][:9] = batches[2]["indices"][9:18]
    batches.insert(2, voxels(1))
    for inputs in batches:
        assert_close(graphed(inputs), eager(inputs), VALUES)
