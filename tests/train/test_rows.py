"""Which rows and columns of a file are trained on, labelled and scored."""

import laspy
import numpy as np
import pytest
import torch

from ocnn.io import read_fields
from ocnn.octree import Points, merge_points
from ocnn.train import Clouds, Segmentation, predict, prepare
from tests.train.support import (
    GROUND,
    ROOF,
    configure,
    intensity,
    scene,
    write_arrays,
    write_las,
    write_table,
)

XYZ, LABELS = scene(0)
COLUMNS = ["label", "x", "y", "z", "intensity"]


def with_data(checkpoint, path, **settings):
    stored = torch.load(checkpoint)
    stored["ocnn"]["config"]["data"] |= settings
    torch.save(stored, path)
    return path


def label(checkpoint, source, **options):
    report = predict(checkpoint, [source], source.parent / "out", preview=False, **options)
    assert not report.failed
    return read_fields(report.written[source]), report.scores


def test_a_nan_label_is_ignored_and_the_others_count(scenes, checkpoint, tmp_path):
    labels = np.where(np.arange(600) < 100, np.nan, LABELS)
    path = write_arrays(tmp_path / "a.npz", XYZ, label=labels)
    cloud = Clouds([path], configure(scenes, "unused"), labelled=True)[0]
    assert cloud.labels[:100].eq(-1).all() and cloud.labels[100:-5].ge(0).all()
    written, scores = label(checkpoint, path)
    hits = (written["label"] == LABELS)[100:-5]
    assert scores["accuracy"] == pytest.approx(100 * hits.mean())


def test_fractional_labels_stop_training_and_are_not_scored(scenes, checkpoint, tmp_path):
    path = write_arrays(tmp_path / "a.npz", XYZ, label=np.r_[np.nan, LABELS[1:] + 0.5])
    with pytest.raises(ValueError, match="whole numbers"):
        Clouds([path], configure(scenes, "unused"), labelled=True)[0]
    with pytest.warns(match="whole numbers.*not scored"):
        assert label(checkpoint, path)[1] == {}


def test_rows_that_are_left_out_of_training_are_counted(scenes, tmp_path):
    xyz, values = XYZ.copy(), intensity()
    xyz[0, 2], values[1:3] = np.finfo("f4").min, np.nan
    path = write_arrays(tmp_path / "a.npz", xyz, intensity=values)
    with pytest.warns(match=r"a\.npz: 3 of 600 rows have no value in 'z' or 'intensity'"):
        assert Clouds([path], configure(scenes, "unused"))[0].npt == 597


@pytest.mark.parametrize("field", [None, "predicted"])
def test_withheld_points_are_not_seen_and_keep_their_class(scenes, checkpoint, tmp_path, field):
    xyz, labels = np.r_[XYZ, XYZ[:200] - [0, 0, 3]], np.r_[LABELS, [18] * 100, [ROOF] * 100]
    path = write_las(tmp_path / "a.las", xyz, labels, withheld=np.arange(800) >= 600)
    assert Clouds([path], configure(scenes, "unused"), labelled=True)[0].npt == 600
    written, scores = label(checkpoint, path, label_field=field)
    alone, expected = label(checkpoint, write_las(tmp_path / "b.las", XYZ, LABELS))
    assert np.array_equal(written[field or "classification"][600:], labels[600:])
    assert np.array_equal(written[field or "classification"][:600], alone["classification"])
    assert scores == expected
    assert np.array(laspy.read(tmp_path / "out" / "a.las").withheld).sum() == 200


@pytest.mark.parametrize(("first", "is_scored"), [(GROUND, False), (0, True)])
def test_classes_0_and_1_are_truth_only_to_a_model_of_them(checkpoint, tmp_path, first, is_scored):
    model = with_data(checkpoint, tmp_path / "a.ckpt", classes={"a": [first], "b": [1]})
    path = write_las(tmp_path / "a.las", XYZ, np.arange(600) % 2)
    assert bool(label(model, path)[1]) is is_scored


@pytest.mark.parametrize(
    "write",
    [
        lambda p: write_table(p / "no_labels.txt", xyz=XYZ, i=intensity()),
        lambda p: write_table(p / "narrower.txt", "intensity x y z", i=intensity(), xyz=XYZ),
        lambda p: write_las(p / "named.las", XYZ, LABELS),
    ],
)
def test_a_model_with_columns_labels_files_of_other_layouts(checkpoint, tmp_path, write):
    model = with_data(checkpoint, tmp_path / "a.ckpt", columns=COLUMNS)
    written, _ = label(model, write(tmp_path))
    np.testing.assert_allclose(written["x"], XYZ[:, 0], rtol=0, atol=0.01)
    assert (list(written.get("classification", [*written.values()][-1])) == LABELS).mean() > 0.9


def test_a_header_that_contradicts_the_columns_is_followed(scenes, tmp_path):
    config = configure(scenes, "unused", f"data.columns={COLUMNS}")
    path = write_table(tmp_path / "a.txt", "x y z intensity label", a=XYZ, b=intensity(), c=LABELS)
    with pytest.warns(match="read by its header"):
        np.testing.assert_allclose(Clouds([path], config, True)[0].points, XYZ, rtol=0, atol=0.01)
    path = write_table(tmp_path / "b.txt", "kind x y z gain", c=LABELS, a=XYZ, b=intensity())
    assert Clouds([path], config, True)[0].features[:, 0].tolist() == intensity().tolist()


def test_a_table_that_lacks_a_field_and_not_its_labels_is_refused(checkpoint, tmp_path):
    model = with_data(checkpoint, tmp_path / "a.ckpt", columns=[*COLUMNS[1:], "label"])
    path = write_table(tmp_path / "a.txt", xyz=XYZ, labels=LABELS)
    failed = predict(model, path, tmp_path / "out").failed
    assert "'intensity' would then hold only label values" in failed[path]


@pytest.mark.parametrize("model", ["model.name=unet", "model.name=segnet", "octree.nempty=false"])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_batch_with_one_node_or_none_has_a_gradient(scenes, model, count, device):
    task = Segmentation(configure(scenes, "unused", model, "model.stages=1")).to(device)
    cloud = Points(torch.eye(3), None, torch.ones(3, 1), torch.ones(3, 1, dtype=torch.int64))
    sample = prepare(cloud, task.config, False)[torch.arange(count)]
    sample.points = sample.points / 10 + 0.3
    task.loss(merge_points([sample]).to(device)).backward()
    assert all(p.grad.isfinite().all() for p in task.parameters())
    assert all(module.training for module in task.modules())
