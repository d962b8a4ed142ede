"""Labelled copies with further float fields, and conversions that leave rows out."""

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ocnn.io import read_fields, write_label_batches, write_labels
from tests.io.samples import FILES, XYZ, text


def check_copies(source, folder, name):
    """The first copy adds the fields, and a copy of that replaces them."""
    before = read_fields(source)
    rng, count = np.random.default_rng(0), len(before["x"])
    for turn in ("added", "replaced"):
        labels, confidence = rng.integers(1, 9, count), rng.random(count, np.float32)
        confidence[1] = np.nan
        floats = {"odds": confidence[::-1], "w" * 32: 1 - confidence}
        copy = folder / turn / name
        source = write_labels(source, copy, labels, "label", confidence=confidence, floats=floats)
        after, name = read_fields(source), source.name
        assert_array_equal(after["label"], labels)
        for field, values in (floats | {"confidence": confidence}).items():
            assert_array_equal(after[field].astype(np.float32), values)
        for field in before.keys() - {"label", "segment"}:
            assert_allclose(after[field], before[field], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith(".bin")])
def test_a_copy_holds_the_confidence(file, tmp_path, name):
    check_copies(file(name), tmp_path, name)


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".pcd", ".npy", ".npz", ".csv"])
def test_a_conversion_holds_the_confidence(file, tmp_path, suffix):
    check_copies(file("a.xyz", text(XYZ)), tmp_path, f"a{suffix}")


def test_labels_beside_a_table_and_in_a_folder_of_arrays_get_a_confidence(file, tmp_path):
    file("a.labels", "1\n" * 5)
    check_copies(file("a.txt", text(XYZ)), tmp_path, "a.txt")
    assert (tmp_path / "replaced" / "a.labels").exists()
    (tmp_path / "room").mkdir()
    np.save(tmp_path / "room" / "coord.npy", XYZ)
    check_copies(tmp_path / "room", tmp_path, "room")


def test_a_confidence_that_has_no_place_is_refused(file, tmp_path):
    las = laspy.create(point_format=6)
    las.add_extra_dim(laspy.ExtraBytesParams("confidence", "u1"))
    las.x, las.y, las.z = XYZ.T
    las.write(tmp_path / "own.las")
    scan = file("a.bin", np.column_stack([XYZ, np.ones(5)]).astype("<f4").tobytes())
    for source, field, count, message in (
        (tmp_path / "own.las", None, 5, "does not hold plain floats"),
        (scan, None, 5, "no place for a confidence"),
        (scan, None, 4, "one number for each of the 5 labels"),
        (scan, "Confidence", 5, "cannot share the field"),
    ):
        copy = tmp_path / "out" / source.name
        with pytest.raises(ValueError, match=message):
            write_labels(source, copy, [1] * 5, field, confidence=[0.5] * count)
        assert not copy.exists()


@pytest.mark.parametrize(
    ("floats", "message"),
    [
        (["a", "Easting"], "cannot replace the coordinate x"),
        (["a", "Classification"], "cannot share the field"),
        (["a", "A"], "two fields would be named 'a'"),
        (["a", "b c"], "cannot name a new field"),
        (["a", "return_number"], "does not hold plain floats"),
        (["a"], "a tuple of the labels, a"),
    ],
)
def test_float_fields_that_would_spoil_the_copy_are_refused(file, tmp_path, floats, message):
    source = write_labels(file("a.xyz", text(XYZ)), tmp_path / "a.las", [1] * 5)
    with pytest.raises(ValueError, match=message):
        write_label_batches(source, tmp_path / "b.las", [([1] * 5,) * 3], floats=floats)
    assert not (tmp_path / "b.las").exists()


def test_more_fields_than_las_can_describe_are_refused(file, tmp_path):
    floats = {f"p{number}": [0.5] * 5 for number in range(342)}
    with pytest.raises(ValueError, match="341 extra fields at most"):
        write_labels(file("a.xyz", text(XYZ)), tmp_path / "a.las", [1] * 5, floats=floats)


def test_rows_without_coordinates_are_dropped_only_on_request_and_only_for_las(file, tmp_path):
    source = file("a.xyz", "0 0 0\nnan 0 0\n1 1 1\n")
    with pytest.raises(ValueError, match="non-finite"):
        write_labels(source, tmp_path / "a.laz", [1, 2, 3])
    with pytest.warns(match="1 rows without coordinates"):
        write_labels(source, tmp_path / "a.laz", [1, 2, 3], drop_nonfinite=True)
    assert list(laspy.read(tmp_path / "a.laz").classification) == [1, 3]
    copy = write_labels(source, tmp_path / "a.ply", [1, 2, 3], drop_nonfinite=True)
    assert read_fields(copy)["label"].tolist() == [1, 2, 3]
