import gc
import weakref

import numpy as np
import pytest
import torch

import ocnn
from ocnn.octree import init_octree, merge_octrees
from ocnn.octree._levels.neighbors import neighbor_table
from ocnn.octree._levels.store import check_rows, derived, row_count
from tests.octree.oracle import assert_tables_right, build, random_batch, random_cloud


def test_a_value_is_built_once_for_each_level_and_key():
    octree = build(random_batch())
    value = derived(octree, 3, "a", object)
    for depth in (3, np.int64(3), torch.tensor(3)):
        assert derived(octree, depth, "a", object) is value
    assert derived(octree, 3, "b", object) is not value
    assert derived(octree, 4, "a", object) is not value


def drop_last_node(children):
    children[children == children.max()] = -1


def replace_children(octree):
    octree.children[3] = octree.children[3].clone()
    drop_last_node(octree.children[3])


def replace_the_list(octree):
    octree.children = [children.clone() for children in octree.children]
    drop_last_node(octree.children[3])


def edit_unseen_then_reset(octree):
    drop_last_node(octree.children[3].data)
    octree.nempty_index(3, reset=True)


@pytest.mark.parametrize(
    "edit",
    [
        replace_children,
        replace_the_list,
        edit_unseen_then_reset,
        lambda octree: drop_last_node(octree.children[3]),
        lambda octree: octree.octree_split(torch.rand(len(octree.keys[3])) < 0.5, 3),
        lambda octree: octree.octree_grow(3),
    ],
)
@pytest.mark.parametrize("used_before", [False, True])
def test_no_edit_leaves_a_stale_table_at_its_level_or_below(device, edit, used_before):
    octree = build(random_batch(device))
    if used_before:
        octree.get_neigh(3), octree.nempty_neigh(4)
    edit(octree)
    assert_tables_right(octree, 3, 4)
    assert torch.equal(octree.nempty_index(3), (octree.children[3] >= 0).nonzero()[:, 0])
    assert row_count(octree, 3, True) == (octree.children[3] >= 0).sum()


def test_replaced_keys_are_noticed():
    octree, other = build(random_cloud()), build(random_cloud())
    octree.get_neigh(4)
    octree.keys[4], octree.children[4] = other.keys[4], other.children[4]
    assert_tables_right(octree, 4)
    octree.octree_split(torch.ones(len(octree.keys[4])), 4)
    assert_tables_right(octree, 4)


def test_the_cache_lists_show_what_has_been_computed():
    octree = build(random_cloud())
    assert octree.nempty_neighs == octree.nempty_masks == octree.nempty_indices == [None] * 5
    assert octree.nempty_neigh(4) is octree.nempty_neighs[4]
    assert octree.nempty_mask(4) is octree.nempty_masks[4]
    assert octree.nempty_index(4) is octree.nempty_indices[4]
    octree.octree_grow(4)
    assert octree.nempty_masks[4] is None


def test_what_is_made_in_inference_mode_can_be_trained_on(device):
    with torch.inference_mode():
        merged = merge_octrees([build(random_cloud()), build(random_cloud())]).to(device)
        grown = init_octree(3, 2, device=device)
        grown.octree_split(torch.rand(64) < 0.5, 2)
        grown.octree_grow(3)
        tensors = [merged.features[4]]
        for octree in (merged, grown, build(random_batch(device))):
            tensors += [octree.keys[3], octree.children[2], octree.nnum, octree.nempty_index(3)]
            tensors += [octree.get_neigh(3), neighbor_table(octree, 3, "222", 2, True)]
        assert not torch.is_grad_enabled()
    assert not any(tensor.is_inference() for tensor in tensors)


def test_inference_tensors_assigned_by_the_caller_give_normal_tables():
    octree = build(random_cloud())
    with torch.inference_mode():
        octree.children[4] = octree.children[4].clone()
        assert not neighbor_table(octree, 4, "222", 2, True).is_inference()
    assert_tables_right(octree, 4)


def test_an_export_leaves_no_stand_in_behind():
    octree = build(random_cloud(), 3)

    class Gather(torch.nn.Module):
        def forward(self, data):
            return data[neighbor_table(octree, 3)]

    torch.export.export(Gather(), (torch.zeros(len(octree.keys[3])),), strict=False)
    assert_tables_right(octree, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_table_first_built_while_tracing_is_a_constant_of_the_trace():
    octree = build(random_cloud(), 3)
    data = torch.arange(len(octree.keys[3]))
    traced = torch.jit.trace(lambda data: data[neighbor_table(octree, 3)[:, 13]], data)
    assert torch.equal(traced(data * 2), data * 2)


def test_tables_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        octree = build(random_batch())
        octree.construct_all_neigh()
        alive = [weakref.ref(octree.neighs[4]), weakref.ref(neighbor_table(octree, 4, nempty=True))]
        del octree
        assert [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()


def test_check_rows_says_which_level_the_data_fits():
    octree = build(random_batch())
    data = torch.zeros(row_count(octree, 4, False), 2)
    check_rows(data, octree, 4, False)
    with pytest.raises(
        ValueError, match=r"depth 4 with nempty=True.*fit depth 4 with nempty=False"
    ):
        check_rows(data, octree, 4, True)
    with pytest.raises(AssertionError, match=r"at depth 3 .*fit depth 4"):
        check_rows(data, octree, 3, False)
    with pytest.raises(ValueError, match="channels"):
        check_rows(data[:, 0], octree, 4, False)
    with pytest.raises(ValueError, match="on device meta"):
        check_rows(data.to("meta"), octree, 4, False)
    with pytest.raises(TypeError, match="must be a tensor"):
        check_rows(data.numpy(), octree, 4, False)


@pytest.mark.parametrize("name", ["keys", "children"])
def test_an_edit_of_an_assigned_inference_tensor_is_noticed(name):
    with torch.inference_mode():
        octree = ocnn.octree.Octree.from_points(torch.rand(50, 3), depth=3)
        level = getattr(octree, name)
        level[3] = level[3].clone()
        before = octree.get_neigh(3, nempty=True)
        assert octree.get_neigh(3, nempty=True) is before
        if name == "keys":
            level[3][-8:] += 1 << 48  # The last siblings move to another sample.
        else:
            level[3][octree.nempty_index(3)[0]] = -1
        got = octree.get_neigh(3, nempty=True)
        assert got is not before and torch.equal(got, octree.nempty_neigh(3, reset=True))
