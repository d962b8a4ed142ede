import copy

import pytest
import torch

from ocnn.octree import Octree, Points, merge_octrees, merge_points
from ocnn.octree._levels.store import follows_parent
from tests.octree import oracle
from tests.octree.oracle import build, random_batch, random_cloud


def test_merging_fills_the_octree_and_leaves_the_samples_alone(device):
    clouds = [random_cloud(count, device) for count in (30, 0, 9)]
    samples = [build(cloud) for cloud in clouds]
    samples[0].device = str(device)
    before = copy.deepcopy(samples)
    batch, whole = Octree.init_like(samples[0]), build(merge_points(clouds))
    assert batch.merge_octrees(samples) is batch
    oracle.assert_same_levels(batch, whole)
    assert torch.equal(batch.get_input_feature("NPF"), whole.get_input_feature("NPF"))
    assert follows_parent(batch, 4)
    oracle.assert_tables_right(batch, 4)
    for sample, original in zip(samples, before, strict=True):
        oracle.assert_same_levels(sample, original)


def test_an_empty_sample_needs_no_normals():
    full = build(random_cloud())
    batch = merge_octrees([build(torch.zeros(0, 3)), full])
    assert torch.equal(batch.normals[4], full.normals[4])


def test_a_sample_that_was_split_again_still_gets_right_tables():
    edited = build(random_cloud())
    edited.octree_split(torch.ones(len(edited.keys[3])), 3)
    oracle.assert_tables_right(merge_octrees([build(random_cloud()), edited]), 3, 4)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: build(random_cloud(), 5), "agree in depth"),
        (lambda: build(random_cloud(), 4, 1), "agree in full_depth"),
        (lambda: build(random_cloud(), 4, 2, 1), "agree in start_depth"),
        (lambda: build(random_cloud()).to("meta"), "agree in device"),
        (lambda: build(random_batch()), "already a batch"),
        (lambda: Octree(4), "call build_octree"),
        (lambda: build(random_cloud().points), "sample 0 has no normals"),
        (lambda: build(Points(*torch.rand(3, 5, 3))), "features must be alike"),
    ],
)
def test_samples_that_differ_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        merge_octrees([other(), build(random_cloud())])


def test_only_a_list_of_octrees_is_merged():
    with pytest.raises(ValueError, match="empty list"):
        merge_octrees([])
    with pytest.raises(TypeError, match="list of Octree"):
        merge_octrees([random_cloud()])
    with pytest.raises(ValueError, match="batch_size must be between 1 and 32768"):
        merge_octrees([build(random_cloud())] * 32769)
