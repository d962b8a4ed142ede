import shutil
from dataclasses import asdict

import pytest
import torch

from ocnn.io import read_points
from ocnn.octree import merge_points
from ocnn.train import Classification, Segmentation, load_task, prepare, train
from ocnn.train._tasks import read_checkpoint, start_from
from tests.train.support import ONE_STEP, as_version_1, configure, intensity, scene, write_arrays


def started(checkpoint, scenes, *overrides):
    task = Segmentation(configure(scenes, "unused", *overrides))
    task.datasets()
    return task.eval(), "\n".join(start_from(task, read_checkpoint(checkpoint)))


@torch.no_grad()
def logits(task, path):
    cloud = read_points(path, features=task.config.data.fields)
    return task(merge_points([prepare(cloud, task.config, training=False)]))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.filterwarnings("ignore:Found no training example")
def test_with_new_inputs_and_classes_the_old_classes_score_as_before(
    scenes, checkpoint, tmp_path, version
):
    if version == 1:
        checkpoint = as_version_1(checkpoint, tmp_path / "old.ckpt")
    task, said = started(
        checkpoint,
        scenes,
        "data.fields=[gps_time, Intensity]",
        "data.height_windows=[2, 8]",
        f"data.robust_heights={version == 2}",
        "octree.features=LPF",
        "data.classes={noise: 64, roof: 6, water: 9, ground: 2}",
        "data.ignore=[]",
    )
    file = scenes / "val" / "2.laz"
    before = logits(load_task(checkpoint, "cpu"), file)
    assert (logits(task, file)[:, [3, 1]] - before).norm() < 1e-5 * before.norm()
    assert "Classes: kept roof, ground; new noise, water" in said
    assert "statistics: kept intensity, height in 8; measured anew gps_time, height in 2" in said


def test_a_field_in_other_units_is_measured_anew(scenes, checkpoint, tmp_path):
    xyz, labels = scene(0)
    write_arrays(tmp_path / "train" / "a.npz", xyz, labels=labels, intensity=256 * intensity())
    task, said = started(checkpoint, scenes, f"data.root={tmp_path}", "data.val=[]")
    assert "intensity is unlike before" in said
    assert float(task.feature_mean[0]) == pytest.approx(256 * intensity().mean(), rel=0.1)


def test_one_step_from_a_run_beats_one_from_scratch_and_resumes_without_it(
    scenes, checkpoint, tmp_path, capsys
):
    base = shutil.copytree(checkpoint.parent, tmp_path / "base")
    settings = *ONE_STEP, "data.classes={roof: 6, ground: 2}", "optimizer.lr=0.001"
    config = configure(scenes, tmp_path / "tuned", *settings, f"train.init={base}")
    tuned = train(config).last_scores
    assert f"of {base / 'best.ckpt'}\n  Weights: kept" in capsys.readouterr().out
    assert (
        tuned["miou"]
        > 80
        > train(configure(scenes, tmp_path / "new", *settings)).last_scores["miou"]
    )
    shutil.rmtree(base)
    assert train(config).last_scores == tuned


def test_a_longer_run_is_refused_with_the_way_to_get_one(scenes, checkpoint):
    with pytest.raises(ValueError, match=r"for longer .* train\.init=\S+last\.ckpt"):
        train(configure(scenes, checkpoint.parent, "train.epochs=9"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.channels=[8, 16]", r"trained with model\.channels='\[8, 8\]': set the same"),
        ("train.init=nowhere", r"train\.init: .*nowhere"),
    ],
)
def test_what_cannot_be_started_from_is_refused_before_anything_is_written(
    scenes, checkpoint, tmp_path, override, message
):
    with pytest.raises((ValueError, OSError), match=message):
        train(configure(scenes, tmp_path / "run", f"train.init={checkpoint}", override))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["resnet", "lenet", "hrnet", "segnet"])
def test_every_stock_network_takes_new_inputs_and_classes(objects, name):
    kind = Segmentation if name == "segnet" else Classification
    common = f"task={kind.name}", f"model.name={name}", "octree.depth=4"
    old, new = (
        kind(configure(objects, "unused", *common, *overrides)).eval()
        for overrides in (
            ["data.classes={a: 0, b: 1}", "octree.features=P"],
            ["data.classes={c: 0, b: 1, a: 2}", "octree.features=LP"],
        )
    )
    start_from(new, {"state_dict": old.state_dict(), "ocnn": {"config": asdict(old.config)}})
    before, after = (logits(task, objects / "pole" / "val" / "0.npy") for task in (old, new))
    assert (after[:, [2, 1]] - before).norm() < 1e-5 * before.norm()
