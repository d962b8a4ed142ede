"""All around a graphed model stays the user's own: state, modes, autograd and the training loop."""

import copy
import gc
import inspect
import io
import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn as tnn

import ocnn
from ocnn._graphs.capacity import Room, extent_of
from tests.graphs.conftest import DEVICE, ON_GPU
from tests.graphs.support import (
    DTYPE,
    GRADIENTS,
    VALUES,
    Around,
    C,
    assert_same_step,
    is_replayed,
    scene,
    twins,
)
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_it_is_the_same_model_and_can_be_copied_saved_and_undone():
    model = ocnn.modules.OctreeConvBnRelu(C, C, nempty=True)
    graphed, eager = twins(model)
    assert ocnn.graphed(graphed) is model and list(model.state_dict()) == list(eager.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert_same_step(graphed, eager, *scene(20)[:3])
    torch.save(graphed, file := io.BytesIO())
    for other in (
        copy.deepcopy(graphed),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert_same_step(other, copy.deepcopy(eager), *scene(30)[:3])
    del graphed.forward
    assert_same_step(graphed, eager, *scene(20)[:3], replayed=False)


def test_on_a_cpu_it_simply_runs(monkeypatch):
    monkeypatch.undo()
    data, octree, depth, _ = scene(20)
    assert not is_replayed(ocnn.graphed(Around())(data.float().cpu(), octree.cpu(), depth))


def test_outputs_and_accumulated_gradients_outlast_later_calls(captures):
    results = []
    for model in twins(Around()):
        optimizer, outputs = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
        for index, points in enumerate((60, 40, 50, 45)):
            outputs.append(model.train()(*scene(points)))
            outputs[-1].sin().mean().backward()
            with torch.no_grad():
                outputs.append(model.eval()(*scene(points + 1)))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        results.append([*outputs, *model.state_dict().values()])
    assert_each_close(*results, VALUES)
    assert captures() == 2


def test_two_forward_passes_before_one_backward_pass():
    graphed, eager = twins(Around())
    for model in graphed, eager:
        first, second = model(*scene(30)), model(*scene(20))
        (first.sin().sum() + second.cos().sum()).backward()
    assert_each_close(gradients(graphed), gradients(eager), GRADIENTS)
    graphed(*scene(20))  # Its backward pass can never come.
    assert is_replayed(graphed(*scene(20)))


CHANGES = {
    "attribute": lambda model: setattr(model, "factor", 3.0),
    "config": lambda model: setattr(model.config, "shift", 1.0),
    "momentum": lambda model: setattr(model.norm, "momentum", 0.9),
    "frozen norm": lambda model: model.norm.eval(),
    "new module": lambda model: setattr(model, "norm", tnn.LayerNorm(C).to(DEVICE, DTYPE)),
    "new parameter": lambda m: setattr(m.last, "weights", tnn.Parameter(m.first.weights * 2)),
    "new storage": lambda m: setattr(m.last.weights, "data", m.first.weights.data * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_captured_again(change, captures):
    def middle(self, x, octree):
        return (x * self.factor + self.config.shift).sin()

    graphed, eager = twins(Around(middle, factor=1.0, config=SimpleNamespace(shift=0.0)))
    assert_same_step(graphed, eager, *scene(20))
    for model in graphed, eager:
        CHANGES[change](model)
    assert_same_step(graphed, eager, *scene(20))
    assert captures() == 2


def test_a_replay_for_a_changed_model_leaves_no_trace():
    def middle(self, x, octree):
        with torch.no_grad():
            self.calls += 1
        return tnn.functional.dropout(x, self.rate)

    def last_output(is_warm):
        torch.manual_seed(0)
        model = twins(Around(middle, rate=0.1, calls=tnn.Parameter(torch.zeros(()), False)))[0]
        with torch.no_grad():
            if is_warm:
                model(*scene(20))
            model.rate = 0.5
            torch.manual_seed(1)
            out = model(*scene(20))
        assert model.calls == model.norm.num_batches_tracked == 1 + is_warm
        return out

    assert_close(last_output(True), last_output(False), VALUES)


def test_an_old_output_keeps_no_graph_alive_and_still_has_gradients():
    graphed, eager = twins(Around())
    old = graphed(*scene(20))
    old.sum().backward(retain_graph=True)
    graphed(*scene(400, samples=3))
    assert not old.grad_fn.replay._capture.has_graphs
    with pytest.warns(UserWarning, match="backward pass is repeated"):
        got = torch.autograd.grad(old.sin().sum(), graphed.first.weights)
    want = torch.autograd.grad(eager(*scene(20)).sin().sum(), eager.first.weights)
    assert_each_close(got, want, GRADIENTS)


def test_a_model_that_changes_in_every_step_stops_being_captured(captures):
    model = twins(Around())[0]
    with torch.no_grad(), pytest.warns(UserWarning, match="change too often"):
        for power in range(20):
            model.norm.momentum = 0.5**power
            model(*scene(5))
    assert captures() == 12


def test_hooks_of_the_model_and_of_its_parameters_run_once_a_step(captures):
    model, seen = twins(Around())[0], []
    model.norm.weight.register_hook(lambda grad: seen.append("gradient"))
    for _ in range(2):
        with model.register_forward_hook(lambda *_: seen.append("output")):
            model(*scene(20)).sum().backward()
    assert seen == ["output", "gradient"] * 2 and captures() == 1


def test_what_the_loss_does_not_reach_gets_no_gradient():
    class TwoHeads(Around):
        def forward(self, data, octree, depth, *, scale):
            x = self.first(data, octree, depth) * scale
            return {
                "both": (self.last(x, octree, depth), self.norm(x)),
                "best": x.argmax(1),
                "n": 2,
            }

    graphed, eager = twins(TwoHeads(unused=tnn.Linear(2, 2)))
    outs = [model(*scene(20)[:3], scale=2.0) for model in (graphed, eager)]
    assert is_replayed(outs[0]["both"][0]) and outs[0]["n"] == 2
    assert torch.equal(outs[0]["best"], outs[1]["best"])
    for out in outs:
        out["both"][0].sin().sum().backward()
    assert [g is None for g in gradients(graphed)] == [g is None for g in gradients(eager)]
    assert_close(graphed.first.weights.grad, eager.first.weights.grad, GRADIENTS)


def test_dropout_draws_anew_and_its_gradient_follows_its_mask():
    class Drops(tnn.Module):
        def forward(self, data, octree, depth, points):
            return tnn.functional.dropout(data)

    model, (data, *rest), outs = twins(Drops())[0], scene(60), []
    for _ in range(2):
        outs.append(model(data.requires_grad_(), *rest))
        assert is_replayed(outs[-1]) and 0.4 < (outs[-1] == 0).float().mean() < 0.6
        (grad,) = torch.autograd.grad(outs[-1].sum(), data, retain_graph=True)
        assert_close(grad * data, outs[-1])
    assert not torch.equal(*outs)
    with pytest.warns(UserWarning, match="backward pass is repeated"):
        assert torch.equal(torch.autograd.grad(outs[0].sum(), data)[0] != 0, outs[0] != 0)


@pytest.mark.parametrize("kind", ["second derivative", "repeated", "batched"])
def test_a_backward_pass_that_a_graph_cannot_serve(kind):
    def results(model):
        data, *rest = scene(20)
        out, inputs = model(data.requires_grad_(), *rest), [data, *model.parameters()]
        if kind == "batched":
            both = torch.stack([out.sin(), out.cos()]).detach()
            return torch.autograd.grad(out, inputs, both, is_grads_batched=True)
        is_second = kind == "second derivative"
        first = torch.autograd.grad(out.sin().sum(), inputs, None, True, create_graph=is_second)
        loss = first[0].square().sum() if is_second else out.cos().sum()
        return [*first, *torch.autograd.grad(loss, inputs), *model.buffers()]

    block = ocnn.modules.Conv1x1BnRelu(C, C)
    graphed, eager = twins(Around(lambda self, x, octree: self.block(x.sin()), block=block))
    with pytest.warns(UserWarning, match="backward pass is repeated, batched or differentiated"):
        assert_each_close(results(graphed), results(eager), GRADIENTS)


def test_a_weight_that_was_edited_before_the_backward_pass_is_an_error():
    model = twins(Around())[0]
    loss = model(*scene(20)).sum()
    with torch.no_grad():
        model.last.weights.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def captures_for(counts):
    room, captures = Room(), 0
    for count in counts:
        if not room.suits([4, count // 4, count]):
            room.resize([])
            captures += 1
        assert count < room.capacities[2] <= 1.3 * max(counts) + 400
    return captures, room.capacities[2]


@given(st.integers(0, 2**32))
def test_sizes_that_vary_fourfold_need_few_captures(seed):
    counts = [int(100_000 * 4 ** (i / 299)) for i in range(300)]
    assert captures_for(counts)[0] <= 8 and captures_for(counts[::-1])[0] <= 3
    random.Random(seed).shuffle(counts)
    assert captures_for(counts)[0] <= 7


def test_room_is_given_back_after_one_large_batch():
    assert captures_for([10**6] + [10**5] * 60) == (2, pytest.approx(1.2 * 10**5, 0.01))


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=9), st.lists(st.integers(0, 5000)))
def test_a_size_tells_which_count_it_stands_for(counts, other_sizes):
    room = Room()
    room.suits(counts)
    room.resize(other_sizes)
    for slot, rows in enumerate(room.capacities):
        assert rows > counts[slot] and extent_of(8 * rows, room.capacities) == (slot, 8)
    assert not any(extent_of(size, room.capacities) for size in other_sizes)


@pytest.mark.gpu
def test_replays_wait_for_nothing_and_follow_the_callers_stream():
    graphed, eager = twins(Around())
    scenes = [scene(points) for points in (300, 200, 250, 100)]
    graphed(*scenes[0]).sum().backward()
    torch.cuda.synchronize()
    outputs = []
    try:
        torch.cuda.set_sync_debug_mode("error")
        for inputs in scenes:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(10**7 * (4 - len(outputs)))
                outputs.append(graphed(*inputs))
                torch.autograd.grad(outputs[-1].sum(), list(graphed.parameters()))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(is_replayed, outputs))
    assert_each_close(outputs, [eager(*inputs) for inputs in scenes], VALUES)


@pytest.mark.gpu
def test_collecting_a_graphed_model_does_not_break_a_capture_of_the_users():
    model, total = twins(Around())[0], torch.zeros((), device=DEVICE)
    model(*scene(20)).sum().backward()
    alive, graph = weakref.ref(model), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del model
        gc.collect()
        total += 1
    graph.replay()
    assert alive() is None and total == 1


@pytest.mark.gpu
def test_a_gradient_scaler_skips_a_step_that_overflows():
    model, scaler = (
        twins(Around())[0],
        torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2**-30),
    )
    optimizer, changed = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        before = model.first.weights.clone()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = model(*scene(50)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(before, model.first.weights))
    assert changed == [False, True] and model.first.weights.isfinite().all()


# If DDP holds the last reference to a Gloo group, it frees the group with the GIL held. That
# deadlocks with a thread of the group that still needs the GIL, so the group is kept.
USED_GROUPS = []


def test_under_distributed_data_parallel(tmp_path):
    backend = "nccl" if ON_GPU else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    USED_GROUPS.append(torch.distributed.group.WORLD)
    try:
        eager = Around().to(DEVICE, DTYPE)
        wrapped = ocnn.graphed(tnn.parallel.DistributedDataParallel(copy.deepcopy(eager)))
        for points in 20, 300, 30:
            outs = [model(*scene(points)) for model in (wrapped, eager)]
            assert is_replayed(outs[0])
            sum(out.sin().sum() for out in outs).backward()
            assert_each_close(gradients(wrapped), gradients(eager), GRADIENTS)
    finally:
        torch.distributed.destroy_process_group()
