"""Octrees by brute force, in plain Python, and the inputs that the tests share."""

from fractions import Fraction
from itertools import product
from math import floor

import torch
from hypothesis import strategies as st

from ocnn.octree import Octree, Points, merge_points

KERNELS = ["333", "222", "311", "131", "113", "331", "313", "133"]
OFFSETS = {"1": [0], "2": [0, 1], "3": [-1, 0, 1]}


def key_of(x, y, z, sample):
    digits = zip(*(f"{axis:016b}" for axis in (x, y, z)), strict=True)
    return int(f"{sample:b}" + "".join(map("".join, digits)), 2)


def cells_of(cloud, depth, low=(-1, -1, -1), side=2):
    """The (x, y, z, sample) of each point, in exact arithmetic."""

    def cell(value, start):
        exact = (Fraction(value) - Fraction(start)) / Fraction(side) * 2**depth
        return min(max(floor(exact), 0), 2**depth - 1)

    ids = [0] * cloud.npt if cloud.batch_id is None else cloud.batch_id.flatten().long().tolist()
    return [(*map(cell, p, low), b) for p, b in zip(cloud.points.tolist(), ids, strict=True)]


def expected_level(cloud, depth, full_depth):
    """All nodes of a level and its non-empty ones, each in key order."""
    occupied = set(cells_of(cloud, depth))
    if depth <= full_depth:
        nodes = set(product(*[range(2**depth)] * 3, range(cloud.batch_size)))
    else:
        nodes = {
            (x // 2 * 2 + i, y // 2 * 2 + j, z // 2 * 2 + k, b)
            for x, y, z, b in occupied
            for i, j, k in product((0, 1), repeat=3)
        }
    nempty = nodes if depth < full_depth else occupied
    return [sorted(cells, key=lambda cell: key_of(*cell)) for cells in (nodes, nempty)]


def nodes_of(octree, depth, nempty=False):
    """The (x, y, z, sample) of each node, read from `keys` and `children` alone."""
    nodes = []
    for key, child in zip(
        octree.keys[depth].tolist(), octree.children[depth].tolist(), strict=True
    ):
        digits = f"{key:064b}"
        if child >= 0 or not nempty:
            nodes.append((*(int(digits[16 + i :: 3], 2) for i in range(3)), key >> 48))
    return nodes


def expected_table(octree, depth, kernel="333", stride=1, nempty=False):
    nodes = nodes_of(octree, depth, nempty)
    row = {node: i for i, node in enumerate(nodes)}
    centres = nodes if stride == 1 else nodes_of(octree, depth)[::8]
    offsets = list(product(*(OFFSETS[size] for size in kernel)))
    return [
        [row.get((x + i, y + j, z + k, b), -1) for i, j, k in offsets] for x, y, z, b in centres
    ]


def assert_tables_right(octree, *depths):
    for depth, nempty in product(depths, (False, True)):
        table = octree.get_neigh(depth, nempty=nempty)
        assert table.tolist() == expected_table(octree, depth, nempty=nempty)


def assert_counts_right(octree):
    for nempty, total, by_sample in (
        (False, octree.nnum, octree.batch_nnum),
        (True, octree.nnum_nempty, octree.batch_nnum_nempty),
    ):
        assert total.dtype == by_sample.dtype == torch.int64
        assert total.is_cpu and by_sample.is_cpu
        for depth, keys in enumerate(octree.keys):
            ids = [] if keys is None else [node[3] for node in nodes_of(octree, depth, nempty)]
            assert total[depth] == len(ids)
            assert by_sample[depth].tolist() == [ids.count(b) for b in range(octree.batch_size)]


def assert_same_levels(got, want):
    for name in ("keys", "children"):
        for a, b in zip(getattr(got, name), getattr(want, name), strict=True):
            assert (a is None and b is None) or (a.dtype == b.dtype and a.tolist() == b.tolist())
    assert_counts_right(got)


def random_cloud(count=60, device="cpu"):
    xyz, normals = torch.rand(count, 3) * 1.9 - 0.95, torch.randn(count, 3)
    return Points(xyz, normals, torch.randn(count, 2)).to(device)


def random_batch(device="cpu"):
    return merge_points([random_cloud(count, device) for count in (40, 0, 15)])


def build(cloud, depth=4, full_depth=2, start_depth=0, **box):
    cloud = cloud if isinstance(cloud, Points) else Points(cloud)
    octree = Octree(depth, full_depth, cloud.batch_size, start_depth=start_depth)
    octree.build_octree(cloud, **box)
    return octree


# A lattice, so that duplicates, cell faces, walls and adjacent cells are all common.
_coordinate = st.integers(-32, 32).map(lambda i: i / 32)
_cloud = st.lists(st.tuples(_coordinate, _coordinate, _coordinate), max_size=12).map(
    lambda xyz: Points(torch.tensor(xyz).view(-1, 3), features=torch.arange(len(xyz)).float())
)
samples = st.lists(_cloud, min_size=1, max_size=3)


@st.composite
def settings(draw):
    """(depth, full_depth, start_depth)."""
    depth = draw(st.sampled_from([4, 3, 5, 2, 1, 0]))
    return depth, draw(st.integers(0, min(depth, 2))), draw(st.just(0) | st.integers(0, depth))
