"""A model that padding or replaying would change runs eagerly, and says why once."""

import random

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ocnn
from ocnn import models
from tests.graphs.conftest import DEVICE
from tests.graphs.support import DEPTH, Around, C, assert_same_step, is_replayed, scene, twins


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


def count_calls(self, x, octree):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def keep_features(self, x, octree):
    self.features = x
    return x


def with_tensor_hook(self, x, octree):
    x.register_hook(lambda grad: 2 * grad)
    return x


def unit_rows(self, x, octree):
    return self.norm.weight * x / x.norm(dim=1, keepdim=True)


def attention(x):
    return functional.scaled_dot_product_attention(x[None], x[None], x[None])[0]


CASES = {
    "mean": (lambda _, x, o: x - x.mean(0), "mean over rows"),
    "sum of all": (lambda _, x, o: x / x.abs().sum(), "sum over rows"),
    "maximum": (lambda _, x, o: x - x.relu().amax(0), "amax over rows"),
    "softmax": (lambda _, x, o: x.softmax(-2), "softmax over rows"),
    "attention": (lambda _, x, o: attention(x), "moves or combines rows"),
    "gram matrix": (lambda _, x, o: x @ (x.T @ x), "rows"),
    "roll": (lambda _, x, o: x.roll(1, 0), "roll over rows"),
    "flat roll": (lambda _, x, o: x.roll(1), "roll over rows"),
    "last row": (lambda _, x, o: x + x[-1], "select over rows"),
    "shift by padding": (lambda _, x, o: functional.pad(x, (0, 0, -1, 1)), "constant_pad_nd"),
    "stacked rows": (lambda _, x, o: torch.cat([x, -x]).view(-1, 2, C)[:, 0], "cat over rows"),
    "neighbours": (lambda _, x, o: x[o.get_neigh(DEPTH, nempty=True)[:, 0]], "index"),
    "by sample": (
        lambda _, x, o: x + ocnn.utils.scatter_add(x, o.batch_id(DEPTH, True), 0, None, 3).sum(0),
        "scatter_add",
    ),
    "len": (lambda _, x, o: x / len(x), "number of rows"),
    "shape": (lambda _, x, o: x * (1.0 / x.shape[0]), "number of rows"),
    "size": (lambda _, x, o: x / x.size(0), "number of rows"),
    "numel": (lambda _, x, o: x / x.numel(), "number of rows"),
    "range": (lambda _, x, o: x * len(range(x.shape[0])), "number of rows"),
    "branch": (lambda _, x, o: x if x.shape[0] > 10**6 else -x, "number of rows"),
    "count": (lambda _, x, o: x / int(o.nnum_nempty[DEPTH]), "octree.nnum_nempty"),
    "item": (lambda self, x, o: x * self.norm.weight[0].item(), "reads a value"),
    "mask": (lambda _, x, o: x + x[x > 0].sum(), "reads a value"),
    "list": (lambda _, x, o: x * x.new_tensor([2.0] * C), "tensor from the host"),
    "counter": (count_calls, "its own attributes"),
    "kept features": (keep_features, "its own attributes"),
    "host random": (lambda _, x, o: x * (random.random() < 2), "random numbers on the host"),
    "zero over zero": (unit_rows, "NaN gradient"),
    "custom backward": (lambda _, x, o: CentredGradient.apply(x), "CentredGradient"),
    "tensor hook": (with_tensor_hook, "hook on a tensor"),
    "checkpoint": (lambda s, x, o: checkpoint(torch.sin, x, use_reentrant=False), "checkpointing"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_eager_results_with_one_warning(case):
    middle, reason = CASES[case]
    graphed, eager = twins(Around(middle))
    with pytest.warns(UserWarning, match=f"runs eagerly.*{reason}") as caught:
        for points in 30, 50, 20:
            assert_same_step(graphed, eager, *scene(points), replayed=False)
    assert sum("runs eagerly" in str(warning.message) for warning in caught) == 1


def test_a_hook_is_called_for_as_long_as_it_is_there():
    graphed, eager = twins(Around())
    assert_same_step(graphed, eager, *scene(30))
    hooks = [m.norm.register_forward_hook(lambda m, i, out: out.sin()) for m in (graphed, eager)]
    with pytest.warns(UserWarning, match="its module norm has a hook"):
        assert_same_step(graphed, eager, *scene(30), replayed=False)
    for hook in hooks:
        hook.remove()
    assert_same_step(graphed, eager, *scene(30))


def test_a_decoder_still_grows_its_octree():
    class Grows(Around):
        def forward(self, data, octree, depth, points):
            octree.octree_grow(depth + 1)
            return super().forward(data, octree, depth)

    inputs = scene(20)
    with pytest.warns(UserWarning, match="grows its octree"):
        twins(Grows())[0](*inputs)
    assert inputs[1].depth == DEPTH + 1


def test_an_autoencoder_runs_eagerly():
    model, octree = ocnn.graphed(models.AutoEncoder(3, 4, DEPTH, 2, "L").to(DEVICE)), scene(20)[1]
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert model(octree, True)["octree_out"].depth == DEPTH


def test_an_argument_that_is_edited_in_place_is_edited():
    class Edits(Around):
        def forward(self, data, *rest):
            return super().forward(data.relu_(), *rest)

    data, *rest = scene(20)
    with pytest.warns(UserWarning, match="edits an argument"):
        twins(Edits())[0](data, *rest)
    assert data.min() == 0


def test_an_edited_level_or_a_subclass_runs_eagerly():
    graphed, eager = twins(Around())
    data, octree, *rest = scene(20)
    octree.children[DEPTH] = octree.children[DEPTH].clone()
    with pytest.warns(UserWarning, match="was edited"):
        assert_same_step(graphed, eager, data, octree, *rest, replayed=False)
    data, octree, *rest = scene(20)
    octree.__class__ = type("Mine", (type(octree),), {})
    with pytest.warns(UserWarning, match="is a Mine"):
        assert_same_step(graphed, eager, data, octree, *rest, replayed=False)


@pytest.mark.filterwarnings("error:.*runs eagerly")
def test_a_wrong_call_or_a_bad_batch_is_not_held_against_the_model():
    model, (data, *rest) = twins(Around())[0], scene(20)
    with pytest.raises(ValueError, match="in_channels"):
        model(data[:, 1:], *rest)
    assert model(data * torch.nan, *rest).isnan().all()
    assert is_replayed(model(data, *rest))


def test_a_single_row_gets_batch_norms_own_error():
    def normalize_root(self, x, octree):
        pooled = x
        for depth in range(DEPTH, 0, -1):
            pooled = ocnn.nn.octree_max_pool(pooled, octree, depth, nempty=True)
        self.norm(pooled)
        return x

    model = twins(Around(normalize_root))[0]
    model(*scene(9, samples=2)).sum().backward()
    with pytest.raises(ValueError, match="more than 1 value"):
        model(*scene(9, samples=1))
