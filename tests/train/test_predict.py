import csv
import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch
from matplotlib.image import imread

from ocnn.cli import main
from ocnn.io import read_fields, write_points
from ocnn.octree import Points
from ocnn.train import load_task, predict, train
from ocnn.train._reports.maps import save_preview
from tests.train.support import GROUND, NOISE, ROOF, configure, scene, write_las, write_objects


def classification(folder):
    return np.concatenate(
        [laspy.read(path).classification for path in sorted(folder.glob("*.laz"))]
    )


def test_written_files_have_the_miou_of_the_last_validation(
    scenes, segmenter, checkpoint, tmp_path, capsys
):
    main(["predict", str(checkpoint), str(scenes / "val"), "-o", str(tmp_path), "--device=cpu"])
    truth, written = classification(scenes / "val"), classification(tmp_path)
    truth, written = truth[truth != NOISE], written[truth != NOISE]
    pairs = [(truth == label, written == label) for label in (GROUND, ROOF)]
    miou = 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])
    assert miou == pytest.approx(segmenter.last_scores["miou"], abs=1e-9)
    assert f"{miou:.2f}" in capsys.readouterr().out
    assert imread(tmp_path / "2.laz.png").std() > 0


@pytest.mark.parametrize("field", [None, "predicted"])
def test_a_copy_differs_only_in_its_labels(scenes, checkpoint, tmp_path, field):
    source = scenes / "val" / "2.laz"
    report = predict(checkpoint, [source], tmp_path, label_field=field, preview=False)
    before, after = laspy.read(source), laspy.read(report.written[source])
    field = field or "classification"
    assert set(after[field]) == {GROUND, ROOF, NOISE}
    assert after.header.vlrs[0].string == before.header.vlrs[0].string
    for name in set(before.point_format.dimension_names) - {field}:
        assert np.array_equal(before[name], after[name])


def test_every_row_of_an_unlabelled_scattered_cloud_gets_its_label(checkpoint, tmp_path):
    xyz, truth = scene(0)
    xyz, truth = np.concatenate([xyz, xyz + 3e5]), np.tile(truth, 2)
    order = np.random.default_rng(0).permutation(len(xyz))
    xyz, truth = xyz[order], truth[order]
    xyz[7] = np.nan
    np.savez(tmp_path / "far.npz", points=xyz, intensity=np.full(len(xyz), 50))
    report = predict(checkpoint, [tmp_path / "far.npz"], tmp_path / "out")
    labels = read_fields(tmp_path / "out" / "far.npz")["label"]
    assert report.scores == {}
    assert (labels[7], report.unlabelled) == (0, 1)
    assert (labels == truth).mean() > 0.95


@pytest.mark.filterwarnings("ignore:.*apart")
def test_the_network_sees_no_more_at_once_of_a_larger_cloud(checkpoint):
    task, sizes = load_task(checkpoint, "cpu"), []
    task.config.tiles.max_points = 500
    task.register_forward_hook(lambda module, inputs, logits: sizes.append(len(logits)))
    xyz = torch.from_numpy(scene(0, count=6000)[0])
    assert len(task.predict(Points(xyz, features=torch.full((6000, 1), 50.0)))) == 6000
    assert max(sizes) <= 500


def test_votes_are_different_views_and_repeat(checkpoint):
    task, views = load_task(checkpoint, "cpu"), []
    task.config.tiles.size = 20
    task.register_forward_pre_hook(lambda module, inputs: views.append(inputs[0].points[0, 0]))
    xyz, truth = map(torch.from_numpy, scene(0))
    cloud = Points(xyz, features=torch.full((600, 1), 50.0))
    voted = task.predict(cloud, votes=3)
    assert len(torch.stack(views).unique()) == len(views) == 3
    assert torch.equal(task.predict(cloud, votes=3), voted)
    assert (voted == (truth == ROOF)).float().mean() > 0.95


def test_bad_files_do_not_lose_the_others(scenes, checkpoint, tmp_path):
    (tmp_path / "cut.laz").write_bytes((scenes / "val" / "2.laz").read_bytes()[:900])
    write_las(tmp_path / "empty.las", np.empty((0, 3)), np.empty(0, int))
    np.save(tmp_path / "bare.npy", scene(0)[0])
    bad = [str(tmp_path / name) for name in ("cut.laz", "empty.las", "bare.npy", "absent.laz")]
    good = str(scenes / "val" / "3.laz")
    with pytest.raises(SystemExit) as stop:
        main(["predict", str(checkpoint), *bad, good, "-o", str(tmp_path / "out"), "--no-preview"])
    assert all(name in line for name, line in zip(bad, stop.value.code.splitlines(), strict=True))
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["3.laz"]


def test_text_files_without_a_header_train_and_are_labelled(scenes, tmp_path):
    for seed, split in enumerate(["train", "val"]):
        xyz, labels = scene(seed)
        (tmp_path / split).mkdir()
        table = np.column_stack([labels, xyz, np.arange(len(xyz))])
        np.savetxt(tmp_path / split / "a.txt", table, ["%d", "%.2f", "%.2f", "%.2f", "%d"])
    overrides = f"data.root={tmp_path}", "data.columns=[kind, x, y, z, intensity]"
    task = train(configure(scenes, tmp_path / "run", *overrides, "data.label_field=kind"))
    report = predict(tmp_path / "run" / "last.ckpt", [tmp_path / "val"], tmp_path / "out")
    written = np.loadtxt(tmp_path / "out" / "a.txt")
    assert report.scores == task.last_scores
    assert set(written[:, 0]) == {GROUND, ROOF}
    np.testing.assert_allclose(written[:, 1:], table[:, 1:], rtol=0, atol=0.006)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--votes=0", "1 or more"), ("--max-points=0", "1 or more"), ("--device=gpu", "auto, cpu")],
)
def test_a_bad_option_is_named(scenes, checkpoint, tmp_path, option, message):
    with pytest.raises(SystemExit, match=message):
        main(["predict", str(checkpoint), str(scenes / "val"), "-o", str(tmp_path), option])


def test_no_input_is_overwritten(checkpoint, tmp_path):
    first, second = (write_las(tmp_path / name / "a.laz", *scene(0)) for name in ("one", "two"))
    (tmp_path / "link").symlink_to(second.parent)
    before = second.read_bytes()
    report = predict(checkpoint, [first, second], tmp_path / "link")
    assert all("never overwritten" in report.failed[path] for path in (first, second))
    assert second.read_bytes() == before


def test_equal_names_do_not_replace_each_other(checkpoint, tmp_path):
    first, second = (write_las(tmp_path / name / "a.laz", *scene(0)) for name in ("one", "two"))
    output = tmp_path / "out"
    report = predict(checkpoint, [first, second], output, preview=False)
    assert list(report.written) == [first]
    assert f"would replace that of {first}" in report.failed[second]
    report = predict(checkpoint, [tmp_path], output, preview=False)
    assert report.written == {first: output / "one/a.laz", second: output / "two/a.laz"}


def test_the_copy_of_a_read_only_format_does_not_replace_another(checkpoint, tmp_path):
    first, second = tmp_path / "in" / "a.pts", tmp_path / "in" / "a.pts.ply"
    write_points(second, Points(torch.rand(9, 3), features=torch.ones(9, 1)), features="intensity")
    np.savetxt(first, np.column_stack([scene(0)[0], np.full(600, 50)]))
    report = predict(checkpoint, [tmp_path / "in"], tmp_path / "out", preview=False)
    assert report.written == {first: tmp_path / "out" / "a.pts.ply"}
    assert f"would replace that of {first}" in report.failed[second]
    assert len(read_fields(report.written[first])["label"]) == 600


@pytest.mark.parametrize(
    ("features", "votes", "message"),
    [
        (None, 1, r"has 0 feature column.*\['intensity'\]"),
        (torch.zeros(600, 2), 1, "has 2 feature column"),
        (torch.zeros(600, 1), 0, "votes must be 1 or more"),
    ],
)
def test_a_task_refuses_what_it_cannot_label(segmenter, features, votes, message):
    with pytest.raises(ValueError, match=message):
        segmenter.predict(Points(torch.from_numpy(scene(0)[0]), features=features), votes)


def test_classification_needs_no_training_files_and_writes_names_as_text(tmp_path):
    root = write_objects(tmp_path / "data", names=("=1+1", 'slab, "flat"'))
    scores = train(configure(root, tmp_path / "run")).last_scores
    moved = Path(shutil.move(root, tmp_path / "moved"))
    files = sorted(moved.glob("*/val/*.npy"))
    report = predict(tmp_path / "run" / "last.ckpt", files, tmp_path / "out", votes=2)
    with (tmp_path / "out" / "predictions.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == ["'=1+1"] * 3 + ['slab, "flat"'] * 3
    assert [row["file"] for row in rows] == list(map(str, files))
    assert report.scores == scores


def test_a_preview_takes_any_class_names(tmp_path):
    names = ["$\\broken{$", "_hidden", "樹", *map(str, range(30))]
    save_preview(tmp_path / "a.png", torch.rand(34, 3), {"truth": torch.arange(-1, 33)}, names)
    assert imread(tmp_path / "a.png").std() > 0
