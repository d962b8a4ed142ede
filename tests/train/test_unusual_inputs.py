"""Values and units unlike those of training fail a file, or do not spoil its other points."""

import re
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ocnn.octree import Points
from ocnn.train import Classification, Segmentation, load_task, predict, train
from ocnn.train._tasks.likeness import FieldRanges, measure_ranges
from tests.train.support import (
    ONE_STEP,
    ORIGIN,
    as_version_1,
    configure,
    intensity,
    scene,
    write_arrays,
)

LOWEST = float(np.finfo("f4").min)


@pytest.fixture(params=[1, 3])
def stored(request, checkpoint, tmp_path):
    return checkpoint if request.param == 3 else as_version_1(checkpoint, tmp_path / "old.ckpt")


def cloud(values):
    return Points(torch.from_numpy(scene(7)[0]), features=torch.tensor(values).float()[:, None])


def test_an_ordinary_file_gets_no_warning(stored, scenes, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert not predict(stored, [scenes / "val"], tmp_path / "out", preview=False).failed


def logits_of(task, values):
    logits = []
    with task.register_forward_hook(lambda module, inputs, output: logits.append(output)):
        task.predict(cloud(values))
    return torch.cat(logits)


@pytest.mark.parametrize("marker", [LOWEST, -99999, 65535, np.nan])
def test_a_few_far_values_are_brought_near_and_many_are_refused(stored, checkpoint, marker):
    task, values, expected = load_task(stored, "cpu"), intensity(), intensity()
    # Training had 0 to 96. A network of version 1 has learnt the mean in place of such values.
    limit = 192 if marker > 0 else -96
    expected[::150] = limit if stored == checkpoint else float(task.feature_mean[0])
    values[::150] = marker
    assert torch.equal(logits_of(task, values), logits_of(task, expected))
    values[::50] = marker
    with pytest.raises(ValueError, match="2% of 'intensity'"):
        task.predict(cloud(values))


@pytest.mark.parametrize("factor", [256, 1 / 256, 0])
def test_a_field_in_other_units_fails_its_file_unless_that_is_allowed(stored, tmp_path, factor):
    path = write_arrays(tmp_path / "in" / "a.npz", scene(7)[0], intensity=intensity() * factor)
    report = predict(stored, [path], tmp_path / "out", preview=False)
    assert re.search(r"a\.npz is unlike .*'intensity'.*--allow-unlike", report.failed[path])
    assert not list((tmp_path / "out").iterdir())
    assert predict(stored, [path], tmp_path / "out", preview=False, allow_unlike=True).written


@pytest.mark.parametrize(
    ("gain", "offset", "is_unlike"),
    [(1, 0, False), (0.9, 15, False), (0.25, 0, True), (1, 950, True)],
)
def test_a_field_that_lies_mostly_outside_its_range_is_unlike(gain, offset, is_unlike):
    ranges, values = FieldRanges(["field"]), torch.linspace(0, 1, 500)[:, None] ** 8 * 900 + 100
    ranges.set(measure_ranges([values]), torch.device("cpu"))
    assert bool(list(ranges.faults(values * gain + offset))) == is_unlike


@pytest.mark.parametrize(("version", "factor"), [(1, 100), (1, 0.001), (3, 3.28), (3, 1 / 3.28)])
def test_coordinates_in_other_units_are_refused(checkpoint, tmp_path, version, factor):
    path = checkpoint if version == 3 else as_version_1(checkpoint, tmp_path / "old.ckpt")
    xyz = torch.from_numpy(scene(7)[0] - ORIGIN) * factor
    with pytest.raises(ValueError, match="other units or another density"):
        # It must come before the slow work on a tile a point.
        load_task(path).predict(Points(xyz, features=torch.full((600, 1), 50.0)), 1, pytest.fail)


def test_a_higher_density_is_no_other_unit(scenes, tmp_path):
    # The shared model has too few steps to be sure of a roof's edge at any density.
    segmenter = train(configure(scenes, tmp_path, "train.epochs=1", "train.samples_per_epoch=120"))
    xyz, labels = scene(7, 8000)
    dense = Points(torch.from_numpy(xyz), features=torch.from_numpy(intensity(8000))[:, None])
    assert np.mean(np.array([2, 6])[segmenter.predict(dense)] == labels) > 0.95


@pytest.mark.parametrize("extreme", [LOWEST, -9999, 65535])
@pytest.mark.parametrize("rows", [slice(1), slice(300), slice(None)])
def test_an_extreme_of_training_stays_distinct_and_does_not_flatten_the_rest(
    scenes, tmp_path, extreme, rows
):
    xyz, labels = scene(0)
    values = intensity()
    write_arrays(tmp_path / "train" / "a.npz", xyz, label=labels)
    values[rows] = extreme
    write_arrays(tmp_path / "train" / "b.npz", xyz, label=labels, intensity=values)
    task = Segmentation(configure(scenes, "unused", f"data.root={tmp_path}", "data.val=[]"))
    task.datasets()
    assert 24 < task.feature_std[0] < 2 * 96
    assert not task.unlike_training(cloud(values))
    limited = task._ranges.limited(torch.tensor([[extreme], [0.0], [96.0]]))[:, 0].tolist()
    assert limited == [384 if extreme > 0 else -288, 0, 96]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.lists(st.floats(-1e9, 1e9, width=32), min_size=1, max_size=12), min_size=1, max_size=3
    )
)
def test_no_training_file_is_unlike_training_and_its_values_keep_their_order(files):
    tables, ranges = [torch.tensor(values)[:, None] for values in files], FieldRanges(["field"])
    ranges.set(measure_ranges(tables), torch.device("cpu"))
    assert not [fault for table in tables for fault in ranges.faults(table)]
    assert (ranges.limited(torch.cat(tables).unique()[:, None])[:, 0].diff() > 0).all()


def test_a_classifier_checks_validation_files_and_new_ones(objects, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("train/a/1", "train/b/1", "val/a/1"):
        values = intensity(60) * (1000 if "val" in name else 1)
        write_arrays(tmp_path / f"{name}.npz", rng.uniform(0, 4, (60, 3)), intensity=values)
    inputs = "data.fields=intensity", "octree.features=LF", "octree.voxel_size=1"
    config = configure(objects, tmp_path / "run", f"data.root={tmp_path}", *inputs, *ONE_STEP)
    with pytest.warns(match=r"val.a.1\.npz may score badly: 98% of 'intensity'"):
        task = train(config, Classification)
    far = Points(torch.from_numpy(rng.uniform(0, 4000, (60, 3))), features=torch.ones(60, 1) * 30)
    with pytest.raises(ValueError, match="other units"):
        task.predict(far)
    task.allow_unlike = True
    with pytest.raises(ValueError, match="No point lies within"):
        task.predict(far)


def test_coordinates_that_are_not_finite_are_refused(segmenter):
    bad = cloud(intensity())
    bad.points[3, 1] = torch.nan
    with pytest.raises(ValueError, match="drop_nonfinite=True"):
        segmenter.predict(bad)
