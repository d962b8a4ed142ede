"""`only_from` and `only_to` give some points the labels of a plain run, and leave the others."""

import hashlib
import json
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ocnn.cli import main
from ocnn.io import read_fields
from ocnn.train import predict
from tests.train.support import GROUND, ROOF, scene, write_arrays, write_las
from tests.train.test_keeping import HIGH_NOISE, WATER, copy_of

XYZ = scene(3)[0].round(2)
HAD = np.resize([0, 1, GROUND, ROOF, WATER], 600)


@pytest.fixture
def source(tmp_path):
    return write_las(tmp_path / "in" / "a.laz", XYZ, HAD)


@pytest.mark.parametrize(
    ("name", "options", "field"),
    [
        ("a.laz", {}, "classification"),
        ("a.laz", {"label_field": "guess", "format": "csv"}, "guess"),
        ("a.npz", {"format": "ply"}, "label"),
        ("a.npz", {"format": "las"}, "classification"),
    ],
)
def test_the_chosen_points_get_the_labels_of_a_plain_run(
    checkpoint, source, tmp_path, name, options, field
):
    is_las = name == "a.laz"
    source = source if is_las else write_arrays(source.with_name(name), XYZ, label=HAD)
    arguments, options = (checkpoint, source, tmp_path / "out"), options | {"probabilities": True}
    plain, whole = copy_of(*arguments, relabel_all=True, **options)
    is_roof = plain[field] == ROOF
    for limits, changes in (
        ({"only_from": "0,1"}, HAD < 2),
        ({"only_from": [WATER, "ground"]}, np.isin(HAD, [WATER, GROUND])),
        ({"only_to": "roof"}, is_roof & ~(is_las & (HAD == WATER))),
        ({"only_to": 7, "relabel_all": True}, is_roof),
        ({"only_from": 0, "only_to": [GROUND]}, (HAD == 0) & ~is_roof),
    ):
        got, report = copy_of(*arguments, **limits, **options)
        assert changes.any()
        assert_array_equal(got[field], np.where(changes, plain[field], HAD))
        assert_array_equal(got["confidence"], np.where(changes, plain["confidence"], np.nan))
        assert_array_equal(got["probability_roof"], plain["probability_roof"])
        assert (report.kept, report.unlabelled) == (Counter(HAD[~changes].tolist()), 0)
        assert report.scores == whole.scores != {}


def test_the_command_may_find_nothing_to_change(checkpoint, source, tmp_path, capsys):
    limits = "--only-from", "3,4", "5", "--only-to", "roof"
    main(["predict", str(checkpoint), str(source), "-o", str(tmp_path), *limits])
    assert "Kept the labels of 600 points" in capsys.readouterr().out
    assert_array_equal(read_fields(tmp_path / "a.laz")["classification"], HAD)
    assert (tmp_path / "a.laz.png").exists()


@pytest.mark.parametrize("limit", [{"only_from": 1}, {"only_to": "roof"}])
def test_a_file_without_labels_fails_until_their_field_is_named(checkpoint, tmp_path, limit):
    source = write_arrays(tmp_path / "in" / "a.npz", XYZ, kind=np.r_[np.nan, [1] * 599])
    report = predict(checkpoint, source, tmp_path, **limit)
    assert "has no labels in 'label'" in report.failed[source]
    assert not (tmp_path / "a.npz").exists()
    got, report = copy_of(checkpoint, source, tmp_path, label_field="kind", **limit)
    assert (got["kind"][0], report.unlabelled) == (0, 1) and np.isnan(got["confidence"][0])


def test_noise_changes_only_once_it_is_given_to_the_network(checkpoint, tmp_path):
    had = np.r_[[HIGH_NOISE] * 9, HAD[9:]]
    arguments = checkpoint, write_las(tmp_path / "in" / "a.laz", XYZ, had), tmp_path
    (reason,) = predict(*arguments, only_from=HIGH_NOISE).failed.values()
    assert "Add --relabel-all" in reason
    plain = copy_of(*arguments, relabel_all=True)[0]["classification"]
    got = copy_of(*arguments, relabel_all=True, only_from=HIGH_NOISE)[0]["classification"]
    assert got.tolist() == [*plain[:9], *had[9:]]


@pytest.mark.parametrize(
    ("model", "limit", "message"),
    [
        ("segmenter", {"only_to": [ROOF, WATER]}, r"label 9, .* among ground \(2\), roof \(6\)"),
        ("segmenter", {"only_to": "rooof"}, "only_to takes labels.*roof"),
        ("segmenter", {"only_from": [""]}, "only_from names no label"),
        ("classifier", {"only_from": 0}, "only_from is an option of segmentation"),
        ("classifier", {"only_to": "pole"}, "only_to is an option of segmentation"),
    ],
)
def test_limits_that_mean_nothing_are_refused(request, source, tmp_path, model, limit, message):
    with pytest.raises(ValueError, match=message):
        predict(request.getfixturevalue(model).config.output, source, tmp_path / "out", **limit)
    assert not (tmp_path / "out").exists()


def test_resuming_skips_only_what_the_same_options_made(checkpoint, source, tmp_path):
    def is_skipped(**options):
        report = predict(checkpoint, source, tmp_path, resume=True, preview=False, **options)
        assert report.written
        return bool(report.skipped)

    def digest(value):
        content = json.dumps(value).encode() if isinstance(value, list) else value.read_bytes()
        return hashlib.sha256(content).hexdigest()

    for name, value in ("probabilities", True), ("only_from", 0), ("only_from", 1), ("only_to", 2):
        assert [is_skipped(**{name: value}) for _ in range(2)] == [False, True]
    assert not is_skipped()

    # This is a record of a version that had none of the three options.
    options = {"votes": 1, "label_field": None, "confidence": False, "keep": [], "format": None}
    options |= {"relabel_all": False, "allow_unlike": False, "file_unit": "", "model_unit": None}
    made_from = digest([digest(checkpoint), options, digest([digest(source)])])
    record = {"version": 2, "made_from": made_from, "outcome": {"pairs": [], "kept": []}}
    next(tmp_path.glob(".progress/*")).write_text(json.dumps(record))
    assert is_skipped()
