"""Data sets as they are published: side files, folders of arrays, and notes among the points."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ocnn.io import is_point_source, read_fields, read_points, write_labels, write_points
from tests.io.samples import FILES, XYZ, saved


@pytest.mark.parametrize("name", FILES)
def test_a_point_file_is_a_source_even_if_damaged(file, name):
    assert is_point_source(file(name))
    assert is_point_source(file(name, b""))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("scan.txt", "North site\n1 2 3\n", True),
        ("flat.csv", "X,Y\n1,2\n", True),
        ("short_row.csv", "x,y,z\n1,2,3,4\n", True),
        ("prose.xyz", "Not found\n", True),
        ("README.txt", "The origin is at\n500000 4000000 0\n", False),
        ("dales_LICENSE.TXT", "Version 1 2 3\n", False),
        ("notes.txt", "Flown in May.\nAsk the office.\n", False),
        ("classes.csv", "id,name\n2,ground\n", False),
        ("train.txt", "scene0000_00\nscene0001_00\n", False),
        ("station.labels", "1\n2\n", False),
        ("._scan.ply", "resource fork", False),
    ],
)
def test_notes_and_lists_are_told_from_tables(file, name, content, expected):
    assert is_point_source(str(file(name, content))) is expected


def test_the_poses_of_a_kitti_sequence_are_no_points(file):
    poses = file("00/poses.txt", "1 0 0 0.5 0 1 0 0.25 0 0 1 2\n")
    assert is_point_source(poses)
    file("00/velodyne/0.bin", FILES["kitti.bin"])
    assert not is_point_source(poses)


def test_a_folder_of_arrays_is_one_source(file):
    colours = file("room/color.npy", saved(np.save, XYZ))
    assert is_point_source(colours) and not is_point_source(colours.parent)
    file("room/coord.npy", saved(np.save, XYZ))
    assert is_point_source(colours.parent) and not is_point_source(colours)


@pytest.mark.parametrize("name", ["old.las", "new.laz"])
def test_the_withheld_flag_is_a_field(file, name):
    assert read_points(file(name), features="withheld").features[:, 0].tolist() == [0, 1, 0, 1, 0]


TABLE = "".join(f"{x} {y} {z} -900 10 20 30\n" for x, y, z in XYZ)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("newline", "suffix"), [("\n", "labels"), ("\r\n", "LABELS"), ("\r", "labels")]
)
def test_a_table_finds_the_labels_beside_it(file, encoding, newline, suffix):
    file(f"station.{suffix}", newline.join("01238").encode(encoding))
    cloud = read_points(file("station.txt", TABLE), labels="label")
    assert cloud.labels[:, 0].tolist() == [0, 1, 2, 3, 8]
    assert_array_equal(cloud.points, XYZ)


@pytest.mark.parametrize(
    ("labels", "cause"), [("1\n2\n", "5 points, but .* 2 labels"), ("1\n2.5\n", "line 2 is '2.5'")]
)
def test_labels_that_do_not_suit_the_table_are_never_used(file, labels, cause):
    path = file("station.txt", TABLE)
    file("station.labels", labels)
    with pytest.raises(ValueError, match=cause):
        read_points(path, labels="label")
    with pytest.raises(ValueError, match=cause):
        read_fields(path)
    assert_array_equal(read_points(path).points, XYZ)


def test_new_labels_go_where_the_old_ones_were(file, tmp_path):
    source, truth = file("station.txt", TABLE), file("station.labels", "0\n" * 5)
    copy = write_labels(source, tmp_path / "out" / "station.txt", range(5))
    assert copy.read_text() == TABLE and truth.read_text() == "0\n" * 5
    assert copy.with_suffix(".labels").read_text() == "0\n1\n2\n3\n4\n"


def test_new_points_are_not_written_beside_old_labels(file, tmp_path):
    file("a.labels", "0\n" * 5)
    with pytest.raises(ValueError, match=r"old labels in .*a\.labels"):
        write_points(tmp_path / "a.txt", read_points(file("bare.xyz")))


@pytest.fixture
def scene(file):
    arrays = {"coord": XYZ, "color": np.full((5, 3), 9), "normal": -XYZ, "segment": np.arange(5)}
    for name, array in arrays.items():
        path = file(f"room/{name}.npy", saved(np.save, array))
    return path.parent


def test_a_folder_of_arrays_is_read_as_one_cloud(scene):
    cloud = read_points(scene, features="red", labels="label")
    assert_array_equal(cloud.points, XYZ)
    assert_array_equal(cloud.normals, -XYZ)
    assert cloud.labels[:, 0].tolist() == [0, 1, 2, 3, 4] and (cloud.features == 9).all()


def test_the_copy_of_a_folder_is_a_folder_or_a_file(scene, tmp_path):
    copy = write_labels(scene, tmp_path / "out" / "room", [7] * 5)
    assert {path.name for path in copy.iterdir()} == {path.name for path in scene.iterdir()}
    assert np.load(copy / "segment.npy").tolist() == [7] * 5
    assert (
        read_fields(write_labels(scene, tmp_path / "a.ply", [7] * 5))["label"].tolist() == [7] * 5
    )
    for destination in (scene, scene / "labelled.npy"):
        with pytest.raises(ValueError, match="the input"):
            write_labels(scene, destination, [7] * 5)
    assert np.load(scene / "segment.npy").tolist() == [0, 1, 2, 3, 4]


def test_an_array_of_another_length_is_not_left_out_silently(scene):
    np.save(scene / "segment.npy", np.arange(6))
    with pytest.raises(ValueError, match=r"5 points, but its segment\.npy has the shape \(6,\)"):
        read_fields(scene)


def test_an_archive_with_one_unnamed_array_takes_labels(file, tmp_path):
    copy = write_labels(file("a.npz", saved(np.savez, XYZ)), tmp_path / "b.npz", range(5))
    cloud = read_points(copy, labels="label")
    assert_array_equal(cloud.points, XYZ)
    assert cloud.labels[:, 0].tolist() == [0, 1, 2, 3, 4]


def test_a_table_of_points_is_no_note_whatever_its_name(file):
    rows = "1.5,2.5,3.5\n4.5,5.5,6.5\n"
    assert is_point_source(file("licence_area.csv", "x,y,z\n" + rows))
    assert is_point_source(file("copyright_2.txt", rows))
    assert not is_point_source(file("README.txt", "The files look like this:\nx,y,z\n" + rows))
