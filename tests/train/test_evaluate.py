import json
import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch
from matplotlib.image import imread
from sklearn import metrics

from ocnn.cli import main
from ocnn.train import evaluate, predict
from ocnn.train._reports import save_error_map, save_evaluation, summarise
from tests.train.support import GROUND, NOISE, ROOF, scene, write_arrays, write_las


def test_the_figures_are_scikit_learns_on_the_files_of_predict(checkpoint, tmp_path):
    # The sites differ in size and in their share of wrong labels. Roofs have two labels.
    for seed, wrong in enumerate([40, 300, 0]):
        xyz, labels = scene(seed, 600 + 100 * seed)
        labels[100 : 100 + wrong] = np.resize([GROUND, 7, 7], wrong)
        write_las(tmp_path / "in" / f"{seed}.laz", xyz, labels, withheld=np.arange(len(xyz)) < 3)
    found = evaluate(checkpoint, [tmp_path / "in"], votes=2)
    report = predict(checkpoint, [tmp_path / "in"], tmp_path / "out", votes=2, preview=False)

    pairs = {}
    for source, copy in report.written.items():
        truth, written = (np.array(laspy.read(p).classification)[3:] for p in (source, copy))
        pairs[source] = [np.where(x == 7, ROOF, x)[truth != NOISE] for x in (truth, written)]
    pooled = np.concatenate(list(pairs.values()), axis=1)
    assert found.confusion.tolist() == metrics.confusion_matrix(*pooled).tolist()
    for key, score in {
        "iou": metrics.jaccard_score,
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
        "f1": metrics.f1_score,
    }.items():
        ours = [found.classes[name][key] for name in ("ground", "roof")]
        assert ours == pytest.approx(100 * score(*pooled, average=None), rel=1e-12)
    for scores, pair in [(found.scores, pooled), *((found.files[s], pairs[s]) for s in pairs)]:
        theirs = [
            metrics.accuracy_score(*pair),
            metrics.balanced_accuracy_score(*pair),
            metrics.jaccard_score(*pair, average="macro"),
        ]
        ours = [scores[key] / 100 for key in ("accuracy", "mean_accuracy", "miou")]
        assert ours == pytest.approx(theirs, rel=1e-12)
    assert [source.stem for source in found.files] == ["1", "0", "2"]
    assert found.scores == report.scores


def test_without_files_the_command_scores_the_validation_split_and_writes_nothing(
    segmenter, checkpoint, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    main(["evaluate", str(checkpoint)])
    said = capsys.readouterr().out
    assert f"mIoU {segmenter.last_scores['miou']:.2f}," in said
    assert "Scored 3 of 3 files" in said
    assert not any(tmp_path.iterdir())


def test_the_folder_gets_a_report_and_a_map_of_each_file_but_no_copy(checkpoint, tmp_path):
    files = [write_las(tmp_path / str(seed) / "a.las", *scene(seed)) for seed in range(2)]
    (tmp_path / "link.las").symlink_to(files[0])
    folder = tmp_path / "out"
    found = evaluate(checkpoint.parent, [*files, tmp_path / "link.las", files[1].parent], folder)
    report = json.loads((folder / "report.json").read_text())
    assert (report["version"], report["checkpoint"]) == (
        1,
        f".../{checkpoint.parent.name}/best.ckpt",
    )
    assert (report["scores"], report["classes"]) == (found.scores, found.classes)
    assert np.sum(report["confusion"]) == 2 * 595
    maps = {entry["file"]: entry["map"] for entry in report["files"]}
    assert maps == {".../0/a.las": "errors/a.las.png", ".../1/a.las": "errors/a.las.2.png"}
    written = {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*.*")}
    written = {name for name in written if ".ocnn" not in name}
    assert written == {"report.json", "confusion.png", *maps.values()}
    assert all(imread(path).std() > 0 for path in folder.rglob("*.png"))


def test_files_without_truth_are_named_and_do_not_stop_the_others(checkpoint, tmp_path, capsys):
    xyz, labels = scene(0)
    write_las(tmp_path / "good.las", xyz, np.where(np.arange(600) < 4, 9, labels))
    write_las(tmp_path / "raw.las", xyz, np.ones(600, int))
    write_las(tmp_path / "water.las", xyz, np.full(600, 9))
    other = write_arrays(tmp_path / "other.npz", xyz, kind=labels)
    with pytest.raises(SystemExit) as stop, pytest.warns(match=r"not scored: \[9\] \(9 is on 4 "):
        main(["evaluate", str(checkpoint), "--eager", str(tmp_path), str(tmp_path / "absent.las")])
    causes = "--label-field", "never classified", "no point with a label", "absent.las"
    lines = stop.value.code.splitlines()
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))
    assert "Scored 1 of 5 files" in capsys.readouterr().out
    assert evaluate(checkpoint, other, label_field="kind").confusion.sum() == 595


def test_files_that_were_trained_on_get_a_warning(scenes, checkpoint):
    with pytest.warns(match=r"1 of the files, such as \S+0.laz, are in the run's training split"):
        evaluate(checkpoint, [scenes / "train" / "0.laz", scenes / "val" / "2.laz"])


def test_a_classifier_lists_its_wrong_files_first(objects, classifier, tmp_path):
    assert (
        evaluate(classifier.config.output + "/last.ckpt", device="cpu").scores
        == classifier.last_scores
    )
    shutil.copytree(objects / "pole" / "val", tmp_path / "pole")
    misfiled = shutil.copy(objects / "slab" / "val" / "0.npy", tmp_path / "pole" / "z.npy")
    loose = shutil.copy(misfiled, tmp_path / "loose.npy")
    found = evaluate(classifier.config.output, tmp_path)
    assert next(iter(found.files)) == misfiled
    assert found.confusion.tolist() == [[3, 1], [0, 0]]
    assert found.classes["slab"] == {"iou": 0, "precision": 0, "recall": None, "f1": 0, "count": 0}
    assert "has no true class" in found.failed[loose]
    assert str(found).count(".npy") == 1


def test_any_name_stays_text(tmp_path):
    names, file = ["$\\broken{$", "\x1b[2J", "樹" * 50], tmp_path / 'a"\udcff\n.las'
    found = summarise(names, {file: [(0, 0, 5), (1, 2, 1)]}, {}, {})
    assert "\x1b" not in str(found)
    save_evaluation(tmp_path, found, Path("last.ckpt"), {}, {})
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert (list(report["classes"]), report["files"][0]["file"]) == (names, f".../{file.name}")
    one = torch.zeros(1, dtype=torch.int64)
    save_error_map(tmp_path / "map.png", str(file), torch.zeros(1, 3), one, one + 1, names)
