"""The probability of each class, in labelled copies and in a classifier's table."""

import csv
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ocnn._conventions import canonical
from ocnn.cli import main
from ocnn.io import read_fields, write_labels
from ocnn.train import Segmentation, load_task, predict
from ocnn.train._config import DataConfig
from ocnn.train._prediction.copies import probability_fields
from ocnn.train._prediction.jobs import PredictionTable
from tests.train.support import GROUND, ROOF, scene, write_las
from tests.train.test_keeping import survey
from tests.train.test_surveys import CUTS, use_small_batches, write, write_cut

FIELDS = ["probability_ground", "probability_roof"]


def probabilities_in(path):
    fields = read_fields(path)
    return np.column_stack([fields[name] for name in FIELDS]).astype(np.float32)


@pytest.mark.filterwarnings("ignore:.*coordinates take 8 bytes")
@pytest.mark.parametrize("suffix", ["laz", "las", "ply", "pcd", "npy", "npz", "csv", "xyz"])
def test_a_copy_has_the_probabilities_of_the_task(checkpoint, tmp_path, suffix):
    xyz, codes = survey()
    source = write_las(tmp_path / "in" / "a.laz", xyz, codes)
    task = load_task(checkpoint)
    expected = task.probabilities(task.read_points(source)[np.s_[40:]], 2).numpy()
    options = "--probabilities", "--confidence", "--votes=2", "--no-preview", f"--format={suffix}"
    main(["predict", str(checkpoint), str(source), "-o", str(tmp_path), *options])
    fields, found = (
        read_fields(tmp_path / f"a.{suffix}"),
        probabilities_in(tmp_path / f"a.{suffix}"),
    )
    # The noise was not seen. The water was, but has kept its label.
    assert np.isnan(found[:40]).all() and np.isnan(fields["confidence"][:70]).all()
    assert_allclose(found[40:], expected, atol=1e-5)
    assert_array_equal(fields["confidence"][70:].astype(np.float32), found[70:].max(1))
    labels = fields.get("label", fields["classification"])
    assert_array_equal(labels[70:], np.take([GROUND, ROOF], found[70:].argmax(1)))


def test_earlier_probabilities_are_replaced_and_those_of_other_classes_stay(checkpoint, tmp_path):
    source = write_las(tmp_path / "a.laz", *scene(3))
    old = dict.fromkeys(["probability_roof", "probability_car"], np.full(600, 0.25))
    stale = write_labels(source, tmp_path / "in" / "a.laz", scene(3)[1], floats=old)
    report = predict(checkpoint, stale, tmp_path / "out", probabilities=True, preview=False)
    fields = read_fields(report.written[stale])
    assert fields.keys() - read_fields(source).keys() == {*FIELDS, "probability_car"}
    assert_allclose(probabilities_in(report.written[stale]).sum(1), 1, atol=1e-6)
    assert (fields["probability_car"] == 0.25).all()


@pytest.mark.parametrize(("room", "is_remembered"), [(160_000_000, True), (1000, False)])
def test_parts_in_batches_get_the_probabilities_of_the_whole(
    checkpoint, tmp_path, monkeypatch, room, is_remembered
):
    task, tiles, real = load_task(checkpoint), [], Segmentation.probabilities
    expected = task.probabilities(task.read_points(write(tmp_path / "whole.laz"))).numpy()
    parts = write_cut(tmp_path / "in", CUTS["along a diagonal"])
    use_small_batches(monkeypatch, 170)
    monkeypatch.setattr("ocnn.train._prediction.scenes._REMEMBERED_BYTES", room)
    monkeypatch.setattr(Segmentation, "probabilities", lambda *a: tiles.append(a) or real(*a))
    options = {"probabilities": True, "preview": False, "format": "ply"}
    report = predict(checkpoint, tmp_path / "in", tmp_path / "out", **options)
    for path, rows in parts.items():
        assert_allclose(probabilities_in(report.written[path]), expected[rows], atol=1e-5)
    assert (len(tiles) == 16) == is_remembered


def test_probabilities_without_a_place_are_refused(scenes, checkpoint, tmp_path):
    scan, source = tmp_path / "in" / "absent.bin", scenes / "val" / "2.laz"
    report = predict(
        checkpoint, [scan, source], tmp_path, probabilities=True, label_field="Probability_Roof"
    )
    assert "no place for probabilities" in report.failed[scan]
    assert "cannot share the field" in report.failed[source]


@pytest.mark.parametrize(
    ("classes", "endings"),
    [
        ({"Low vegetation": 3, "bâtiment, Straße": 6}, ["low_vegetation", "batiment_strasse"]),
        ({"建筑": 6, "?": -1, "car": 3, "Car": 4}, ["6", "m1", "car_3", "car_4"]),
        ({"w" * 30: 1, "w" * 31: 22, "v" * 30: 3}, ["w" * 18 + "_1", "w" * 17 + "_22", "v" * 20]),
        ({"建筑": 6, "6": 2, "car": 3}, ["6", "2", "3"]),
    ],
)
def test_a_field_is_named_after_its_class(classes, endings):
    data = DataConfig(classes={name: [label] for name, label in classes.items()})
    assert probability_fields(data) == [f"probability_{ending}" for ending in endings]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text() | st.text("aA_1é ", max_size=30), unique=True), st.integers(-3, 3))
@example(["", "?", "a" * 40, "a" * 41], -(2**63))
def test_any_classes_get_distinct_fields_that_every_format_holds(names, first):
    classes = {name: [label] for label, name in enumerate(names, first)}
    fields = probability_fields(DataConfig(classes=classes))
    assert len(set(fields)) == len(names)
    assert all(re.fullmatch("probability_[a-z0-9_]{1,20}", f) and canonical(f) == f for f in fields)


def test_a_table_has_a_column_for_each_class_after_resuming_too(classifier, objects, tmp_path):
    files, run = sorted(objects.glob("*/val/0.npy")), classifier.config.output
    predict(run, files[:1], tmp_path, resume=True)
    assert not predict(run, files[:1], tmp_path, resume=True, probabilities=True).skipped
    assert predict(run, files, tmp_path, resume=True, probabilities=True).skipped == (files[0],)
    header, *rows = csv.reader((tmp_path / "predictions.csv").read_text().splitlines())
    assert header == ["file", "class", "probability", "probability_pole", "probability_slab"]
    task = load_task(run)
    expected = [task.predict(task.read_points(file)).tolist() for file in files]
    assert_allclose(np.array(rows)[:, 3:].astype(float), expected, atol=1e-4)


def test_the_names_of_classes_stay_text_in_the_header(tmp_path):
    PredictionTable(tmp_path, [], ["=1+1", 'a,"b"', "\udcff"]).write()
    (header,) = csv.reader((tmp_path / "predictions.csv").read_text().splitlines())
    assert header[3:] == ["probability_=1+1", 'probability_a,"b"', "probability_\\udcff"]
