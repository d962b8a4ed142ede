"""PCD as ROS and PCL write it, and as they expect it."""

import struct

import lzf
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ocnn.io import read_fields, read_points, write_labels, write_points
from ocnn.octree import Points
from tests.io.samples import MAP_ORIGIN, XYZ

ROS_HEADER = (
    b"FIELDS x y z _ ring _ t\nSIZE 4 4 4 1 1 1 8\nTYPE F F F U U U U\nCOUNT 1 1 1 4 1 0 1\n"
    b"WIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA "
)
NANOSECONDS = 1_700_000_000_123_456_789


def compressed(raw):
    stored = lzf.compress(raw, 100)
    return b"binary_compressed\n" + struct.pack("<II", len(stored), len(raw)) + stored


ROS_BODIES = {
    "ascii": b"ascii\n1 2 3 0 0 0 0 7 %d\n" % NANOSECONDS,
    "binary": b"binary\n" + struct.pack("<3f4xBQ", 1, 2, 3, 7, NANOSECONDS),
    "compressed": compressed(struct.pack("<3f4xBQ", 1, 2, 3, 7, NANOSECONDS)),
    "compressed without padding": compressed(struct.pack("<3fBQ", 1, 2, 3, 7, NANOSECONDS)),
}


def declared_types(path):
    lines = path.read_bytes().partition(b"\nDATA")[0].decode().splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines}
    return dict(zip(rows["FIELDS"], map(str.__add__, rows["TYPE"], rows["SIZE"]), strict=True))


@pytest.mark.parametrize("body", ROS_BODIES)
def test_the_padding_and_timestamps_of_ros(file, tmp_path, body):
    path = file("a.pcd", ROS_HEADER + ROS_BODIES[body])
    expected = {"x": 1, "y": 2, "z": 3, "ring": 7, "t": NANOSECONDS}
    assert {name: values.item() for name, values in read_fields(path).items()} == expected
    copy = read_fields(write_labels(path, tmp_path / "b.pcd", [4]))
    assert {name: values.item() for name, values in copy.items()} == expected | {"label": 4}


def test_a_colour_printed_as_nan_is_not_invented(file):
    path = file("a.pcd", "FIELDS x y z rgb\nPOINTS 2\nDATA ascii\n1 2 3 1056816\n4 5 6 nan\n")
    colours = read_points(path, features=["r", "g", "b"]).features
    assert_array_equal(colours, [[16, 32, 48], [np.nan] * 3])


@pytest.mark.filterwarnings("error")
def test_fields_get_the_types_of_pcl(file, tmp_path):
    source = file("a.csv", "x,y,z,nx,ny,nz,intensity,r,g,b\n0.5,1,2,0,0.6,0.8,310,16,32,48\n")
    copy = write_labels(source, tmp_path / "a.pcd", [6])
    floats = ["x", "y", "z", "normal_x", "normal_y", "normal_z", "intensity", "rgb"]
    assert declared_types(copy) == dict.fromkeys(floats, "F4") | {"label": "U4"}
    row = struct.unpack("<7f2I", copy.read_bytes()[-36:])
    assert_allclose(row, [0.5, 1, 2, 0, 0.6, 0.8, 310, 6, 0x102030], rtol=0, atol=1e-7)


def test_values_that_those_types_would_change_keep_their_own(tmp_path):
    cloud = Points(torch.tensor(XYZ + MAP_ORIGIN), labels=torch.full((5,), -1))
    with pytest.warns(UserWarning, match="8 bytes.*PCL"):
        write_points(tmp_path / "a.pcd", cloud)
    assert declared_types(tmp_path / "a.pcd") == dict.fromkeys("xyz", "F8") | {"label": "I4"}
