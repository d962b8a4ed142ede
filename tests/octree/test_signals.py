import pytest
import torch

from ocnn.octree import Points, init_octree, merge_octrees, merge_points
from tests.octree.oracle import build, random_cloud
from tests.tolerances import assert_close


def test_input_features_come_in_a_fixed_order(device):
    fields = ([[0.125, -0.75, 0.5]], [[0.0, 0.0, 2.0]], [[7.0]])
    octree = build(Points(*(torch.tensor(field, device=device) for field in fields)), 2)
    expected = [0, 0, 1, -0.5, -0.25, 0, -0.5, 0.125, -0.75, 0.5, 7]
    assert octree.get_input_feature("fPlDn", nempty=True).tolist() == [expected]
    padded = octree.get_input_feature("NDLPF")
    assert padded.tolist() == [expected if c >= 0 else [0] * 11 for c in octree.children[2]]


def test_float64_coordinates_do_not_widen_float32_features(device):
    cloud = random_cloud(device=device)
    cloud.points = cloud.points.double()
    octree = build(cloud)
    assert octree.get_input_feature("ND").dtype == torch.float32
    assert octree.get_input_feature("P").dtype == torch.float64


def test_editing_an_input_feature_leaves_the_octree_alone():
    octree = build(random_cloud())
    octree.get_input_feature("F", True).zero_()
    assert octree.features[4].all()


@pytest.mark.parametrize(
    ("feature", "message"),
    [("N", "needs normals"), ("D", "needs normals"), ("PF", "needs features")]
    + [(letters, "letters N, D, L, P and F") for letters in ("", "PX")],
)
def test_a_feature_that_cannot_be_made_is_refused(feature, message):
    with pytest.raises(ValueError, match=message):
        build(random_cloud().points).get_input_feature(feature)


def test_signals_that_no_longer_fit_the_leaves_are_refused():
    octree = build(random_cloud())
    octree.octree_grow(4)
    with pytest.raises(ValueError, match=r"octree.points\[4\] has shape"):
        octree.get_input_feature("P")


def test_to_points_returns_the_points_even_if_the_last_sample_is_empty(device):
    cloud = merge_points(
        [random_cloud(1, device), random_cloud(1, device), random_cloud(0, device)]
    )
    points = build(cloud).to_points()
    assert_close(points.points, cloud.points)
    assert torch.equal(points.features, cloud.features)
    assert points.batch_id.tolist() == [[0], [1]] and points.batch_id.dtype == torch.int64
    assert points.batch_size == 3


def test_to_points_undoes_the_box_of_each_sample(device):
    xyz = torch.tensor([[5e5 + 1.25, 5e5 + 3, 5e5], [0.3, 0.1, -0.7]], dtype=torch.float64)
    batch = merge_octrees([build(xyz[:1], bbmin=5e5, bbmax=5e5 + 10), build(xyz[1:])]).to(device)
    assert_close(batch.to_points().points[:1] - 5e5, xyz[:1] - 5e5)
    assert_close(batch.to_points().points[1:], xyz[1:])


def test_a_grown_octree_gives_cell_centres():
    octree = init_octree(1, 1)
    octree.octree_split(torch.arange(8) == 4, 1)
    assert octree.to_points(rescale=False).points.tolist() == [[1.5, 0.5, 0.5]]
    assert octree.to_points().points.tolist() == [[0.5, -0.5, -0.5]]
