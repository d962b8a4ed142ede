import pytest
import torch

from ocnn.octree import Octree, init_octree
from ocnn.octree._levels.store import follows_parent
from tests.octree import oracle
from tests.octree.oracle import build, random_batch


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64, torch.float16])
def test_true_splits_regrow_the_octree(device, dtype):
    target = build(random_batch(device))
    octree = init_octree(4, 2, target.batch_size, device)
    for depth in (2, 3, 4):
        if depth > 2:
            octree.octree_grow(depth)
        oracle.assert_counts_right(octree)
        octree.octree_split(target.nempty_mask(depth).to(dtype), depth)
    oracle.assert_same_levels(octree, target)
    assert all(follows_parent(octree, depth) for depth in range(1, 5))
    assert octree.neighs[4].tolist() == oracle.expected_table(target, 4)


def test_a_split_of_zeros_keeps_the_first_node_and_its_argument(device):
    octree, split = init_octree(3, 2, 2, device), torch.zeros(128, dtype=torch.bool, device=device)
    octree.octree_split(split, 2)
    assert octree.children[2].tolist() == [0] + [-1] * 127
    assert not split.any()
    oracle.assert_counts_right(octree)


def test_growing_past_the_depth_appends_a_level(device):
    octree = build(random_batch(device), 3)
    octree.octree_grow(4, update_neigh=False)
    assert octree.depth == 4
    assert octree.neighs == [None] * 5
    assert len(octree.features) == len(octree.nnum) == len(octree.batch_nnum) == 5
    oracle.assert_counts_right(octree)
    oracle.assert_tables_right(octree, 4)


def test_a_level_without_nodes_splits_and_grows(device):
    octree = build(torch.zeros(0, 3, device=device), 3)
    octree.octree_split(torch.zeros(0), 3)
    octree.octree_grow(4)
    assert octree.nnum.tolist() == [1, 8, 64, 0, 0]


def test_a_full_level_below_a_sparse_one_has_all_its_neighbours():
    octree = init_octree(2, 2)
    octree.octree_split(torch.arange(8) % 2, 1)
    octree.octree_grow_full(2)
    oracle.assert_tables_right(octree, 2)


def test_init_octree_fills_the_full_levels_from_start_depth():
    assert init_octree(3, 1).neighs[0].tolist() == [[-1] * 13 + [0] + [-1] * 13]
    octree = init_octree(4, 2, 3, start_depth=1)
    assert octree.nnum.tolist() == [0, 24, 192, 0, 0]
    assert [table is not None for table in octree.neighs] == [False, True, True, False, False]
    oracle.assert_tables_right(octree, 1, 2)


def test_reset_and_init_like_keep_only_the_settings():
    octree = build(random_batch(), 4, 1, 3)
    like = Octree.init_like(octree)
    octree.reset()
    for empty in (octree, like):
        assert (empty.depth, empty.full_depth, empty.start_depth, empty.batch_size) == (4, 1, 3, 3)
        assert empty.keys == empty.points == [None] * 5 and not empty.batch_nnum.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o: o.octree_split(torch.ones(40), 2), r"shape \(64,\).* depth 2"),
        (lambda o: o.octree_split(torch.ones(32, 2), 2), r"shape \(64,\)"),
        (lambda o: o.octree_split(torch.full((64,), 2), 2), "only 0 and 1"),
        (lambda o: o.octree_split(torch.rand(64), 2), "only 0 and 1"),
        (lambda o: o.octree_split(torch.ones(64), 3), "no level at depth 3"),
        (lambda o: o.octree_grow(4), "no level at depth 3"),
        (lambda o: o.octree_grow(0), "octree_grow_full"),
        (lambda o: o.octree_grow(17), "between 0 and 16"),
        (lambda o: o.octree_grow_full(3), "full level must be between 0 and 2"),
        (lambda o: init_octree(4, 2, start_depth=3), "start_depth=3 is above full_depth=2"),
    ],
)
def test_bad_steps_are_refused_and_change_nothing(call, message):
    octree = init_octree(4, 2)
    with pytest.raises(ValueError, match=message):
        call(octree)
    oracle.assert_same_levels(octree, init_octree(4, 2))
