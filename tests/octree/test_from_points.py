import copy
import io
import pickle

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close

from ocnn.models import UNet
from ocnn.nn import OctreeInterp
from ocnn.octree import Octree, Points, merge_octrees, merge_points

MAP_ORIGIN = torch.tensor([770_500.01, 6_277_550.02, -20.03], dtype=torch.float64)


def tiles(device="cpu"):
    """Clouds that differ in place and size, on the centimetre grid of a LAS file."""
    clouds = [MAP_ORIGIN + torch.randint(5000, (300, 3)).double() / 100, -3 * torch.rand(200, 3)]
    return [cloud.to(device) for cloud in clouds]


def assert_leads_back(octree, xyz):
    """Every way back agrees with the original points."""
    depth, leaf = octree.depth, octree.leaf_of_point
    sample = octree.batch_id(depth, nempty=True)[leaf]
    assert torch.equal(octree.query_points[:, 3].long(), sample)

    siblings = octree.cell_centers(2).view(octree.batch_size, 64, 3)
    cell_size = (siblings[:, -1, :1] - siblings[:, 0, :1]) * 4 / 3 / 2**depth
    rounding = 1e-14 * float(xyz.abs().max() + cell_size.max() * 2**depth)
    offset = octree.cell_centers(depth, nempty=True)[leaf] - xyz
    assert (offset.abs() <= cell_size[sample] / 2 + rounding).all()

    means = octree.to_points().points
    expected = torch.zeros_like(means).index_add(0, leaf, xyz) / leaf.bincount()[:, None]
    assert_close(means, expected, rtol=0, atol=rounding)

    rows = torch.arange(len(means), device=xyz.device, dtype=torch.float32)[:, None]
    found = OctreeInterp("nearest", nempty=True)(rows, octree, depth, octree.query_points)
    assert torch.equal(found[:, 0].long(), leaf)


@pytest.mark.parametrize(
    "size",
    [{"voxel_size": 0.1}, {"voxel_size": 0.001}, {"depth": 5}, {"voxel_size": 2, "depth": 9}],
    ids=str,
)
def test_the_way_back(device, size):
    clouds = tiles(device)
    octree = Octree.from_points(clouds, **size)
    assert octree.batch_size == 2 and octree.keys[2].device.type == device.type
    assert_leads_back(octree, torch.cat(clouds))


@hypothesis.given(
    origin=st.floats(-1e9, 1e9),
    voxel_size=st.floats(1e-4, 1e4),
    span=st.integers(1, 60_000),
    on_faces=st.booleans(),
)
def test_leaves_are_the_occupied_voxels(origin, voxel_size, span, on_faces):
    steps = np.random.default_rng(span).uniform(0, span, (40, 3))
    xyz = (np.round(origin / voxel_size) + (steps.round() if on_faces else steps)) * voxel_size
    octree = Octree.from_points(xyz, voxel_size=voxel_size)
    cells = torch.stack(octree.xyzb(octree.depth, nempty=True)[:3], 1)[octree.leaf_of_point]
    expected = np.floor(xyz / voxel_size)
    assert cells.tolist() == (expected - expected.min(0)).tolist()
    assert_leads_back(octree, torch.from_numpy(xyz))


def test_a_point_just_below_a_face_stays_below_it():
    xyz = torch.tensor([[-5, 0, 0], [-1e-20, 0, 0], [0, 0, 0]], dtype=torch.float64)
    assert Octree.from_points(xyz, voxel_size=1).leaf_of_point.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("length", "depth"), [(0, 6), (127.5, 7), (128, 8), (65_535, 16)])
def test_the_depth_is_the_least_that_fits(length, depth):
    assert (
        Octree.from_points(torch.tensor([[0, 0, 0], [0, length, 0]]), voxel_size=1).depth == depth
    )


def test_with_a_depth_each_cloud_is_centred_and_fills_its_cube():
    shape = torch.tensor([[0, 0, 0], [8, 2, 0]], dtype=torch.float64)
    octree = Octree.from_points([shape / 1024, shape * 64 + MAP_ORIGIN.round()], depth=3)
    cells = torch.stack(octree.xyzb(3, nempty=True), 1)
    assert cells.tolist() == [[0, 3, 4, 0], [7, 5, 4, 0], [0, 3, 4, 1], [7, 5, 4, 1]]


def test_every_form_of_input_gives_the_same_octree():
    xyz = torch.rand(2, 30, 3)
    expected = Octree.from_points(list(xyz), depth=4)
    batch = merge_points([Points(cloud) for cloud in xyz])
    for clouds in (xyz, xyz.numpy(), batch, iter(batch.split_points())):
        octree = Octree.from_points(clouds, depth=4)
        assert torch.equal(octree.keys[4], expected.keys[4])
        assert torch.equal(octree.leaf_of_point, expected.leaf_of_point)
    order = torch.randperm(60)
    shuffled = Octree.from_points(batch[order], depth=4)
    assert torch.equal(shuffled.leaf_of_point, expected.leaf_of_point[order])
    assert torch.equal(batch.points, xyz.flatten(0, 1)) and batch.points.dtype == torch.float32


@pytest.mark.parametrize("size", [{"voxel_size": 0.1}, {"depth": 4}], ids=str)
def test_empty_and_single_point_clouds(size):
    octree = Octree.from_points([torch.zeros(0, 3), MAP_ORIGIN[None]], **size)
    assert octree.batch_nnum_nempty[-1].tolist() == [0, 1]
    assert_leads_back(octree, MAP_ORIGIN[None])


def test_a_model_gives_a_cloud_the_same_scores_alone_and_in_a_deeper_batch():
    large, small = (Points(xyz, features=xyz[:, 2:].double()) for xyz in tiles())
    model = UNet(4, 5, nempty=True).eval()

    def scores(clouds):
        octree = Octree.from_points(clouds, voxel_size=0.2)
        data = octree.get_input_feature("LF", nempty=True)
        return model(data, octree, octree.depth, octree.query_points)

    assert_close(scores([large, small])[large.npt :], scores(small), rtol=1e-3, atol=1e-4)


def test_gradients_reach_the_points_and_features():
    xyz, features = torch.rand(20, 3, requires_grad=True), torch.rand(20, 1, requires_grad=True)
    octree = Octree.from_points(Points(xyz, features=features), voxel_size=0.5)
    octree.get_input_feature("LF", nempty=True).sum().backward()
    share = 1 / octree.leaf_of_point.bincount()[octree.leaf_of_point, None]
    assert_close(features.grad, share)
    assert_close(xyz.grad, share.expand(-1, 3) / 0.5)


def saved_and_loaded(octree):
    stream = io.BytesIO()
    torch.save(octree, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda octree: pickle.loads(pickle.dumps(octree)), saved_and_loaded],
)
def test_the_way_back_survives_copying(duplicate, device):
    clouds = tiles()
    octree = duplicate(Octree.from_points(clouds, voxel_size=0.1)).to(device)
    assert_leads_back(octree, torch.cat(clouds).to(device))


def test_the_way_back_moves_with_the_octree():
    moved = Octree.from_points(tiles(), voxel_size=0.1).to("meta")
    assert moved.leaf_of_point.is_meta and moved.query_points.is_meta


def test_merging_single_octrees_equals_building_the_batch():
    clouds, size = tiles(), {"voxel_size": 0.1, "depth": 10}
    merged = merge_octrees([Octree.from_points(cloud, **size) for cloud in clouds])
    assert torch.equal(merged.query_points, Octree.from_points(clouds, **size).query_points)
    assert merged.get_input_feature("P").dtype == torch.float32
    assert_leads_back(merged, torch.cat(clouds))


def test_leaves_grown_later_keep_the_digits_of_map_coordinates(device):
    octree = Octree.from_points(MAP_ORIGIN[None].to(device), voxel_size=0.125, depth=3)
    octree.octree_grow(4)
    corner = (MAP_ORIGIN * 8).floor() / 8
    steps = torch.tensor([1 / 32, 3 / 32], dtype=torch.float64)
    expected = corner + torch.cartesian_prod(steps, steps, steps)
    assert octree.to_points().points.tolist() == expected.tolist()


def test_merging_grown_octrees_numbers_the_leaves_that_the_points_made(device):
    clouds = [cloud.to(device) for cloud in (torch.eye(3), torch.zeros(0, 3), -torch.eye(3))]
    octrees = [Octree.from_points(cloud, depth=3) for cloud in clouds]
    for octree in octrees:
        octree.octree_grow(4)
    assert merge_octrees(octrees).leaf_of_point.tolist() == [2, 1, 0, 3, 4, 5]


def test_a_rebuilt_octree_forgets_the_way_back():
    octree = Octree.from_points(tiles()[0], depth=3)
    octree.build_octree(Points(torch.full((1, 3), 0.3)))
    assert octree.leaf_of_point is None and octree.query_points is None
    assert octree.cell_centers(3, nempty=True).tolist() == [[0.375] * 3]


@pytest.mark.parametrize(
    ("clouds", "size", "cause"),
    [
        (torch.eye(3), {}, "give voxel_size"),
        (torch.eye(3), {"voxel_size": 0}, "positive"),
        (torch.eye(3), {"voxel_size": float("nan")}, "positive"),
        (torch.eye(3), {"depth": 17}, "between 0 and 16"),
        (torch.eye(3), {"voxel_size": 1e-6}, "depth 16 has 65,536; use a larger voxel_size"),
        (torch.eye(3), {"voxel_size": 0.125, "depth": 3}, "spans 9 cells of 0.125"),
        (torch.eye(3).log(), {"depth": 3}, "3 of 3 points .* drop_nonfinite"),
        (torch.eye(4), {"depth": 3}, "shape"),
        ([], {"depth": 3}, "empty"),
        ("scan.laz", {"depth": 3}, "read_points"),
    ],
)
def test_bad_arguments(clouds, size, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Octree.from_points(clouds, **size)
