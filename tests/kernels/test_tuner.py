"""What the tuner chooses, and when it may time. The GPU is a stand-in, except where marked."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ocnn
from ocnn._designs import PLAIN
from ocnn._designs.plain.config import PlainConfig
from ocnn._operands import Job
from ocnn._tuner import search
from ocnn._tuner.candidates import list_candidates, smallest_config
from ocnn._tuner.choices import preset_key
from ocnn.cli import _tune, main
from ocnn.tuning._search import full_search, workloads
from ocnn.tuning._search.workloads import surface_octree
from tests.conv.oracle import check_layer, features, make_octree
from tests.kernels.fake_gpu import ANY, DEFAULT, FULL, MINE, PRESET, PROBLEM, QUICK, entry
from tests.kernels.test_candidates import HOPPER

pytest.importorskip("triton")


def test_lookup_order_is_own_device_any_device_preset_search(world):
    world.presets[preset_key(PROBLEM, 7)] = {"config": PRESET.to_mapping()}
    assert (world.choose(), world.choose(4_000_000)) == (PRESET, DEFAULT)
    world.cache.load({"*": entry(ANY), "another card": entry(MINE)})
    assert world.choose() == ANY
    world.cache.load({HOPPER.name: entry(MINE)})
    assert world.choose() == MINE
    assert not world.timed


def test_a_search_is_saved_and_the_next_process_times_nothing(world, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    assert world.choose() == QUICK
    assert set(world.timed) == set(list_candidates(PROBLEM, HOPPER, "quick"))
    assert str(QUICK) in capsys.readouterr().out
    world.restart()
    assert [world.choose(rows) for rows in (200_000, 50_000, 9_000)] == [QUICK] * 3
    assert not world.timed


def test_near_row_counts_reuse_what_is_compiled_and_far_ones_do_not(world):
    for bucket, config in (8, MINE), (7, PRESET), (6, PRESET):
        world.presets[preset_key(PROBLEM, bucket)] = {"config": config.to_mapping()}
    assert [world.choose(rows) for rows in (50_000, 12_500, 3_000, 1_000)] == [MINE] * 3 + [PRESET]


def test_off_never_times_and_full_improves_on_quick(world, monkeypatch):
    for mode, expected in ("off", DEFAULT), ("quick", QUICK), ("full", FULL), ("off", FULL):
        world.restart()
        monkeypatch.setenv("OCNN_AUTOTUNE", mode)
        assert (world.choose(), bool(world.timed)) == (expected, mode != "off")
    monkeypatch.setenv("OCNN_AUTOTUNE", "fast")
    with pytest.raises(ValueError, match="off, quick or full"):
        world.choose(1)


def test_autosave_can_be_turned_off(world, own_cache, monkeypatch):
    monkeypatch.setenv("OCNN_AUTOSAVE_AUTOTUNE", "0")
    world.choose()
    assert world.cache.snapshot() and not own_cache.exists()


def test_recording_postpones_the_search(world):
    world.recording = True
    assert (world.choose(), world.timed) == (DEFAULT, [])
    world.recording = False
    assert world.choose() == QUICK


def test_deterministic_mode_ignores_all_timing(world, monkeypatch):
    assert world.choose() == QUICK
    world.timed.clear()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert (world.choose(), world.choose(10), world.timed) == (DEFAULT, DEFAULT, [])


def test_other_versions_types_and_bad_entries_are_misses(world, monkeypatch):
    monkeypatch.setenv("OCNN_AUTOTUNE", "off")
    (key, good), too_large = *entry(MINE).items(), PlainConfig(128, 256, 256, 8, 12).to_mapping()
    for entries in [
        {key.replace("triton=", "triton=0."): good},
        {f"{key} kernels=0123456789ab": good},
        {key: good | {"version": 0}},
        {key: good | {"design": "unknown"}},
        {key.replace("float16", "tf32"): good},
        *({key: bad} for bad in (None, 3, {"config": {"warps": 3}}, {"config": too_large})),
    ]:
        world.cache.load({HOPPER.name: entries})
        assert world.choose() == DEFAULT


def test_failing_configs_are_skipped_cached_ones_too(world):
    world.cache.load({HOPPER.name: entry(MINE)})
    *_, third, second, first = list_candidates(PROBLEM, HOPPER, "quick")
    world.broken, world.too_big = {MINE, first}, {second}
    assert world.choose() == third
    world.too_big = set(list_candidates(PROBLEM, HOPPER, "quick"))
    assert world.choose(10) == DEFAULT
    world.broken |= {DEFAULT}
    assert world.choose(5_000_000) == smallest_config(PROBLEM, HOPPER)
    world.broken |= {smallest_config(PROBLEM, HOPPER)}
    world.tuner.forget()
    with pytest.raises(RuntimeError, match="OCNN_DISABLE_TRITON"):
        world.choose(10)


def test_a_wrong_winner_is_passed_over(world):
    job = Job(PROBLEM, 100, (torch.ones(1),))
    with pytest.warns(UserWarning, match="wrongly"):
        result = search.search_configs(
            job, "quick", (PLAIN,), is_right=lambda config: config != QUICK
        )
    assert result.config == list_candidates(PROBLEM, HOPPER, "quick")[-2]
    assert result.ms < result.default_ms == 1
    with pytest.warns(UserWarning), pytest.raises(FloatingPointError, match="OCNN_DISABLE_TRITON"):
        search.search_configs(job, "quick", (PLAIN,), is_right=lambda config: False)


def test_threads_share_one_search(world):
    world.choose(10)
    one_search = len(world.timed)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(world.choose, [50_000] * 8)) == {QUICK}
    assert len(world.timed) == 2 * one_search


def test_the_generated_surface_has_about_the_rows_asked_for():
    octree = surface_octree(20_000, "cpu")
    table = octree.get_neigh(octree.depth, nempty=True)
    assert 18_000 < len(table) < 22_000
    assert 11 < (table >= 0).sum() / len(table) < 15


def test_a_wide_kernel_is_tuned_as_its_groups_of_taps(monkeypatch):
    monkeypatch.setattr(workloads, "check_gpu", lambda *args: None)
    octree, layer = make_octree(), ocnn.nn.OctreeConv(3, 4, 5)
    (call,) = workloads.calls_of_model(layer, features(layer, octree, 4), octree, 4)
    problems = [str(task.problem) for task in full_search._tasks_of(call)]
    assert problems == [
        "forward float32 25x3x4",
        "adjoint float32 25x4x3",
        "weight_grad float32 25x3x4",
    ]


@pytest.mark.parametrize(
    ("text", "size", "stride"),
    [("5", 5, 1), ("4:2", 4, 2), ("1", 1, 1), ("11", 11, 1), ("3x1x15", (3, 1, 15), 1)],
)
def test_a_shape_is_tuned_as_the_layer_that_it_describes(text, size, stride, monkeypatch):
    monkeypatch.setattr(workloads, "check_gpu", lambda *args: None)
    shapes = [ocnn.tuning.Shape(3, 4, 50, size, stride), _tune._parse_shape(f"3:4:50:{text}")]
    octree, layer = surface_octree(50, "cpu"), ocnn.nn.OctreeConv(3, 4, size, stride, nempty=True)
    calls = workloads.calls_of_model(layer, features(layer, octree, 6), octree, 6)
    calls += workloads.calls_of_shapes(shapes, torch.float32, "cpu")
    want, *got = ([task[:3] for task in full_search._tasks_of(call)] for call in calls)
    assert want and got == [want, want]


@pytest.mark.gpu
def test_a_shape_of_size_5_is_searched(own_cache):
    results = ocnn.tuning.tune_shapes([ocnn.tuning.Shape(16, 16, 1000, 5)], progress=False)
    assert len(results) == 3 and all(result.best_ms for result in results)


@pytest.mark.filterwarnings("ignore:.*(CUDA is not available|device_type of 'cuda')")
@pytest.mark.parametrize("options", [["--model", "unet"], ["--model", "resnet", "--all-nodes"]])
def test_a_stock_model_is_searched_and_then_run_in_both_modes(options, own_cache, monkeypatch):
    searched, backward_passes = [], []
    for module in _tune, workloads:
        monkeypatch.setattr(module, "check_gpu", lambda *args: None)
    monkeypatch.setattr(_tune, "_search", lambda calls, **_: searched.append(len(calls)))

    def backward(loss, real=torch.Tensor.backward):
        backward_passes.append(torch.backends.cuda.matmul.allow_tf32)
        real(loss)

    monkeypatch.setattr(torch.Tensor, "backward", backward)
    main(["tune", *options, "--device", "cpu", "--rows", "300", "--precision", "float32", "tf32"])
    assert len(searched) == 2 and min(searched) > 0
    assert backward_passes == [False, True, False]


def test_tuning_names_what_is_missing():
    octree, layer = make_octree(), ocnn.nn.OctreeConv(3, 3)
    with pytest.raises(ValueError, match="on a GPU"):
        ocnn.tuning.tune_model(layer, features(layer, octree, 4), octree, 4)
    with pytest.raises(ValueError, match="no octree convolution"):
        ocnn.tuning.tune_model(torch.nn.ReLU(), torch.ones(1))
    with pytest.raises(SystemExit, match="on a GPU"):
        main(["tune", "--device", "cpu"])
    with pytest.raises(SystemExit):
        main(["tune", "32:64"])
    with pytest.raises(SystemExit, match="no --model"):
        main(["tune", "--model", "unet", "--config", "site.yaml"])


@pytest.mark.gpu
def test_a_real_search_leaves_no_trace_and_spares_graph_capture(own_cache):
    octree, layer = make_octree(device="cuda"), ocnn.nn.OctreeConv(5, 6, "131").cuda()
    x = features(layer, octree, 4).detach()
    graph, before = torch.cuda.CUDAGraph(), x.clone()
    with torch.no_grad():
        ocnn.nn.OctreeConv(5, 6, "131", method="block_gemm").cuda()(x, octree, 4)
        with torch.cuda.graph(graph):
            replayed = layer(x, octree, 4)
        graph.replay()
        assert not own_cache.exists()
        state = torch.cuda.get_rng_state(), torch.get_rng_state()
        torch.testing.assert_close(layer(x, octree, 4), replayed)
    assert own_cache.exists() and torch.equal(x, before)
    assert all(map(torch.equal, state, (torch.cuda.get_rng_state(), torch.get_rng_state())))


@pytest.mark.gpu
def test_the_full_search_keeps_its_budget_and_resumes(own_cache, monkeypatch):
    octree, layer = make_octree(device="cuda"), ocnn.nn.OctreeDWConv(9, "113").cuda()
    arguments = layer, features(layer, octree, 4), octree, 4
    assert [r.config for r in ocnn.tuning.tune_model(*arguments, budget=0)] == [None] * 2
    results = ocnn.tuning.tune_model(*arguments)
    assert all(0 < r.best_ms <= r.default_ms for r in results)
    assert "Geometric mean" in ocnn.tuning.format_table(results)
    monkeypatch.setattr(search, "gpu_ms", None)
    assert ocnn.tuning.tune_model(*arguments, progress=False) == results
    check_layer(layer, octree, 4)
