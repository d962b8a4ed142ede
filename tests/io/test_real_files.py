"""Files that other programs wrote. They belong to others, so they are not in the repository."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ocnn.io import read_fields, read_points, write_labels

FOLDER = os.environ.get("OCNN_TEST_FORMATS")
EXPECTED = json.loads(Path(FOLDER, "expected.json").read_text()) if FOLDER else {"none": {}}

pytestmark = [
    pytest.mark.skipif(
        not FOLDER, reason="set OCNN_TEST_FORMATS to a folder of point files with an expected.json"
    ),
    pytest.mark.parametrize("name", EXPECTED),
]


def test_count_and_box(name):
    path, expected = Path(FOLDER, name), EXPECTED[name]
    assert read_points(path).npt == expected["points"]
    finite = read_points(path, drop_nonfinite=True)
    assert finite.npt == expected["finite_points"]
    assert_allclose(
        np.stack(finite.bbox()), [expected["min"], expected["max"]], rtol=1e-12, atol=1e-8
    )
    if "class_counts" in expected:
        field = "label" if "label_file" in expected else "classification"
        classes, counts = read_points(path, labels=field).labels.unique(return_counts=True)
        found = dict(zip(map(str, classes.tolist()), counts.tolist(), strict=True))
        assert found == expected["class_counts"]
    if expected.get("faces"):
        sampled = read_points(path, samples=100).points
        assert (sampled >= finite.points.amin(0) - 1e-6).all()
        assert (sampled <= finite.points.amax(0) + 1e-6).all()


def test_labelled_copy(name, tmp_path):
    before = read_fields(Path(FOLDER, name))
    labels = np.arange(len(before["x"])) % 7
    after = read_fields(write_labels(Path(FOLDER, name), tmp_path / name, labels, "label"))
    for field, values in (before | {"label": labels}).items():
        assert_array_equal(after[field], values)
