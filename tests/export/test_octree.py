"""The octree that is traced equals the library's. Its code also runs on real tensors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocnn._export.octree import (
    SymbolicOctree,
    below,
    filling_cube,
    in_box,
    on_lattice,
    query_points,
)
from ocnn.octree import Octree
from tests.export.support import scene
from tests.tolerances import assert_close


@given(
    count=st.integers(1, 300),
    depth=st.sampled_from([0, 1, 2, 3, 6, 16]),
    full_depth=st.integers(0, 3),
    has_size=st.booleans(),
    on_faces=st.booleans(),
)
def test_levels_tables_and_signals_are_those_of_from_points(
    count, depth, full_depth, has_size, on_faces
):
    full_depth, cloud = min(full_depth, depth), scene(count, 0.1 * (2**depth - 1), seed=count)
    if on_faces:
        cloud.points = cloud.points.round(decimals=1)
    size = 0.2 if has_size else None
    want = Octree.from_points(cloud, voxel_size=size, depth=depth, full_depth=full_depth)
    if has_size:
        placed = on_lattice(cloud.points, depth, size)
    else:
        placed = filling_cube(cloud.points, depth)
    got = SymbolicOctree(cloud, placed, depth, full_depth, torch.float64)

    assert torch.equal(query_points(placed.position, depth), want.query_points)
    for name in ("leaf_of_point", "nnum", "nnum_nempty", "batch_nnum", "batch_nnum_nempty"):
        assert torch.equal(getattr(got, name), getattr(want, name)), name
    for nempty in (False, True):
        assert_close(*(octree.get_input_feature("NDLPF", nempty) for octree in (got, want)))
        for d in range(depth + 1):
            assert torch.equal(got.key(d, nempty), want.key(d, nempty))
            assert torch.equal(got.get_neigh(d, nempty=nempty), want.get_neigh(d, nempty=nempty))
            assert_close(got.cell_centers(d, nempty), want.cell_centers(d, nempty))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_position_on_any_face_steps_back_to_the_number_before_it(dtype):
    faces = torch.arange(1, 2**16 + 1, dtype=dtype)
    assert torch.equal(below(faces, faces), faces.nextafter(faces - 1))


def test_the_cube_holds_its_last_cell_and_no_more():
    xyz = torch.tensor([[0.4, 0, 0], [3.9, 0, 0], [4, 0, 0]], dtype=torch.float64)
    assert on_lattice(xyz[:2], 3, 0.5).position[1, 0] == 7.8
    with pytest.raises(ValueError, match=r"spans more than 8 cells of 0\.5"):
        on_lattice(xyz, 3, 0.5)

    assert in_box(xyz + 1e-6, 3, (0, 0, 0, 4), "outside").position[2, 0] == 8
    for shift in (1e-3, -1e-3):
        with pytest.raises(ValueError, match="outside"):
            in_box(xyz + shift, 3, (0, 0, 0, 4), "outside")
