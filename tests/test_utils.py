import pytest
import torch

from ocnn import utils


def test_trunc_div_rounds_toward_zero():
    assert utils.trunc_div(torch.tensor([-7, 7]), 2).tolist() == [-3, 3]


def test_grids_run_fastest_along_the_last_axis(device):
    axis = (-1, 0, 1)
    grid = utils.range_grid(-1, 1, device)
    assert grid.tolist() == [[x, y, z] for x in axis for y in axis for z in axis]
    assert utils.meshgrid(torch.arange(2), torch.arange(3))[1].tolist() == [[0, 1, 2]] * 2


def test_an_exclusive_cumsum_is_one_longer():
    data = torch.tensor([[1, 2], [3, 4]])
    assert utils.cumsum(data, 0).tolist() == [[1, 2], [4, 6]]
    assert utils.cumsum(data, -1, exclusive=True).tolist() == [[0, 1, 3], [0, 3, 7]]
    assert utils.cumsum(torch.zeros(0), 0, exclusive=True).tolist() == [0]


def test_broadcast_lays_a_vector_along_dim():
    vector, other = torch.arange(2), torch.zeros(2, 2)
    assert utils.broadcast(vector, other, 0).tolist() == [[0, 0], [1, 1]]
    assert utils.broadcast(vector, other, -1).tolist() == [[0, 1], [0, 1]]
    assert utils.broadcast(other, torch.zeros(2, 2, 5), 0).shape == (2, 2, 5)


def test_scatter_add_sizes_its_result_or_updates_out(device):
    src = torch.tensor([[1.0], [2.0], [4.0]], device=device)
    index = torch.tensor([2, 0, 2], device=device, dtype=torch.int32)
    assert utils.scatter_add(src, index, 0).tolist() == [[2], [0], [5]]
    assert utils.scatter_add(src, index, 0, dim_size=torch.tensor(4)).shape == (4, 1)
    assert utils.scatter_add(src[:0], index[:0], 0).shape == (0, 1)
    out = torch.ones_like(src)
    assert utils.scatter_add(src, index, 0, out=out) is out
    assert out.tolist() == [[3], [1], [6]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_do_not_stall(device, dtype):
    src = torch.ones(4096, dtype=dtype, device=device, requires_grad=True)
    total = utils.scatter_add(src, torch.zeros(4096, dtype=torch.int64, device=device))
    total.backward()
    assert total.tolist() == [4096] and total.dtype == dtype
    assert (src.grad == 1).all()


def test_xavier_uniform_is_one_draw_within_glorots_bound():
    weights = torch.nn.Parameter(torch.empty(3, 5, 3))
    utils.xavier_uniform_(weights)
    torch.manual_seed(0)
    assert torch.equal(weights, torch.empty(3, 5, 3).uniform_(-0.5, 0.5))


def test_kernel_sizes_are_padded_in_a_new_list():
    sizes = [3, 1]
    assert utils.list2str(utils.resize_with_last_val(sizes)) == "311"
    assert sizes == [3, 1]
    assert utils.resize_with_last_val(2) == utils.resize_with_last_val((2,)) == [2, 2, 2]
    for sizes in ([], [3] * 4):
        with pytest.raises(ValueError, match="between 1 and 3 values"):
            utils.resize_with_last_val(sizes)


def test_has_nan_inf_names_the_tensor():
    assert utils.has_nan_inf(torch.ones(2), "loss") is None
    with pytest.raises(RuntimeError, match=r"loss .* 1 NaN and 2 Inf"):
        utils.has_nan_inf(torch.tensor([0.0, 1, -1]) / 0, "loss")


def test_the_example_octree():
    octree = utils.build_example_octree()
    assert octree.nnum.tolist() == [1, 8, 64, 16, 16, 16]
    assert octree.nnum_nempty.tolist() == [1, 8, 2, 2, 2, 3]
    assert octree.key(5, nempty=True).tolist() == [0, 24576, 24582]
    assert utils.build_example_octree(3, 1, pt_num=1).features[3].tolist() == [[1, -1]]
