import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocnn._support.tensors import find_true_by_rank
from ocnn.octree import Octree, Points, merge_octrees, merge_points
from tests.octree import oracle
from tests.octree.oracle import build, cells_of, nodes_of, random_batch, random_cloud
from tests.tolerances import assert_close

pytestmark = pytest.mark.filterwarnings("error:.*outside the box")


def assert_levels_right(octree, cloud):
    for depth in range(octree.depth + 1):
        if depth < octree.start_depth:
            assert octree.keys[depth] is None and octree.children[depth] is None
            continue
        nodes, nempty = oracle.expected_level(cloud, depth, octree.full_depth)
        rank = {node: i for i, node in enumerate(nempty)}
        assert octree.keys[depth].tolist() == [oracle.key_of(*node) for node in nodes]
        assert octree.children[depth].tolist() == [rank.get(node, -1) for node in nodes]
        assert octree.children[depth].dtype == torch.int32
    oracle.assert_counts_right(octree)


def assert_exact_cells(cloud, depth, low=(-1, -1, -1), side=2, **box):
    octree = Octree(depth, batch_size=cloud.batch_size)
    leaf_of_point = octree.build_octree(cloud, **box)
    leaves = nodes_of(octree, depth, True)
    assert [leaves[i] for i in leaf_of_point.tolist()] == cells_of(cloud, depth, low, side)
    return octree


@given(oracle.samples, oracle.settings())
def test_levels_equal_brute_force(samples, settings):
    cloud = merge_points(samples)
    assert_levels_right(build(cloud, *settings), cloud)


@pytest.mark.parametrize("settings", [(5, 2, 0), (2, 2, 0), (5, 1, 3), (16, 1, 0), (0, 0, 0)])
def test_levels_are_built_on_the_device_of_the_points(device, settings):
    cloud = random_batch(device)
    octree = build(cloud, *settings)
    assert octree.device == octree.keys[-1].device == cloud.device
    assert_levels_right(octree, cloud)


@given(oracle.samples, oracle.settings())
def test_a_batch_equals_its_samples_merged(samples, settings):
    whole = build(merge_points(samples), *settings)
    merged = merge_octrees([build(sample, *settings) for sample in samples])
    oracle.assert_same_levels(merged, whole)
    assert torch.equal(merged.get_input_feature("PF"), whole.get_input_feature("PF"))


@given(oracle.samples, oracle.settings(), st.data())
def test_the_order_of_points_does_not_matter(samples, settings, data):
    cloud = merge_points(samples)
    order = data.draw(st.permutations(range(cloud.npt)))
    ordered, shuffled = build(cloud, *settings), build(cloud[list(order)], *settings)
    oracle.assert_same_levels(shuffled, ordered)
    assert torch.equal(shuffled.get_input_feature("PF"), ordered.get_input_feature("PF"))


@given(st.lists(st.booleans()))
def test_the_gpu_way_to_find_true_entries(flags):
    found = find_true_by_rank(torch.tensor(flags, dtype=torch.bool), sum(flags))
    assert found.tolist() == [i for i, flag in enumerate(flags) if flag]


def test_leaves_hold_means_and_unit_normals(device):
    cloud = random_cloud(300, device)
    octree = build(cloud, 2)
    cells = cells_of(cloud, 2)
    member = [[cell == leaf for cell in cells] for leaf in nodes_of(octree, 2, True)]
    member = torch.tensor(member, dtype=torch.float64, device=device)
    mean = member / member.sum(1, keepdim=True)
    normals = member @ cloud.normals.double()
    assert_close(octree.points[2], mean @ (cloud.points.double() + 1) * 2)
    assert_close(octree.normals[2], normals / normals.norm(dim=1, keepdim=True))
    assert_close(octree.features[2], mean @ cloud.features.double())


def test_signals_have_first_and_second_derivatives(device):
    def signals(points, normals, features):
        return build(Points(points, normals, features), 1, 1).get_input_feature("NDLPF")

    cloud = random_cloud(10, device)
    inputs = [x.double().requires_grad_() for x in (cloud.points, cloud.normals, cloud.features)]
    assert torch.autograd.gradcheck(signals, inputs, fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(signals, inputs, fast_mode=True, nondet_tol=1e-12)


def test_building_repeats_bit_for_bit_and_keeps_its_input(device):
    cloud = random_cloud(5000, device)
    cloud.points = cloud.points.double()
    before = cloud.points.clone()
    first, second = (build(cloud, 2).get_input_feature("NPF") for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(cloud.points, before)


@pytest.mark.gpu
def test_the_host_waits_once_for_a_whole_batch():
    cloud = random_batch("cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            octree = build(cloud, 8)
            octree.get_input_feature("ND")
            octree.get_neigh(8, nempty=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_cells_are_exact_for_every_type(device, dtype):
    below_one = torch.nextafter(torch.ones(1, 3, dtype=dtype), torch.zeros(1, 3, dtype=dtype))
    walls = torch.tensor([[-1, 0, 1], [1, 1, 1], [-(2**-14), 0.5, 0]], dtype=dtype)
    xyz = torch.cat([random_cloud().points.to(dtype), walls, below_one]).to(device)
    octree = assert_exact_cells(Points(xyz), 16)
    # The mean stays inside its cell, so the offset from the centre has the right sign.
    assert octree.points[16].long().tolist() == [list(n[:3]) for n in nodes_of(octree, 16, True)]


@pytest.mark.parametrize("make", [list, np.array, lambda v: torch.tensor(v, dtype=torch.float64)])
def test_map_coordinates_keep_their_precision(device, make):
    low = [500000.123, 4200000.456, 80.0]
    xyz = torch.rand(50, 3, dtype=torch.float64) * 30 + torch.tensor(low, dtype=torch.float64)
    high = [low[0] + 30, low[1] + 30, 144.0]
    cloud = Points(xyz.to(device))
    assert_exact_cells(cloud, 12, low, 64, bbmin=make(low), bbmax=make(high))


def test_integer_points_on_cell_faces_of_an_odd_box(device):
    xyz = (torch.arange(33, device=device) * 49)[:, None].expand(-1, 3)
    assert_exact_cells(Points(xyz), 5, (0, 0, 0), 49 * 32, bbmin=0, bbmax=49 * 32)


def test_a_box_from_the_points_themselves_gives_no_warning():
    cloud = Points(torch.randn(50, 3, dtype=torch.float64) * 1e3)
    with warnings.catch_warnings(action="error"):
        low, high = cloud.bbox()
        octree = build(cloud, bbmin=low, bbmax=high)
    assert max(max(node[:3]) for node in nodes_of(octree, 4, True)) == 15


def test_points_outside_go_to_the_wall_with_a_warning_at_the_caller(device):
    xyz = torch.tensor([[1.45, 0, 0], [0, -1.01, 1.1], *[[0.3, 0.3, 0.3]] * 3], device=device)
    with pytest.warns(UserWarning, match="2 of 5 points are outside the box") as caught:
        assert_exact_cells(Points(xyz), 4)
    assert caught[0].filename == __file__


def test_a_cloud_that_would_be_flattened_is_refused(device):
    inside = torch.rand(500, 3, device=device) * 2 - 1
    one_far = torch.cat([inside, inside.new_tensor([[0, -1.6, 0]])])
    for xyz in (inside * 2, inside * 40, inside.double() + 5e6):
        with pytest.raises(ValueError, match=r"flattened onto its faces; use Octree\.from_points"):
            build(Points(xyz))
    augmented = (torch.nn.functional.normalize(inside) + 0.125) * 1.25
    for xyz in (one_far, inside * 1.45, augmented):
        with pytest.warns(UserWarning, match="moved to its faces"):
            assert_exact_cells(Points(xyz), 4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_point_is_refused_and_the_octree_survives(device, value):
    cloud = random_cloud(9, device)
    octree, broken = build(cloud), cloud.points.clone()
    broken[3, 1] = value
    with pytest.raises(ValueError, match="1 of 9 points have a NaN or infinite"):
        octree.build_octree(Points(broken))
    assert_levels_right(octree, cloud)


@pytest.mark.parametrize("dtype", [torch.uint8, np.uint16, torch.float16, torch.bfloat16])
def test_narrow_features_are_averaged_without_overflow(device, dtype):
    colours = [[200], [100]] * 2000
    is_torch = isinstance(dtype, torch.dtype)
    colours = torch.tensor(colours, device=device).to(dtype) if is_torch else dtype(colours)
    octree = build(Points(torch.zeros(4000, 3, device=device), features=colours))
    assert octree.get_input_feature("F", True).tolist() == [[150.0]]


def test_an_empty_cloud_has_no_leaves(device):
    cloud = random_cloud(0, device)
    octree = build(cloud)
    assert_levels_right(octree, cloud)
    assert octree.get_input_feature("NDF").shape == (0, 6)
    assert octree.get_neigh(4).shape == (0, 27)
    assert octree.get_neigh(3, "222", 2, True).shape == (0, 8)


def test_the_largest_batch_at_the_largest_depth(device):
    xyz, ids = torch.ones(2, 3, device=device), torch.tensor([32767, 0], device=device)
    octree = build(Points(xyz, batch_id=ids, batch_size=32768), 16, 0)
    assert octree.key(16, True).tolist() == [2**48 - 1, 2**63 - 1]
    assert octree.batch_nnum_nempty[16, [0, 1, -1]].tolist() == [1, 0, 1]


def test_a_second_build_leaves_nothing_of_the_first():
    octree, cloud = build(random_cloud()), Points(random_cloud(20).points)
    octree.construct_all_neigh()
    oracle.assert_tables_right(octree, 4)
    octree.build_octree(cloud)
    assert_levels_right(octree, cloud)
    assert octree.normals[4] is None and octree.neighs[4] is None
    oracle.assert_tables_right(octree, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"depth": 17}, "depth must be between 0 and 16"),
        ({"depth": 1}, "full_depth .* between 0 and 1"),
        ({"depth": 4, "start_depth": 5}, "start_depth"),
        ({"depth": 4, "batch_size": 0}, "batch_size"),
        ({"depth": 4, "batch_size": 32769}, "batch_size"),
        ({"depth": 12, "full_depth": 10}, "lower full_depth"),
        ({"depth": 8, "full_depth": 8, "batch_size": 64}, "lower full_depth"),
    ],
)
def test_settings_past_a_limit_are_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        Octree(**arguments)


def test_arguments_of_the_wrong_type_are_refused():
    with pytest.raises(TypeError, match="depth must be an integer"):
        Octree(4.5)
    with pytest.raises(TypeError, match=r"wrap it as Points\(xyz\)"):
        Octree(4).build_octree(torch.zeros(5, 3))


@pytest.mark.parametrize("box", [(1, -1), (0, 0), (0, torch.inf), (torch.nan, 1), ([0, 0], 1)])
def test_a_bad_box_is_refused(box):
    with pytest.raises(ValueError, match=r"bbmin"):
        Octree(4).build_octree(random_cloud(), *box)


def test_batches_that_do_not_add_up_are_refused(device):
    with pytest.raises(ValueError, match=r"Octree\(..., batch_size=3\)"):
        Octree(4).build_octree(random_batch(device))
    with pytest.raises(ValueError, match="no batch_id"):
        build(Points(torch.zeros(4, 3, device=device), batch_size=2))
    cloud = random_batch(device)
    cloud.batch_id[:3, 0] = torch.tensor([-1, 0.5, 3])
    with pytest.raises(ValueError, match="3 values of batch_id"):
        build(cloud)
