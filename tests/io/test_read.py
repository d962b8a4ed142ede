import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ocnn.io import SUFFIXES, read_fields, read_points
from tests.io import samples
from tests.io.samples import FILES, INTENSITY, MAP_ORIGIN, ROWS, WITH_INTENSITY, XYZ, saved


@pytest.mark.parametrize("name", FILES)
def test_rows_come_in_the_order_of_the_file(file, name):
    assert_array_equal(read_points(file(name)).points, samples.vertices(name))


@pytest.mark.parametrize("name", WITH_INTENSITY)
def test_fields_are_chosen_by_name_in_any_case(file, name):
    cloud = read_points(
        file(name.upper(), FILES[name]), features=["INTENSITY", "z"], labels="Intensity"
    )
    assert (cloud.features.dtype, cloud.labels.dtype) == (torch.float32, torch.int64)
    assert_array_equal(cloud.features, ROWS[:, [3, 2]])
    assert_array_equal(cloud.labels, INTENSITY[:, None])
    assert cloud.normals is None


@pytest.mark.parametrize("name", WITH_INTENSITY)
def test_a_missing_field_lists_those_present(file, name):
    with pytest.raises(ValueError, match=rf"{name}.*'intensty'.*x, y, z, intensity.*Did you mean"):
        read_points(file(name), features="intensty")


@pytest.mark.parametrize("name", WITH_INTENSITY)
def test_read_fields_gives_arrays_that_torch_takes(file, name):
    for values in read_fields(file(name)).values():
        assert torch.from_numpy(values).shape == (5,) and values.flags.writeable


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("big.ply", torch.float32), ("kitti.bin", torch.float32), ("old.las", torch.float64)],
)
def test_coordinates_have_the_precision_of_the_file(file, name, dtype):
    assert read_points(file(name)).points.dtype == dtype


def test_map_coordinates_keep_their_precision(file):
    laz = file("map.laz", samples.las(6, True, origin=MAP_ORIGIN))
    assert_allclose(read_points(laz).points, XYZ + MAP_ORIGIN, rtol=0, atol=1e-8)
    # The header says "float", which would round the northing to half a metre.
    ply = FILES["ascii.ply"].replace(
        b"end_header\n0 0 0", b"end_header\n770500.01 6277550.02 20.03"
    )
    assert_array_equal(read_points(file("map.ply", ply)).points[0], MAP_ORIGIN)


def test_nonfinite_rows_stay_unless_dropped(file):
    path = file("holes.csv", "x,y,z,label\n1,2,3,4\nnan,nan,nan,nan\n5,6,inf,7\n8,9,10,11\n")
    assert read_points(path).npt == 4
    cloud = read_points(path, labels="label", features="z", drop_nonfinite=True)
    assert cloud.labels.tolist() == [[4], [11]] and cloud.features.tolist() == [[3], [10]]
    with pytest.raises(ValueError, match="point 2 has nan in 'label'"):
        read_points(path, labels="label")


def test_normals_are_optional_required_or_skipped(file):
    path = file("normals.csv", "x,y,z,normal_x,NY,Normal Z\n1,2,3,0,1,0\n")
    assert read_points(path).normals.tolist() == [[0, 1, 0]]
    assert read_points(path, normals=False).normals is None
    with pytest.raises(ValueError, match="no field 'nx'"):
        read_points(file("table.csv"), normals=True)


def test_a_field_keeps_its_own_name_when_the_usual_one_is_taken(file):
    path = file("both.csv", "x,y,elevation,z,scalar_label,label\n1,2,3,4,5,6\n")
    cloud = read_points(path, features=["elevation", "scalar_label", "label", "column_3"])
    assert cloud.points.tolist() == [[1, 2, 4]] and cloud.features.tolist() == [[3, 5, 6, 3]]


@pytest.mark.parametrize("newline", [b"\r\n", b"\r"])
def test_a_binary_ply_may_have_other_line_endings_in_its_header(file, newline):
    header, end, body = FILES["little.ply"].partition(b"end_header\n")
    body = b"\n" + body[1:]  # The first value starts with the byte of a line feed.
    path = file("a.ply", (header + end).replace(b"\n", newline) + body)
    assert_allclose(read_points(path).points, XYZ, atol=1e-40)


def test_ply_vertices_may_follow_other_elements_and_have_lists(file):
    header = (
        b"ply\nformat binary_little_endian 1.0\nelement camera 1\nproperty double focal\n"
        b"element vertex 2\nproperty float32 x\nproperty list uint8 int16 seen_by\n"
        b"property float32 y\nproperty float32 z\nend_header\n"
    )
    body = struct.pack("<dfBh2ffB2h2f", 35, 1, 1, 9, 2, 3, 4, 2, 8, 7, 5, 6)
    assert read_points(file("a.ply", header + body)).points.tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("printed", ["1056816", "1.48091464e-39"])
def test_pcd_colours_are_unpacked(file, printed):
    path = file("a.pcd", f"FIELDS x y z rgb\nPOINTS 1\nDATA ascii\n1 2 3 {printed}\n")
    assert read_points(path, features=["r", "g", "b"]).features.tolist() == [[16, 32, 48]]


def test_pcd_padding_is_skipped_and_wide_fields_are_split(file):
    header = b"FIELDS x y z _ h _\nSIZE 4 4 4 1 2 1\nTYPE F F F U I U\nCOUNT 1 1 1 4 2 1\n"
    body = struct.pack("<3f4x2hx", 1, 2, 3, -4, 5) + bytes(100)
    fields = read_fields(file("a.pcd", header + b"WIDTH 1\nDATA binary\n" + body))
    assert {k: v.item() for k, v in fields.items()} == {"x": 1, "y": 2, "z": 3, "h_0": -4, "h_1": 5}


def test_numpy_layouts(file):
    arrays = {
        "coord": XYZ,
        "color": np.full((5, 3), 9),
        "labels": INTENSITY[:, None],
        "pose": np.eye(4),
    }
    fields = read_fields(file("a.npz", saved(np.savez, **arrays, notes=np.array([{}]))))
    assert list(fields) == ["x", "y", "z", "red", "green", "blue", "label"]
    apart = file("b.npz", saved(np.savez, Z=XYZ[:, 2], X=XYZ[:, 0], Y=XYZ[:, 1]))
    assert_array_equal(read_points(apart).points, XYZ)
    fortran = file("c.npy", saved(np.save, np.asfortranarray(ROWS[:, ::-1].astype(">f4"))))
    assert_array_equal(read_points(fortran, columns=["i", "z", "y", "x"]).points, XYZ)


@pytest.mark.parametrize("labels", ["velodyne/0.label", "velodyne/0.LABEL", "labels/0.label"])
def test_a_scan_finds_its_labels(file, labels):
    scan = file("velodyne/0.bin", FILES["kitti.bin"])
    with pytest.raises(ValueError, match=r"no labels: .*0\.label"):
        read_points(scan, labels="label")
    file(labels, (INTENSITY + (3 << 16)).astype("<u4").tobytes())
    cloud = read_points(scan, labels="label", features="instance")
    assert cloud.labels.ravel().tolist() == INTENSITY.tolist() and (cloud.features == 3).all()
    file(labels, bytes(16))
    with pytest.raises(ValueError, match=r"5 points, but .* has 4 labels"):
        read_points(scan, labels="label")


def test_a_renamed_nuscenes_scan_is_not_read_as_kitti(file):
    path = file("scan.bin", FILES["nuscenes.pcd.bin"] * 4)
    with pytest.raises(ValueError, match="nuScenes"):
        read_points(path)
    assert read_points(path, columns=["x", "y", "z", "intensity", "ring"]).npt == 20


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.ply", b"", "empty"),
        ("a.rcp", b"PK", "suffix '.rcp'"),
        ("a.e57", FILES["old.las"], "not an E57 file"),
        ("a.ply", FILES["old.las"], "not a PLY file"),
        ("a.las", FILES["ascii.ply"], "not a LAS or LAZ file"),
        ("a.pcd", FILES["ascii.ply"], "not a whole PCD file"),
        ("a.xyz", FILES["old.las"], "not text"),
        ("a.bin", b"CCB2" + bytes(12), "CloudCompare"),
        ("a.npy", saved(np.save, np.array([{}])), "pickled"),
        ("a.npy", saved(np.save, np.zeros((3, 100))), "transpose"),
        ("a.npy", saved(np.save, np.zeros((5, 2))), "2 column"),
        ("a.npz", saved(np.savez, a=XYZ, b=XYZ), r"\(a, b\) is clearly the coordinates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_wrong_kind_of_file_is_named_with_its_cause(file, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        read_points(file(name, content))


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.laz"):
        read_points(tmp_path / "absent.laz")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        read_points(tmp_path)


def test_columns_must_suit_the_file(file):
    with pytest.raises(ValueError, match="3 columns, but columns= has 4"):
        read_points(file("bare.xyz"), columns=["x", "y", "z", "t"])
    with pytest.raises(ValueError, match="names its own fields"):
        read_points(file("ascii.ply"), columns=["x", "y", "z", "t"])


def test_optional_packages_are_needed_only_by_their_formats(file):
    script = (
        "import sys; sys.modules.update(laspy=None, lazrs=None, lzf=None); import ocnn.io\n"
        "print(ocnn.io.read_points(sys.argv[1]).npt); ocnn.io.read_points(sys.argv[2])"
    )
    command = [sys.executable, "-c", script, file("binary.pcd"), file("old.laz")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "5\n" and 'pip install ".[io]"' in result.stderr


def test_every_sample_has_a_listed_suffix():
    assert all(name.endswith(SUFFIXES) for name in FILES)
