import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocnn.octree import key2xyz, xyz2key
from tests.octree.oracle import key_of


@given(st.integers(0, 16), st.data())
def test_keys_round_trip_and_interleave_bits(depth, data):
    axis = st.integers(0, 2**depth - 1)
    cells = data.draw(st.lists(st.tuples(axis, axis, axis, st.integers(0, 32767)), max_size=8))
    xyzb = torch.tensor(cells, dtype=torch.int64).view(-1, 4)
    keys = xyz2key(*xyzb.unbind(1), depth=depth)
    assert keys.tolist() == [key_of(*cell) for cell in cells]
    assert torch.equal(torch.stack(key2xyz(keys, depth), 1), xyzb)


def test_the_last_cell_of_the_last_sample_is_the_largest_int64(device):
    last = torch.tensor([65535], device=device)
    key = xyz2key(last, last, last, 32767)
    assert key.item() == 2**63 - 1
    assert [part.item() for part in key2xyz(key)] == [65535, 65535, 65535, 32767]


def test_coordinates_are_truncated_then_wrapped(device):
    x = torch.tensor([[1.9, -0.9], [-1.0, 17.0]], device=device)
    decoded = key2xyz(xyz2key(x, x, x, depth=4), 4)
    assert decoded[0].tolist() == [[1, 0], [15, 1]]


@pytest.mark.parametrize("make", [np.array, int, lambda v: torch.tensor(v, dtype=torch.uint8)])
def test_arrays_numbers_and_narrow_types_are_encoded(make):
    assert xyz2key(make(1), make(2), make(3), make(5)).item() == 5 << 48 | 29


def test_decoding_reads_whole_groups_of_three_levels():
    assert key2xyz(torch.tensor(2**48 - 1), 4)[0].item() == 63


@pytest.mark.parametrize("b", [32768, -1, torch.tensor([32768])])
def test_a_sample_that_does_not_fit_is_refused(b):
    with pytest.raises(ValueError, match=r"batch index .* 32767"):
        xyz2key(*torch.ones(3, 1), b)


def test_depth_17_is_refused():
    with pytest.raises(ValueError, match="depth must be between 0 and 16"):
        xyz2key(*torch.ones(3, 1), depth=17)
    with pytest.raises(ValueError, match="depth must be between 0 and 16"):
        key2xyz(torch.tensor([0]), 17)
