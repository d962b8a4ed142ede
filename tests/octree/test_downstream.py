"""The ways in which published projects subclass and edit octrees."""

import copy

import torch
from torch.utils.checkpoint import checkpoint

from ocnn.octree import Octree, Points, init_octree, merge_octrees, merge_points
from tests.octree import oracle
from tests.octree.oracle import build, random_batch, random_cloud


class Wrapped(Octree):
    def __init__(self, octree):
        super().__init__(octree.depth, octree.full_depth)
        self.__dict__.update(octree.__dict__)


class Graph(Wrapped):
    """Its rows are those of a graph, and it has its own idea of several methods."""

    def batch_id(self, depth, nempty=False):
        raise AssertionError("the base class must not call batch_id")

    def get_input_feature(self):
        return super().get_input_feature("P", nempty=True)

    def octree_grow(self, depth):
        super().octree_grow(depth, update_neigh=False)
        self.graphs = depth

    def to(self, device):
        return Graph(super().to(device))


def test_a_dict_copy_and_its_source_see_each_others_changes(device):
    source = build(random_batch(device), 3)
    wrapped = Wrapped(source)
    assert wrapped.nempty_neigh(3) is source.nempty_neigh(3)
    wrapped.octree_split(torch.rand(192) < 0.2, 2)
    source.octree_grow(3)
    wrapped.octree_grow(4)
    for octree in (source, wrapped):
        oracle.assert_counts_right(octree)
        oracle.assert_tables_right(octree, 3, 4)
        assert octree.neighs[3].tolist() == oracle.expected_table(octree, 3)


def test_rebuilding_the_source_leaves_a_dict_copy_whole():
    cloud = random_cloud()
    source = build(cloud)
    wrapped = Wrapped(source)
    source.build_octree(random_cloud(9))
    oracle.assert_same_levels(wrapped, build(cloud))
    oracle.assert_tables_right(wrapped, 4)
    oracle.assert_tables_right(source, 4)


def test_a_subclass_may_take_start_depth_and_other_names():
    octree = Wrapped(build(random_batch()))
    names = "nempty max_depth patch_size dilation batch_idx indices xyz graphs ncum lnum ngh arange"
    assert not any(hasattr(octree, name) for name in names.split())
    octree.start_depth, octree.lut_kernel, octree.nempty_masks = 3, {}, []
    octree.construct_all_neigh()
    oracle.assert_tables_right(copy.deepcopy(octree), 1, 2, 3)
    assert octree.to("meta").neighs[1].shape == (24, 27)


def test_overridden_methods_do_not_derail_the_base_class():
    graph = Graph(build(random_batch(), 3))
    assert graph.get_input_feature().shape == graph.to_points().points.shape
    graph.octree_split(torch.rand(len(graph.keys[3])) < 0.2, 3)
    graph.octree_grow(4)
    oracle.assert_counts_right(graph)
    oracle.assert_tables_right(graph, 4)
    assert copy.deepcopy(graph).graphs == 4
    assert graph.to("meta").keys[4].is_meta


def test_the_base_to_returns_a_plain_octree():
    wrapped = Wrapped(build(random_batch()))
    wrapped.patch_size = 32
    moved = wrapped.to("meta")
    assert type(moved) is Octree and not hasattr(moved, "patch_size")


def test_a_decoder_may_assign_depth_as_it_grows(device):
    octree = init_octree(6, 3, 2, device)
    octree.depth = 3
    for depth in (3, 4):
        octree.octree_split(torch.rand(int(octree.nnum[depth])) < 0.05, depth)
        octree.octree_grow(depth + 1)
        octree.depth += 1
    assert (octree.depth, len(octree.keys), len(octree.nnum)) == (6, 8, 8)
    octree.construct_all_neigh()
    for twin in (octree, copy.deepcopy(octree), octree.cpu()):
        assert len(torch.cat([keys for keys in twin.keys if keys is not None])) == twin.nnum.sum()
        assert twin.neighs[5].tolist() == oracle.expected_table(twin, 5)
        oracle.assert_counts_right(twin)


def test_batch_size_may_be_assigned_before_growing():
    octree = Octree(2, 2)
    octree.batch_size = 3
    for depth in range(3):
        octree.octree_grow_full(depth)
    oracle.assert_same_levels(octree, init_octree(2, 2, 3))


def test_levels_are_real_lists_and_counts_serve_as_sizes():
    octree = merge_octrees([build(random_cloud()), build(random_cloud())])
    assert type(octree.keys) is type(octree.children) is list
    first_rows = (octree.children[3] * 8)[octree.nempty_mask(3)]
    assert torch.equal(octree.xyzb(4)[0][first_rows], octree.xyzb(3, True)[0] * 2)
    octree.features[4] = torch.ones(octree.nnum_nempty[4], 5)
    assert octree.get_input_feature("F").sum() == 5 * octree.batch_nnum_nempty[4].sum()
    assert (octree.nnum / 8).ceil().tolist()[1:] == octree.nnum_nempty.tolist()[:-1]


def test_voxel_grids_with_a_tensor_for_batch_size(device):
    grid = torch.randint(0, 2**16, (30, 3), device=device)
    grid[0] = 0
    ids = torch.arange(30, device=device) % 2
    cloud = Points(grid / 2**15 - 1, batch_id=ids[:, None], batch_size=ids.max() + 1)
    octree = Octree(16, 1, batch_size=ids.max() + 1, device=device, unknown="ignored")
    rows = octree.build_octree(cloud)
    assert type(octree.batch_size) is int
    assert torch.equal(octree.search_xyzb(torch.cat([grid, ids[:, None]], 1), 16, True), rows)


def test_merged_points_concatenate_into_queries():
    cloud = merge_points([Points(torch.zeros(2, 3), labels=torch.tensor([4, 5]))] * 2)
    query = torch.cat([cloud.points, cloud.batch_id], 1)
    assert query.dtype == torch.float32 and query[:, 3].tolist() == [0, 0, 1, 1]
    assert cloud.labels.squeeze(1).tolist() == [4, 5, 4, 5]


def test_a_table_first_built_inside_a_checkpoint():
    octree = build(random_cloud())
    data = torch.ones(int(octree.nnum_nempty[4]), requires_grad=True)

    def centre(data, octree):
        return data[octree.nempty_neigh(4)[:, 13]].square()

    checkpoint(centre, data, octree, use_reentrant=False).sum().backward()
    assert (data.grad == 2).all()
