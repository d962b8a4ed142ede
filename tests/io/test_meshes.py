import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ocnn.io import read_fields, read_points
from tests.io.samples import FILES, MESHES, XYZ


@pytest.mark.parametrize("name", MESHES)
def test_samples_cover_the_surface_evenly(file, name):
    cloud = read_points(file(name), samples=20_000)
    points, normals = cloud.points.double().numpy(), cloud.normals.double().numpy()
    on_base = normals[:, 2] > 0.99
    side_area = 4 * 1.25 * np.hypot(1.25, 3.75)
    assert on_base.mean() == pytest.approx(6.25 / (6.25 + side_area), abs=0.01)
    assert_allclose(points[on_base].mean(0), [1.25, 1.25, 0], atol=0.04)
    assert_allclose(points[on_base].std(0), [2.5 / 12**0.5, 2.5 / 12**0.5, 0], atol=0.02)
    # Every side passes through the apex, and the normals point away from the inside.
    assert_allclose(((points - XYZ[4]) * normals).sum(1)[~on_base], 0, atol=1e-5)
    assert (((points - [1.25, 1.25, -1]) * normals).sum(1) > 0).all()
    assert_allclose(np.linalg.norm(normals, axis=1), 1, atol=1e-6)


def test_the_seed_fixes_the_samples(file):
    first, again, other = (read_points(file("mesh.off"), samples=9, seed=s) for s in (1, 1, 2))
    assert torch.equal(first.points, again.points) and not torch.equal(first.points, other.points)


def test_features_are_blended_and_labels_are_not(file):
    path = file("ascii.ply")
    cloud = read_points(path, samples=200, features=["z", "intensity"], labels="intensity")
    assert_allclose(cloud.features[:, 0], cloud.points[:, 2], atol=1e-6)
    assert len(cloud.features[:, 1].unique()) > 100
    assert set(cloud.labels.ravel().tolist()) == {7, 0, 250, 31, 12}
    assert (cloud.labels[cloud.points[:, 2] < -2] == 12).all()


def test_vertex_normals_weigh_faces_by_area(file):
    path = file("a.obj", "v 0 0 0\nv 4 0 0\nv 0 1 0\nv 0 0 3\nv 9 9 9\nf 1 2 3\nf 1 3 4\n")
    assert read_points(path).normals is None
    expected = [[0.6, 0, 0.8], [0, 0, 1], [0.6, 0, 0.8], [1, 0, 0], [0, 0, 0]]
    assert_allclose(read_points(path, normals=True).normals, expected, atol=1e-7)


def test_off_with_the_joined_header_of_modelnet(file):
    path = file("a.off", FILES["mesh.off"].replace(b"OFF\n", b"OFF"))
    assert_array_equal(read_points(path).points, XYZ)


def test_off_with_normals_and_colours(file):
    fields = read_fields(file("a.off", "# a CNOFF file\nCNOFF\n1 0 0\n1 2 3 0 0 1 10 20 30 255\n"))
    assert [fields[name].item() for name in ("z", "nz", "red", "alpha")] == [3, 1, 10, 255]


def test_obj_with_relative_corners_colours_and_normals(file):
    lines = "v 0 0 0 1 0 0\nv 1 0 0 1 0 0\nv 0 1 0 \\\n1 0 0\n" + "vn 0 0 -1\n" * 3
    path = file("a.obj", f"{lines}vt 0 0\nf -3/1/-3 -2/1/-2 -1/1/-1\n")
    assert read_points(path, features="red").features.tolist() == [[1]] * 3
    assert read_points(path).normals.tolist() == [[0, 0, -1]] * 3
    assert read_points(path, samples=1).normals.tolist() == [[0, 0, 1]]
    assert read_points(file("b.obj", f"{lines}f 1//3 2//2 3//1\n")).normals is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xyz", "1 2 3\n", "no faces"),
        ("a.obj", "v 0 0 0\nv 1 1 1\nv 2 2 2\nf 1 2 3\n", "no area"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 4\n", "not among the 3"),
    ],
)
def test_sampling_needs_a_surface(file, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        read_points(file(name, content), samples=10)
