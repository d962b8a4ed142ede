"""The benchmark's oracle, its reports, and its handling of workers that fail. Nothing is timed."""

import dataclasses
import json
import sys

import numpy as np
import pytest
import torch

from benchmarks import libraries, results, scenes, tables, timing
from benchmarks.__main__ import main
from benchmarks.cases import LAYER_KINDS, OCNN_2, OURS, SPCONV, SPCONV_TRITON, Case, all_cases
from benchmarks.libraries import octrees, voxels
from ocnn.models import UNet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")

ROOM = Case("layers", "conv", "room", "float16", 0, 32, 32)
LIDAR = dataclasses.replace(ROOM, scene="lidar")


@pytest.fixture
def batch():
    return scenes.batch_of("sphere4", None, "cpu")


def save(path, records, device="A card"):
    ceilings = {"float16": 100.0, "bfloat16": 100.0, "tf32": 50.0, "bandwidth": 1.0}
    found = {"device": device, "versions": {OURS: "3.0.0"}, "ceilings": ceilings}
    results.append(path, {"environment": found})
    for record in records:
        results.append(path, results.record(*record))
    return path


def ours(case, ms, flops=1e10, size=1e8):
    return OURS, case, {"ms": ms, "rows": 9, "flops": flops, "bytes": size, "error": 1e-4}


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_the_check_passes_a_right_layer_and_stops_a_wrong_one(kind, batch):
    case = Case(
        "wide" if kind == "wide" else "variants",
        kind,
        "sphere4",
        "float32",
        0,
        4,
        4 if kind == "depthwise" else 6,
    )
    layer = octrees.OctreeLibrary().layer(case, batch)
    error, pairs = octrees.check_layer(case, layer)
    assert error < 1e-5
    assert pairs >= len(batch.points)

    right = layer.forward
    layer.forward = lambda x: right(x).roll(1, 0)
    with pytest.raises(ArithmeticError, match="output is wrong"):
        octrees.check_layer(case, layer)
    layer.forward = lambda x: right(2 * x - x.detach())
    with pytest.raises(ArithmeticError, match="input gradient is wrong"):
        octrees.check_layer(case, layer)


def test_the_timed_unet_is_the_default_one():
    model = UNet(scenes.CHANNELS, scenes.CLASSES)
    assert libraries.UNET._asdict().items() <= vars(model).items()


def test_the_hand_written_unet_computes_what_ours_does(batch):
    widths = libraries.Widths([8, 8, 16], [16, 12, 8], [2, 1], [1, 2], 6)
    ours, by_hand = (
        octrees.OctreeLibrary().network(Case("step", kind, "", "float32"), batch, widths).double()
        for kind in ("train", "by-hand")
    )
    ours_in_order = ours.model.conv1, ours.model.downsample, ours.model.encoder, ours.model.upsample
    ours_in_order += ours.model.decoder, ours.model.header
    values = [value for part in ours_in_order for value in part.state_dict().values()]
    by_hand.load_state_dict(dict(zip(by_hand.state_dict(), values, strict=True)))
    assert torch.allclose(by_hand(batch, torch.float64), ours(batch, torch.float64))


def test_the_two_minkunets_are_one_network(batch):
    widths = libraries.Widths([8, 8, 16], [16, 12, 8], [2, 1], [1, 2], 6)
    for_spconv, for_minkowski = (
        octrees.OctreeLibrary().network(Case("voxels", kind, "", "float32"), batch, widths).double()
        for kind in ("minkunet", "minkowski")
    )
    state = {}
    pairs = zip(for_minkowski.state_dict().items(), for_spconv.state_dict().values(), strict=True)
    for (name, own), value in pairs:
        if name.endswith("head.kernel"):
            value = value.T
        elif name.endswith("kernel"):
            # spconv reads the memory of a weight of one tap as (in, out).
            value = value if own.dim() == 2 else value.permute(3, 2, 1, 4, 0)
        state[name] = value.reshape(own.shape)
    for_minkowski.load_state_dict(state)
    assert torch.allclose(for_minkowski(batch, torch.float64), for_spconv(batch, torch.float64))


@pytest.mark.parametrize("is_unsorted", [False, True])
def test_voxels_are_the_octrees_leaves(is_unsorted, batch):
    grid = voxels.Grid(batch, batch.depth, is_unsorted)
    indices, features, voxel_of_point = grid.voxelize(batch)
    assert (indices.tolist() != sorted(indices.tolist())) == is_unsorted
    leaves = torch.stack(octrees.build_octree(batch).xyzb(batch.depth, True)[:3], 1)
    assert sorted((indices[:, 1:] + grid.origin).tolist()) == sorted(leaves.tolist())
    assert torch.equal(features[voxel_of_point], batch.features)  # A point to each cell.


@pytest.mark.parametrize(("scene", "prefix"), [("room", "indoor"), ("lidar", "lidar")])
def test_scenes_are_generated_or_read(scene, prefix, tmp_path):
    generated, _ = scenes.clouds_of(scene, None, "cpu")
    assert all(len(cloud) > 100_000 and cloud.abs().max() < 1 for cloud in generated)
    np.savez(tmp_path / f"{prefix}_0.npz", points=np.random.default_rng(0).random((30, 3)))
    read, _ = scenes.clouds_of(scene, tmp_path, "cpu")
    assert [len(cloud) for cloud in read] == [10 if scene == "room" else 30] * 4


def test_cases_of_a_table_have_distinct_labels():
    names = [(case.suite, case.precision, case.label) for case in all_cases()]
    assert len(set(names)) == len(names)


def test_ratios_are_against_the_faster_baseline_of_each_layer(tmp_path):
    records = [ours(ROOM, 1.0), ours(LIDAR, 1.0, size=5e8), (SPCONV_TRITON, ROOM, {"ms": 1.0})]
    records += [(OCNN_2, ROOM, {"ms": 2.0}), (SPCONV, ROOM, {"ms": 5.0})]
    records += [(OCNN_2, LIDAR, {"ms": 9.0}), (SPCONV, LIDAR, {"ms": 8.0})]
    found = results.load([save(tmp_path / "a.jsonl", records)])
    assert "**4.00** over 2 of 2 layers; worst 2.00 (room, 32→32)" in tables.markdown(found)
    assert found.share_of_limit(ROOM) == pytest.approx(0.1)
    assert found.share_of_limit(LIDAR) == pytest.approx(0.5)


def test_a_report_merges_files_and_survives_a_cut_line(tmp_path):
    first = save(tmp_path / "a.jsonl", [ours(ROOM, 9.0), (SPCONV, ROOM, {"ms": 3.0})])
    second = save(tmp_path / "b.jsonl", [ours(ROOM, 1.0)])
    second.write_text(second.read_text() + '{"library": "sp')
    assert main(["--report", str(first), str(second), "--out", str(tmp_path)]) == 0
    assert results.load([tmp_path / "results.json"]).speedup(ROOM) == 3
    assert "| 1.000 | 3.000 | 3.00 |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_report_with_nothing_to_plot_leaves_no_earlier_picture(tmp_path):
    (tmp_path / "results.png").write_bytes(b"of an earlier run")
    journal = save(tmp_path / "a.jsonl", [ours(ROOM, 1.0)])
    assert main(["--report", str(journal), "--out", str(tmp_path)]) == 0
    assert {path.suffix for path in tmp_path.glob("results.*")} == {".json", ".md"}


def test_results_of_two_cards_are_not_merged(tmp_path):
    files = [save(tmp_path / name, [ours(ROOM, 1.0)], name) for name in ("one", "other")]
    with pytest.raises(ValueError, match="device='other'"):
        results.load(files)


def test_a_peer_that_crashes_costs_only_its_own_cases(tmp_path):
    (tmp_path / "spconv").mkdir()
    (tmp_path / "spconv/__init__.py").write_text("raise SystemExit('no such card')")
    options = ["--quick", "--device", "cpu", "--libraries", OURS, SPCONV, "--out", str(tmp_path)]
    assert main(["layers", *options, "--peer", f"spconv={tmp_path}"]) == 1
    _, *records = json.loads((tmp_path / "results.json").read_text())
    figures = {record["library"]: record["figures"] for record in records}
    assert figures[OURS]["error"] < 2e-3
    assert "no such card" in figures[SPCONV]["failure"]


def test_a_worker_that_overruns_is_stopped(tmp_path):
    assert main(["cpu", "--timeout", "0", "--out", str(tmp_path)]) == 1
    assert "compile took more than 0 s" in (tmp_path / "results.md").read_text()


def test_our_package_cannot_pass_for_the_peer():
    with pytest.raises(ImportError, match=r"is not ocnn-2\.3\.3"):
        libraries.load(OCNN_2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["layer"], "unknown suite"),
        (["--libraries", OCNN_2], "give --peer"),
        (["--peer", "spconv=."], "holds no package"),
        (["--scans", "."], "must hold"),
        (["layers", "--only", "no such label"], "no case"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_gpu_time_counts_overlapping_kernels_once():
    assert timing.covered([(0, 4), (1, 2), (3, 6), (8, 9)]) == 7


def test_a_report_shows_the_start_figures_of_a_released_result_file():
    stages = {
        "first": {"seconds": 35.5, "searches": 2, "compiled": 93},
        "varied": {"seconds": 1.6, "searches": 0, "compiled": 0},
    }
    found = results.Results(figures={Case("start", "warm", "room", "tf32"): {OURS: stages}})
    text = tables.markdown(found)
    assert "first step | 35.5 | 93 | 2 |" in text and "varied size | 1.6 | 0 | 0 |" in text
