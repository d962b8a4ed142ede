"""A geometry's table, and what it says may be assumed of that table, against brute force."""

from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from ocnn._geometry import Geometry
from ocnn.octree._levels import level_record
from ocnn.octree._levels.neighbors import level_table
from tests.conv.oracle import make_octree

OCTREE = make_octree((60, 30), 3)


def axes(largest):
    return st.tuples(*[st.integers(1, largest)] * 3)


@given(axes(5), axes(2) | st.just((1, 1, 1)), st.booleans())
def test_a_table_and_its_symmetry(size, dilation, nempty):
    geometry = Geometry.centred(size, 1, dilation)
    table = level_table(level_record(OCTREE, 3), geometry, nempty).tolist()
    cells = list(zip(*(axis.tolist() for axis in OCTREE.xyzb(3, nempty)), strict=True))
    rows = {cell: row for row, cell in enumerate(cells)}
    steps = [
        [(i - (k - 1) // 2) * d for i in range(k)] for k, d in zip(size, dilation, strict=True)
    ]
    offsets = list(product(*steps))
    assert table == [
        [rows.get((x + i, y + j, z + k, sample), -1) for i, j, k in offsets]
        for x, y, z, sample in cells
    ]
    assert geometry.is_symmetric == (offsets[::-1] == [(-i, -j, -k) for i, j, k in offsets])
