"""Steps wait neither for their own kernels nor for a search, and get both in the end."""

import copy

import pytest
import torch

import ocnn
from ocnn._designs import PLAIN
from ocnn._operands import Job
from ocnn._tuner import shared_tuner, tuner
from ocnn._tuner.choices import preset_key
from tests.conv.oracle import check_layer, features, make_octree
from tests.kernels.fake_gpu import DEFAULT, FULL, GENERAL, MINE, PRESET, PROBLEM, QUICK
from tests.tolerances import assert_close, assert_each_close

COMPILE_SECONDS = 5


@pytest.fixture
def run(world, monkeypatch):
    """`world` with a clock, and with a helper that needs COMPILE_SECONDS for any batch."""
    world.now, world.compiled, world.batches = 0.0, set(), []

    class Backlog:
        def __init__(self):
            self.waiting, self.running = set(), set()

        def __bool__(self):
            return bool(self.waiting or self.running)

        def missing(self, kernels, gpu):
            return [kernel for kernel in kernels if kernel not in world.compiled]

        def order(self, kernels, gpu):
            self.waiting |= set(kernels) - self.running

        def start(self):
            if self.waiting and not self.running:
                self.running, self.waiting, self.end = self.waiting, set(), world.now
                self.end += COMPILE_SECONDS
                world.batches.append(self.running)

        def collect(self):
            if has_ended := bool(self.running) and world.now >= self.end:
                world.compiled |= self.running
                self.running = set()
            return has_ended

        def finish(self):
            while self:
                self.start()
                world.now = self.end
                self.collect()

    def work(seconds, pause=0.1, rows=50_000):
        """The configs that run in that time, without repeats."""
        seen = []
        for _ in range(round(seconds / pause)):
            world.now += pause
            seen.append(world.choose(rows))
        return list(dict.fromkeys(seen))

    monkeypatch.setenv("OCNN_QUICK_START", "1")
    monkeypatch.setattr(tuner, "Backlog", Backlog)
    monkeypatch.setattr(tuner, "monotonic", lambda: world.now)
    world.work = work
    world.restart()
    return world


def test_a_long_run_starts_general_and_ends_tuned(run):
    assert (run.work(0.9), run.batches) == ([GENERAL], [])
    assert (run.work(90), run.batches, run.timed) == ([GENERAL, DEFAULT], [{DEFAULT}], [])
    assert run.work(20) == [DEFAULT, QUICK]
    run.restart()
    assert (run.work(300), len(run.batches), run.timed) == ([QUICK], 2, [])


def test_idle_time_pays_for_nothing(run):
    run.compiled.add(DEFAULT)
    assert (run.work(36_000, pause=600), run.batches, run.timed) == ([DEFAULT], [], [])


def test_searches_take_a_bounded_share_of_the_time(run, monkeypatch):
    run.compiled |= set(tuner.candidate_kernels(PROBLEM, tuner.gpu_of(None), "quick", (PLAIN,)))
    searches = []

    def slow_search(job, mode, designs):
        searches.append(run.now)
        run.now += 1.2  # It finds nothing, and so each row count needs its own.

    monkeypatch.setattr(tuner, "search_configs", slow_search)
    for _ in range(450):
        for rows in 100, 10_000, 1_000_000:
            run.work(0.4, pause=0.2, rows=rows)
    assert [round(start, -2) for start in searches] == [100, 300, 500]


def test_a_compiled_default_stands_in_before_the_general_kernel(run):
    run.presets[preset_key(PROBLEM, 8)] = {"config": PRESET.to_mapping()}
    run.compiled.add(DEFAULT)
    assert (run.work(300), run.timed) == ([DEFAULT, PRESET], [])


def test_without_a_general_kernel_or_a_working_own_one_the_job_still_runs(run):
    run.broken = {GENERAL}
    assert run.choose() == DEFAULT
    run.restart()
    run.presets[preset_key(PROBLEM, 8)] = {"config": PRESET.to_mapping()}
    run.broken = {PRESET}
    assert run.work(20) == [GENERAL, DEFAULT]


def test_only_a_launcher_that_stays_may_be_kept(run):
    job = Job(PROBLEM, 50_000, (torch.ones(1),))
    assert not run.tuner.keeps(job, run.tuner.launcher(job))
    run.tuner.layers["some layer"], revision = None, run.tuner.revision
    run.tuner.settle()
    assert run.tuner.keeps(job, run.tuner.launcher(job))
    assert not run.tuner.layers and run.tuner.revision > revision


def test_deterministic_mode_sees_no_stand_in(run, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert (run.work(300), run.choose(10), run.timed) == ([DEFAULT], DEFAULT, [])


def test_a_graph_of_the_users_own_gets_no_stand_in(run, monkeypatch):
    assert run.choose() == GENERAL
    monkeypatch.setattr(tuner, "is_foreign_capture", lambda device: True)
    run.recording = True
    assert (run.choose(), run.batches, run.timed) == (DEFAULT, [{DEFAULT}], [])


def test_asking_for_the_full_search_waits_for_it(run, monkeypatch):
    monkeypatch.setenv("OCNN_AUTOTUNE", "full")
    assert run.choose() == FULL


def test_after_preparing_no_row_count_compiles_anything(run):
    for bucket, config in (5, MINE), (8, PRESET):
        run.presets[preset_key(PROBLEM, bucket)] = {"config": config.to_mapping()}
    run.choose()
    run.tuner.settle_for_any_rows()
    for rows, config in (900, MINE), (50_000, PRESET), (4_000_000, DEFAULT):
        run.restart()
        assert run.work(3, rows=rows) == [config]
    assert len(run.batches) == 1


@pytest.fixture
def empty_caches(own_cache, tmp_path, monkeypatch):
    """Each test needs widths of its own too, since this process remembers what it has compiled."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("OCNN_QUICK_START", "1")
    yield
    shared_tuner.settle()


def blocks_and_inputs(width):
    octree = make_octree(device="cuda")
    model = ocnn.modules.OctreeResBlocks(5, width, 1, bottleneck=1, nempty=True).cuda()
    return model, (torch.randn(int(octree.nnum_nempty[4]), 5, device="cuda"), octree, 4)


def both_modes(model, inputs):
    out = model.train()(*inputs)
    grads = torch.autograd.grad(out.square().sum(), list(model.parameters()))
    with torch.no_grad():
        return [out, *grads, model.eval()(*inputs)]


@pytest.mark.gpu
@pytest.mark.parametrize("graphed, width", [(False, 43), (True, 45)])
def test_a_model_is_right_before_and_after_its_kernels_arrive(graphed, width, empty_caches, caplog):
    caplog.set_level("INFO", "ocnn.graphs")
    model, inputs = blocks_and_inputs(width)
    exact, (x, *place) = copy.deepcopy(model).double(), inputs
    model = ocnn.graphed(model) if graphed else model
    for is_early in True, False:
        both_modes(model, inputs)
        got = both_modes(model, inputs)
        assert shared_tuner.is_compiling == is_early
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ocnn.nn.octree_conv, "DISABLE_TRITON", True)
            both_modes(exact, (x.double(), *place))
            want = both_modes(exact, (x.double(), *place))
        assert_each_close(got, want, ("layers", torch.float32))
        ocnn.tuning.finish_compiling()
    assert sum(record.name == "ocnn.graphs" for record in caplog.records) == 4 * graphed


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        lambda: ocnn.nn.OctreeConv(37, 11, 2, 2, nempty=True, use_bias=True),
        lambda: ocnn.nn.OctreeDeconv(11, 39, 2, 2, nempty=True),
        lambda: ocnn.nn.OctreeConv(2, 41, 5, nempty=True),
        lambda: ocnn.nn.OctreeDWConv(47),
    ],
)
def test_general_kernels_equal_dense_convolution(make, empty_caches):
    layer = make().cuda()
    check_layer(layer, make_octree(device="cuda"), 4 - isinstance(layer, ocnn.nn.OctreeDeconv))
    assert shared_tuner.is_compiling


@pytest.mark.gpu
def test_deterministic_graphs_give_the_same_bits_from_the_first_step(empty_caches):
    model, inputs = blocks_and_inputs(49)
    twin = copy.deepcopy(model)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first = [t for _ in range(2) for t in both_modes(ocnn.graphed(model), inputs)]
        assert not shared_tuner.is_compiling
        again = [t for _ in range(2) for t in both_modes(ocnn.graphed(twin), inputs)]
        assert all(map(torch.equal, first, again))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_a_users_capture_after_a_warm_up_waits_for_the_layers_own_kernel(empty_caches):
    octree, layer = make_octree(device="cuda"), ocnn.nn.OctreeConv(5, 51).cuda()
    x, graph = features(layer, octree, 4).detach(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        warm_up = layer(x, octree, 4)
        assert shared_tuner.is_compiling
        with torch.cuda.graph(graph):
            replayed = layer(x, octree, 4)
    graph.replay()
    assert not shared_tuner.is_compiling
    assert_close(replayed, warm_up)
