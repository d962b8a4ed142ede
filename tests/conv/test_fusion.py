"""Fused blocks equal their children run in turn, in float64 on the CPU."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ocnn import modules
from ocnn._backends import ConvOptions
from ocnn.nn import OctreeConv
from tests.conftest import INTERPRETED
from tests.conv.oracle import dtype_of, make_octree
from tests.relu_masks import record_relus, replay_relus
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.triton

BLOCKS = {
    "conv": lambda: modules.OctreeConvBnRelu(7, 40, "311", nempty=True),
    "down": lambda: modules.OctreeConvBn(7, 7, 2, 2),
    "up": lambda: modules.OctreeDeconvBnRelu(7, 7, 2, 2, nempty=True),
    "wide": lambda: modules.OctreeConvBnRelu(7, 7, (1, 5, 7), nempty=True),
    "pointwise": lambda: modules.Conv1x1BnRelu(7, 40),
    "residual": lambda: modules.OctreeResBlock2(7, 7, nempty=True),
    "bottleneck": lambda: modules.OctreeResBlock(7, 28, nempty=True),
    "run": lambda: modules.OctreeResBlocks(7, 28, 2, nempty=True),
}


@pytest.fixture
def octree(triton_device):
    return make_octree((25, 9), 3) if INTERPRETED else make_octree((900, 300), 4, triton_device)


def randomized(block):
    for norm in block.modules():
        if isinstance(norm, nn.BatchNorm1d):
            for vector in (norm.weight, norm.bias, norm.running_mean):
                nn.init.normal_(vector)
            nn.init.uniform_(norm.running_var, 0.5, 2)
    return block


def input_for(block, octree):
    nempty = any(getattr(layer, "nempty", False) for layer in block.modules())
    depth = octree.depth - isinstance(block, modules.OctreeDeconvBnRelu)
    return torch.randn(int((octree.nnum_nempty if nempty else octree.nnum)[depth]), 7), depth


def call(block, x, octree, depth):
    return block(x) if isinstance(block, modules.Conv1x1BnRelu) else block(x, octree, depth)


def pair(block, octree, dtype=torch.float32):
    """(block, input, octree, depth) for the kernels, and the same for the oracle."""
    x, depth = input_for(randomized(block), octree)
    x = x.to(dtype)
    exact = copy.deepcopy(block).double(), x.double().requires_grad_(), octree.cpu(), depth
    return (block.to(octree.device), x.to(octree.device).requires_grad_(), octree, depth), exact


def node_name(tensor):
    return type(tensor.grad_fn).__name__


def assert_same_step(ours, exact, precision=torch.float32, run=call):
    got, want = run(*ours), call(*exact)
    assert_close(got, want, precision)
    grad = torch.randn(got.shape).to(got.dtype)
    got.backward(grad.to(got.device))
    want.backward(grad.double())
    for a, b in zip(
        [ours[1], *ours[0].parameters()], [exact[1], *exact[0].parameters()], strict=True
    ):
        assert (a.grad is None) == (b.grad is None)
        if a.grad is not None:
            assert_close(a.grad, b.grad, precision)
    return got


def assert_same_buffers(ours, exact, precision=torch.float32):
    for a, b in zip(ours[0].buffers(), exact[0].buffers(), strict=True):
        assert_close(a, b, precision)


@pytest.mark.parametrize("name", BLOCKS)
def test_training_agrees_in_outputs_gradients_and_statistics(name, octree):
    ours, exact = pair(BLOCKS[name](), octree)
    assert node_name(assert_same_step(ours, exact)) == "_FusedBackward"
    assert_same_buffers(ours, exact)


@pytest.mark.parametrize("name", ["residual", "bottleneck", "run"])
def test_a_residual_block_is_one_node(name, octree):
    block, x, _, depth = pair(BLOCKS[name](), octree)[0]
    out = block(x, octree, depth)
    assert {node.variable for node, _ in out.grad_fn.next_functions} == {x, *block.parameters()}


@pytest.mark.parametrize("frozen", ["input", "conv1x1a", "conv1x1c", "all but input"])
def test_gradients_reach_all_that_is_not_frozen(frozen, octree):
    ours, exact = pair(BLOCKS["bottleneck"](), octree)
    for block, x, *_ in (ours, exact):
        parts = {"input": x, "all but input": block, **dict(block.named_children())}
        parts[frozen].requires_grad_(False)
    assert node_name(assert_same_step(ours, exact)) == "_FusedBackward"


@pytest.mark.parametrize("name", ["pointwise", "bottleneck", "run"])
def test_a_backward_pass_can_be_repeated_and_leaves_its_input_alone(name, octree):
    block, x, _, depth = pair(BLOCKS[name](), octree)[0]
    out, inputs = call(block, x, octree, depth), [x, *block.parameters()]
    grad = torch.randn_like(out)
    kept = grad.clone()
    first, second = (torch.autograd.grad(out, inputs, grad, retain_graph=True) for _ in "12")
    assert torch.equal(grad, kept) and all(map(torch.equal, first, second))


@pytest.mark.parametrize("name", ["conv", "down", "up", "residual", "bottleneck"])
def test_bad_input_gets_the_layers_own_errors(name, octree):
    block, x, _, depth = pair(BLOCKS[name](), octree)[0]
    with pytest.raises(ValueError, match="one row for each node"):
        block(x[1:], octree, depth)
    with pytest.raises((ValueError, RuntimeError), match=r"in_channels|cannot be multiplied"):
        block(x[:, 1:], octree, depth)
    with pytest.raises(TypeError, match="expected an Octree"):
        block(x, None, depth)


def trained(block, x, *_):
    return [x, *(parameter for parameter in block.parameters() if parameter.requires_grad)]


def assert_same_step_with_shared_relus(ours, exact, precision):
    with record_relus() as masks:
        got = call(*ours)
    with replay_relus(masks):
        want = call(*exact)
    assert node_name(got) == "_FusedBackward"
    grad = torch.randn(got.shape).to(got.dtype)
    got_grads = torch.autograd.grad(got, trained(*ours), grad.to(got.device))
    want_grads = torch.autograd.grad(want, trained(*exact), grad.double())
    assert_each_close([got, *got_grads], [want, *want_grads], ("layers", precision))
    assert_same_buffers(ours, exact, precision)


@pytest.mark.parametrize("name", ["up", "run"] if INTERPRETED else BLOCKS)
def test_every_gradient_in_every_precision(name, octree, precision):
    if INTERPRETED and precision == "tf32":
        pytest.skip("Triton's interpreter computes TF32 in float32")
    assert_same_step_with_shared_relus(
        *pair(BLOCKS[name](), octree, dtype_of(precision)), precision
    )


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [torch.float32, torch.float16], indirect=True, ids=str)
def test_a_matrix_large_enough_for_two_launches(precision):
    from ocnn._kernels import passes

    octree, block = make_octree((125_000, 15_000), 7, "cuda"), modules.OctreeResBlock2(7, 96)
    block.conv3x3a.conv = OctreeConv(7, 96, "311", nempty=True)
    block.conv3x3b.conv = OctreeConv(96, 96, "311", nempty=True)
    ours, exact = pair(block, octree, precision)
    assert len(ours[1]) * 96 > passes._MAX_ELEMENTS_FOR_ONE_LAUNCH
    assert_same_step_with_shared_relus(ours, exact, precision)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_inference_folds_the_norm_into_the_convolution(name, dtype, octree, monkeypatch):
    ours, exact = pair(BLOCKS[name]().eval().to(dtype), octree, dtype)
    with torch.inference_mode():
        want = call(*exact)
        monkeypatch.setattr("torch.nn.functional.batch_norm", None)
        assert_close(call(*ours), want)
    assert_same_buffers(ours, exact)


def test_autocast_keeps_the_type_that_the_children_would_give(octree):
    ours, _ = pair(BLOCKS["residual"](), octree)
    block, x, _, depth = ours
    with torch.autocast(x.device.type, torch.float16):
        assert block(x, octree, depth).dtype == torch.float32  # promoted by the residual
        assert block(x.half(), octree, depth).dtype == torch.float16


@pytest.mark.parametrize("rows", [2, 129, 5000 if INTERPRETED else 300_001])
def test_variance_survives_a_large_mean(rows, triton_device):
    block = modules.Conv1x1Bn(3, 3).to(triton_device)
    block.bn.momentum = 1.0
    nn.init.eye_(block.conv.linear.weight)
    x = 1000 + torch.randn(rows, 3) * 10 + torch.linspace(0, 30, rows)[:, None]
    block(x.to(triton_device))
    assert_close(block.bn.running_var, x.double().var(0))
    assert_close(block.bn.running_mean, x.double().mean(0))


def test_nan_is_not_hidden_by_the_relu(octree):
    block, x, _, depth = pair(BLOCKS["conv"]().eval(), octree)[0]
    with torch.no_grad():
        assert block(x.fill_(torch.nan), octree, depth).isnan().all()


class Shifted(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) + 1


CHANGES = {
    "frozen norm": lambda b: b.conv3x3b.bn.eval(),
    "frozen weights": lambda b: b.conv3x3b.conv.requires_grad_(False),
    "subclassed norm": lambda b: setattr(b.conv3x3b, "bn", Shifted(7)),
    "no affine": lambda b: setattr(b.conv3x3b, "bn", nn.BatchNorm1d(7, affine=False)),
    "no statistics": lambda b: setattr(b.conv3x3b.bn, "track_running_stats", False),
    "cumulative average": lambda b: setattr(b.conv3x3b.bn, "momentum", None),
    "other activation": lambda b: setattr(b.conv3x3a, "relu", nn.GELU()),
    "other last activation": lambda b: setattr(b, "relu", nn.Tanh()),
    "hooked conv": lambda b: b.conv3x3b.conv.register_forward_hook(lambda m, i, o: o.sin()),
    "hooked norm": lambda b: b.conv3x3b.bn.register_forward_pre_hook(lambda m, i: i[0].sin()),
    "hooked block": lambda b: b.conv3x3b.register_forward_hook(lambda m, i, o: o * 2),
    "patched forward": lambda b: setattr(b.relu, "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_block_does_what_its_children_say(change, octree):
    block = BLOCKS["residual"]()
    block.conv3x3a.conv, block.conv3x3b.conv = (OctreeConv(7, 7, "311", nempty=True) for _ in "ab")
    ours, exact = pair(block, octree)
    CHANGES[change](ours[0])
    CHANGES[change](exact[0])
    ours[0].to(octree.device)
    exact[0].double()
    assert_same_step(ours, exact)
    assert_same_buffers(ours, exact)


@pytest.mark.parametrize("change", ["hooked", "frozen"])
def test_a_run_with_one_changed_block_does_what_that_says(change, octree):
    ours, exact = pair(BLOCKS["run"](), octree)
    for run, *_ in (ours, exact):
        if change == "hooked":
            run.resblks[0].register_forward_hook(lambda m, i, o: o.sin())
        else:
            run.resblks[1].eval()
    assert_same_step(ours, exact)
    assert_same_buffers(ours, exact)


@pytest.mark.parametrize("training", [True, False])
def test_weights_cast_together_equal_weights_cast_in_turn(training, octree):
    run, x, _, depth = pair(BLOCKS["run"]().train(training), octree)[0]
    with torch.no_grad(), torch.autocast(x.device.type, torch.float16):
        got = run(x, octree, depth)
        for weights in (p for p in run.parameters() if p.dim() > 1):
            weights.data = weights.data.half()
        assert torch.equal(got, run(x, octree, depth))


@pytest.mark.parametrize("rows, channels", [(2, 3), (700 if INTERPRETED else 100_001, 72)])
def test_one_launch_equals_two_time_after_time(rows, channels, triton_device, monkeypatch):
    block = randomized(modules.Conv1x1BnRelu(5, channels)).to(triton_device)

    def step(x, limit):
        monkeypatch.setattr("ocnn._kernels.passes._MAX_ELEMENTS_FOR_ONE_LAUNCH", limit)
        out = block(x)
        return out, *torch.autograd.grad(out.sin().sum(), list(block.parameters()))

    for x in torch.randn(2 if INTERPRETED else 100, rows, 5, device=triton_device):
        for one, two in zip(step(x, 2**31), step(x, 0), strict=True):
            assert_close(one, two)


def test_global_hooks_and_sync_batch_norm_are_not_fused_away(octree):
    block, *args = pair(BLOCKS["conv"](), octree)[0]
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, i, o: seen.append(m)):
        block(*args)
    assert seen == [block.conv, block.bn, block.relu, block]
    assert node_name(nn.SyncBatchNorm.convert_sync_batchnorm(block)(*args)) == "ReluBackward0"


def test_checkpointing_gives_the_same_gradients(octree):
    ours, exact = pair(BLOCKS["conv"](), octree)
    assert_same_step(ours, exact, run=lambda *args: checkpoint(*args, use_reentrant=False))


@pytest.mark.parametrize("name", ["bottleneck", "run", "wide"])
def test_second_derivatives_through_a_shortcut(name, octree):
    def penalty_gradient(block, x, *where):
        (first,) = torch.autograd.grad(block(x, *where).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, *block.parameters()])

    ours, exact = pair(BLOCKS[name](), octree)
    assert_each_close(penalty_gradient(*ours), penalty_gradient(*exact), ("layers", torch.float32))


@pytest.mark.parametrize("name", ["pointwise", "residual"])
def test_second_derivatives_of_a_block_used_twice(name, octree):
    block = modules.Conv1x1BnRelu(7, 7) if name == "pointwise" else BLOCKS[name]()
    if name == "residual":
        block.conv3x3a.conv = block.conv3x3b.conv = OctreeConv(7, 7, "311", nempty=True)

    def penalty_gradients(block, x, *where):
        inputs = [x, *block.parameters()]
        out = call(block, call(block, x, *where), *where)
        first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    ours, exact = pair(block, octree)
    got, want = penalty_gradients(*ours), penalty_gradients(*exact)
    assert_each_close(got, want, ("layers", torch.float32))


@pytest.mark.parametrize("name", ["conv.weights", "bn.weight"])
def test_a_parameter_that_is_edited_before_the_backward_pass_is_noticed(name, octree):
    block = modules.OctreeConvBnRelu(4, 4, nempty=True).to(octree.device)
    out = block(
        torch.randn(int(octree.nnum_nempty[-1]), 4, device=octree.device), octree, octree.depth
    )
    with torch.no_grad():
        block.get_parameter(name).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("size, dilation", [(3, 2), (5, 1), (1, 1)])
def test_a_block_follows_the_geometry_of_its_convolution(size, dilation, octree):
    block = modules.OctreeConvBnRelu(4, 4, nempty=True)
    block.conv = OctreeConv(4, 4, size, nempty=True, dilation=dilation)
    block.to(octree.device)
    x = torch.randn(int(octree.nnum_nempty[-1]), 4, device=octree.device)
    got = block(x, octree, octree.depth)
    assert type(got.grad_fn).__name__ == "_FusedBackward"
    assert_close(got, block.bn(block.conv(x, octree, octree.depth)).relu())


def test_a_frozen_convolution_lets_its_input_be_edited_in_place(octree):
    def gradient(block, x, *where):
        block.conv3x3a.conv.requires_grad_(False)
        hidden = x * 1
        hidden += block(hidden, *where)
        return torch.autograd.grad(hidden.sin().sum(), x)[0]

    ours, exact = pair(BLOCKS["residual"](), octree)
    assert_close(gradient(*ours), gradient(*exact))


@pytest.mark.parametrize("name", ["pointwise", "up", "bottleneck"])
@pytest.mark.parametrize("batching", ["is_grads_batched", "vmap"])
def test_batched_gradients_equal_one_at_a_time(name, batching, octree):
    ours, _ = pair(BLOCKS[name](), octree)
    out, inputs = call(*ours), [ours[1], *ours[0].parameters()]
    upstream = torch.randn(2, *out.shape, device=out.device)

    def gradients(grad, **options):
        return torch.autograd.grad(out, inputs, grad, retain_graph=True, **options)

    if batching == "vmap":
        got = torch.func.vmap(gradients)(upstream)
    else:
        got = gradients(upstream, is_grads_batched=True)
    want = [torch.stack(both) for both in zip(*map(gradients, upstream), strict=True)]
    assert_each_close(got, want, ("layers", torch.float32))


def test_a_patch_of_a_layers_class_is_not_fused_away(octree, monkeypatch):
    plain = OctreeConv.forward
    monkeypatch.setattr(OctreeConv, "forward", lambda *args: plain(*args).sin(), raising=False)
    assert node_name(assert_same_step(*pair(BLOCKS["conv"](), octree))) == "ReluBackward0"


def test_an_option_that_fusion_does_not_know_turns_it_off(octree, monkeypatch, caplog):
    block, *args = pair(BLOCKS["conv"](), octree)[0]
    monkeypatch.setattr(block.conv, "_options", lambda: ConvOptions(use_triton=False))
    with caplog.at_level(logging.DEBUG, "ocnn.fusion"):
        assert node_name(block(*args)) == "ReluBackward0"
    assert "not fused" in caplog.text and "use_triton=False" in caplog.text
