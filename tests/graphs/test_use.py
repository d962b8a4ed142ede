"""All around a graphed model stays the user's own: state, modes, autograd and the training loop."""

import copy
import gc
import inspect
import io
import pickle
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn as tnn

import ocnn
from ocnn._graphs.forward import GraphedForward
from ocnn._graphs.pool import Sizer
from tests.graphs.conftest import DEVICE, ON_GPU
from tests.graphs.support import (
    DTYPE,
    GRADIENTS,
    VALUES,
    Around,
    C,
    assert_same_steps,
    is_replayed,
    scene,
    twins,
    warm_twins,
)
from tests.minkowski import test_networks
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_it_is_the_same_model_and_can_be_copied_saved_and_undone():
    model = ocnn.modules.OctreeConvBnRelu(C, C, nempty=True)
    graphed, eager = twins(model)
    assert ocnn.graphed(graphed) is model and list(model.state_dict()) == list(eager.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert repr(model) == repr(eager) and isinstance(model, type(eager))
    scenes = [scene(points)[:3] for points in (20, 30)]
    assert_same_steps(graphed, eager, scenes)
    torch.save(graphed, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in copy.deepcopy(graphed), loaded:
        assert_same_steps(other, copy.deepcopy(eager), scenes)
    del graphed.forward
    assert type(graphed) is type(eager)
    assert_same_steps(graphed, eager, scenes, replayed=False)


@pytest.mark.parametrize("make", [copy.copy, lambda model: model._replicate_for_data_parallel()])
def test_a_shallow_copy_or_a_replica_runs_its_own_forward(make):
    model = warm_twins(Around(lambda self, x, octree: x * self.gain, gain=1.0).eval())[0]
    other = make(model)
    other.gain = 2.0
    for call in other, other.forward:
        assert_close(call(*scene(20)), 2 * model(*scene(20)), VALUES)


def test_a_forward_that_is_assigned_later_wraps_the_graphed_one():
    graphed, eager = twins(Around())
    for model in graphed, eager:
        model.forward = lambda *inputs, inner=model.forward: inner(*inputs).sin()
    assert_same_steps(graphed, eager, map(scene, (20, 30)))


def test_a_model_that_was_pickled_with_a_graphed_forward_in_it_opens():
    class Stored:
        def __reduce__(self):
            return GraphedForward, (model, None)

    model = ocnn.modules.OctreeConvBnRelu(C, C, nempty=True).to(DEVICE, DTYPE)
    eager, model.forward = copy.deepcopy(model), Stored()
    scenes = [scene(points)[:3] for points in (20, 30)]
    assert_same_steps(pickle.loads(pickle.dumps(model)), eager, scenes)


def test_the_graphs_go_with_the_model_and_need_no_collector(replayed):
    model = warm_twins(Around())[0]
    gc.disable()
    try:
        out = model(*scene(20))
        capture = weakref.ref(out.grad_fn.replay.capture)
        out.sum().backward()
        del model
        assert capture() is None
    finally:
        gc.enable()


def test_a_graphed_model_may_be_compiled_or_be_part_of_a_graphed_one(replayed):
    inner, eager = twins(Around().eval())
    with torch.no_grad():
        compiled = torch.compile(inner, backend="aot_eager", fullgraph=True)
        assert_close(compiled(*scene(20)), eager(*scene(20)), VALUES)
    outer = Around(lambda self, x, octree: self.inner(x, octree, 4), inner=inner.train())
    graphed, eager = twins(outer)
    del eager.inner.forward
    assert_same_steps(graphed, eager, map(scene, (20, 30, 25)))
    assert len(replayed) == 2


def test_other_models_can_still_be_compiled_around_an_autograd_function():
    warm_twins(Around())
    torch.compiler.reset()
    test_networks.test_a_compiled_model_gives_the_same()


def test_a_model_may_take_a_gradient_within_its_forward():
    def with_slope(self, x, octree):
        energy = self.first(x, octree, 4).tanh()
        return x + torch.autograd.grad(energy.square().sum(), x, create_graph=True)[0]

    assert_same_steps(*twins(Around(with_slope)), map(scene, (20, 30, 25)), replayed=None)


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
    graphed, eager = warm_twins(Around())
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
    assert_same_steps(graphed, eager, [scene(20)] * 2)
    for model in graphed, eager:
        CHANGES[change](model)
    assert_same_steps(graphed, eager, [scene(20)] * 2)
    assert captures() == 2


def patch_relu(model):
    model.block.relu.forward = torch.tanh


EDITS_OF_A_BLOCK = {
    "eps": lambda model: setattr(model.block.bn, "eps", 0.5),
    "mode": lambda model: model.block.bn.eval(),
    "frozen": lambda model: model.block.bn.bias.requires_grad_(False),
    "array": lambda model: setattr(model.block.bn, "note", np.ones(3)),
    "child": lambda model: setattr(model.block, "relu", tnn.SiLU()),
    "patched child": patch_relu,
    "hook": lambda model: model.block.conv.register_forward_hook(lambda m, i, out: out.sin()),
    "weights": lambda m: setattr(m.block.conv, "weights", tnn.Parameter(m.first.weights * 2)),
    "storage": lambda m: setattr(m.block.conv.weights, "data", m.first.weights.data * 2),
    "layout": lambda m: setattr(m.block.conv.weights, "data", m.block.conv.weights.data.mT),
    "statistics": lambda m: setattr(m.block.bn, "running_var", m.block.bn.running_var + 1),
}


@pytest.mark.parametrize("is_within", [False, True], ids=["between calls", "within a call"])
@pytest.mark.parametrize("edit", EDITS_OF_A_BLOCK)
def test_a_stock_block_is_skipped_only_while_it_is_unchanged(edit, is_within, monkeypatch):
    def middle(self, x, octree):
        while self.edits:
            self.edits.pop()(self)
        return self.block(x, octree, 4)

    block = ocnn.modules.OctreeConvBnRelu(C, C, nempty=True)
    block.bn.note = np.zeros(3)
    graphed, eager = twins(Around(middle, block=block, edits=[]))
    for model in (graphed, eager) * 3:
        model(*scene(20))
    with monkeypatch.context() as patch:
        patch.setattr(type(block), "_run", None)
        got = graphed(*scene(20))
    assert_close(got, eager(*scene(20)), VALUES)
    del got
    found = []
    for model in graphed, eager:
        model.edits.append(EDITS_OF_A_BLOCK[edit]) if is_within else EDITS_OF_A_BLOCK[edit](model)
        (out := model(*scene(20))).sin().sum().backward()
        found.append([out, *model.buffers(), *(g for g in gradients(model) if g is not None)])
    assert_each_close(*found, GRADIENTS)


def test_an_old_output_keeps_no_graph_alive_and_still_has_gradients():
    graphed, eager = warm_twins(Around())
    old = graphed(*scene(20))
    old.sum().backward(retain_graph=True)
    graphed(*scene(400, samples=3))
    assert old.grad_fn.replay.capture is None
    got = torch.autograd.grad(old.sin().sum(), graphed.first.weights)
    want = torch.autograd.grad(eager(*scene(20)).sin().sum(), eager.first.weights)
    assert_each_close(got, want, GRADIENTS)


def test_a_model_that_keeps_changing_stops_being_captured(captures):
    model = twins(Around())[0]
    with torch.no_grad(), pytest.warns(UserWarning, match="change too often"):
        for power in range(15):
            model.norm.momentum = 0.5**power
            for _ in range(2):
                model(*scene(5))
    assert captures() == 13


def test_hooks_of_the_model_and_of_its_parameters_run_once_a_step(captures):
    model, seen = twins(Around())[0], []
    model.norm.weight.register_hook(lambda grad: seen.append("gradient"))
    for _ in range(3):
        with model.register_forward_hook(lambda *_: seen.append("output")):
            model(*scene(20)).sum().backward()
    assert seen == ["output", "gradient"] * 3 and captures() == 1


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
    graphed(*scene(20)[:3], scale=2.0)
    outs = [model(*scene(20)[:3], scale=2.0) for model in (graphed, eager)]
    assert is_replayed(outs[0]["both"][0]) and outs[0]["n"] == 2
    assert torch.equal(outs[0]["best"], outs[1]["best"])
    for out in outs:
        out["both"][0].sin().sum().backward()
    assert [g is None for g in gradients(graphed)] == [g is None for g in gradients(eager)]
    assert_close(graphed.first.weights.grad, eager.first.weights.grad, GRADIENTS)


def test_an_output_that_the_loss_ignores_may_have_infinite_derivatives(captures):
    class WithRoot(Around):
        def forward(self, *inputs):
            x = self.norm(self.first(*inputs[:3]))
            return (x.relu() * self.gain).sqrt(), self.last(x, *inputs[1:3])

    graphed, eager = twins(WithRoot(gain=tnn.Parameter(torch.ones(C))))
    for points in 20, 20, 16, 18, 14:
        for model in graphed, eager:
            model.zero_grad()
            model(*scene(points))[1].sin().sum().backward()
        assert graphed.gain.grad is None
        assert_close(graphed.first.weights.grad, eager.first.weights.grad, GRADIENTS)
    assert captures() == 2


def test_each_gradient_has_memory_of_its_own():
    model = warm_twins(Around())[0]
    model(*scene(20)).sum().backward()
    assert all(grad.untyped_storage().nbytes() == grad.nbytes for grad in gradients(model))


@pytest.mark.parametrize("holder", ["buffer", "frozen parameter", "parameter"])
@pytest.mark.parametrize("edit", [lambda shift: shift.detach(), lambda shift: shift.data])
def test_each_backward_pass_sees_a_shift_as_the_forward_pass_did(holder, edit):
    def middle(self, x, octree):
        y = (x + self.shift).sin()
        edit(self.shift).add_(1)
        return y

    found = []
    for model in twins(Around(middle)):
        shift = torch.ones(C, device=DEVICE, dtype=DTYPE)
        model.shift = shift if holder == "buffer" else tnn.Parameter(shift, holder == "parameter")
        for _ in range(2):
            out = model(*scene(20))
            out.sum().backward(retain_graph=True)
            out.sin().sum().backward()
        found.append([model.shift, *(grad for grad in gradients(model) if grad is not None)])
    assert_each_close(*found, GRADIENTS)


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

    def middle(self, x, octree):
        self.kept = x.sin()
        return self.block(self.kept) + x

    graphed, eager = twins(Around(middle, block=ocnn.modules.Conv1x1BnRelu(C, C)))
    with pytest.warns(UserWarning, match="backward pass is repeated, differentiated"):
        for _ in range(6):
            assert_each_close(results(graphed), results(eager), GRADIENTS)


def test_a_weight_that_was_edited_before_the_backward_pass_is_an_error():
    model = twins(Around())[0]
    model(*scene(20))
    loss = model(*scene(20)).sum()
    with torch.no_grad():
        model.last.weights.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def captures_for(counts):
    sizer, captures = Sizer(), 0
    for count in counts:
        if not sizer.suits([4, count // 4, count]):
            sizer.resize([])
            captures += 1
        assert count < sizer.capacities[2] <= 1.3 * max(counts) + 400
    return captures, sizer.capacities[2]


@given(st.integers(0, 2**32))
def test_sizes_that_vary_fourfold_need_few_captures(seed):
    counts = [int(100_000 * 4 ** (i / 299)) for i in range(300)]
    assert captures_for(counts)[0] <= 8 and captures_for(counts[::-1])[0] <= 3
    random.Random(seed).shuffle(counts)
    assert captures_for(counts)[0] <= 7


def test_room_is_given_back_after_one_large_batch():
    assert captures_for([10**6] + [10**5] * 60) == (2, pytest.approx(1.2 * 10**5, 0.01))


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=9), st.lists(st.integers(0, 5000)))
def test_a_length_tells_which_count_it_stands_for(counts, fixed_rows):
    sizer = Sizer()
    sizer.suits(counts)
    sizer.resize(fixed_rows)
    lengths = [factor * rows for rows in sizer.capacities for factor in (1, 8)]
    assert len(set(lengths) - set(fixed_rows)) == 2 * len(counts)
    assert all(map(int.__lt__, counts, sizer.capacities))


@pytest.mark.gpu
def test_replays_wait_for_nothing_and_follow_the_callers_stream():
    graphed, eager = twins(Around())
    scenes = [scene(points) for points in (300, 200, 250, 100)]
    for _ in range(2):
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
    for _ in range(2):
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
    with torch.autocast("cuda", torch.float16):
        model(*scene(50))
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
        for points in 10, 20, 300, 30:
            outs = [model(*scene(points)) for model in (wrapped, eager)]
            assert is_replayed(outs[0]) == (points > 10)
            sum(out.sin().sum() for out in outs).backward()
            assert_each_close(gradients(wrapped), gradients(eager), GRADIENTS)
    finally:
        torch.distributed.destroy_process_group()
