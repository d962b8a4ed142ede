"""`SparseSequential` on the kernels equals its layers run in turn, in float64 on the CPU."""

import copy
import weakref

import pytest
import torch
from torch import nn

from ocnn import spconv
from ocnn._backends import tap_groups
from tests.conftest import INTERPRETED
from tests.conv.oracle import dtype_of
from tests.conv.test_fusion import randomized
from tests.relu_masks import record_relus, replay_relus
from tests.spconv.oracle import random_tensor
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.triton

CHANNELS, ROWS, SHAPE = (4, 30, [4, 4, 6]) if INTERPRETED else (32, 3000, [16, 18, 20])
SIZES = [3, (3, 3, 5)]  # The second runs in groups of taps.


def block(conv):
    return [conv, nn.BatchNorm1d(CHANNELS, eps=1e-3, momentum=0.01), nn.ReLU()]


def network(size):
    return spconv.SparseSequential(
        *block(spconv.SubMConv3d(CHANNELS, CHANNELS, size)),
        *block(spconv.SparseConv3d(CHANNELS, CHANNELS, 2, 2, bias=False, indice_key="down")),
        *block(spconv.SparseInverseConv3d(CHANNELS, CHANNELS, 2, "down"))[:2],
    )


def twins(net, device, dtype=torch.float32, duplicates=0):
    x = random_tensor(SHAPE, CHANNELS, ROWS, duplicates, dtype, device)
    features = x.features.detach().cpu().double().requires_grad_()
    exact = spconv.SparseConvTensor(features, x.indices.cpu(), SHAPE, 2)
    return copy.deepcopy(randomized(net)).double(), exact, net.to(device), x


def is_fused(x):
    return type(x.features.grad_fn).__name__ == "_FusedBackward"


@pytest.mark.parametrize("size", SIZES)
def test_training(size, precision, triton_device):
    if INTERPRETED and precision != torch.float32:
        pytest.skip("one precision is enough for the slow interpreter")
    oracle, exact, net, x = twins(network(size), triton_device, dtype_of(precision))
    with record_relus() as masks:
        got = net(x)
    with replay_relus(masks):
        want = oracle(exact)
    assert is_fused(got) and is_fused(spconv.SparseSequential(*copy.deepcopy(list(net)[:3]))(x))
    grad = torch.randn_like(got.features)
    got.features.backward(grad)
    want.features.backward(grad.cpu().double())

    def results(net, x, out):
        return out.features, x.features.grad, *(p.grad for p in net.parameters()), *net.buffers()

    # A bias before a norm has no gradient, and the oracle's is rounding noise.
    for layer in oracle[0], oracle[6]:
        assert layer.bias.grad.norm() < 1e-9
        layer.bias.grad.zero_()
    assert_each_close(results(net, x, got), results(oracle, exact, want), ("layers", precision))


@pytest.mark.parametrize("size", SIZES)
def test_inference(size, triton_device, monkeypatch):
    oracle, exact, net, x = twins(network(size).eval(), triton_device)
    want = oracle(exact)
    monkeypatch.setattr(nn.functional, "batch_norm", None)
    with torch.no_grad():
        assert_close(net(x).features, want.features)


@pytest.mark.parametrize("obstacle", ["hook", "duplicates"])
def test_what_cannot_be_fused_runs_in_turn(obstacle, triton_device):
    net = spconv.SparseSequential(*block(spconv.SubMConv3d(CHANNELS, CHANNELS, 3)))
    if obstacle == "hook":
        net[0].register_forward_hook(lambda layer, args, out: out.replace_feature(-out.features))
    oracle, exact, net, x = twins(net, triton_device, duplicates=20 * (obstacle == "duplicates"))
    got = net(x)
    assert not is_fused(got)
    assert_close(got.features, oracle(exact).features)


@pytest.mark.parametrize("layers", [1, 3], ids=["alone", "fused"])
def test_the_last_backward_pass_frees_the_table(layers, triton_device):
    conv = spconv.SparseConv3d(CHANNELS, CHANNELS, 2, 2, indice_key="down")
    _, _, net, x = twins(spconv.SparseSequential(*block(conv)[:layers]), triton_device)
    out = net(x)
    assert is_fused(out) == (layers == 3)
    loss, table = (
        out.features.square().sum(),
        weakref.ref(out.indice_dict["down"].voxel_map().built().table),
    )
    del out
    (first,) = torch.autograd.grad(loss, x.features, retain_graph=True)
    assert table() is not None
    (second,) = torch.autograd.grad(loss, x.features)
    assert table() is None and torch.equal(first, second)


def test_a_wide_first_layer_keeps_only_its_table_for_the_backward_pass(triton_device):
    conv = spconv.SubMConv3d(CHANNELS, CHANNELS, (3, 3, 5), indice_key="stem")
    oracle, exact, conv, x = twins(conv, triton_device)
    out = conv(x.replace_feature(x.features.detach()))
    groups = out.indice_dict["stem"].voxel_map().built().plan(tap_groups)
    loss, group = out.features.square().sum(), weakref.ref(groups[0].table)
    del out, groups
    assert group() is None
    (want,) = torch.autograd.grad(oracle(exact).features.square().sum(), oracle.weight)
    assert_close(torch.autograd.grad(loss, conv.weight)[0], want)


@pytest.mark.parametrize("layers", [1, 3], ids=["alone", "fused"])
def test_a_second_backward_pass_gets_the_usual_error(layers, triton_device):
    conv = spconv.SparseConv3d(CHANNELS, CHANNELS, 2, 2)
    _, _, net, x = twins(spconv.SparseSequential(*block(conv)[:layers]), triton_device)
    features = net(x).features
    features.backward(torch.ones_like(features))
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        features.backward(torch.ones_like(features))
