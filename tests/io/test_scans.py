"""A `.bin` scan has no header, so what its suffix implies is checked against its values."""

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ocnn.io import read_fields, read_points, write_labels, write_points
from ocnn.octree import Points
from tests.io.samples import FILES, ROWS, XYZ


def sweep(count, seed=0):
    """x, y, z, reflectance and ring of a spinning scanner whose beams fire high and low in turn."""
    rng, ring = np.random.default_rng(seed), np.arange(count) % 32
    azimuth = np.arange(count) * 2 * np.pi / count
    pitch = np.radians(-30 + ring // 2 * 1.33 + ring % 2 * 21.3)
    reach = np.minimum(rng.uniform(5, 60, count), 1.8 / np.sin(-pitch).clip(1e-3))
    flat = reach * np.cos(pitch)
    xyz = [flat * np.cos(azimuth), flat * np.sin(azimuth), reach * np.sin(pitch)]
    return np.column_stack([*xyz, rng.random(count), ring])


def room(count, width, seed):
    """x, y and z, and then colours, normals and a label for as far as `width` goes."""
    rng = np.random.default_rng(seed)
    parts = [rng.random((count, 3)) * 10, rng.integers(0, 256, (count, 3))]
    parts += [rng.uniform(-1, 1, (count, 3)), rng.integers(0, 13, (count, 1))]
    return np.hstack(parts)[:, :width]


def save(folder, name, rows, dtype="<f4"):
    rows.astype(dtype).tofile(folder / name)
    return folder / name


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    count=st.integers(1, 3000),
    factor=st.sampled_from([1, 12]),
    width=st.sampled_from([4, 5]),
    seed=st.integers(0, 99),
)
def test_a_scan_of_the_usual_width_is_read(tmp_path_factory, count, factor, width, seed):
    rows = sweep(count * factor, seed)[:, :width].astype("f4")
    path = save(tmp_path_factory.mktemp("scan"), "a.bin" if width == 4 else "a.pcd.bin", rows)
    assert_array_equal(read_points(path).points, rows[:, :3])


@pytest.mark.parametrize("count", [200, 20_000])
@pytest.mark.parametrize("width", range(3, 11))
@pytest.mark.parametrize(("name", "usual"), [("a.bin", 4), ("a.pcd.bin", 5)])
def test_another_width_is_refused_until_the_columns_are_named(tmp_path, count, width, name, usual):
    rows = room(count, width, seed=width).astype("f4")
    path = save(tmp_path, name, rows)
    if width != usual:
        with pytest.raises(ValueError, match=r"columns=.*data\.columns"):
            read_points(path)
    columns = [*"xyzabcdefg"][:width] if width != usual else None
    assert_array_equal(read_points(path, columns=columns).points, rows[:, :3])


def test_a_sweep_without_reflectance_is_refused_with_its_width(tmp_path):
    with pytest.raises(ValueError, match="rows of 3"):
        read_points(save(tmp_path, "a.bin", sweep(4000)[:, :3]))


@pytest.mark.parametrize(
    "rows",
    [sweep(100)[:, :4], sweep(100)[:, :4].astype("f4").astype("f8"), sweep(100)[:, :4].round()],
    ids=["float64", "widened float32", "whole float64"],
)
def test_float64_is_not_read_as_twice_as_many_points(tmp_path, rows):
    with pytest.raises(ValueError, match=r"float64.*astype"):
        read_points(save(tmp_path, "a.bin", rows, "<f8"))


@pytest.mark.parametrize("labels", ["velodyne/0.label", "labels/0.label"])
def test_new_points_are_not_written_beside_old_labels(file, labels):
    scan = file("velodyne/0.bin", FILES["kitti.bin"])
    file(labels, bytes(20))
    with pytest.raises(ValueError, match=r"old labels in .*0\.label"):
        write_points(scan, Points(torch.tensor(XYZ + 1)))
    assert scan.read_bytes() == FILES["kitti.bin"]


def test_labels_that_are_a_column_are_replaced_there(file, tmp_path):
    columns = ["x", "y", "z", "label"]
    copy = write_labels(file("kitti.bin"), tmp_path / "b.bin", range(5), columns=columns)
    assert_array_equal(np.fromfile(copy, "<f4").reshape(5, 4), np.c_[ROWS[:, :3], range(5)])
    assert read_fields(copy, columns=columns)["label"].tolist() == [0, 1, 2, 3, 4]
