"""The layers that only move rows: padding, columns, voxels and alignment."""

import pytest
import torch
from torch.nn import functional

from ocnn import nn
from tests.layers.support import (
    assert_same_function,
    both_modes,
    build,
    clouds,
    features,
    from_dense,
    to_dense,
)
from tests.tolerances import assert_close


def test_pad_fills_the_empty_nodes(octree, dtype):
    def oracle(x):
        return from_dense(to_dense(x, octree, 4, True, 2.5), octree, 4, False)

    data = features(octree, 4, True, dtype=dtype)
    assert_same_function(lambda x: nn.octree_pad(x, octree, 4, 2.5), oracle, data)


def test_depad_keeps_the_non_empty_nodes(octree, dtype):
    data = features(octree, 4, False, dtype=dtype)
    assert_same_function(
        lambda x: nn.octree_depad(x, octree, 4), lambda x: x[octree.children[4] >= 0], data
    )


def test_labels_can_be_padded_and_depadded(octree, device):
    labels = torch.arange(len(octree.key(4, True)), device=device)
    padded = nn.octree_pad(labels, octree, 4, -1)
    assert torch.equal(padded, octree.children[4].long())
    assert torch.equal(nn.octree_depad(padded, octree, 4), labels)


@both_modes
def test_voxels_hold_each_node_at_its_coordinates(octree, nempty):
    assert_same_function(
        lambda x: nn.Octree2Voxel(nempty)(x, octree, 3),
        lambda x: to_dense(x, octree, 3, nempty).movedim(1, 4),
        features(octree, 3, nempty),
    )


@both_modes
@pytest.mark.parametrize("stride", [1, 2])
def test_columns_are_windows_of_the_dense_grid(octree, nempty, stride, dtype):
    def oracle(x):
        grid = functional.pad(to_dense(x, octree, 3, nempty), [1] * 6)
        windows = grid.unfold(2, 3, stride).unfold(3, 3, stride).unfold(4, 3, stride).flatten(5)
        x, y, z, b = octree.xyzb(3, nempty) if stride == 1 else octree.xyzb(2, True)
        return windows[b, :, x, y, z].transpose(1, 2)

    data = features(octree, 3, nempty, dtype=dtype)
    assert_same_function(lambda x: nn.octree2col(x, octree, 3, "333", stride, nempty), oracle, data)


@both_modes
@pytest.mark.parametrize(("kernel", "stride"), [("333", 1), ("222", 2), ("131", 2)])
def test_col2octree_is_the_adjoint_of_octree2col(octree, nempty, kernel, stride):
    data = features(octree, 4, nempty, dtype=torch.float64)
    columns = nn.octree2col(data, octree, 4, kernel, stride, nempty)
    other = torch.randn_like(columns)
    folded = nn.col2octree(other, octree, 4, kernel, stride, nempty)
    assert_close((folded * data).sum(), (other * columns).sum())


@both_modes
def test_align_reads_one_octree_at_the_nodes_of_another(octree, device, nempty, dtype):
    other = build(clouds(seed=1)).to(device)
    assert_same_function(
        lambda x: nn.octree_align(x, octree, other, 4, nempty),
        lambda x: from_dense(to_dense(x, octree, 4, nempty), other, 4, nempty),
        features(octree, 4, nempty, dtype=dtype),
    )


def test_search_value_takes_keys_that_carry_a_depth_in_their_top_bits(device):
    key = torch.tensor([3, 2 << 58 | 3, 2 << 58 | 9], device=device)
    query = torch.tensor([2 << 58 | 9, 0, 3, 3 << 58, 2 << 58 | 9], device=device)
    value = torch.tensor([[1], [2], [3]], device=device)
    assert nn.search_value(value, key, query).flatten().tolist() == [3, 0, 1, 0, 3]
    assert nn.search_value(value[:0], key[:0], query).flatten().tolist() == [0] * 5


def test_a_miss_gives_zeros_even_if_other_rows_are_nan():
    value = torch.full((2, 1), torch.nan)
    assert nn.search_value(value, torch.tensor([1, 2]), torch.tensor([0, 7])).tolist() == [[0], [0]]
