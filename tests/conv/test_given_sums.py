"""Blocks whose convolutions do the first pass of their norms equal the float64 oracle.

On Hopper those are the ring kernel's. Elsewhere a launcher written in PyTorch takes its place.
"""

import copy

import pytest
import torch

import ocnn
from ocnn import modules, spconv
from ocnn._backends import LayerBackend
from ocnn._designs.ring import design
from ocnn._operands import Epilogue
from ocnn._runtime import gpu_of
from ocnn._tuner import shared_tuner
from tests.conftest import INTERPRETED
from tests.conv.oracle import dtype_of, make_octree
from tests.conv.test_fusion import assert_same_step_with_shared_relus, input_for, pair, randomized
from tests.graphs import simulation
from tests.graphs.support import is_replayed, step
from tests.spconv.oracle import random_tensor
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.triton


def in_parts(first, second, parts=3):
    both = torch.stack([first, second], 1)
    return torch.stack([part.sum(0) for part in both.tensor_split(parts)])


class SummingInPyTorch:
    def __init__(self, backend):
        self.convolve = backend.convolve

    def output_with_sums(self, x, weights, kernel_map, transposed, count):
        y = self.convolve(x, weights, None, kernel_map, transposed)
        is_true = torch.arange(len(y), device=y.device) < (len(y) if count is None else count)
        true = y.float() * is_true[:, None]
        return y, in_parts(true, true.square())

    def gradient_with_sums(self, grad, weights, kernel_map, transposed, added, norm):
        grad = self.convolve(grad, weights, None, kernel_map, transposed)
        grad = grad if added is None else grad + added
        if norm is None:
            return grad, None
        grad = grad * (norm.out > 0)
        return grad, in_parts(grad.float(), grad.float() * norm.y)


@pytest.fixture
def has_ring(triton_device):
    return gpu_of(triton_device).architecture == "sm_90"


@pytest.fixture
def finished(has_ring, monkeypatch):
    """Makes 3x3x3 layers give sums at any size. Lists the direction of each norm given some."""
    from ocnn._kernels import NormLauncher

    def summing(backend, x, weights, kernel_map, transposed):
        return SummingInPyTorch(backend) if kernel_map.spec.taps == 27 else None

    def finish(launcher, direction, *args, finish=NormLauncher._finish):
        directions.append(direction)
        finish(launcher, direction, *args)

    directions = []
    monkeypatch.setattr(NormLauncher, "_finish", finish)
    if has_ring:
        monkeypatch.setattr(design.Ring, "_has_enough_work", lambda _, one, rows: one.c_in > 8)
    else:
        monkeypatch.setattr(LayerBackend, "summing", summing)
    shared_tuner.forget()
    yield directions
    shared_tuner.forget()


@pytest.mark.parametrize("frozen", [None, "resblks.1.conv3x3b.conv"])
def test_a_run_of_blocks(frozen, precision, has_ring, finished, triton_device):
    if precision is torch.float32 if has_ring else precision is not torch.float32:
        pytest.skip("the ring has no true float32, and the stand-in needs no other precision")
    octree = make_octree((9, 5), 2) if INTERPRETED else make_octree((900, 300), 4, triton_device)
    width = 96 if has_ring else 8
    blocks = modules.OctreeResBlocks(7, width, 2, 1, True, modules.OctreeResBlock2)
    if frozen:
        blocks.get_submodule(frozen).requires_grad_(False)
    ours, exact = pair(blocks, octree, dtype_of(precision))
    assert_same_step_with_shared_relus(ours, exact, precision)
    # The ring declines 7 channels. A frozen layer does not keep the input that a ReLU's mask needs.
    assert finished == [0] * (4 - has_ring) + [1] * (3 - bool(frozen))


def test_padding_enters_no_sum(has_ring, finished, triton_device, monkeypatch):
    if triton_device.type == "cpu":
        simulation.switch_on(monkeypatch.setattr)
    monkeypatch.setattr("ocnn._graphs.pool._SPARE_ROWS", 10)
    width, precision = (96, torch.float16) if has_ring else (8, torch.float32)
    blocks = modules.OctreeResBlocks(7, width, 1, 1, True, modules.OctreeResBlock2)
    oracle = copy.deepcopy(randomized(blocks)).double()
    graphed = ocnn.graphed(blocks.to(triton_device))
    for points in (9, 9, 5) if INTERPRETED else (900, 900, 700):
        octree = make_octree((points, 3), 2 if INTERPRETED else 4, triton_device)
        x = input_for(blocks, octree)[0].to(precision)
        got, got_grads = step(graphed, x.to(triton_device), octree, octree.depth)
        want, want_grads = step(oracle, x.double(), octree.cpu(), octree.depth)
        values = [got, *graphed.buffers()], [want, *oracle.buffers()]
        assert_each_close(*values, ("layers", precision))
        assert_each_close(got_grads, want_grads, ("switching", precision))
    assert is_replayed(got) and set(finished) == {0, 1}


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["voxels", "compiled", "inference"])
def test_the_ring_serves_every_route(route, has_ring, finished, monkeypatch):
    if not has_ring:
        pytest.skip("needs an H100 or H200")
    from ocnn._designs.ring._triton.kernel import RingLauncher

    def launch(*args, launch=RingLauncher._launch):
        launches.append(route)
        return launch(*args)

    launches = []
    monkeypatch.setattr(RingLauncher, "_launch", launch)
    if route == "voxels":  # Its transposes need inverse tables, and its last layer five groups.
        layers = spconv.SparseConv3d(96, 96, 3, 2, 1), spconv.SubMConv3d(96, 96, 5)
        model, voxels = spconv.SparseSequential(*layers), random_tensor([16, 18, 20], 96, 2000)
        x, indices = voxels.features, voxels.indices

        def run(model, x):
            return model(spconv.SparseConvTensor(x, indices.to(x.device), [16, 18, 20], 2)).features
    else:
        model = randomized(modules.OctreeResBlocks(96, 96, 2, 1, True, modules.OctreeResBlock2))
        octree = make_octree((900, 300), 4, "cuda")
        x = torch.randn(int(octree.nnum_nempty[4]), 96)
        model = model.eval() if route == "inference" else model.resblks[0].conv3x3a.conv

        def run(model, x):
            if route == "compiled" and x.is_cuda:
                model = torch.compile(model, backend="aot_eager", fullgraph=True)
            with torch.set_grad_enabled(route != "inference"):
                return model(x, octree.to(x.device), 4)

    def results(model, x):
        given, y = x.clone(), run(model, x.requires_grad_())
        assert torch.equal(x, given)
        if not y.requires_grad:
            return [y]
        return y, *torch.autograd.grad(y, [x, *model.parameters()], y.detach())

    x = x.detach().half()
    want = results(copy.deepcopy(model).double(), x.double())
    assert_each_close(results(model.cuda(), x.cuda()), want, ("layers", torch.float16))
    assert len(launches) == {"voxels": 12, "compiled": 2, "inference": 4}[route]


@pytest.mark.parametrize("mean, spread", [(1, 1), (3000, 1), (1e19, 1e17)])
def test_a_large_mean_cancels_no_digits(mean, spread, triton_device):
    from ocnn._kernels import norm_launcher

    y = torch.randn(1500, 16, device=triton_device)
    y[:, 11] = y[:, 11] * spread + mean
    count = torch.tensor(1400, dtype=torch.int32, device=triton_device)
    ones, running = torch.ones(16, device=triton_device), torch.zeros(2, 16, device=triton_device)
    batches = torch.zeros((), dtype=torch.int64, device=triton_device)
    launcher = norm_launcher(triton_device, torch.float32, torch.float32, 16, False)
    epilogue = Epilogue(ones, ones, *running, y, 1e-5, False, 0)
    launcher.forward(y, count, epilogue, batches, 1.0, in_parts(y[:1400], y[:1400].square(), 300))
    for got, want in zip(
        running, (y[:1400].double().mean(0), y[:1400].double().var(0)), strict=True
    ):
        assert_close(got[11], want[11])
        assert_close(got[:8], want[:8])
    assert batches == 1
