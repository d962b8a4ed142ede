"""Checkpoints and reports hold no absolute path, and a run is loaded only as its own class."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ocnn.train import Segmentation, evaluate, export, find_files, load_task, predict, train
from ocnn.train._config import path_hider, with_paths_restored
from tests.train.support import ONE_STEP, configure, scene, write_las


def test_a_run_from_absolute_paths_stores_none_and_still_finds_its_files(
    scenes, checkpoint, tmp_path
):
    extra = write_las(tmp_path / "elsewhere" / "a.laz", *scene(7))
    paths = f"train.init={checkpoint}", f"data.val=[val, '{extra}']"
    config = configure(scenes, tmp_path / "run", *ONE_STEP, *paths)
    scores = train(config).last_scores
    damaged = tmp_path / "damaged.laz"
    damaged.write_bytes(b"LASF")
    evaluate(
        tmp_path / "run", [extra, damaged, tmp_path / "gone.laz"], tmp_path / "report", maps=False
    )
    shared = [*tmp_path.glob("run/*.ckpt"), tmp_path / "report" / "report.json"]
    assert len(shared) == 3 and len(json.loads(shared[-1].read_text())["failed"]) == 2
    assert not [path for path in shared if str(tmp_path.parent).encode() in path.read_bytes()]

    assert evaluate(tmp_path / "run", device="cpu").scores == train(config).last_scores == scores
    assert load_task(tmp_path / "run").config.data.root == str(scenes)
    with pytest.raises(FileNotFoundError, match="Name the files"):
        evaluate(shutil.copy(shared[0], tmp_path))


@pytest.mark.parametrize("names_were_absolute", [False, True])
def test_files_of_one_name_outside_the_root_keep_their_split(scenes, tmp_path, names_were_absolute):
    files = [write_las(tmp_path / f"flight{i}" / "tile.las", *scene(i)) for i in range(4)]
    # Every release holds out the files whose paths have the lowest digests.
    files.sort(key=lambda path: hashlib.sha256(bytes(path)).digest(), reverse=True)
    entries = json.dumps([str(path.parent) for path in files])
    split = f"data.train={entries}", "data.val=[]", "data.val_share=0.5"
    config = configure(scenes, tmp_path / "run", *ONE_STEP, *split)
    assert find_files(config.data, "val") == files[2:]
    scores, last = train(config).last_scores, tmp_path / "run" / "last.ckpt"
    assert str(tmp_path).encode() not in last.read_bytes()
    if names_were_absolute:
        stored = torch.load(last, weights_only=True)
        stored["ocnn"] |= {"version": 2, "held_out": list(map(str, files[2:])), "inputs": {}}
        torch.save(stored, last)
    resumed = train(config)
    assert len(set(resumed.held_out)) == 2 and str(tmp_path) not in str(resumed.held_out)
    assert evaluate(last, device="cpu").scores == resumed.last_scores == scores


def test_paths_that_end_alike_are_told_apart_on_resuming(scenes, checkpoint, tmp_path, capsys):
    root = shutil.copytree(scenes, tmp_path / "other" / scenes.name)
    twin = shutil.copy(checkpoint, tmp_path / "other")
    train(configure(scenes, tmp_path / "run", *ONE_STEP, f"train.init={checkpoint}"))
    with pytest.raises(ValueError, match=r"other settings \(train\.init was"):
        train(configure(scenes, tmp_path / "run", *ONE_STEP, f"train.init={twin}"))
    train(configure(root, tmp_path / "run", *ONE_STEP, f"train.init={checkpoint}"))
    assert f"trained on data.root={scenes}, not on {root}" in capsys.readouterr().out


def test_paths_come_from_the_config_that_the_run_wrote_last(tmp_path):
    for name in ("config", "config.2", "config.10", "config.11", "config_of_a_colleague"):
        (tmp_path / f"{name}.yaml").write_text(f"root: /{name}/scans")
    assert with_paths_restored({"root": ".../scans"}, tmp_path) == {"root": "/config.11/scans"}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(
        st.lists(st.sampled_from(["home", "ann", "a b", "x+"]), min_size=1, max_size=4), min_size=1
    )
)
def test_no_hidden_path_is_absolute_or_shows_its_folder(folders):
    paths = [Path("/", *names, f"{number}.laz") for number, names in enumerate(folders)]
    hide = path_hider([*paths, Path("here/a.laz")])
    for path in paths:
        assert hide(f"{path}: damaged").startswith("...") and hide(str(path)).endswith(path.name)
        assert hide(str(path)) != f"...{path}"
    assert hide("here/a.laz") == "here/a.laz"


class Halved(Segmentation):
    def forward(self, batch):
        return super().forward(batch) / 2


class Doubled(Segmentation):
    def forward(self, batch):
        return super().forward(batch) * 2


def test_the_run_of_a_subclass_is_refused_as_any_other_class(scenes, tmp_path):
    run, source = tmp_path / "run", scenes / "val" / "2.laz"
    config = configure(scenes, run, *ONE_STEP)
    task = train(config, Halved)
    for use in (
        lambda: load_task(run),
        lambda: load_task(run, task_type=Doubled),
        lambda: predict(run, source, tmp_path / "out"),
        lambda: evaluate(run),
        lambda: export(run, tmp_path / "a.onnx"),
        lambda: train(config),
    ):
        with pytest.raises(ValueError, match="a run of the class Halved"):
            use()
    assert evaluate(run, task_type=Halved).scores == task.last_scores
    assert predict(run, source, tmp_path / "out", preview=False, task_type=Halved).written


def test_a_users_class_is_not_taken_for_ours_of_the_same_name(scenes, tmp_path):
    namesake = type("Segmentation", (Segmentation,), {"forward": Halved.forward})
    stored = {"ocnn": {}}
    namesake(configure(scenes, tmp_path)).on_save_checkpoint(stored)
    torch.save(stored | {"state_dict": {}}, tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="a run of the class Segmentation"):
        load_task(tmp_path)


def test_a_subclass_that_changes_only_the_loss_predicts_as_its_base(scenes, tmp_path, capsys):
    class Gentle(Segmentation):
        def loss(self, batch):
            return super().loss(batch) / 2

    config = configure(scenes, tmp_path, *ONE_STEP)
    assert train(config, Gentle).last_scores == evaluate(tmp_path, device="cpu").scores
    train(config)
    assert "They were trained as Gentle" in capsys.readouterr().out
