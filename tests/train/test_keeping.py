"""Prediction changes only the labels that the model knows better."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ocnn.cli import main
from ocnn.io import read_fields
from ocnn.train import Segmentation, evaluate, predict
from ocnn.train._config import DataConfig
from ocnn.train._prediction.copies import deliver
from tests.train.support import (
    GROUND,
    ONE_STEP,
    ROOF,
    configure,
    intensity,
    scene,
    write_arrays,
    write_las,
)

HIGH_NOISE, WATER = 18, 9


def survey():
    """A scene with noise far below it, some water, and other points that nobody has classified."""
    xyz, _ = scene(3)
    codes = np.arange(600) % 2
    codes[:40], codes[40:70] = HIGH_NOISE, WATER
    xyz[:40, 2] -= 5
    return xyz, codes


def copy_of(checkpoint, source, out, **options):
    report = predict(checkpoint, source, out, preview=False, confidence=True, **options)
    assert not report.failed
    return read_fields(report.written[source]), report


@pytest.mark.parametrize(
    ("name", "options", "field"),
    [
        ("a.laz", {}, "classification"),
        ("a.laz", {"label_field": "guess"}, "guess"),
        ("a.laz", {"format": "ply"}, "label"),
        ("a.npz", {"format": "las"}, "classification"),
    ],
)
def test_noise_and_unknown_classes_stay_and_noise_is_not_seen(
    checkpoint, tmp_path, name, options, field
):
    xyz, codes = survey()
    xyz, rest = xyz.round(2), slice(40, None)
    if name == "a.laz":
        source = write_las(tmp_path / "in" / name, xyz, codes)
    else:
        source = write_arrays(tmp_path / "in" / name, xyz, classification=codes)
    got, report = copy_of(checkpoint, source, tmp_path / "out", **options)
    clean = write_las(
        tmp_path / "in" / "b.laz", xyz[rest], 0 * codes[rest], intensity=intensity()[rest]
    )
    expected, _ = copy_of(checkpoint, clean, tmp_path / "out")

    assert got[field].tolist() == [*codes[:70], *expected["classification"][30:]]
    assert np.isnan(got["confidence"][:70]).all()
    np.testing.assert_allclose(got["confidence"][70:], expected["confidence"][30:], atol=1e-5)
    assert (report.kept, report.unlabelled) == ({WATER: 30, HIGH_NOISE: 40}, 0)


def test_the_summary_counts_them_and_an_option_relabels_all(checkpoint, tmp_path, capsys):
    source = write_las(tmp_path / "in" / "a.laz", *survey())
    command = ["predict", str(checkpoint), str(source), "-o", str(tmp_path / "out"), "--no-preview"]
    main(command)
    assert "70 points: 30 of class 9, 40 of class 18" in capsys.readouterr().out
    main([*command, "--relabel-all"])
    assert "Kept" not in capsys.readouterr().out
    assert set(read_fields(tmp_path / "out" / "a.laz")["classification"]) == {GROUND, ROOF}


def test_a_file_of_noise_alone_is_copied_as_it_is(checkpoint, tmp_path):
    source = write_las(tmp_path / "in" / "a.laz", scene(3)[0], np.full(600, HIGH_NOISE))
    assert set(copy_of(checkpoint, source, tmp_path / "out")[0]["classification"]) == {HIGH_NOISE}


@pytest.mark.parametrize("suffix", [None, "laz"])
def test_a_row_that_the_network_did_not_see_keeps_its_label(checkpoint, tmp_path, suffix):
    xyz, labels = scene(3)
    values, labels = intensity(), labels.astype(float)
    values[:3], labels[:3] = np.nan, [ROOF, 42, np.nan]
    source = write_arrays(tmp_path / "in" / "a.npz", xyz, intensity=values, label=labels)
    got, report = copy_of(checkpoint, source, tmp_path / "out", format=suffix)
    assert got["classification" if suffix else "label"][:3].tolist() == [ROOF, 42, 0]
    assert (report.kept, report.unlabelled) == ({ROOF: 1, 42: 1}, 1)


def test_validation_leaves_noise_out_as_evaluation_does(scenes, segmenter, checkpoint, tmp_path):
    xyz, labels = scene(3)
    labels[:40], xyz[:40, 2] = HIGH_NOISE, xyz[:40, 2] - 5
    source = write_las(tmp_path / "a.laz", xyz, labels)
    _, val = Segmentation(configure(scenes, "unused", f"data.val=['{source}']")).datasets()
    segmenter.evaluate(val[0])
    assert (
        val[0].npt == 560
        and segmenter.scores() == evaluate(checkpoint, [source], device="cpu").scores
    )


def test_a_file_that_was_never_classified_is_no_truth_to_train_on(scenes, tmp_path):
    raw = write_las(tmp_path / "raw.laz", scene(3)[0], np.r_[[HIGH_NOISE] * 5, [1] * 595])
    settings = f"data.train=[train, '{raw}']", "data.classes={other: [1, 6], ground: 2}"
    settings += ("data.ignore=[18, 64]", *ONE_STEP)
    with pytest.raises(ValueError, match=r"raw\.laz has only the classes 0 and 1"):
        Segmentation(configure(scenes, "unused", *settings)).datasets()
    trusting = configure(scenes, "unused", *settings, "data.trust_unclassified=true")
    assert len(Segmentation(trusting).datasets()[0]) == 3


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 9)), min_size=1))
def test_each_row_gets_what_the_rules_say(rows):
    classes = [[1, 0], [2], [3, 4, 5]]

    def rule(predicted, had):
        is_known = any(had in labels for labels in classes)
        if predicted < 0 or not is_known or (had > 1 and had in classes[predicted]):
            return had
        return classes[predicted][0]

    data = DataConfig(classes=dict(zip("abc", classes, strict=True)))
    predicted, had = torch.tensor(rows).T
    delivery = deliver(predicted, had, data, protects=True, is_las_class=True)
    assert delivery.labels.tolist() == [rule(*row) for row in rows]
    without = deliver(predicted, None, data, protects=False, is_las_class=True)
    assert without.labels.tolist() == [classes[i][0] if i >= 0 else 0 for i, _ in rows]
