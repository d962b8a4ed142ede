import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocnn.train._config import Config, OctreeConfig, TilesConfig
from ocnn.train._data.tiling import random_crop, tiles
from tests.train.support import ORIGIN


def settings(**keys):
    return Config(octree=OctreeConfig(depth=5, voxel_size=1.0), tiles=TilesConfig(**keys))


def cloud(count, extent):
    return torch.rand(count, 3, dtype=torch.float64) * torch.tensor(extent) + torch.tensor(ORIGIN)


@given(
    count=st.integers(1, 400),
    extent=st.tuples(*[st.sampled_from([0.0, 9.0, 70.0, 1e9, 1e20])] * 3),
    margin=st.sampled_from([0.0, 3.0]),
    max_points=st.sampled_from([7, 1000]),
)
def test_each_point_is_labelled_by_one_tile_that_fits(count, extent, margin, max_points):
    xyz, times = cloud(count, extent), torch.zeros(count)
    for rows, core in tiles(xyz, settings(size=10.0, margin=margin, max_points=max_points)):
        times[rows[core]] += 1
        size = xyz[rows].amax(0) - xyz[rows].amin(0)
        assert len(rows) <= max_points
        assert (size <= torch.tensor([10 + 2 * margin, 10 + 2 * margin, 32]) + 1e-6).all()
    assert (times == 1).all()


def test_a_tile_holds_every_point_within_the_margin_of_its_core():
    xyz = cloud(2000, (60.0, 45.0, 70.0))
    near = torch.cdist(xyz, xyz, p=torch.inf) < 3
    for rows, core in tiles(xyz, settings(size=10.0, margin=3.0)):
        assert torch.isin(near[rows[core]].any(0).nonzero(), rows).all()


def test_crops_keep_their_size_at_the_edges_and_reach_every_point():
    xyz, seen = cloud(4000, (20.0, 20.0, 5.0)), torch.zeros(4000, dtype=torch.bool)
    for _ in range(150):
        rows = random_crop(xyz, settings(crop=10.0))
        seen[rows] = True
        assert (xyz[rows].amax(0) - xyz[rows].amin(0))[:2].tolist() == pytest.approx(
            [9.9] * 2, 0.011
        )
    assert seen.all()


def test_a_dense_crop_is_thinned():
    assert len(random_crop(cloud(500, (5.0, 5.0, 5.0)), settings(max_points=40)).unique()) == 40
