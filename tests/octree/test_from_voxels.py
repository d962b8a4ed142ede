import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocnn import spconv
from ocnn.nn import OctreeConv
from ocnn.octree import Octree
from tests.spconv.oracle import random_tensor
from tests.tolerances import assert_close

CELLS = st.integers(0, 3) | st.integers(0, 65_535)


@given(st.lists(st.tuples(st.integers(0, 2), CELLS, CELLS, CELLS), min_size=1, max_size=20))
def test_each_row_finds_its_own_voxel(rows):
    octree = Octree.from_voxels(torch.tensor(rows))
    x, y, z, sample = octree.xyzb(octree.depth, nempty=True)
    assert len(x) == len(set(rows))
    assert torch.stack([sample, x, y, z], 1)[octree.leaf_of_point].equal(torch.tensor(rows))


def test_a_convolution_equals_the_submanifold_one(device):
    x = random_tensor([9, 5, 7], rows=200, duplicates=6, device=device)
    theirs, ours = spconv.SubMConv3d(3, 2, 3, bias=False), OctreeConv(3, 2, nempty=True)
    ours.load_state_dict({"weights": theirs.weight.flatten(1, 3).permute(1, 2, 0)})
    octree = Octree.from_voxels(x.indices, x.features, batch_size=3)
    out = ours.to(device)(octree.get_input_feature("F", nempty=True), octree, octree.depth)
    assert octree.batch_size == 3
    assert_close(out[octree.leaf_of_point], theirs.to(device)(x).features)


@pytest.mark.parametrize(
    "rows, options, words",
    [
        ([[0.5, 1, 2]], {}, "from_points"),
        ([[1, 2]], {}, r"\(N, 3\) or \(N, 4\)"),
        ([[1, -2, 3]], {}, "from -2"),
        ([[1, 2, 65_536]], {}, "to 65536"),
        ([[1, 2, 8]], {"depth": 3}, "depth 3 has 0 to 7"),
        ([[2, 0, 0, 0]], {"batch_size": 2}, "batch"),
    ],
)
def test_bad_voxels_are_refused(rows, options, words):
    with pytest.raises(ValueError, match=words):
        Octree.from_voxels(rows, **options)
