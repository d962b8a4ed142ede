"""A command replaces its own results as it wrote them, and no other file."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ocnn._support import is_replaceable, replacing, sparing_others
from ocnn.cli import main
from ocnn.io import read_fields
from ocnn.train import evaluate, export, predict, train
from tests.train.support import ONE_STEP, configure, intensity, scene, write_las, write_table


def put(path, content=b"the user's own"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sources_in(folder):
    """Inputs whose results have more than one file, by the name of one of those."""
    xyz, labels = scene(3)
    table = write_table(folder / "b.txt", "x y z intensity", a=xyz, b=intensity())
    write_table(folder / "b.labels", labels=labels)
    sweep = put(folder / "c.bin", np.c_[xyz - xyz[0], intensity()].astype("<f4").tobytes())
    (folder / "d").mkdir()
    np.save(folder / "d" / "coord.npy", xyz)
    np.save(folder / "d" / "intensity.npy", intensity())
    tile = write_las(folder / "a.laz", xyz, labels)
    return {
        "a.laz": tile,
        "a.laz.png": tile,
        "b.labels": table,
        "c.label": sweep,
        "d/segment.npy": folder / "d",
    }


@pytest.mark.parametrize("name", ["a.laz", "a.laz.png", "b.labels", "c.label", "d/segment.npy"])
def test_no_file_of_a_result_replaces_another_or_an_edited_one(checkpoint, tmp_path, name):
    source, out = sources_in(tmp_path / "in")[name], tmp_path / "out"

    def label(**options):
        return predict(checkpoint, source, out, preview=name.endswith("png"), **options).failed

    for cause in ("not known as a result", "was changed"):
        put(out / name)
        before = snapshot(out)
        assert cause in label()[source] and snapshot(out) == before
        assert not label(overwrite=True) and (out / name).read_bytes() != before[out / name]
    assert not label(votes=2)


def test_results_stay_known_when_their_folder_moves(scenes, checkpoint, tmp_path):
    source = scenes / "val" / "2.laz"
    predict(checkpoint, source, tmp_path / "out", preview=False)
    moved = shutil.move(tmp_path / "out", tmp_path / "delivery")
    assert predict(checkpoint, source, moved, preview=False, confidence=True).written
    assert "confidence" in read_fields(Path(moved, "2.laz"))


def test_a_result_gives_way_to_its_mended_input_but_not_to_a_namesake(checkpoint, tmp_path):
    north, south = (write_las(tmp_path / str(seed) / "a.las", *scene(seed)) for seed in (1, 2))
    out = tmp_path / "out"
    predict(checkpoint, north, out, preview=False)
    assert "another input" in predict(checkpoint, south, out, preview=False).failed[south]
    write_las(north, *scene(3))
    assert predict(checkpoint, north, out, preview=False).written
    assert np.array_equal(read_fields(out / "a.las")["x"], read_fields(north)["x"])


def test_overwriting_never_reaches_an_input(checkpoint, tmp_path):
    source = write_las(tmp_path / "a.las", *scene(1))
    assert (
        "never overwritten" in predict(checkpoint, source, tmp_path, overwrite=True).failed[source]
    )


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_kill_at_any_step_leaves_a_result_that_is_whole_and_known(tmp_path, monkeypatch, steps):
    def write(content):
        with sparing_others(), replacing(tmp_path / "result") as stream:
            stream.write(content)

    def rename_and_die(draft, path):
        if len(renamed) < steps:
            renamed.append(rename(draft, path))
        if len(renamed) == steps:
            raise KeyboardInterrupt

    write(b"old")
    rename, renamed = Path.replace, []
    monkeypatch.setattr(Path, "replace", rename_and_die)
    with pytest.raises(KeyboardInterrupt):
        write(b"new")
    assert (tmp_path / "result").read_bytes() == (b"new" if steps == 2 else b"old")
    assert is_replaceable(tmp_path / "result")


def test_a_file_that_appears_while_a_result_is_written_is_spared(tmp_path):
    with pytest.raises(FileExistsError), sparing_others(), replacing(tmp_path / "a") as stream:
        stream.write(b"result")
        put(tmp_path / "a")
    assert snapshot(tmp_path) == {tmp_path / "a": b"the user's own"}


@pytest.mark.parametrize("name", ["report.json", "confusion.png", "errors/2.laz.png"])
def test_an_evaluation_spares_other_files(scenes, checkpoint, tmp_path, name):
    put(tmp_path / name)
    with pytest.raises(FileExistsError, match="--overwrite"):
        evaluate(checkpoint, [scenes / "val" / "2.laz"], tmp_path)
    assert snapshot(tmp_path) == {tmp_path / name: b"the user's own"}


def test_an_evaluation_is_repeated_over_its_own_report(scenes, checkpoint, tmp_path):
    put(tmp_path / "report.json")
    for options in ({"overwrite": True}, {"votes": 2}):
        evaluate(checkpoint, [scenes / "val" / "2.laz"], tmp_path, maps=False, **options)
    assert '"votes": 2' in (tmp_path / "report.json").read_text()


def test_an_edited_table_of_classes_is_kept(objects, classifier, tmp_path):
    arguments = classifier.config.output, objects / "pole" / "val", tmp_path
    predict(*arguments)
    table = tmp_path / "predictions.csv"
    edited = put(table, table.read_bytes().replace(b",pole,", b",slab,", 1)).read_bytes()
    with pytest.warns(match="predictions.1.csv"):
        predict(*arguments)
    assert (tmp_path / "predictions.1.csv").read_bytes() == edited != table.read_bytes()


def test_an_export_replaces_only_an_earlier_one(checkpoint, tmp_path, monkeypatch):
    def write_onnx(pipeline, path, *rest):
        with replacing(path) as stream:
            stream.write(b"model")

    pytest.importorskip("onnxscript", reason="needs the export extra")
    monkeypatch.setattr("ocnn.train._export.write_onnx", write_onnx)
    scan = put(tmp_path / "scan.laz")
    with pytest.raises(FileExistsError, match=r"scan\.laz"):
        export(checkpoint, scan)
    assert scan.read_bytes() == b"the user's own"
    export(checkpoint, scan, overwrite=True)
    export(checkpoint, scan)
    assert scan.read_bytes() == b"model"


def test_the_demo_and_inspect_spare_a_file_of_their_outputs_name(scenes, tmp_path):
    picture, config = put(tmp_path / "holiday.png"), put(tmp_path / "site.yaml")
    inspect = ["inspect", str(scenes), "--config", str(config)]
    for command in (["demo", "-o", str(picture)], inspect):
        with pytest.raises(SystemExit, match="--overwrite"):
            main(command)
    assert picture.read_bytes() == config.read_bytes() == b"the user's own"
    main([*inspect, "--overwrite"])
    assert "task: segmentation" in config.read_text()


def test_a_run_draws_its_curves_beside_a_picture_of_that_name(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ocnn.train._run.logs.save_curves", lambda path, *rest: put(path, b"curves")
    )
    put(tmp_path / "curves.png")
    train(configure(scenes, tmp_path, *ONE_STEP, "data.val=[]"))
    pictures = {path.name: path.read_bytes() for path in tmp_path.glob("*.png")}
    assert pictures == {"curves.png": b"the user's own", "curves.2.png": b"curves"}
