import pytest
import torch
from torch.nn import functional

from ocnn import nn
from ocnn.octree import Octree, init_octree
from tests.layers.support import assert_same_function, both_modes, build, clouds, features
from tests.tolerances import assert_close


def group_norm(data, sample, groups):
    """torch's group norm on each sample's rows. Ours adds 1e-5 to the count, which float64 sees."""
    out = torch.zeros_like(data, dtype=torch.float64)
    for i in sample.unique():
        out[sample == i] = functional.group_norm(data[sample == i].double().T[None], groups)[0].T
    return out


@both_modes
@pytest.mark.parametrize(("channels", "asked", "groups"), [(8, 2, 2), (16, 32, 4), (3, 1, 1)])
def test_group_norm_matches_torch_on_each_sample(device, nempty, channels, asked, groups, dtype):
    octree = build(clouds((90, 0, 30))).to(device)
    layer = nn.OctreeGroupNorm(channels, asked, nempty)
    assert layer.group == groups

    def ours(x, weights, bias):
        parameters = {"weights": weights, "bias": bias}
        return torch.func.functional_call(layer, parameters, (x, octree, 4))

    assert_same_function(
        ours,
        lambda x, w, b: group_norm(x, octree.batch_id(4, nempty), groups) * w + b,
        features(octree, 4, nempty, channels, dtype),
        *torch.randn(2, 1, channels, device=device),
        precision=torch.float32 if dtype == torch.float64 else dtype,
    )


@both_modes
def test_instance_norm_has_one_channel_in_each_group(octree, device, nempty):
    data = features(octree, 4, nempty, 5)
    got = nn.OctreeInstanceNorm(5, nempty).to(device)(data, octree, 4)
    assert_close(got, group_norm(data, octree.batch_id(4, nempty), 5))


def test_float16_group_norm_of_many_rows_with_a_large_mean(device):
    octree = init_octree(5, 5, batch_size=3).to(device)
    data = (features(octree, 5, False, 4) * 4 + 1000).half()
    got = nn.OctreeGroupNorm(4, 1).to(device)(data, octree, 5)
    assert_close(got, group_norm(data, octree.batch_id(5), 1), torch.float16)


@both_modes
@pytest.mark.parametrize(("kind", "groups"), [("group_norm", 4), ("instance_norm", 8)])
def test_the_norm_wrapper_takes_either_kind_of_rows(octree, device, nempty, kind, groups):
    data = features(octree, 4, nempty, 8)
    got = nn.OctreeNorm(8, kind, min_group_channels=2).to(device)(data, octree, 4)
    assert_close(got, group_norm(data, octree.batch_id(4, nempty), groups))


def test_the_norm_wrapper_needs_no_octree_for_batch_norm():
    data = torch.randn(20, 4)
    assert nn.OctreeBatchNorm is torch.nn.BatchNorm1d
    assert_close(nn.OctreeNorm(4)(data), functional.batch_norm(data, None, None, training=True))


class GraphOctree(Octree):
    """Has rows of its own: more than the level has nodes, and not sorted by sample."""

    def __init__(self, octree):
        super().__init__(octree.depth, octree.full_depth)
        self.__dict__.update(octree.__dict__)
        self.graph_samples = torch.randint(2, (1000,))

    def batch_id(self, depth, nempty=False):
        return self.graph_samples


def test_the_norms_follow_an_overridden_batch_id_and_leave_the_original_alone():
    octree, norm = build(), nn.OctreeGroupNorm(8, 2)
    data, graph_data = features(octree, 3, False, 8), torch.randn(1000, 8)
    before = norm(data, octree, 3)
    graph = GraphOctree(octree)
    for layer in (norm, nn.OctreeNorm(8, "group_norm", 2)):
        graph.graph_samples = graph.graph_samples.roll(1)
        assert_close(layer(graph_data, graph, 3), group_norm(graph_data, graph.graph_samples, 2))
    assert torch.equal(norm(data, octree, 3), before)


def test_global_pool_follows_an_overridden_batch_id():
    graph, data = GraphOctree(build()), torch.randn(1000, 3)
    want = torch.stack([data[graph.graph_samples == i].double().mean(0) for i in range(2)])
    assert_close(nn.octree_global_pool(data, graph, 3), want)
