import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocnn.train._config import Config, OctreeConfig, TilesConfig
from ocnn.train._data.tiling import random_crop, slabs, tiles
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
    config = settings(size=10.0, margin=margin, max_points=max_points)
    for rows, core in tiles(xyz, config):
        rows, is_own = torch.arange(count)[rows], torch.zeros(count, dtype=torch.bool)
        is_own[rows[core]] = True
        assert len(rows) <= max_points
        for slab, own in slabs(xyz[rows], config):
            seen = rows if slab is None else rows[slab]
            times[seen[own]] += is_own[seen[own]]
            size = xyz[seen].amax(0) - xyz[seen].amin(0)
            assert (size <= 32.001).all()
            assert max(extent) > 1e9 or (size[:2] <= 10.001 + 2 * max(margin, 10 / 16)).all()
    assert (times == 1).all()


@pytest.mark.parametrize(("size", "margin"), [(10.0, 3.0), (4.0, 9.0), (20.0, 0.0)])
def test_a_tile_holds_every_point_within_the_margin_of_its_core(size, margin):
    xyz = cloud(2000, (60.0, 45.0, 0.0))
    near = torch.cdist(xyz, xyz, p=torch.inf) < max(margin, size / 16)
    for rows, core in tiles(xyz, settings(size=size, margin=margin)):
        assert torch.isin(near[rows[core]].any(0).nonzero(), rows).all()
        assert len(rows.unique()) == len(rows)


def test_so_does_a_slab():
    xyz = cloud(500, (0.0, 0.0, 200.0))
    near = torch.cdist(xyz, xyz, p=torch.inf) < 3
    found = list(slabs(xyz, settings(margin=3.0)))
    assert len(found) == 8
    assert all(slab[near[slab][own].any(0)].all() for slab, own in found)


def test_crops_keep_their_size_at_the_edges_and_reach_every_point():
    xyz, seen = cloud(4000, (20.0, 20.0, 5.0)), torch.zeros(4000, dtype=torch.bool)
    for _ in range(150):
        rows, _ = random_crop(xyz, settings(crop=10.0))
        seen[rows] = True
        assert (xyz[rows].amax(0) - xyz[rows].amin(0))[:2].tolist() == pytest.approx(
            [9.9] * 2, 0.011
        )
    assert seen.all()


def test_a_dense_crop_is_thinned():
    assert len(random_crop(cloud(500, (5.0, 5.0, 5.0)), settings(max_points=40))[0].unique()) == 40
