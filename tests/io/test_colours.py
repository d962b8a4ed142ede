"""A conversion puts colours in the range that the new format's readers expect."""

import struct

import laspy
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ocnn.io import read_fields, write_labels, write_points
from ocnn.octree import Points
from tests.io.samples import XYZ, saved, text

LEVELS = np.array([[255, 0, 51], [0, 255, 102], [1, 2, 3], [128, 127, 254], [0, 0, 0]])
RGB = ["red", "green", "blue"]


def las(levels):
    data = laspy.create(point_format=3)
    data.x, data.y, data.z = XYZ.T
    data.red, data.green, data.blue = levels.T
    return saved(data.write)


SOURCES = {
    "16_bits.las": las(LEVELS * 257),
    "8_bits.las": las(LEVELS),
    "fractions.obj": text(np.c_[XYZ, LEVELS / 255], prefix="v "),
    "bytes.xyz": text(np.c_[XYZ, LEVELS]),
    "fractions.npz": saved(np.savez, points=XYZ, colors=LEVELS / 255),
}


def las_colours(path):
    data = laspy.read(path)
    return np.c_[data.red, data.green, data.blue] / 257


def ply_colours(path):
    header, _, body = path.read_bytes().partition(b"end_header\n")
    types = {"double": "<f8", "float": "<f4", "uchar": "u1", "char": "i1", "ushort": "<u2"}
    lines = [line.split() for line in header.decode().splitlines()]
    scalars = [line[1:] for line in lines if line[0] == "property" and line[1] != "list"]
    assert ["uchar", "red"] in scalars
    rows = np.frombuffer(body, [(name, types.get(kind, "<i4")) for kind, name in scalars], 5)
    return np.column_stack([rows[name] for name in RGB])


def pcd_colours(path):
    header, _, body = path.read_bytes().partition(b"DATA binary\n")
    assert b" rgb\nSIZE" in header
    rows = struct.iter_unpack(f"<{len(body) // 5 - 4}x3Bx", body)
    return [row[::-1] for row in rows]


ORACLES = {
    ".laz": las_colours,
    ".ply": ply_colours,
    ".pcd": pcd_colours,
    ".xyzrgb": lambda path: np.loadtxt(path)[:, 3:6] * 255,
}


@pytest.mark.parametrize(
    ("name", "suffix"),
    [(n, s) for n in SOURCES for s in ORACLES if not (n.endswith(".las") and s == ".laz")],
)
def test_a_conversion_keeps_the_brightness(file, tmp_path, name, suffix):
    copy = write_labels(file(name, SOURCES[name]), tmp_path / f"copy{suffix}", range(5))
    assert_allclose(ORACLES[suffix](copy), LEVELS, atol=0.01)


@pytest.mark.parametrize(("suffix", "top"), [(".las", 255), (".ply", 1), (".pcd", 65535)])
def test_write_points_keeps_colours_of_another_range_and_says_so(tmp_path, suffix, top):
    colours = torch.tensor(LEVELS * top / 255, dtype=torch.float32)
    with pytest.warns(UserWarning, match=f"stay within {top}\\."):
        write_points(
            tmp_path / f"a{suffix}", Points(torch.rand(5, 3), features=colours), features=RGB
        )
    assert_array_equal(read_fields(tmp_path / f"a{suffix}")["blue"], colours[:, 2])


def test_one_obj_vertex_without_a_colour_leaves_the_others_theirs(file):
    fields = read_fields(file("a.obj", "v 0 0 0 1 0.5 0\nv 1 2 3\n"))
    assert_array_equal(fields["green"], [0.5, np.nan])
    assert fields["z"].tolist() == [0, 3]
