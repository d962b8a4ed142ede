from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocnn.octree import Octree, init_octree, merge_points, xyz2key
from ocnn.octree._levels.neighbors import neighbor_table
from ocnn.octree._levels.store import follows_parent
from tests.octree import oracle
from tests.octree.oracle import KERNELS, build, expected_table, nodes_of, random_batch


@given(oracle.samples, oracle.settings(), st.sampled_from(KERNELS), st.booleans())
def test_tables_equal_brute_force(samples, settings, kernel, nempty):
    octree = build(merge_points(samples), *settings)
    for depth in range(octree.start_depth, octree.depth + 1):
        for stride in (1, 2) if depth else (1,):
            table = octree.get_neigh(depth, kernel, stride, nempty)
            assert table.tolist() == expected_table(octree, depth, kernel, stride, nempty)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("start_depth", [0, 3], ids=["from_parent", "by_search"])
def test_every_table_is_contiguous_int32_and_cached(device, kernel, start_depth):
    octree = build(random_batch(device), 3, 2, start_depth)
    assert follows_parent(octree, 3) == (start_depth == 0)
    for options in product([kernel], (1, 2), (False, True)):
        table = neighbor_table(octree, 3, *options)
        assert table.tolist() == expected_table(octree, 3, *options)
        assert table.dtype == torch.int32 and table.is_contiguous()
        assert neighbor_table(octree, 3, *options) is table
        assert octree.get_neigh(3, *options).dtype == torch.int64


@pytest.mark.parametrize("start_depth", [0, 16])
def test_opposite_walls_are_not_neighbours_at_depth_16(device, start_depth):
    corners = torch.tensor(list(product((-1.0, 0.0, -1e-5, 1.0), repeat=3)), device=device)
    oracle.assert_tables_right(build(corners, 16, 1, start_depth), 16)


@pytest.mark.parametrize("start_depth", [0, 4])
def test_reading_an_octree_never_needs_a_value_on_the_host(start_depth):
    # Meta tensors have no values, so whatever would synchronise a GPU raises on them.
    octree = build(random_batch(), 4, 2, start_depth)
    meta = octree.to("meta")
    query = torch.zeros(5, 4, dtype=torch.int64)
    for read in (
        lambda o: o.get_neigh(4, "333", 1, True),
        lambda o: o.get_neigh(4, "133", 2, False),
        lambda o: o.batch_id(4, True),
        lambda o: o.xyzb(4, True)[0],
        lambda o: o.get_input_feature("NDLPF"),
        lambda o: o.search_xyzb(query.to(o.device), 4, True),
    ):
        assert read(meta).is_meta and read(meta).shape == read(octree).shape


def test_neighs_holds_the_levels_that_were_asked_for():
    octree = build(random_batch())
    assert octree.neighs == [None] * 5
    octree.construct_neigh_by_search(3)
    assert [table is not None for table in octree.neighs] == [False, False, False, True, False]
    octree.construct_all_neigh()
    assert octree.neighs[0] is None
    assert octree.neighs[4].dtype == torch.int64
    assert octree.neighs[4].tolist() == expected_table(octree, 4)
    octree.neighs[4] = None
    assert octree.neighs[4] is None
    octree.neighs = tables = [None] * 5
    assert octree.neighs is tables


def test_remapping_gives_the_nempty_table_in_place(device):
    octree = build(random_batch(device))
    table = octree.get_neigh(4)[octree.nempty_mask(4)]
    assert octree.remap_nempty_neigh(table, 4) is table
    assert (
        table.tolist()
        == octree.nempty_neigh(4).tolist()
        == expected_table(octree, 4, "333", 1, True)
    )


def test_lookup_tables_describe_the_neighbours(device):
    octree = init_octree(2, 2, device=device)
    by_parent = octree.neighs[1][:, octree.lut_parent] * 8 + octree.lut_child
    assert by_parent.flatten(0, 1).clamp(min=-1).tolist() == expected_table(octree, 2)
    assert set(octree.lut_kernel) == set(KERNELS) - {"333"}
    for kernel, columns in octree.lut_kernel.items():
        assert octree.neighs[2][:, columns].tolist() == expected_table(octree, 2, kernel)


@pytest.mark.parametrize("nempty", [False, True])
def test_search_finds_exactly_the_nodes(device, nempty):
    octree = build(random_batch(device), 3)
    row = {node: i for i, node in enumerate(nodes_of(octree, 3, nempty))}
    cells = list(product(range(8), range(8), range(8), (-1, 0, 1, 2, 3, 65536)))
    query, expected = torch.tensor(cells, device=device), [row.get(cell, -1) for cell in cells]
    assert octree.search_xyzb(query, 3, nempty).tolist() == expected
    assert octree.search_xyzb(query.cpu().numpy(), 3, nempty).tolist() == expected
    assert octree.search_xyzb(query + 0.0, 3, nempty).dtype == torch.int64
    keys = xyz2key(*query[1::6].T, depth=3).view(8, 64)
    assert octree.search_key(keys, 3, nempty).flatten().tolist() == expected[1::6]


def test_a_non_finite_query_finds_nothing(device):
    query = torch.tensor([[torch.nan, 0, 0, 0], [0, torch.inf, 0, 0], [0, 0, 0, 0]], device=device)
    assert init_octree(2, device=device).search_xyzb(query, 2).tolist() == [-1, -1, 0]


def test_search_in_an_empty_level_finds_nothing(device):
    octree = build(torch.zeros(0, 3, device=device))
    assert octree.search_key(torch.tensor([0, 5], device=device), 4, True).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda o: o.get_neigh(4, "555"), ValueError, "kernel must be one of"),
        (lambda o: o.get_neigh(4, [3, 3, 3]), ValueError, "kernel must be one of"),
        (lambda o: o.get_neigh(4, stride=3), ValueError, "stride must be 1 or 2"),
        (lambda o: o.get_neigh(0, stride=2), ValueError, "past the root"),
        (lambda o: o.get_neigh(-1), ValueError, "past the root"),
        (lambda o: o.get_neigh(5), ValueError, r"depth 5: the built depths are \[0, 1, 2, 3, 4\]"),
        (lambda o: Octree(4).construct_all_neigh(), ValueError, "call build_octree"),
        (lambda o: Octree(4).xyzb(4), ValueError, "call build_octree"),
        (lambda o: build(random_batch(), 4, 2, 3).key(2), ValueError, "lower start_depth"),
        (lambda o: o.search_xyzb(torch.zeros(5, 3), 4), ValueError, r"shape \(N, 4\)"),
        (lambda o: o.search_key(torch.zeros(5), 4), TypeError, "int64 keys"),
        (lambda o: o.to("meta").search_key(torch.tensor([0]), 4), ValueError, "device"),
    ],
)
def test_bad_requests_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(build(random_batch()))
