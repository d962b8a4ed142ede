"""The files that other programs read still say what they said, and may only say more."""

import json

import pytest

from tests.release.support import only_with

pytest.importorskip("ocnn.train", exc_type=ImportError)
runs = pytest.importorskip("tools.pin_release.runs")

pytestmark = only_with("results.json")


def assert_holds(current, released, where):
    """Dicts may have more keys. The tolerance allows for float32 on another CPU or PyTorch."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in current, f"{where} has lost {key}"
            assert_holds(current[key], value, f"{where}/{key}")
    elif isinstance(released, list):
        assert len(current) == len(released), where
        for index, pair in enumerate(zip(current, released, strict=True)):
            assert_holds(*pair, f"{where}/{index}")
    elif isinstance(released, float):
        assert current == pytest.approx(released, rel=1e-4), where
    else:
        assert current == released, where


def result(release, name):
    return json.loads((release / "results.json").read_bytes())[name]


@pytest.mark.parametrize("name", ["segmentation", "classification"])
def test_an_evaluation_reports_the_same(release, enter_run, name):
    enter_run(name)
    assert_holds(runs.evaluation_report(), result(release, f"{name} report"), "report.json")


@pytest.mark.usefixtures("no_structured_trace")
def test_an_onnx_file_has_the_same_metadata_inputs_and_output(release, enter_run):
    for module in ("onnxscript", "onnxruntime"):
        pytest.importorskip(module, reason="needs the export extra")
    enter_run("segmentation")
    assert_holds(runs.onnx_description(), result(release, "segmentation onnx"), "model.onnx")
