import pytest
import torch
from torch.nn import functional

from ocnn import nn
from ocnn.octree import init_octree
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


@both_modes
def test_max_pool_matches_the_dense_one_on_negative_values(octree, nempty, dtype):
    def oracle(x):
        pooled = functional.max_pool3d(to_dense(x, octree, 4, nempty, -torch.inf), 2)
        return from_dense(pooled.nan_to_num(neginf=0), octree, 3, nempty)

    data = -1 - features(octree, 4, nempty, dtype=dtype).abs()
    assert_same_function(lambda x: nn.OctreeMaxPool(nempty)(x, octree, 4), oracle, data)


@both_modes
def test_unpool_returns_each_maximum_to_its_place(octree, nempty):
    def there_and_back(x):
        pooled, indices = nn.OctreeMaxPool(nempty, return_indices=True)(x, octree, 4)
        assert indices.dtype == torch.int64
        assert indices.shape == (octree.nnum_nempty[3], 3)
        return nn.OctreeMaxUnpool(nempty)(pooled, indices, octree, 3)

    def oracle(x):
        grid = to_dense(x, octree, 4, nempty, -100.0)
        pooled, indices = functional.max_pool3d(grid, 2, return_indices=True)
        grid = functional.max_unpool3d(pooled * (pooled > -100), indices, 2)
        return from_dense(grid, octree, 4, nempty)

    assert_same_function(there_and_back, oracle, features(octree, 4, nempty))


@both_modes
def test_of_equal_maxima_only_one_gets_the_gradient(octree, nempty):
    data = torch.ones_like(features(octree, 4, nempty)).requires_grad_()
    nn.octree_max_pool(data, octree, 4, nempty).sum().backward()
    assert data.grad.count_nonzero(0).tolist() == [octree.nnum_nempty[3]] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_parent_without_non_empty_children_pools_to_zero(dtype):
    octree = build([torch.tensor([[0.9, 0.9, 0.9]])])
    pooled = nn.octree_max_pool(torch.tensor([[-3]], dtype=dtype), octree, 2, nempty=True)
    assert pooled.flatten().tolist() == [0] * 7 + [-3]


@both_modes
@pytest.mark.parametrize(("size", "stride"), [(2, 2), ((3, 3, 3), 1), ([3], 2)])
def test_avg_pool_is_the_mean_of_the_nodes_that_exist(octree, nempty, size, stride, dtype):
    layer = nn.OctreeAvgPool(size, stride, nempty)

    def window_sums(x):
        side = layer.kernel_size[0]
        grid = functional.avg_pool3d(to_dense(x, octree, 3, nempty), side, stride, side // 3)
        return from_dense(grid, octree, *((3, nempty) if stride == 1 else (2, True)))

    assert_same_function(
        lambda x: layer(x, octree, 3),
        lambda x: window_sums(x) / window_sums(torch.ones_like(x)),
        features(octree, 3, nempty, dtype=dtype),
    )


@both_modes
def test_global_pool_is_the_mean_of_each_sample_and_zero_for_an_empty_one(device, nempty, dtype):
    octree = build(clouds((90, 0, 30, 0))).to(device)
    sample = octree.batch_id(4, nempty)
    assert_same_function(
        lambda x: nn.OctreeGlobalPool(nempty)(x, octree, 4),
        lambda x: torch.stack([x[sample == i].mean(0).nan_to_num() for i in range(4)]),
        features(octree, 4, nempty, dtype=dtype),
    )


def test_global_pool_of_many_rows_neither_overflows_nor_drifts(device, dtype):
    octree = init_octree(5, 5, batch_size=2).to(device)
    data = torch.full((2 * 8**5, 2), 3.1, dtype=dtype, device=device)
    assert_close(nn.octree_global_pool(data, octree, 5), data[:2])


def test_global_pool_of_integers_is_their_float32_mean():
    data = torch.tensor([[200], [101]], dtype=torch.uint8).repeat(32, 1)
    assert nn.octree_global_pool(data, init_octree(2, 2), 2).tolist() == [[150.5]]
