"""The confidence, the format and the kept points of labelled copies."""

import laspy
import numpy as np
import pytest
import torch

from ocnn.cli import main
from ocnn.io import read_fields, read_points, write_points
from ocnn.octree import Points
from ocnn.train import evaluate, load_task, predict
from tests.train.support import GROUND, NOISE, ORIGIN, ROOF, intensity, scene, write_las


def command(checkpoint, source, output, *options):
    main(["predict", str(checkpoint), str(source), "-o", str(output), "--no-preview", *options])


def changed(checkpoint, path, **data):
    stored = torch.load(checkpoint)
    stored["ocnn"]["config"]["data"] |= data
    torch.save(stored, path)
    return path


def test_probabilities_are_the_mean_of_the_networks_softmax(scenes, checkpoint):
    task, views = load_task(checkpoint, "cpu"), []
    task.config.tiles.size = 20
    task.register_forward_hook(lambda module, inputs, logits: views.append(logits.softmax(1)))
    cloud = read_points(scenes / "val" / "2.laz", features=["intensity"])
    torch.testing.assert_close(task.probabilities(cloud, votes=3), torch.stack(views).mean(0))


def test_the_confidence_is_the_winning_probability(scenes, checkpoint, tmp_path):
    source = scenes / "val" / "2.laz"
    command(checkpoint, source, tmp_path, "--confidence", "--votes=2")
    cloud = read_points(source, features=["intensity"])
    highest, indices = load_task(checkpoint).probabilities(cloud, votes=2).max(1)
    before, after = laspy.read(source), laspy.read(tmp_path / "2.laz")
    assert after.confidence.dtype == np.float32
    assert np.array_equal(after.confidence[:-5], highest[:-5])
    assert np.array_equal(after.classification[:-5], np.array([GROUND, ROOF])[indices[:-5]])
    assert after.header.vlrs[0].string == before.header.vlrs[0].string
    assert np.array_equal(after.gps_time, before.gps_time)


@pytest.mark.filterwarnings("ignore:.*have no value")
def test_pcd_is_delivered_as_laz_with_its_classes_where_programs_look(checkpoint, tmp_path):
    xyz, truth = scene(0)
    xyz = (xyz - ORIGIN).astype(np.float32)
    xyz[7] = np.nan
    cloud = Points(
        *(a if a is None else torch.tensor(a) for a in (xyz, None, intensity()[:, None], truth))
    )
    write_points(tmp_path / "in" / "a.pcd", cloud, features=["intensity"])
    checkpoint = changed(checkpoint, tmp_path / "a.ckpt", label_field="label")
    with pytest.warns(match="1 rows without coordinates"):
        command(checkpoint, tmp_path / "in", tmp_path / "out", "--format=LAZ", "--confidence")
    las = laspy.read(tmp_path / "out" / "a.laz")
    assert las.header.are_points_compressed
    np.testing.assert_allclose(las.xyz, np.delete(xyz, 7, 0), atol=1e-5)
    assert np.array_equal(las["label"], np.delete(truth, 7))
    assert (las.classification == las["label"]).mean() > 0.95
    assert (las.confidence >= 0.5).all()


def test_a_scan_that_cannot_hold_a_confidence_is_refused_unread(checkpoint, tmp_path):
    report = predict(checkpoint, tmp_path / "absent.bin", tmp_path / "out", confidence=True)
    assert "--format ply" in report.failed[tmp_path / "absent.bin"]


def test_two_inputs_do_not_become_one_copy(checkpoint, tmp_path):
    first, second = (write_las(tmp_path / "in" / name, *scene(0)) for name in ("a.las", "a.laz"))
    report = predict(checkpoint, tmp_path / "in", tmp_path / "out", format="ply", preview=False)
    assert report.written == {first: tmp_path / "out" / "a.ply"}
    assert f"would replace that of {first}" in report.failed[second]


@pytest.mark.parametrize("field", ["classification", "predicted"])
def test_kept_points_keep_their_class_and_change_nothing_else(checkpoint, tmp_path, field):
    xyz, labels = scene(0)
    plain = write_las(tmp_path / "in" / "plain.las", xyz, labels)
    haze = np.random.default_rng(0).uniform([0, 0, -3], [16, 16, 6], (300, 3)) + ORIGIN
    codes = np.resize([18, 7, 9], 300)
    hazy = write_las(tmp_path / "in" / "hazy.las", np.vstack([xyz, haze]), np.r_[labels, codes])
    options = "--confidence", f"--label-field={field}", "--keep", "18,9", "7"
    command(checkpoint, tmp_path / "in", tmp_path / "out", *options)
    without, kept = (laspy.read(tmp_path / "out" / path.name) for path in (plain, hazy))
    assert np.array_equal(kept[field], np.r_[without[field], codes])
    np.testing.assert_array_equal(kept.confidence, np.r_[without.confidence, [np.nan] * 300])
    assert evaluate(checkpoint, hazy, keep=[7, 9, 18]).scores == evaluate(checkpoint, plain).scores


def test_a_file_may_have_only_points_to_keep_or_no_truth_beside_them(checkpoint, tmp_path):
    xyz, labels = scene(0)
    done = write_las(tmp_path / "in" / "done.las", xyz, np.where(labels == ROOF, 7, NOISE))
    write_las(tmp_path / "in" / "raw.las", xyz, np.where(labels == NOISE, NOISE, 1))
    report = predict(
        checkpoint, tmp_path / "in", tmp_path / "out", keep=["roof", NOISE], preview=False
    )
    assert (report.failed, report.scores) == ({}, {})
    assert np.array_equal(
        laspy.read(report.written[done]).points.array, laspy.read(done).points.array
    )


def test_a_model_of_sampled_meshes_labels_the_vertices_among_samples(checkpoint, tmp_path):
    corners = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
    vertices = np.vstack([16 * corners, 5 * corners + [5, 5, 4]])
    header = "ply\nformat ascii 1.0\nelement vertex 8\n"
    header += "".join(f"property float {name}\n" for name in ("x", "y", "z", "intensity"))
    header += "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
    rows = "".join(f"{x} {y} {z} 50\n" for x, y, z in vertices)
    (tmp_path / "a.ply").write_text(header + rows + "4 0 1 2 3\n4 4 5 6 7\n")
    checkpoint = changed(checkpoint, tmp_path / "a.ckpt", mesh_samples=600)
    command(checkpoint, tmp_path / "a.ply", tmp_path / "out")
    assert read_fields(tmp_path / "out" / "a.ply")["label"].tolist() == [GROUND] * 4 + [ROOF] * 4


@pytest.mark.parametrize(
    ("model", "option", "message"),
    [
        ("segmenter", "--format=obj", "Choose from: las, laz, ply"),
        ("segmenter", "--keep=rof", "Did you mean 'roof'"),
        ("classifier", "--format=laz", "format is an option of segmentation"),
        ("classifier", "--keep=2", "keep is an option of segmentation"),
    ],
)
def test_a_bad_option_is_refused_at_once(scenes, tmp_path, request, model, option, message):
    with pytest.raises(SystemExit, match=message):
        command(request.getfixturevalue(model).config.output, scenes, tmp_path / "out", option)
    assert not (tmp_path / "out").exists()


def test_a_model_of_another_label_field_delivers_las_and_keeps_its_noise(checkpoint, tmp_path):
    xyz, truth = scene(0)
    source = write_las(tmp_path / "in" / "a.laz", xyz, np.where(truth == NOISE, NOISE, 1))
    checkpoint = changed(checkpoint, tmp_path / "a.ckpt", label_field="class")
    for name, option in (("a", "--format=laz"), ("b", "--label-field=classification")):
        command(checkpoint, source, tmp_path / name, option, f"--keep={NOISE}")
        fields = read_fields(tmp_path / name / "a.laz")
        assert "class" not in fields
        assert np.array_equal(fields["classification"] == NOISE, truth == NOISE)
        assert (fields["classification"] == truth).mean() > 0.9
    command(checkpoint, source, tmp_path / "plain")
    fields = read_fields(tmp_path / "plain" / "a.laz")
    assert (set(fields["classification"]), set(fields["class"])) == ({1, NOISE}, {GROUND, ROOF})
