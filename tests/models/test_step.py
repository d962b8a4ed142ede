"""A whole training step on a GPU: no waiting, capture, streams, repeatability and flat memory."""

import copy
import gc

import pytest
import torch

from ocnn.models import ResNet, UNet
from ocnn.octree import Octree, Points
from tests.relu_masks import record_relus, replay_relus
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.gpu


class SmallUNet(UNet):
    def config_network(self):
        super().config_network()
        self.encoder_channel = self.decoder_channel = [16, 16, 16]
        self.encoder_blocks = self.decoder_blocks = [1, 1]


def batch(points=20_000, nempty=True):
    """The arguments of a UNet, on a new octree that has no tables yet."""
    xyz = 0.9 * torch.nn.functional.normalize(torch.randn(points, 3, device="cuda"), dim=1)
    ids = torch.arange(points, device="cuda") % 2
    features = torch.randn(points, 16, device="cuda")
    octree = Octree(7, batch_size=2)
    octree.build_octree(Points(xyz, features=features, batch_id=ids, batch_size=2))
    return octree.get_input_feature("F", nempty), octree, 7, torch.cat([xyz, ids[:, None]], 1)


def gradients(model, *inputs):
    with torch.autocast("cuda", torch.float16):
        loss = model(*inputs).float().sin().sum()
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("nempty", [True, False])
@pytest.mark.parametrize("name", ["nearest", "linear", "resnet"])
def test_forward_and_backward_never_wait_for_the_gpu(name, nempty):
    model = ResNet(16, 4, 1, 2, nempty) if name == "resnet" else SmallUNet(16, 4, name, nempty)
    model.cuda()
    inputs = batch(nempty=nempty)[: 3 if name == "resnet" else 4]
    torch.cuda.set_sync_debug_mode("error")
    try:
        grads = gradients(model, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert grads.isfinite().all() and grads.any()


def test_a_step_replays_as_a_cuda_graph_and_runs_on_a_side_stream():
    eager, inputs = SmallUNet(16, 4, "nearest", True).cuda(), batch()[:3]
    captured = copy.deepcopy(eager)

    def step(model):
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            model(*inputs).float().square().mean().backward()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(captured)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step(captured)
    step(eager)
    for _ in range(3):
        inputs[0].normal_()
        graph.replay()
        step(eager)
    for got, want in zip(captured.state_dict().values(), eager.state_dict().values(), strict=True):
        assert_close(got, want, torch.float32)


def node_names(tensor):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        seen.add(node := waiting.pop())
        waiting += [before for before, _ in node.next_functions if before and before not in seen]
    return {type(node).__name__ for node in seen}


def test_a_fused_model_equals_an_unfused_one():
    fused, inputs = SmallUNet(16, 4, "nearest", True).cuda(), batch(3000)
    unfused = copy.deepcopy(fused)
    for layer in unfused.modules():
        layer.register_forward_hook(lambda *_: None)
    with record_relus() as masks:
        got = fused(*inputs)
    with replay_relus(masks):
        want = unfused(*inputs)
    assert_close(got, want)
    assert "_FusedBackward" in node_names(got) and "_FusedBackward" not in node_names(want)
    got = torch.autograd.grad(got.sin().sum(), list(fused.parameters()))
    want = torch.autograd.grad(want.sin().sum(), list(unfused.parameters()))
    assert_each_close(got, want, ("layers", torch.float32))
    for got, want in zip(fused.buffers(), unfused.buffers(), strict=True):
        assert_close(got, want, torch.float32)


def test_a_step_repeats_bit_for_bit():
    model, inputs = SmallUNet(16, 4, "nearest", True).cuda(), batch()[:3]
    assert torch.equal(gradients(model, *inputs), gradients(model, *inputs))


def test_steps_on_several_streams_do_not_disturb_each_other():
    model, inputs = SmallUNet(16, 4, "nearest", True).cuda(), batch(200_000)[:3]
    want, results = gradients(model, *inputs), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)  # The host gets ahead, so that the streams do overlap.
            results += [gradients(copy.deepcopy(model), *inputs) for _ in range(3)]
    torch.cuda.synchronize()
    assert all(torch.equal(got, want) for got in results)


def test_memory_stays_flat_over_steps_of_changing_size():
    model, held = SmallUNet(16, 4, "nearest", True).cuda(), set()
    gc.collect()
    gc.disable()  # Octrees and plans must be freed at once, not by a later collection.
    try:
        for points in torch.randint(5_000, 40_000, (300,)).tolist():
            gradients(model, *batch(points))
            held.add(torch.cuda.memory_allocated())
    finally:
        gc.enable()
    # The allocator rounds the running step's blocks; a leaked table a step would be 300 MB.
    assert max(held) - min(held) < 2**20
