"""The likely mistakes of a first day are named, with their remedy."""

import re
import shlex
import shutil

import numpy as np
import pytest

from ocnn._support import table
from ocnn.train import inspect_data, load_config, train
from tests.train.support import ONE_STEP, configure, scene, write_arrays, write_las


def test_a_run_in_place_of_a_config_leads_to_its_config_and_to_train_init(checkpoint):
    for place in (checkpoint, checkpoint.parent):
        remedies = f"{checkpoint.with_name('config.yaml')}. To train on from its weights, add "
        with pytest.raises(ValueError, match=re.escape(f"{remedies}train.init={place} ")):
            load_config(place)


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("data: {classes: {ground:2, roof:6}}", []),
        ("task: segmentation", ["data.classes={ground:2}"]),
        ("data:\n  classes:\n    ground:2\n", []),
        ("task:segmentation\ndata: {}\n", []),
        ("task:segmentation\n", []),
    ],
)
def test_a_missing_space_is_named(tmp_path, text, overrides):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match="a space after the colon"):
        load_config(tmp_path / "a.yaml", overrides)


def test_labels_in_another_field_lead_to_the_key(scenes, tmp_path):
    xyz, labels = scene(0)
    write_arrays(tmp_path / "train" / "a.npz", xyz, classification=labels)
    overrides = f"data.root={tmp_path}", "data.val=[]"
    with pytest.raises(ValueError, match=r"data\.label_field=classification"):
        train(configure(scenes, tmp_path / "run", *overrides))


def test_unlisted_labels_are_reported_for_all_files_of_both_splits(scenes, tmp_path):
    xyz, labels = scene(0)
    for name, stranger, count in (("train/a", 9, 3), ("train/b", 9, 4), ("val/c", 17, 2)):
        write_las(tmp_path / f"{name}.las", xyz, np.where(np.arange(600) < count, stranger, labels))
    message = r"3 files have \[9, 17\] \(9 is on 7 points of \S+a.las and 1 more; 17 .* 2 .*c.las\)"
    with pytest.raises(ValueError, match=message):
        train(configure(scenes, tmp_path / "run", f"data.root={tmp_path}"))


def test_a_log_file_gets_a_line_for_each_epoch(scenes, tmp_path, capsys):
    settings = "train.epochs=2", "train.samples_per_epoch=6", "train.validate_every=2"
    train(configure(scenes, tmp_path, *settings, "train.progress_bar=true"))
    log = "".join(capsys.readouterr())
    first, second = (line for line in log.splitlines() if line.startswith("Epoch"))
    assert re.fullmatch(r"Epoch 1/2 in \S+ train/loss=[\d.]+", first)
    assert "val/miou=" in second
    assert "\r" not in log


def test_a_screen_gets_a_bar(scenes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    train(configure(scenes, tmp_path, *ONE_STEP, "data.val=[]", "train.progress_bar=true"))
    assert "\rEpoch 1/1: 100%" in capsys.readouterr().out


def test_data_in_place_of_a_config_leads_to_inspect(tmp_path):
    folder = tmp_path / "my scans"
    files = write_las(folder / "a.LAZ", *scene(0)), write_arrays(folder / "a.npz", scene(0)[0])
    (folder / "a.csv").write_text("x,y,z\n1,2,3\n")
    for place in (folder, *files, folder / "a.csv"):
        with pytest.raises(ValueError, match=re.escape(f"ocnn inspect '{place}' --config")):
            load_config(place)
    (folder / "site.txt").write_text("task: classification")
    assert load_config(folder / "site.txt").task == "classification"


def test_a_suggested_override_can_be_pasted_into_a_shell(scenes, checkpoint, tmp_path):
    run = tmp_path / "my $run"
    run.mkdir()
    shutil.copy(checkpoint, run)
    with pytest.raises(ValueError, match="also add") as refusal:
        train(configure(scenes, run, "train.epochs=9"))
    (init,) = shlex.split(str(refusal.value).partition("also add")[2])
    assert init == f"train.init={run / 'last.ckpt'}"
    with pytest.raises(ValueError, match=r"output=FOLDER\.$"):
        train(configure(scenes, run, init))
    with pytest.raises(ValueError, match="set the same") as refusal:
        train(configure(scenes, tmp_path / "new", init, "model.channels=[4, 4]", "model.blocks=2"))
    settings = shlex.split(re.search("trained with (.*): set", str(refusal.value))[1])
    assert sorted(settings) == ["model.blocks=1", "model.channels=[8, 8]"]


def test_fine_tuning_without_a_shared_class_says_why(scenes, checkpoint, tmp_path, capsys):
    classes = "data.classes={'earth, paved': 2, house: [6, 7]}"
    train(configure(scenes, tmp_path, f"train.init={checkpoint}", classes, *ONE_STEP))
    log = capsys.readouterr().out
    assert "new 'earth, paved', house; dropped ground, roof\n  Classes are matched by name" in log


@pytest.mark.parametrize(
    ("field", "message"), [("Klass", "Did you mean 'class'"), ("gain", "not hold whole numbers")]
)
def test_inspect_refuses_a_label_field_that_has_no_labels(tmp_path, field, message):
    xyz, labels = scene(0)
    write_arrays(tmp_path / "a.npz", xyz, gain=labels / 7, **{"class": labels})
    with pytest.raises(ValueError, match=message):
        inspect_data(tmp_path, label_field=field)


def test_columns_line_up_beside_wide_and_combining_characters():
    rows = [["樹木", "1"], ["e\u0301te\u0301", "22"], ["ground", "333"]]
    assert table(rows, "<>") == ["樹木      1", "e\u0301te\u0301      22", "ground  333"]
