"""The blocks of ocnn.modules do what their children say, in the documented order."""

import copy

import pytest
import torch
from torch.nn import functional

from ocnn import modules, nn
from ocnn.modules.modules import ckpt_conv_wrapper
from tests.layers.support import both_modes, build, features, from_dense, to_dense
from tests.tolerances import assert_close


def normalised(data, sample, groups=None):
    """Fresh batch norm, or with `groups` fresh group norm."""
    if groups is None:
        return functional.batch_norm(data, None, None, training=True)
    parts = [data[sample == i].T[None] for i in sample.unique()]
    return torch.cat([functional.group_norm(part, groups)[0].T for part in parts])


@both_modes
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    "name",
    ["ConvBn", "ConvBnRelu", "DeconvBnRelu", "ConvGn", "ConvGnRelu", "DeconvGnRelu"],
)
def test_a_convolution_block_matches_dense_operators(nempty, stride, name):
    octree, groups = build(), [2] * ("Gn" in name)
    block = getattr(modules, f"Octree{name}")(3, 8, *groups, 3, stride, nempty)
    data = features(octree, 3, nempty)
    grid = to_dense(data, octree, 3, nempty)
    weights = next(block.parameters()).double().unflatten(0, (3, 3, 3)).permute(4, 3, 0, 1, 2)
    if name.startswith("Deconv"):
        depth = 3 + (stride - 1)
        if stride == 2:
            grid = to_dense(from_dense(grid, octree, 3, True), octree, 3, True)
        grid = functional.conv_transpose3d(grid, weights, None, stride, 1, stride - 1)
    else:
        depth = 3 - (stride - 1)
        grid = functional.conv3d(grid, weights, None, stride, 1)
        if stride == 2:
            grid = to_dense(from_dense(grid, octree, 2, True), octree, 2, True)
    rows = from_dense(grid, octree, depth, nempty)
    want = normalised(rows, octree.batch_id(depth, nempty), *groups)
    assert_close(block(data, octree, 3), want.relu() if name.endswith("Relu") else want)


@pytest.mark.parametrize(
    "name", ["Conv1x1Bn", "Conv1x1BnRelu", "FcBnRelu", "Conv1x1Gn", "Conv1x1GnRelu"]
)
def test_a_pointwise_block_is_a_linear_layer_and_a_norm(name):
    octree, groups = build(), [2] * ("Gn" in name)
    block, data = getattr(modules, name)(3, 8, *groups), features(octree, 3, False)
    # Initialisers of whole models find these layers by their type.
    (linear,) = [child for child in block.modules() if isinstance(child, torch.nn.Linear)]
    want = normalised(data.double() @ linear.weight.double().T, octree.batch_id(3), *groups)
    got = block(data, octree, 3) if groups else block(data)
    assert_close(got, want.relu() if name.endswith("Relu") else want)


@both_modes
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("in_channels", [8, 16])
@pytest.mark.parametrize(
    ("cls", "main", "shortcut"),
    [
        (modules.OctreeResBlock, ["conv1x1a", "conv3x3", "conv1x1b"], "conv1x1c"),
        (modules.OctreeResBlock2, ["conv3x3a", "conv3x3b"], "conv1x1"),
        (modules.OctreeResBlockGn, ["conv3x3a", "conv3x3b"], "conv1x1"),
    ],
    ids=["bottleneck", "basic", "group"],
)
def test_a_residual_block_pools_and_adds_two_branches(
    nempty, stride, in_channels, cls, main, shortcut
):
    octree, block = build(), cls(in_channels, 16, stride, nempty=nempty)
    data = features(octree, 4, nempty, in_channels)

    def chain(names, x):
        for child in (getattr(block, name) for name in names):
            rows_only = isinstance(child, modules.Conv1x1Bn | modules.Conv1x1BnRelu)
            x = child(x) if rows_only else child(x, octree, 5 - stride)
        return x

    pooled = nn.octree_max_pool(data, octree, 4, nempty) if stride == 2 else data
    assert hasattr(block, shortcut) == (in_channels != 16)
    want = chain(main, pooled) + chain([shortcut] * (in_channels != 16), pooled)
    before = data.clone()
    assert_close(block(data, octree, 4), want.relu())
    assert torch.equal(data, before)


def test_a_replaced_or_hooked_child_takes_effect():
    octree, block = build(), modules.OctreeConvBnRelu(3, 4)
    data = features(octree, 3, False)
    convolved = block.conv(data, octree, 3)
    block.bn, block.relu = torch.nn.Identity(), torch.nn.Tanh()
    block.conv.register_forward_hook(lambda module, inputs, out: 2 * out)
    assert_close(block(data, octree, 3), torch.tanh(2 * convolved))


def test_a_frozen_norm_keeps_its_statistics_in_a_block_that_trains():
    octree, block = build(), modules.OctreeResBlock2(3, 3)
    block.conv3x3a.bn.eval()
    block(features(octree, 3, False), octree, 3)
    assert not block.conv3x3a.bn.running_mean.any()
    assert block.conv3x3b.bn.running_mean.all()


def test_a_custom_block_is_made_by_a_positional_call():
    calls = []

    def make(*arguments):
        calls.append(arguments)
        return torch.nn.Identity()

    modules.OctreeResBlocks(4, 8, 2, 3, True, make)
    assert calls == [(4, 8, 1, 3, True), (8, 8, 1, 3, True)]


@both_modes
def test_checkpointing_recomputes_each_block_and_keeps_the_gradients(octree, device, nempty):
    plain = modules.OctreeResBlocks(8, 16, 2, 1, nempty, modules.OctreeResBlockGn).to(device)
    saving, calls = copy.deepcopy(plain), []
    saving.use_checkpoint = True
    saving.resblks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    data = features(octree, 3, nempty, 8, torch.float64)
    for model in (plain, saving):
        model.double()(data, octree, 3).square().sum().backward()
    assert len(calls) == 2
    for got, want in zip(saving.parameters(), plain.parameters(), strict=True):
        assert_close(got.grad, want.grad)


def test_a_checkpointed_convolution_trains_on_an_input_without_a_gradient():
    octree, conv = build(), nn.OctreeConv(3, 4)
    data = features(octree, 3, False)
    (want,) = torch.autograd.grad(conv(data, octree, 3).square().sum(), conv.weights)
    ckpt_conv_wrapper(conv, data, octree, 3).square().sum().backward()
    assert_close(conv.weights.grad, want)


@both_modes
def test_input_feature_reads_the_octree(nempty):
    octree = build()
    got = modules.InputFeature("NP", nempty)(octree)
    assert torch.equal(got, octree.get_input_feature("NP", nempty))
