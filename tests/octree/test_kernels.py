"""The Triton kernels give what the PyTorch path and brute force give."""

import pickle
from contextlib import contextmanager
from itertools import product

import pytest
import torch

from ocnn.octree import Octree, Points, merge_points
from ocnn.octree._cells import UNIT_BOX, grid_of
from ocnn.octree._levels import level_record, rows_of_points
from tests.octree import oracle
from tests.tolerances import assert_close

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

NAN, INF = float("nan"), float("inf")


@contextmanager
def pytorch_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ocnn.nn.octree_conv.DISABLE_TRITON", True)
        yield


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Lists the launches, and poisons fresh memory, so that an element left unwritten shows."""
    from ocnn._runtime import Kernel

    names, launch, new_empty = [], Kernel.__call__, torch.Tensor.new_empty

    def record(kernel, programs, *args):
        names.append(kernel._function.__name__)
        launch(kernel, programs, *args)

    monkeypatch.setattr(Kernel, "__call__", record)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(12345))
    return names


def assert_builds_alike(cloud, depth, full_depth=2, start_depth=0, **box):
    got, want = (Octree(depth, full_depth, cloud.batch_size, "cpu", start_depth) for _ in range(2))
    leaves = got.build_octree(cloud, **box)
    with pytorch_path():
        assert torch.equal(leaves, want.build_octree(cloud, **box))
    oracle.assert_same_levels(got, want)
    assert got.device == want.device
    assert got.points[depth].dtype == want.points[depth].dtype
    assert torch.equal(got.points[depth], want.points[depth])
    for name in ("normals", "features"):
        if (expected := getattr(want, name)[depth]) is not None:
            assert getattr(got, name)[depth].dtype == expected.dtype
            assert_close(getattr(got, name)[depth], expected)
    return got


def lattice_batch(device, counts=(40, 0, 15)):
    """Duplicates, cell faces and both walls are common here."""
    xyz = [torch.randint(-8, 9, (count, 3)) / 8 for count in counts]
    clouds = [Points(p, torch.randn(len(p), 3), torch.randn(len(p), 6)) for p in xyz]
    return merge_points(clouds).to(device)


@pytest.mark.parametrize(
    "settings",
    [(4, 2, 0), (0, 0, 0), (2, 2, 1), (5, 0, 0), (5, 1, 2), (5, 1, 4), (3, 3, 3), (16, 1, 0)],
    ids=str,
)
def test_levels_are_those_of_the_pytorch_path(triton_device, settings):
    assert_builds_alike(lattice_batch(triton_device), *settings)


@pytest.mark.parametrize("depth", [3, 10, 11], ids=["31 bits or fewer", "32 bits", "more"])
def test_many_blocks_of_shuffled_samples(triton_device, depth):
    cloud = lattice_batch(triton_device, (600, 3, 0, 421))[torch.randperm(1024)]
    octree = assert_builds_alike(cloud, depth)
    assert oracle.nodes_of(octree, 3, nempty=True) == oracle.expected_level(cloud, 3, 2)[1]


def test_the_switch_at_run_time_overrides_the_variable(triton_device, launches, monkeypatch):
    monkeypatch.setenv("OCNN_DISABLE_TRITON", "1")
    with pytorch_path():
        octree = oracle.build(oracle.random_batch(triton_device))
    assert launches == []
    monkeypatch.setattr("ocnn.nn.octree_conv.DISABLE_TRITON", False)
    octree.get_neigh(4)
    assert launches == ["_table_kernel"]


def test_a_build_takes_six_kernels_and_a_table_one(triton_device, launches):
    octree = oracle.build(oracle.random_batch(triton_device), depth=7)
    assert launches == ["_encode_kernel", "_count_kernel", "_write_kernel", *["_mean_kernel"] * 3]
    octree.get_neigh(7, nempty=True)
    assert launches[6:] == ["_table_kernel"]
    assert octree.nempty_indices == [None] * 8


@pytest.mark.parametrize(
    ("floats", "ids"),
    [(torch.float64, torch.int64), (torch.float16, torch.uint8), (torch.float32, torch.int32)],
)
def test_other_types_and_strided_views(triton_device, floats, ids):
    table = (torch.rand(71, 8, device=triton_device) * 2 - 1).to(floats)[1:]
    samples = torch.randint(0, 3, (71,), device=triton_device).to(ids)[1:]
    cloud = Points(table[:, :3], table[:, 3:6], table[:, 7:], batch_id=samples, batch_size=3)
    assert_builds_alike(cloud, 2, 1)


def test_map_coordinates_keep_every_digit(triton_device):
    low = [654321.123456789, 5432109.87654321, -12.3]
    steps = torch.randint(0, 2**12, (80, 3)).double() * (100.1 / 2**12)
    cloud = Points(torch.tensor(low, dtype=torch.float64) + steps).to(triton_device)
    assert_builds_alike(cloud, 12, bbmin=low, bbmax=[value + 100.1 for value in low])


def test_strays_are_clamped_and_counted(triton_device):
    xyz = [[1.1, 1.2, 0], [0, -1.3, 0], [1 + 1e-13, 0, 0], [1 + 1e-10, 0, 0], [0, 0, 0.5]]
    cloud = Points(torch.tensor(xyz, dtype=torch.float64)).to(triton_device)
    with pytest.warns(UserWarning, match="3 of 5 points are outside") as caught:
        assert_builds_alike(cloud, 3)
    assert [w.filename for w in caught if w.category is UserWarning] == [__file__] * 2


def test_faulty_points_are_refused(triton_device):
    with pytest.raises(ValueError, match=r"1 of 2 points are outside .* flattened"):
        oracle.build(torch.tensor([[0, -1e30, 0], [0, 0, 0]], device=triton_device))
    xyz = torch.tensor([[NAN, NAN, 0], [0, 0, -INF], [0, 0, 0], [0, 0, 0], [0, 0, 0]])
    with pytest.raises(ValueError, match="2 of 5 points have a NaN"):
        oracle.build(xyz.to(triton_device))
    cloud = Points(torch.zeros(5, 3), batch_id=torch.zeros(5), batch_size=2).to(triton_device)
    cloud.batch_id = torch.tensor([[1], [2], [-1], [0.5], [NAN]], device=triton_device)
    with pytest.raises(ValueError, match="4 values of batch_id"):
        oracle.build(cloud)


def test_gradients_reach_the_features(triton_device):
    cloud = lattice_batch(triton_device)
    cloud.features.requires_grad_()
    octree = Octree(2, batch_size=3)
    leaves = octree.build_octree(cloud)
    octree.get_input_feature("LF").sum().backward()
    assert_close(cloud.features.grad, (1 / leaves.bincount()[leaves, None]).expand(-1, 6))


def test_levels_that_share_a_buffer_are_edited_and_saved_apart(triton_device):
    cloud = oracle.random_cloud(device=triton_device)
    octree = oracle.build(cloud, depth=8)
    with pytorch_path():
        assert len(pickle.dumps(octree)) < 1.1 * len(pickle.dumps(oracle.build(cloud, depth=8)))
    mask = octree.nempty_mask(3)
    octree.children[8].fill_(-1)
    assert octree.nempty_mask(3) is mask


@pytest.mark.parametrize("limit", [0, 2**16], ids=["from the parent", "by search"])
def test_tables_are_those_of_brute_force(triton_device, monkeypatch, limit):
    monkeypatch.setattr("ocnn.octree._levels.neighbors._MAX_NODES_TO_SEARCH", limit)
    octree = oracle.build(lattice_batch(triton_device, (12, 0, 4)), depth=2, full_depth=0)
    oracle.assert_tables_right(octree, 0, 1, 2)
    cases = [("333", 2, True), ("333", 2, False), ("222", 1, True), ("311", 1, False)]
    for case in (*cases, ("131", 2, True), ("313", 1, True)):
        assert octree.get_neigh(2, *case).tolist() == oracle.expected_table(octree, 2, *case)


def test_a_sparse_table_from_the_parent_equals_that_of_pytorch(triton_device, monkeypatch):
    """Several programs, each with several turns, and with more empty nodes than non-empty ones."""
    monkeypatch.setattr("ocnn.octree._levels.neighbors._MAX_NODES_TO_SEARCH", 0)
    points, depth = (150, 3) if triton_device.type == "cpu" else (300_000, 7)
    octree = oracle.build((torch.rand(points, 3) * 2 - 1).to(triton_device), depth=depth)
    got = octree.get_neigh(depth, nempty=True)
    with pytorch_path():
        want = pickle.loads(pickle.dumps(octree.cpu())).get_neigh(depth, nempty=True)
    assert torch.equal(got.cpu(), want)


def test_tables_at_the_walls_of_the_deepest_level(triton_device):
    xyz = torch.tensor([[-1, -1, -1], [1, 1, 1], [0, 0, 0], [-1e-5, -1e-5, 0], [1, -1, 1]])
    octree = oracle.build(xyz.to(triton_device), depth=16, start_depth=16)
    oracle.assert_tables_right(octree, 16)


def test_a_level_without_nodes(triton_device):
    octree = oracle.build(torch.zeros(0, 3, device=triton_device))
    assert octree.get_neigh(4, nempty=True).shape == (0, 27)
    assert octree.search_xyzb(torch.zeros(2, 4, device=triton_device), 4).tolist() == [-1, -1]


@pytest.mark.parametrize("nempty", [False, True])
def test_searches_find_what_the_pytorch_path_finds(triton_device, nempty):
    cloud = lattice_batch(triton_device)
    octree = Octree(3, batch_size=3)
    leaves = octree.build_octree(cloud)
    level, grid = level_record(octree, 3), grid_of(UNIT_BOX, 3)
    own = torch.cat([cloud.points, cloud.batch_id], 1)
    odd = [[NAN, 0, 0, 0], [INF, 1, 1, 0], [0, 0, 0, -1], [0, 0, 0, 65536], [0, 0, 0, 2.5]]
    query = torch.cat([own, own * 1.5, own * 9, own.new_tensor(odd), torch.randn(150, 4).to(own)])
    keys = torch.cat([octree.keys[3], octree.keys[2], -octree.keys[3]]).view(2, -1).t()

    def search_all():
        return [
            octree.search_key(keys, 3, nempty),
            octree.search_xyzb(query, 3, nempty),
            octree.search_xyzb((own * 9).long(), 3, nempty),
            *(rows_of_points(level, query, grid, nempty, c) for c in (False, True)),
        ]

    with pytorch_path():
        expected = search_all()
    for got, want in zip(search_all(), expected, strict=True):
        assert got.dtype == want.dtype and torch.equal(got, want)
    assert torch.equal(rows_of_points(level, own, grid, True, False), leaves)


def test_input_features_are_those_of_the_pytorch_path(triton_device, launches):
    octree = oracle.build(lattice_batch(triton_device, (9, 5)), depth=3)
    for letters, nempty in product(["NDLPF", "D", "PF", "NL"], (False, True)):
        launches.clear()
        got = octree.get_input_feature(letters, nempty)
        assert launches == ["_input_kernel"]
        with pytorch_path():
            assert_close(got, octree.get_input_feature(letters, nempty))
