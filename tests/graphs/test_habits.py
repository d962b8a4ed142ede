"""Whatever a model's Python reads, draws, catches or returns, its results are the eager model's."""

import contextlib
import copy
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn as tnn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ocnn
from ocnn import models
from tests.graphs.conftest import DEVICE
from tests.graphs.support import (
    DEPTH,
    DTYPE,
    VALUES,
    Around,
    C,
    assert_same_step,
    assert_same_steps,
    is_replayed,
    scene,
    twins,
)
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
SIZES = 30, 20, 26, 16


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


centred_gradient = CentredGradient.apply


def count_calls(self, x, octree):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def with_tensor_hook(self, x, octree):
    x.register_hook(lambda grad: 2 * grad)
    return x


def attention(_, x, octree):
    return functional.scaled_dot_product_attention(x[None], x[None], x[None])[0]


def guarded(_, x, octree):
    try:
        return x @ x
    except RuntimeError:
        return x.sin()


def edit_a_view(_, x, octree):
    y = x * 1
    y[:, :2].mul_(3)
    return y


def edit_the_base_of_a_view(_, x, octree):
    y = x * 1
    view = y[:, :1]
    float(y.detach().sum())
    y += 1
    return x * view


def edit_a_buffer_after_its_use(self, x, octree):
    y = x + self.shift
    self.shift += 1
    return y


def edit_a_weight_before_its_use(self, x, octree):
    self.last.weights.data.mul_(0.9)
    return x


def edit_statistics(self, x, octree):
    self.norm.running_mean.data.mul_(0.5)
    return x


def in_both_modes(self, x, octree):
    y = self.norm.eval()(x)
    self.norm.train()
    return y


def without_gradients(_, x, octree):
    y = x.sin()
    with torch.no_grad():
        scale = y.abs()
    return y * scale


def counted_by_a_mode(self, x, octree):
    with FlopCounterMode(display=False) as counter:
        y = x @ self.matrix
    return y * (counter.get_total_flops() / len(x) / C**2)


def on_the_default_device(self, x, octree):
    with torch.device(x.device):
        return self.first(x, octree, DEPTH) + torch.ones(C)


def unseen_operator(self, x, octree):
    """As an extension in C++ calls it."""
    with torch._C.DisableTorchFunction():
        return x.cumsum(0).sin() * self.norm.weight


def sine_of_product(x, y):
    return (x * y).sin()


# A graph holds these whole.
BY_ROW = {
    "view": lambda _, x, o: x.view(x.shape[0], 2, -1).softmax(2).reshape(-1, C),
    "columns": lambda _, x, o: torch.cat([x[:, 1:], x[..., :1]], 1),
    "halves": lambda _, x, o: torch.stack(x.chunk(2, 1), 2).flatten(1),
    "maximum": lambda _, x, o: x - x.max(1, keepdim=True).values,
    "in place": lambda _, x, o: functional.leaky_relu((x * 2).add_(x).tanh_() - 1, inplace=True),
    "choice": lambda _, x, o: torch.where(x > 0, x, x.exp()).masked_fill(x > 1, 2.0),
    "zero over zero": lambda s, x, o: s.norm.weight * x / x.norm(dim=1, keepdim=True),
    "over a row": lambda s, x, o: (s.norm.weight / x.abs().sum(1, keepdim=True)).tanh(),
    "logarithm": lambda s, x, o: x.square().log().clamp(-2, 2) @ s.matrix,
    "no eps": lambda s, x, o: functional.layer_norm(x, (C,), s.norm.weight, eps=0.0),
    "list": lambda _, x, o: x * torch.tensor([2.0] * C, device=x.device),
    "own rows": lambda _, x, o: x + o.get_input_feature("L", True)[:, :1],
    "weights": lambda s, x, o: functional.linear(x, s.matrix.tanh().t()),
    "norm used twice": lambda s, x, o: s.norm(s.first(x, o, DEPTH)).relu() + x,
    "dropout": lambda _, x, o: functional.dropout(x, 0.3),
    "noise": lambda _, x, o: x + torch.randn(x.shape, device=x.device),
    "drop path": lambda _, x, o: ocnn.nn.OctreeDropPath(0.5, True)(x, o, DEPTH),
}
# What comes before these is replayed.
CUTS = {
    "mean": lambda _, x, o: x - x.sin().mean(0),
    "sum of all": lambda _, x, o: x / x.abs().sum(),
    "softmax": lambda _, x, o: x.sin().softmax(-2),
    "attention": attention,
    "gram matrix": lambda _, x, o: x @ (x.T @ x),
    "roll": lambda _, x, o: x.roll(1, 0),
    "last row": lambda _, x, o: x + x[-1],
    "first rows": lambda _, x, o: x + x[:5].sum(0),
    "pairs of rows": lambda _, x, o: (x[:, None] * x).exp().mean(1),
    "stacked rows": lambda _, x, o: torch.cat([x, -x]).view(-1, 2, C)[:, 0],
    "neighbours": lambda _, x, o: x[o.get_neigh(DEPTH, nempty=True)[:, 0]],
    "by sample": lambda _, x, o: x + ocnn.utils.scatter_add(x, o.batch_id(DEPTH, True), 0)[0],
    "item": lambda _, x, o: x * x[:, 0].max().item(),
    "mask": lambda _, x, o: x + x[x > 0].mean(),
    "search": lambda _, x, o: x * len(torch.where(x[:, 0] > 0)[0]) / 50,
    "scalar on the host": lambda _, x, o: x * torch.tensor(random.random()),
    "numpy": lambda _, x, o: x * float(x.detach().cpu().numpy().std()),
    "copy": lambda _, x, o: x + copy.deepcopy(x.detach()),
    "statistics": lambda s, x, o: x - s.norm.running_mean,
    "statistics first": lambda s, x, o: x - s.norm.running_mean * 2,
    "edited statistics": edit_statistics,
    "edited weight": edit_a_weight_before_its_use,
    "norm in both modes": in_both_modes,
    "caught error": guarded,
    "edited view": edit_a_view,
    "edited base": edit_the_base_of_a_view,
    "edited buffer": edit_a_buffer_after_its_use,
    "no gradients": without_gradients,
    "custom backward": lambda _, x, o: centred_gradient(x.sin()),
    "tensor hook": with_tensor_hook,
    "checkpoint": lambda s, x, o: checkpoint(s.first, x, o, DEPTH, use_reentrant=False),
    "script": lambda s, x, o: s.scripted(x, s.norm.weight),
    "compiled": lambda s, x, o: s.compiled(x, s.norm.weight),
    "vmap": lambda _, x, o: torch.vmap(lambda row: row - row.mean(0))(x),
    "dispatch mode": counted_by_a_mode,
    "function mode": on_the_default_device,
    "unseen operator": unseen_operator,
    "operator": lambda _, x, o: torch.ops.aten.cumsum(x, 0) / 9,
}
# These change from call to call, and so become cuts after a few.
CHANGING = {
    "len": lambda _, x, o: x / len(x),
    "count": lambda _, x, o: x / int(o.nnum_nempty[DEPTH]),
    "counter": count_calls,
    "host random": lambda _, x, o: x * random.random(),
}


def models_with(middle, name=""):
    pair = twins(Around(middle, matrix=tnn.Parameter(torch.randn(C, C))))
    for model in pair:
        model.register_buffer("shift", torch.ones(C, device=DEVICE, dtype=DTYPE))
        if name == "script":
            model.scripted = torch.jit.script(sine_of_product)
        if name == "compiled":
            model.compiled = torch.compile(sine_of_product, backend="aot_eager")
    return pair


@pytest.mark.parametrize("name", BY_ROW)
def test_work_by_row_is_replayed_whole(name, replayed):
    assert_same_steps(*models_with(BY_ROW[name]), map(scene, SIZES))
    assert len(replayed) == len(SIZES) - 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", CUTS)
def test_other_work_runs_between_graphs(name, replayed):
    assert_same_steps(*models_with(CUTS[name], name), map(scene, SIZES), replayed=None)
    assert len(replayed) >= len(SIZES) - 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:.*runs eagerly")
@pytest.mark.parametrize("name", CUTS)
def test_a_habit_may_begin_and_end_late(name):
    """The graph that is already running is then the wrong one."""

    def middle(self, x, octree):
        return CUTS[name](self, x, octree) if next(self.schedule) else x

    pair = models_with(middle, name)
    for model in pair:
        model.schedule = iter([False, False, False, True, False])
    assert_same_steps(*pair, [scene(12)] * 5, replayed=None)


@pytest.mark.parametrize("name", CHANGING)
def test_a_value_that_changes_in_every_call_is_not_captured_again(name, captures, replayed):
    assert_same_steps(*models_with(CHANGING[name]), map(scene, range(10, 26, 2)), replayed=None)
    assert captures() == 1 and len(replayed) >= 4


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(sorted(BY_ROW)), max_size=2), min_size=2, max_size=2))
@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_any_two_ways_in_turn(ways):
    def middle(self, x, octree):
        for name in ways[next(self.schedule)]:
            x = BY_ROW[name](self, x.tanh() + 0.1, octree)
        return x

    pair = models_with(middle)
    for model in pair:
        model.schedule = iter([0, 0, 0, 1, 1, 0])
    assert_same_steps(*pair, map(scene, itertools.islice(itertools.cycle(SIZES), 6)), None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["mean", "edited base", "unseen operator", "vmap", "dropout"])
@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_habits_without_gradients(name, mode, replayed):
    pair = models_with((BY_ROW | CUTS)[name])
    with mode():
        for points in SIZES:
            found = [(torch.manual_seed(0), model(*scene(points)))[1] for model in pair]
            assert_close(*found, VALUES)
            assert found[0].is_inference() == found[1].is_inference()
    assert replayed


def test_a_value_that_settles_is_part_of_the_graph_again():
    config = SimpleNamespace(head=SimpleNamespace(gain=1.0))
    graphed, eager = twins(Around(lambda _, x, o: x * config.head.gain))
    for gain in 1.0, 2.0, 3.0, 4.0, 5.0, 5.0, 5.0:
        config.head.gain = gain
        assert_same_step(graphed, eager, *scene(20), replayed=None)
    assert_same_step(graphed, eager, *scene(20))


def test_what_is_kept_becomes_a_plain_tensor_with_its_gradient():
    def keep(self, x, octree):
        self.kept = SimpleNamespace(features=x, twice=[x, x], column=x[:, 0])
        x.note = "mine"
        return x.sin()

    found = []
    for model in twins(Around(keep)):
        for points in SIZES:
            out, kept = model(*scene(points)), model.kept
            assert type(kept.features) is torch.Tensor and vars(kept.features) == {"note": "mine"}
            assert kept.twice[0] is kept.features and kept.column._base is kept.features
            kept.features.retain_grad()
            (out.cos().sum() + kept.column.square().sum()).backward()
        found.append([out, kept.features, kept.features.grad, model.first.weights.grad])
    assert is_replayed(found[0][0])
    assert_each_close(*found, VALUES)


def test_a_hook_of_a_module_is_called_with_true_values():
    graphed, eager = twins(Around())
    assert_same_steps(graphed, eager, map(scene, SIZES))
    seen = []
    for model in graphed, eager:
        model.norm.register_forward_hook(lambda m, i, out: (seen.append(i[0]), out.sin())[1])
    assert_same_steps(graphed, eager, map(scene, SIZES))
    assert_each_close(seen[::2], seen[1::2], VALUES)


def test_an_error_leaves_the_statistics_as_it_would_eagerly():
    def fail(self, x, octree):
        if self.fails:
            raise KeyError("late")
        return x

    graphed, eager = twins(Around(fail, fails=False))
    assert_same_steps(graphed, eager, map(scene, SIZES))
    for model in graphed, eager:
        model.fails = True
        with pytest.raises(KeyError, match="late"):
            model(*scene(20))
        model.fails = False
    assert_same_step(graphed, eager, *scene(20), replayed=None)


def test_compiled_code_that_reads_memory_directly_gets_an_error_with_the_remedy():
    def through_dlpack(self, x, octree):
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(self.prepare(x)))

    with torch.no_grad():
        graphed, eager = twins(Around(through_dlpack, prepare=lambda x: x))
        graphed(*scene(20))
        with pytest.raises(RuntimeError, match=r"Pass tensor\.contiguous"):
            graphed(*scene(20))
        assert_close(graphed(*scene(20)), eager(*scene(20)), VALUES)
        graphed, eager = twins(Around(through_dlpack, prepare=torch.Tensor.contiguous))
        for points in SIZES:
            assert_close(graphed(*scene(points)), eager(*scene(points)), VALUES)


@pytest.mark.gpu
def test_a_model_may_move_to_another_stream():
    def elsewhere(self, x, octree):
        caller, other = torch.cuda.current_stream(), torch.cuda.Stream()
        other.wait_stream(caller)
        torch.cuda._sleep(10**7)
        with torch.cuda.stream(other):
            y = x.sin()
        caller.wait_stream(other)
        return y + x

    assert_same_steps(*twins(Around(elsewhere)), map(scene, SIZES), replayed=None)


def test_a_model_that_cannot_be_replayed_is_seldom_traced(monkeypatch):
    model, inputs, traced = twins(Around())[0], scene(9), []
    of_a_subclass(inputs[1])
    monkeypatch.setattr("ocnn._graphs.trace.spread_nets", lambda: traced.append(True))
    with torch.no_grad(), pytest.warns(UserWarning, match="is a Mine"):
        for _ in range(60):
            model(*inputs)
    assert len(traced) == 9


def test_an_octree_may_be_split_between_layers():
    class Prunes(Around):
        def forward(self, data, octree, depth, points):
            x = self.norm(self.first(data, octree, depth))
            split = octree.nempty_mask(depth).int()
            octree.octree_split(split * (split.cumsum(0) > 3), depth)
            return self.last(x[3:], octree, depth)

    graphed, eager = twins(Prunes())
    for points in SIZES:
        assert_close(graphed(*scene(points)), eager(*scene(points)), VALUES)


def test_an_autoencoder_grows_its_octree(replayed):
    graphed, eager = twins(models.AutoEncoder(3, 4, DEPTH, 2, "L").float(), torch.float32)
    with torch.no_grad():
        for points in 20, 20, 20:
            got, want = (model.eval()(scene(points)[1], True) for model in (graphed, eager))
            assert torch.equal(got["octree_out"].nnum, want["octree_out"].nnum)
            assert_close(got["signal"], want["signal"], ("layers", torch.float32))
    assert replayed


def test_an_argument_that_is_edited_in_place_is_edited():
    class Edits(Around):
        def forward(self, data, *rest):
            out = super().forward(data, *rest)
            data.zero_()
            return out

    graphed, eager = twins(Edits())
    with torch.no_grad():
        for points in SIZES:
            data, *rest = scene(points)
            assert_close(graphed(data, *rest), eager(*scene(points)), VALUES)
            assert not data.any()


def edited_level(octree):
    octree.children[DEPTH] = octree.children[DEPTH].clone()


def of_a_subclass(octree):
    octree.__class__ = type("Mine", (type(octree),), {})


@pytest.mark.parametrize(
    "change, reason", [(edited_level, "was edited"), (of_a_subclass, "is a Mine")]
)
def test_a_model_that_cannot_be_replayed_says_why_once(change, reason):
    graphed, eager = twins(Around())
    scenes = list(map(scene, SIZES))
    for _, octree, *_ in scenes:
        change(octree)
    with pytest.warns(UserWarning, match=f"runs eagerly.*{reason}") as caught:
        assert_same_steps(graphed, eager, scenes, replayed=False)
    assert len(caught) == 1


def test_a_model_that_switches_the_precision_runs_eagerly():
    class Exact(Around):
        def forward(self, *inputs):
            x = super().forward(*inputs)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(ocnn.nn.kernels.config, "allow_tf32", not switches.allow_tf32)
                return self.last(x, *inputs[1:3])

    switches = ocnn.nn.kernels.config
    graphed = twins(Exact())[0]
    with pytest.warns(UserWarning, match="changes PyTorch's precision"):
        assert not any(is_replayed(graphed(*scene(points))) for points in SIZES)


def test_a_capture_that_fails_is_reported_and_not_tried_again(captures, monkeypatch):
    def unready(function):
        def fail_on_padding(*args):
            if ocnn._runtime.is_padding_active():
                raise RuntimeError("not today.")
            return function(*args)

        return fail_on_padding

    monkeypatch.setattr("ocnn._ops.conv.convolve", unready(ocnn._ops.convolve))
    graphed, eager = twins(Around())
    with pytest.warns(UserWarning, match="cannot be captured: not today") as caught:
        assert_same_steps(graphed, eager, map(scene, SIZES), replayed=False)
    assert captures() == len(caught) == 1


def test_a_wrong_call_or_a_bad_batch_is_not_held_against_the_model():
    model, (data, *rest) = twins(Around())[0].eval(), scene(20)
    for _ in range(2):
        with pytest.raises(ValueError, match="in_channels"):
            model(data[:, 1:], *rest)
        assert model(data * torch.nan, *rest).isnan().all()
    assert is_replayed(out := model(data, *rest)) and out.isfinite().all()


def test_a_single_row_gets_batch_norms_own_error():
    def normalize_pooled(self, x, octree):
        pooled = ocnn.nn.octree_max_pool(x, octree, DEPTH, nempty=True)
        with pytest.raises(ValueError, match="than 1") if self.fails else contextlib.nullcontext():
            self.norm(pooled)
        return x

    model = twins(Around(normalize_pooled, fails=False))[0]
    for _ in range(3):
        model(*scene(9, samples=1)).sum().backward()
    model.fails = True
    octree = ocnn.octree.Octree(DEPTH, device=DEVICE)
    siblings = torch.tensor([[0.01, 0.01, 0.01], [0.13, 0.01, 0.01]], device=DEVICE)
    octree.build_octree(ocnn.octree.Points(siblings))
    assert model(torch.randn(2, C, device=DEVICE, dtype=DTYPE), octree, DEPTH).shape == (2, C)
