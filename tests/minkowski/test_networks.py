"""Whole networks: fusion, precision, repeatability, compiling and the import names."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import ocnn.minkowski as ME
from ocnn.minkowski.resnet_block import BasicBlock, Bottleneck
from tests.conftest import INTERPRETED
from tests.conv.oracle import dtype_of
from tests.conv.test_fusion import randomized
from tests.minkowski.oracle import random_tensor
from tests.relu_masks import record_relus, replay_relus
from tests.tolerances import TOLERANCES, assert_close, assert_each_close, relative_error

CHANNELS, ROWS, SIDE = (4, 30, 4) if INTERPRETED else (32, 3000, 16)


def shortcut(c_out, stride):
    conv = ME.MinkowskiConvolution(CHANNELS, c_out, 1, stride, dimension=3)
    return nn.Sequential(conv, ME.MinkowskiBatchNorm(c_out))


BLOCKS = {
    "plain": lambda: BasicBlock(CHANNELS, CHANNELS, dilation=2, dimension=3),
    "wider": lambda: BasicBlock(CHANNELS, 8, downsample=shortcut(8, 1), dimension=3),
    "strided": lambda: Bottleneck(CHANNELS, 2, 2, downsample=shortcut(8, 2), dimension=3),
}


def twins(block, device, dtype=torch.float32):
    x = random_tensor(3, 1, CHANNELS, ROWS, SIDE, dtype, device)
    exact = ME.SparseTensor(x.F.detach().cpu().double().requires_grad_(), x.C)
    return copy.deepcopy(randomized(block)).double(), exact, block.to(device), x


def is_fused(x):
    return type(x.F.grad_fn).__name__ == "_FusedBackward"


@pytest.mark.triton
@pytest.mark.parametrize("name", BLOCKS)
def test_a_fused_block_equals_its_layers(name, precision, triton_device):
    if INTERPRETED and precision != torch.float32:
        pytest.skip("one precision is enough for the slow interpreter")
    oracle, exact, block, x = twins(BLOCKS[name](), triton_device, dtype_of(precision))
    with record_relus() as masks:
        got = block(x)
    with replay_relus(masks):
        want = oracle(exact)
    assert is_fused(got) and got.C.cpu().equal(want.C)
    grad = torch.randn_like(got.F)
    got.F.backward(grad)
    want.F.backward(grad.cpu().double())

    def results(block, x, out):
        return out.F, x.F.grad, *(p.grad for p in block.parameters()), *block.buffers()

    assert_each_close(results(block, x, got), results(oracle, exact, want), ("layers", precision))
    with torch.no_grad():
        assert_close(block.eval()(x).F, oracle.eval()(exact).F, ("layers", precision))


@pytest.mark.gpu
@pytest.mark.parametrize("asks", [False, True])
def test_float32_is_true_unless_pytorch_is_asked_for_tf32(asks, ask_pytorch_for_tf32, monkeypatch):
    monkeypatch.setattr("ocnn.nn.kernels.config.allow_tf32", True)
    ask_pytorch_for_tf32(asks)
    layers = [ME.MinkowskiConvolution(CHANNELS, CHANNELS, k, dimension=3) for k in (3, 5)]
    for layer in *layers, BLOCKS["plain"]():
        oracle, exact, layer, x = twins(layer, "cuda")
        assert (relative_error(layer(x).F, oracle(exact).F) > TOLERANCES[torch.float32]) == asks


def double(layer, args, out):
    return out + out


OBSTACLES = {
    "hook": lambda block: block.conv2.register_forward_hook(double),
    "shortcut": lambda block: block.downsample.register_forward_hook(double),
    "norm": lambda block: setattr(block, "norm1", ME.MinkowskiInstanceNorm(8)),
    "activation": lambda block: setattr(block, "relu", ME.MinkowskiELU()),
}


@pytest.mark.triton
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_changed_block_calls_its_children(obstacle, triton_device):
    block = BLOCKS["wider"]()
    OBSTACLES[obstacle](block)
    oracle, exact, block, x = twins(block, triton_device)
    got = block(x)
    assert not is_fused(got)
    assert_close(got.F, oracle(exact).F)


class Everything(ME.MinkowskiNetwork):
    """Has each kind of layer whose sums could depend on timing."""

    def __init__(self, width=16):
        super().__init__(3)
        self.stem = nn.Sequential(
            ME.MinkowskiToSparseTensor(),
            ME.MinkowskiConvolution(3, width, 3, dimension=3),
            ME.MinkowskiInstanceNorm(width),
        )
        self.coarse = nn.Sequential(
            ME.MinkowskiMaxPooling(3, 2, dimension=3),
            BasicBlock(width, width, dimension=3),
            ME.MinkowskiAvgPooling(3, dimension=3),
        )
        self.gate = nn.Sequential(
            ME.MinkowskiGlobalPooling(), ME.MinkowskiLinear(width, width), ME.MinkowskiSigmoid()
        )
        self.grow = ME.MinkowskiGenerativeConvolutionTranspose(width, width, 3, 2, dimension=3)
        self.head = ME.MinkowskiConvolution(width, 5, 1, bias=True, dimension=3)

    def forward(self, features, points):
        field = ME.TensorField(features, points)
        fine = self.stem(field)
        coarse = self.coarse(fine)
        coarse = ME.MinkowskiBroadcastMultiplication()(coarse, self.gate(coarse))
        out = self.head(self.grow(coarse) + fine)
        out = ME.MinkowskiPruning()(out, out.C[:, 1] != 0)
        return out.slice(field).F + out.features_at_coordinates(points)


def cloud(rows, side, device="cpu"):
    points = torch.cat([torch.randint(2, (rows, 1)), (torch.rand(rows, 3) - 0.5) * side], 1)
    return torch.randn(rows, 3).to(device).requires_grad_(), points.to(device)


def step(model, features, points):
    out = model(features, points)
    return out, *torch.autograd.grad(out.float().square().mean(), [features, *model.parameters()])


def test_results_and_gradients_repeat_bit_for_bit(device):
    model = Everything().to(device)
    inputs = cloud(*((100_000, 20) if device.type == "cuda" else (500, 6)), device)
    assert all(map(torch.equal, step(model, *inputs), step(model, *inputs)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_and_half_precision(dtype, device):
    model, (features, points) = Everything().to(device), cloud(500, 6, device)
    want = copy.deepcopy(model).double()(features.double(), points)
    with torch.autocast(device.type, dtype):
        mixed, *grads = step(model, features, points)
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads)
    for got in mixed, model.to(dtype)(features.to(dtype), points):
        assert got.dtype == dtype
        assert_close(got, want, ("layers", dtype))


def test_a_compiled_model_gives_the_same():
    model = Everything(4).double()
    compiled = torch.compile(model, backend="eager")
    for rows in 60, 90:
        features, points = cloud(rows, 5)
        assert_close(compiled(features.double(), points), model(features.double(), points))


def test_a_tensor_that_was_used_in_inference_mode_can_be_trained_on():
    model, (features, points) = Everything(4), cloud(90, 5)
    field = ME.TensorField(features, points)

    def run():
        coarse = model.coarse(model.stem(field))
        return (coarse * ME.MinkowskiBroadcast()(coarse, model.gate(coarse))).slice(field).F

    with torch.inference_mode():
        want = run()
    (got := run()).sum().backward()
    assert_close(got, want)
    assert features.grad.any()


def test_steps_on_one_input_leave_nothing_behind():
    x, made = random_tensor(stride=2), []
    grow = ME.MinkowskiGenerativeConvolutionTranspose(3, 3, 2, 2, dimension=3).double()
    down = ME.MinkowskiConvolution(3, 3, 2, 2, dimension=3).double()
    gc.disable()
    try:
        for _ in range(4):
            grown = grow(x)
            out = down(ME.MinkowskiPruning()(grown, grown.F[:, 0] > 0)) + x
            made.append([weakref.ref(y._voxels) for y in (grown, out)])
            del grown, out
        assert not any(ref() for refs in made[1:] for ref in refs)
    finally:
        gc.enable()


PROGRAM = """
import sys, ocnn
assert "MinkowskiEngine" not in sys.modules
ocnn.minkowski.install()
ocnn.minkowski.install()
import pickle
import MinkowskiEngine as ME
import MinkowskiEngine.MinkowskiFunctional as MEF
import MinkowskiEngine.MinkowskiOps as me
import MinkowskiEngine.modules.resnet_block as blocks
from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
from MinkowskiEngine.utils import sparse_quantize
assert ME.__version__ == "0.5.4" and me.cat is ME.cat and MEF.relu is ME.MinkowskiFunctional.relu
assert ME.MinkowskiConvolution is MinkowskiConvolution
assert ME.utils.sparse_quantize is sparse_quantize
block = pickle.loads(pickle.dumps(blocks.BasicBlock(2, 2, dimension=3)))
assert type(block.relu) is ME.MinkowskiReLU
"""


def test_install_gives_the_import_names_and_replaces_nothing(monkeypatch):
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
    monkeypatch.setitem(sys.modules, "MinkowskiEngine", sys)
    with pytest.raises(RuntimeError, match="before the first import"):
        ME.install()
