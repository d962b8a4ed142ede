import shutil

import prepare
import pytest
import torch
from layouts.shapenet_part import CATEGORIES
from torch.testing import assert_close

from ocnn.io import read_fields, read_points
from tests.projects import raw_layouts


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "raw"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(name, raw, out, *options):
    prepare.main([name, str(raw), str(out), *options])
    return sorted(path.relative_to(out).as_posix() for path in out.rglob("*.*"))


def test_modelnet40_is_sampled_into_the_cube(raw, out):
    raw_layouts.modelnet40(raw)
    files = run("modelnet40", raw, out)
    assert len(files) == 7 and "cone/train/cone_0117.ply" not in files
    cloud = read_points(out / "cone/train/cone_0002.ply", normals=True)
    low, high = cloud.bbox()
    assert cloud.npt == 8000
    assert_close(low, -high, atol=1e-5, rtol=0)
    assert high[2] == pytest.approx(1, abs=1e-5) and high[0] < 0.03


def test_several_workers_write_the_same_files(raw, out, tmp_path):
    raw_layouts.modelnet40(raw)
    files = run("modelnet40", raw, out)
    assert run("modelnet40", raw, tmp_path / "two", "--workers", "2") == files
    assert all((out / f).read_bytes() == (tmp_path / "two" / f).read_bytes() for f in files)


def test_shapenet_parts_are_numbered_within_their_category(raw, out):
    raw_layouts.shapenet_part(raw)
    files = run("shapenet_part", raw, out)
    assert files[:3] == ["bag/test/shape2.ply", "bag/train/shape0.ply", "bag/train/shape1.ply"]
    cloud = read_points(out / "mug/test/shape3.ply", labels="label", normals=True)
    assert torch.equal(cloud.labels[:, 0], (cloud.points[:, 1] > 0).long())
    assert [label for c in CATEGORIES.values() for label in c.labels] == list(range(50))


def test_scannet_gets_normals_and_keeps_raw_labels(raw, out):
    raw_layouts.scannet(raw)
    assert len(run("scannet", raw, out)) == 4
    cloud = read_points(out / "val/scene0002_00.ply", features="red", labels="label")
    assert cloud.normals.tolist() == [[0, 0, 1]] * 64
    assert cloud.features[:, 0].tolist() == list(range(0, 192, 3))
    assert cloud.labels[::16, 0].tolist() == [2, 1, 22, 0]
    assert "label" not in read_fields(out / "test/scene0707_00.ply")


def test_shapes_are_sorted_by_their_lists(raw, out):
    raw_layouts.completion(raw)
    expected = ["scans/chair/s0", "test/chair/m2", "train/chair/m0", "train/chair/m1"]
    assert run("completion", raw, out) == [f"{name}.ply" for name in expected]


@pytest.mark.parametrize("suffix", ["", ".points", ".ply", ".points.ply"])
def test_a_list_may_name_its_files_with_any_suffix_of_the_data_set(raw, out, suffix):
    raw_layouts.completion(raw)
    (raw / "filelist_test.txt").write_text(f"chair/m2{suffix} 0\n")
    assert "test/chair/m2.ply" in run("completion", raw, out)


def test_a_bad_file_spares_the_others_and_a_second_run_finishes(raw, out):
    raw_layouts.shapenet_part(raw)
    mug, bag = raw / "03797390/shape0.txt", raw / "02773838/shape0.txt"
    good = mug.read_bytes()
    shutil.copy(bag, mug)
    with pytest.raises(SystemExit, match=r"shape0.txt: .* \[36, 37\], not \[4, 5\]"):
        run("shapenet_part", raw, out)
    assert len(list(out.rglob("*.ply"))) == 6
    mug.write_bytes(good)
    bag.unlink()  # It is not needed again.
    assert len(run("shapenet_part", raw, out)) == 7


@pytest.mark.parametrize("name", prepare.LAYOUTS)
def test_the_wrong_folder_is_an_error_that_says_what_is_missing(tmp_path, out, name):
    with pytest.raises(SystemExit, match=r"error: .*(holds no <class>|The list .* is not in)"):
        run(name, tmp_path, out)


def test_a_list_cannot_lead_out_of_the_output_folder(raw, out):
    raw_layouts.autoencoder(raw)
    (raw / "filelist/train.txt").write_text("../../elsewhere\n")
    with pytest.raises(SystemExit, match="a path within the data set"):
        run("autoencoder", raw, out)
