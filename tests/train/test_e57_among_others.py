"""Raw E57 scans in a folder of other files, which release 3.0.0 passed over."""

import shutil
import sys

import pytest

from ocnn.cli import main
from ocnn.io import write_labels
from ocnn.train import Classification, find_files, inspect_data, load_config, predict, train
from tests.io.test_e57 import cartesian, write_e57
from tests.train.support import ONE_STEP, configure, intensity, scene, write_las, write_objects

pytestmark = pytest.mark.filterwarnings("error:Skipped")


def write_scan(path, **fields):
    write_e57(path, {"points": cartesian(scene(7)[0]) | fields})
    return path


def test_training_skips_them_and_says_how_to_use_them(scenes, tmp_path, monkeypatch):
    root = shutil.copytree(scenes, tmp_path / "data")
    write_scan(root / "train" / "raw.E57")
    monkeypatch.setitem(sys.modules, "pye57", None)
    with pytest.warns(match=r"raw\.E57\. To use such files, name them.* in data\.train"):
        assert "miou" in train(configure(root, tmp_path / "run", *ONE_STEP)).last_scores
    data = configure(root, "unused", "data.train=[train, train/raw.E57]").data
    assert [path.name for path in find_files(data, "train")] == ["0.laz", "1.laz", "raw.E57"]


def test_a_classifier_skips_them_too(tmp_path):
    write_scan(write_objects(tmp_path) / "pole" / "train" / "raw.e57")
    with pytest.warns(match=r"raw\.e57\. To use such files"):
        assert len(Classification(configure(tmp_path, "unused")).datasets()[0]) == 8


@pytest.mark.parametrize("others", [0, 2])
def test_the_config_of_inspect_uses_those_that_have_labels(tmp_path, others):
    scans = {
        write_scan(tmp_path / f"{name}.e57", **{"las:classification": scene(7)[1]}) for name in "ab"
    }
    tiles = {write_las(tmp_path / f"{seed}.laz", *scene(seed)) for seed in range(others)}
    inspect_data(tmp_path).write_config(tmp_path / "site.yaml")
    data = load_config(tmp_path / "site.yaml").data
    assert {*find_files(data, "train"), *find_files(data, "val")} == scans | tiles


@pytest.mark.parametrize(("has_extra", "cause"), [(True, "'intensity'"), (False, r"\.\[e57\]")])
def test_one_that_cannot_be_labelled_fails_only_if_it_is_asked_for(
    checkpoint, tmp_path, monkeypatch, has_extra, cause
):
    tile = write_las(tmp_path / "in" / "a.laz", *scene(0))
    raw, out = write_scan(tmp_path / "in" / "raw.e57"), tmp_path / "out"
    if not has_extra:
        monkeypatch.setitem(sys.modules, "pye57", None)
    with pytest.warns(match=rf"Skipped an E57 .*raw\.e57.*{cause}"):
        report = predict(checkpoint, tile.parent, out, preview=False, device="cpu")
    assert (list(report.written), report.failed) == ([tile], {})
    report = predict(checkpoint, [tile.parent, raw], out, preview=False, device="cpu")
    assert list(report.failed) == [raw]
    tile.unlink()
    with pytest.raises(SystemExit, match=cause) as stop:
        main(["predict", str(checkpoint), str(raw.parent), "-o", str(out), "--device", "cpu"])
    assert "Error" not in str(stop.value)


def test_they_are_labelled_but_never_take_the_name_of_another_copy(checkpoint, tmp_path):
    (tmp_path / "in").mkdir()
    first, second = (write_scan(tmp_path / "in" / f"{n}.e57", intensity=intensity()) for n in "ab")
    converted = write_labels(first, first, scene(7)[1])
    with pytest.warns(match=r"a\.e57: its copy would replace that of .*a\.e57\.ply"):
        report = predict(checkpoint, first.parent, tmp_path / "out", preview=False, device="cpu")
    assert (set(report.written), report.failed) == ({converted, second}, {})
