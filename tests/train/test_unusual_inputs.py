"""Values and units unlike those of training are pointed out, and do not spoil other points."""

import warnings

import numpy as np
import pytest
import torch

from ocnn.octree import Points
from ocnn.train import Classification, Segmentation, load_task, predict, train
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


@pytest.fixture(params=[1, 2])
def stored(request, checkpoint, tmp_path):
    return checkpoint if request.param == 2 else as_version_1(checkpoint, tmp_path / "old.ckpt")


def cloud(values):
    return Points(torch.from_numpy(scene(7)[0]), features=torch.tensor(values).float()[:, None])


def test_an_ordinary_file_gets_no_warning(stored, scenes, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert not predict(stored, [scenes / "val"], tmp_path / "out", preview=False).failed


@pytest.mark.parametrize("marker", [LOWEST, -99999, 65535, np.nan])
def test_a_no_data_value_is_given_to_the_network_as_the_mean(stored, marker):
    task, logits, values = load_task(stored, "cpu"), [], intensity()
    task.register_forward_hook(lambda module, inputs, output: logits.append(output))
    values[::50] = float(task.feature_mean[0])
    task.predict(cloud(values))
    expected, logits[:] = torch.cat(logits), []
    values[::50] = marker
    with pytest.warns(match="12 of 600 values of 'intensity'"):
        task.predict(cloud(values))
    assert torch.equal(torch.cat(logits), expected)


@pytest.mark.parametrize("factor", [256, 1 / 256, 0])
def test_a_field_in_other_units_is_named_with_its_file(stored, tmp_path, factor):
    path = write_arrays(tmp_path / "in" / "a.npz", scene(7)[0], intensity=intensity() * factor)
    with pytest.warns(match=r"a\.npz: .* of 'intensity'.*units of training"):
        assert predict(stored, [path], tmp_path / "out", preview=False).written


@pytest.mark.parametrize(("version", "factor"), [(1, 100), (1, 0.001), (2, 3.28), (2, 1 / 3.28)])
def test_coordinates_in_other_units_get_a_warning(checkpoint, tmp_path, version, factor):
    path = checkpoint if version == 2 else as_version_1(checkpoint, tmp_path / "old.ckpt")
    xyz = torch.from_numpy(scene(7)[0] - ORIGIN) * factor
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="x, y and z to the units"):
        warnings.simplefilter("error")  # It must come before the slow work on a tile a point.
        load_task(path).predict(Points(xyz, features=torch.full((600, 1), 50.0)), 1, pytest.fail)


@pytest.mark.parametrize("marker", [LOWEST, -9999, 65535])
@pytest.mark.parametrize("rows", [slice(1), slice(300), slice(None)])
def test_no_data_in_training_files_stays_out_of_the_statistics(scenes, tmp_path, marker, rows):
    xyz, labels = scene(0)
    values = intensity()
    write_arrays(tmp_path / "train" / "a.npz", xyz, label=labels)
    values[rows] = marker
    write_arrays(tmp_path / "train" / "b.npz", xyz, label=labels, intensity=values)
    task = Segmentation(configure(scenes, "unused", f"data.root={tmp_path}", "data.val=[]"))
    with pytest.warns(match="'intensity' runs from 0 to 96 apart from"):
        task.datasets()
    assert 40 < task.feature_mean[0] < 56 and 24 < task.feature_std[0] < 32


def test_a_classifier_checks_validation_files_and_new_ones(objects, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("train/a/1", "train/b/1", "val/a/1"):
        values = intensity(60) * (1000 if "val" in name else 1)
        write_arrays(tmp_path / f"{name}.npz", rng.uniform(0, 4, (60, 3)), intensity=values)
    inputs = "data.fields=intensity", "octree.features=LF", "octree.voxel_size=1"
    config = configure(objects, tmp_path / "run", f"data.root={tmp_path}", *inputs, *ONE_STEP)
    with pytest.warns(match=r"val.a.1\.npz: 59 of 60 values of 'intensity'"):
        task = train(config, Classification)
    far = Points(torch.from_numpy(rng.uniform(0, 4000, (60, 3))), features=torch.ones(60, 1) * 30)
    with pytest.warns(match="units"), pytest.raises(ValueError, match="No point lies within"):
        task.predict(far)


def test_coordinates_that_are_not_finite_are_refused(segmenter):
    bad = cloud(intensity())
    bad.points[3, 1] = torch.nan
    with pytest.raises(ValueError, match="drop_nonfinite=True"):
        segmenter.predict(bad)
