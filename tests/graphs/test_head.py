"""A head that runs on nodes equals the plain modules on points, in float64 on the CPU."""

import copy

import pytest
import torch
from torch import nn as tnn

from ocnn import _fusion, models, nn
from ocnn.nn import octree_interp
from tests.conftest import INTERPRETED
from tests.conv.oracle import dtype_of, make_octree
from tests.graphs.conftest import DEVICE
from tests.graphs.support import twins
from tests.relu_masks import record_relus, replay_relus
from tests.tolerances import assert_close, assert_each_close

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error:.*runs eagerly")]

DEPTH, CHANNELS = 3, 8
SCALE = 1 if INTERPRETED else 10


class OnlyHead(models.UNet):
    def config_network(self):
        super().config_network()
        self.encoder_channel = self.decoder_channel = [CHANNELS]
        self.encoder_blocks = self.decoder_blocks = []
        self.head_channel = 16 if INTERPRETED else 64

    def unet_encoder(self, data, octree, depth):
        return {depth: data}


def only_head(classes=13, nempty=True):
    model = OnlyHead(1, classes, "nearest", nempty)
    del model.conv1
    norm = model.header[0].bn
    for vector in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        vector.detach().uniform_(0.5, 1.5)
    return model.to(DEVICE)


def scene(queries=150, points=30, nempty=True):
    """Two thirds of the queries repeat some of the nodes, and most others find none."""
    octree = make_octree((points * SCALE, 9), DEPTH, seed=points)
    *cell, sample = octree.xyzb(DEPTH, True)
    centres = (torch.stack(cell, 1) + 0.5) / 2 ** (DEPTH - 1) - 1
    pts = torch.cat([centres, sample[:, None]], 1)
    pts = pts[torch.randint(3, len(pts), (queries * SCALE,))]
    pts[::3, :3].uniform_(-1, 1)
    data = torch.randn(len(octree.key(DEPTH, nempty)), CHANNELS) + 1
    return data.to(DEVICE), octree.to(DEVICE), DEPTH, pts.to(DEVICE)


def oracle_of(model, data, octree, depth, pts):
    return copy.deepcopy(model).cpu().double(), data.cpu().double(), octree.cpu(), depth, pts.cpu()


def results(model, data, *rest, autocast=None, twice=False):
    """The scores, the running statistics, and the gradients of the features and the parameters."""
    data = data.detach().requires_grad_()
    with torch.autocast(data.device.type, autocast, enabled=autocast is not None):
        scores = model(data, *rest)
    weights = torch.arange(scores.numel(), device=data.device).view(scores.shape).sin() + 0.5
    sources = [one for one in (data, *model.parameters()) if one.requires_grad]
    grads = torch.autograd.grad((scores * weights).sum(), sources, create_graph=twice)
    if twice:
        grads += torch.autograd.grad(sum(g.square().sum() for g in grads), sources[:-1])
    return [scores.nan_to_num(7.0), *model.buffers(), *grads]


def assert_same_as_oracle(model, inputs, precision=torch.float32, autocast=None, twice=False):
    oracle = oracle_of(model, *inputs)
    with record_relus() as masks:
        got = results(model, *inputs, autocast=autocast, twice=twice)
    with replay_relus(masks):
        want = results(*oracle, twice=twice)
    assert_each_close(got, want, ("layers", precision))


@pytest.fixture
def on_nodes(monkeypatch):
    """A list that grows each time that a head has run on nodes."""
    runs, run_chains = [], _fusion.head.run_chains

    def noting(data, chains, *repeats):
        out = run_chains(data, chains, *repeats)
        runs.extend(repeats if out is not None else ())
        return out

    monkeypatch.setattr(_fusion.head, "run_chains", noting)
    return runs


def test_training_under_autocast_and_without(precision, on_nodes):
    dtype = dtype_of(precision)
    assert_same_as_oracle(only_head(20), scene(), precision, dtype if dtype.itemsize == 2 else None)
    assert on_nodes


def test_half_precision_weights(on_nodes):
    data, *rest = scene()
    assert_same_as_oracle(only_head().half(), (data.half(), *rest), torch.float16)
    assert on_nodes


@pytest.mark.parametrize("queries", [300, 20])
def test_lost_queries_and_nodes_that_nothing_reads_spoil_nothing(queries, on_nodes, monkeypatch):
    monkeypatch.setattr(octree_interp, "host_can_check", lambda pts: False)
    data, octree, depth, pts = scene(queries, 10, nempty=False)
    pts[:, 0].clamp_(max=0.4)
    pts[0, 0], pts[1, 1] = torch.nan, torch.inf
    data[octree.xyzb(depth)[0] >= 6] = torch.nan
    assert data.isnan().any()
    assert_same_as_oracle(only_head(nempty=False), (data, octree, depth, pts))
    assert bool(on_nodes) == (queries == 300)


def test_a_large_mean_cancels_no_digits_of_the_variance(on_nodes):
    model, (data, *rest, pts) = only_head(), scene()
    model.header[0].bn.momentum = 1.0
    inputs = data + 300, *rest, pts[1::3]
    oracle, *wide = oracle_of(model, *inputs)
    model(*inputs), oracle(*wide)
    assert_each_close([*model.buffers()], [*oracle.buffers()], ("layers", torch.float32))
    assert on_nodes


def test_the_gradients_of_missing_queries_do_not_overflow_together(on_nodes):
    model, (data, *rest, pts) = only_head().half(), scene()
    pts[::3, 3] = 5  # No such sample.
    scores = model(data.half().requires_grad_(), *rest, pts)
    upstream = torch.zeros_like(scores)
    upstream[::3, 0], upstream[1::3, 0] = 1500 / SCALE, -750 / SCALE
    assert upstream[::3].double().sum() > torch.finfo(torch.float16).max
    (grad,) = torch.autograd.grad(scores, model.header[1].linear.bias, upstream)
    assert_close(grad, upstream.double().sum(0))
    assert on_nodes


@pytest.mark.parametrize("case", ["second derivatives", "frozen", "deterministic"])
def test_other_gradients(case, on_nodes, monkeypatch, request):
    model = only_head().requires_grad_(case != "frozen")
    if case == "deterministic":
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    assert_same_as_oracle(model, scene(), twice=case == "second derivatives")
    assert on_nodes


def test_eval_mode(on_nodes):
    model, (data, *rest, pts) = only_head().eval(), scene()
    oracle, *wide = oracle_of(model, data, *rest, pts)
    assert_same_as_oracle(model, (data, *rest, pts))
    with torch.inference_mode():
        assert_close(model(data, *rest, pts), oracle(*wide))
        assert [model(data, *rest, pts[:n]).shape for n in (0, 1)] == [(0, 13), (1, 13)]
    assert len(on_nodes) == 1


def test_few_queries_are_gathered_first(on_nodes):
    assert_same_as_oracle(only_head(), scene(8))
    assert not on_nodes


def test_any_hook_sees_the_points(on_nodes):
    model, inputs, rows = only_head(), scene(), []
    for module in list(model.modules())[1:]:
        if not isinstance(module, tnn.ModuleList):
            with module.register_forward_hook(lambda _, args, out: rows.append(len(out))):
                model(*inputs)
    assert rows == [len(inputs[3])] * 9 and not on_nodes


CHANGES = {
    "linear": lambda model: setattr(model.octree_interp, "method", "linear"),
    "interp": lambda model: setattr(model, "octree_interp", nn.OctreeInterp("nearest", True)),
    "longer": lambda model: model.header.append(tnn.Softmax(0)),
    "synchronised": tnn.SyncBatchNorm.convert_sync_batchnorm,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_runs_on_points(change, on_nodes):
    model, inputs = only_head(), scene()
    CHANGES[change](model)
    assert len(model(*inputs)) == len(inputs[3]) and not on_nodes


def test_one_graph_serves_any_number_of_queries(on_nodes, captures, replayed, monkeypatch):
    monkeypatch.setattr("ocnn._graphs.pool._SPARE_ROWS", 10)
    graphed, oracle = twins(only_head(), torch.float32)
    oracle.cpu().double()
    for queries, points in (150, 30), (150, 30), (100, 20), (8, 25):
        data, octree, depth, pts = scene(queries, points)
        got = results(graphed, data, octree, depth, pts)
        want = results(oracle, data.cpu().double(), octree.cpu(), depth, pts.cpu())
        assert_each_close(got[:4], want[:4], ("layers", torch.float32))
        # A replay shows no masks of its ReLU, and a GPU's batch is large enough for one to flip.
        assert_each_close(got, want, ("layers" if INTERPRETED else "switching", torch.float32))
    assert captures() == 1 and len(replayed) == 3
    assert any(is_padded for *_, is_padded, _ in on_nodes)
    inputs = scene(100, 20)
    with torch.no_grad():
        for _ in range(2):
            got = graphed.eval()(*inputs)
        assert_close(got, oracle.eval()(*oracle_of(oracle, *inputs)[1:]))
    assert len(replayed) == 4
