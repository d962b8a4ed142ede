import hypothesis
import laspy
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from ocnn.io import read_fields, read_points, write_labels, write_points
from ocnn.octree import Points, merge_points
from tests.io import samples
from tests.io.samples import FILES, MAP_ORIGIN, MESHES, XYZ, saved, use_batches_of

LOSSLESS = [".ply", ".pcd", ".npy", ".npz", ".csv", ".tsv", ".xyz"]
LABELS = [5, 1, 4, 1, 3]


@pytest.mark.parametrize("suffix", [*LOSSLESS, ".las", ".laz"])
def test_a_cloud_reads_back(tmp_path, suffix, device):
    names = ["red", "green", "blue", "height"]
    features = torch.cat([torch.randint(256, (5, 3)), torch.randn(5, 1)], dim=1)
    cloud = Points(
        torch.tensor(XYZ + MAP_ORIGIN), torch.randn(5, 3), features, torch.tensor(LABELS)
    )
    path = tmp_path / "new" / f"a{suffix}"
    write_points(path, cloud.to(device), features=names, labels="classification")
    back = read_points(path, features=names, labels="classification")
    assert_allclose(back.points, cloud.points, rtol=0, atol=1e-8)
    for name in ("normals", "features", "labels"):
        assert torch.equal(getattr(back, name), getattr(cloud, name))


@hypothesis.given(
    xyz=arrays(np.float64, st.tuples(st.integers(1, 5), st.just(3))),
    label=st.integers(-(2**53), 2**53),
    suffix=st.sampled_from(LOSSLESS),
)
def test_any_values_read_back_exactly(tmp_path_factory, xyz, label, suffix):
    path = tmp_path_factory.mktemp("exact") / f"a{suffix}"
    write_points(path, Points(torch.tensor(xyz), labels=torch.full((len(xyz),), label)))
    back = read_points(path, labels="label")
    assert_array_equal(back.points, xyz)
    assert (back.labels == label).all()


@hypothesis.given(extent=st.floats(1e-3, 1e6), origin=st.floats(-1e7, 1e7))
def test_las_rounds_to_a_tiny_part_of_the_extent(tmp_path_factory, extent, origin):
    xyz = torch.rand(20, 3, dtype=torch.float64) * extent + origin
    path = tmp_path_factory.mktemp("grid") / "a.las"
    write_points(path, Points(xyz))
    assert_allclose(read_points(path).points, xyz, rtol=0, atol=1e-8 * max(extent, 1))


@pytest.mark.parametrize("suffix", [*LOSSLESS, ".las", ".laz"])
def test_a_cloud_without_points(tmp_path, suffix):
    write_points(tmp_path / f"a{suffix}", Points(torch.zeros(0, 3)))
    copy = write_labels(tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", [], "label")
    assert read_points(copy, labels="label").labels.shape == (0, 1)


def test_a_batch_keeps_its_ids_and_unnamed_features_are_numbered(tmp_path):
    cloud = Points(torch.rand(2, 3, requires_grad=True), features=torch.ones(2, 2).bfloat16())
    write_points(tmp_path / "a.ply", merge_points([cloud, cloud]))
    fields = read_fields(tmp_path / "a.ply")
    assert fields["batch_id"].tolist() == [0, 0, 1, 1] and fields["features_1"].tolist() == [1] * 4


def test_a_scan_is_written_with_its_label_file(tmp_path):
    cloud = Points(torch.tensor(XYZ), features=torch.ones(5, 1), labels=torch.tensor(LABELS))
    write_points(tmp_path / "a.bin", cloud, features=["intensity"])
    assert_array_equal(np.fromfile(tmp_path / "a.bin", "<f4").reshape(5, 4)[:, :3], XYZ)
    assert np.fromfile(tmp_path / "a.label", "<u4").tolist() == LABELS


@pytest.mark.parametrize(
    ("name", "xyz", "features", "cause"),
    [
        ("a.obj", XYZ, ["t"], "only read"),
        ("a.csv", XYZ, ["=1+1"], "cannot name a new field"),
        ("a.ply", XYZ, ["X"], "two fields would be named 'x'"),
        ("a.ply", XYZ, ["a", "b"], "1 feature column"),
        ("a.las", XYZ * np.nan, ["t"], "non-finite"),
        ("a.las", XYZ, ["intensity"], "whole numbers from 0 to 65535"),
        ("a.bin", XYZ, ["t"], "would lose t"),
        ("a.bin", XYZ + MAP_ORIGIN, ["intensity"], "would round"),
    ],
)
def test_what_a_format_would_lose_is_refused(tmp_path, name, xyz, features, cause):
    cloud = Points(torch.tensor(xyz), features=torch.full((5, 1), 0.5))
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        write_points(tmp_path / name, cloud, features=features)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FILES)
def test_a_labelled_copy_keeps_the_other_fields(file, tmp_path, name):
    source = file(name)
    before = read_fields(source)
    # The first copy adds the field, and the second replaces it.
    for folder, step in (("added", 1), ("replaced", 1000)):
        labels = torch.arange(len(before["x"])) * step
        source = write_labels(source, tmp_path / folder / source.name, labels[:, None], "label")
        after = read_fields(source)
        assert_array_equal(after.pop("label"), labels)
        assert list(before) == [field for field in after if field != "instance"]
        for field, values in before.items():
            assert_array_equal(after[field], values)
    assert source.name == (f"{name}.ply" if name[-3:] in ("pts", "off", "obj", "stl") else name)
    assert (tmp_path / name).read_bytes() == FILES[name]


@pytest.mark.parametrize("name", MESHES)
def test_a_labelled_copy_keeps_the_faces(file, tmp_path, name):
    copy = write_labels(file(name), tmp_path / "out" / name, range(len(samples.vertices(name))))
    assert_allclose(
        read_points(copy, samples=50).points, read_points(file(name), samples=50).points
    )


@pytest.mark.parametrize("name", ["big.ply", "ascii.ply", "compressed.pcd", "records.npy"])
def test_a_field_too_narrow_for_the_labels_is_widened(file, tmp_path, name):
    labels = [-1, 2**24 + 1, 0, 0, 0]
    copy = write_labels(file(name), tmp_path / "out" / name, labels, "intensity")
    assert read_points(copy, labels="intensity").labels.ravel().tolist() == labels


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("big.ply", b"big_endian 1.0\ncomment a pyramid"),
        ("binary.pcd", b"HEIGHT 5\nVIEWPOINT 1 2 3"),
    ],
)
def test_a_labelled_copy_keeps_the_header(file, tmp_path, name, kept):
    assert kept in write_labels(file(name), tmp_path / "out" / name, LABELS).read_bytes()


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("point_format", [1, 3, 6, 8])
@pytest.mark.parametrize("field", [None, "predicted"])
def test_las_keeps_everything_else(file, tmp_path, monkeypatch, suffix, point_format, field):
    use_batches_of(monkeypatch, 2)
    source = file("a.laz", samples.las(point_format, True, origin=MAP_ORIGIN))
    old = laspy.read(source)
    new = laspy.read(write_labels(source, tmp_path / f"b{suffix}", LABELS, field))
    assert np.array(new[field or "classification"]).tolist() == LABELS
    assert new.header.are_points_compressed == (suffix == ".laz")
    for name in set(old.point_format.dimension_names) - {field or "classification"}:
        assert_array_equal(new[name], old[name])
    for name in ("version", "scales", "offsets", "mins", "system_identifier", "file_source_id"):
        assert_array_equal(getattr(new.header, name), getattr(old.header, name))
    assert new.vlrs.get("WktCoordinateSystemVlr")[0].string == 'PROJCS["Lambert-93"]'
    assert [r.record_data for r in new.evlrs or ()] == [b"flown in May"] * (point_format > 5)


def test_las_1_0_and_accents_in_descriptions_do_not_stop_a_copy(file, tmp_path):
    oldest = bytearray(samples.las(1, compress=False))
    oldest[25] = 0
    accented = FILES["new.las"].replace(b"survey", b"relev\xe9").replace(b"diary", b"\xe9t\xe9 !")
    for content in (oldest, accented):
        copy = laspy.read(write_labels(file("a.las", content), tmp_path / "b.las", LABELS))
        assert np.array(copy.classification).tolist() == LABELS
    assert copy.header.system_identifier == b"relev\xe9"


def test_a_copc_file_loses_only_its_index(file, tmp_path):
    data = laspy.read(file("new.laz"))
    data.vlrs.insert(0, laspy.VLR("copc", 1, "", bytes(160)))
    data.evlrs.append(laspy.VLR("copc", 1000, "", bytes(32)))
    data.write(tmp_path / "a.copc.laz")
    copy = laspy.read(write_labels(tmp_path / "a.copc.laz", tmp_path / "b.laz", LABELS))
    assert [record.user_id for record in copy.evlrs] == ["notes"]
    assert "copc" not in [record.user_id for record in copy.vlrs]
    assert np.array(copy.classification).tolist() == LABELS


def test_an_archive_keeps_its_other_arrays(file, tmp_path):
    source = file(
        "a.npz", saved(np.savez, points=XYZ, pose=np.eye(4), labels=np.zeros((5, 1), "u1"))
    )
    with np.load(write_labels(source, tmp_path / "b.npz", LABELS)) as copy:
        assert_array_equal(copy["pose"], np.eye(4))
        assert_array_equal(copy["labels"], np.array(LABELS, "u1")[:, None], strict=True)


@pytest.mark.parametrize(("name", "suffix"), [("new.laz", ".ply"), ("big.ply", ".laz")])
def test_another_suffix_converts(file, tmp_path, name, suffix):
    fields = read_fields(write_labels(file(name), tmp_path / f"b{suffix}", LABELS, "label"))
    assert fields["label"].tolist() == LABELS
    assert_array_equal([fields[key] for key in ("x", "y", "z", "intensity")], samples.ROWS.T)


def test_named_columns_head_the_copy(file, tmp_path):
    source = file("a.txt", "P1,2,1,3\n")
    copy = write_labels(source, tmp_path / "b.txt", [4], columns=["id", "y", "x", "z"])
    assert copy.read_text() == "id,y,x,z,label\nP1,2,1,3,4\n"


def test_the_source_is_never_overwritten(file, tmp_path):
    source = file("old.las")
    (tmp_path / "soft.las").symlink_to(source)
    (tmp_path / "hard.las").hardlink_to(source)
    for name in ("old.las", "soft.las", "hard.las", "new/../old.las"):
        with pytest.raises(ValueError, match="would replace the input"):
            write_labels(source, tmp_path / name, LABELS)
    assert source.read_bytes() == FILES["old.las"]


def test_the_true_labels_of_a_scan_are_never_overwritten(file, tmp_path):
    source, truth = file("velodyne/0.bin", FILES["kitti.bin"]), file("labels/0.label", bytes(20))
    with pytest.raises(ValueError, match=r"would replace the input 0\.label"):
        write_labels(source, tmp_path / "labels" / "0.bin", LABELS)
    assert truth.read_bytes() == bytes(20)


@pytest.mark.parametrize("name", FILES)
def test_a_failed_copy_leaves_the_destination_as_it_was(file, name):
    destination = file(f"out/{name}", b"earlier")
    with pytest.raises(ValueError, match=f"{name}: it has .* points, but 2 labels"):
        write_labels(file(name), destination, [1, 2])
    assert list(destination.parent.iterdir()) == [destination]
    assert destination.read_bytes() == b"earlier"


@pytest.mark.parametrize(
    ("name", "labels", "field", "cause"),
    [
        ("old.las", [32] * 5, None, "from 0 to 31.*name of its own"),
        ("new.las", [-1] * 5, None, "from 0 to 255"),
        ("kitti.bin", [-1] * 5, None, "from 0 to 65535"),
        ("ascii.ply", [0.5] * 5, None, "whole numbers"),
        ("ascii.ply", np.zeros((5, 2)), None, r"shape \(N,\)"),
        ("ascii.ply", LABELS, "Z", "cannot replace the coordinate"),
        ("table.csv", LABELS, "a,b", "cannot name a new field"),
    ],
)
def test_labels_that_do_not_fit_are_refused(file, tmp_path, name, labels, field, cause):
    with pytest.raises(ValueError, match=cause):
        write_labels(file(name), tmp_path / "out" / name, labels, field)
