"""LAS with no-data values, waveforms and foreign names. The oracles are laspy and `struct`."""

import io
import struct

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ocnn.io import read_fields, read_points, write_labels, write_points
from tests.io.samples import FILES, XYZ

LABELS = [5, 1, 4, 1, 3]
suffixes = pytest.mark.parametrize("suffix", [".las", ".laz"])
fields = pytest.mark.parametrize("field", [None, "predicted"])


def las(point_format=6, version="1.4", extra=(), vlrs=(), evlrs=(), **values):
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.add_extra_dims(list(extra))
    header.vlrs.extend(vlrs)
    data = laspy.LasData(header)
    data.x, data.y, data.z = XYZ.T
    for name, column in values.items():
        data.points.array[name] = column
    if evlrs:
        data.evlrs = laspy.vlrs.vlrlist.VLRList(evlrs)
    stream = io.BytesIO()
    data.write(stream)
    return bytearray(stream.getvalue())


def descriptors(path):
    found = laspy.read(path).header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    return {item.format_name(): item for item in found}


@pytest.mark.parametrize(
    ("dtype", "no_data", "grid", "expected"),
    [
        ("u2", 65535, {}, 7),
        ("i2", -32768, {"scales": [0.5], "offsets": [10]}, 13.5),
        ("f4", -9999.9, {}, 7),
        ("f8", -1e300, {}, 7),
    ],
)
def test_a_declared_no_data_value_is_nan(file, tmp_path, dtype, no_data, grid, expected):
    extra = laspy.ExtraBytesParams("Height", dtype, no_data=[no_data], **grid)
    path = file("a.las", las(extra=[extra], Height=[7, no_data, 7, 7, 7]))
    copies = [write_labels(path, tmp_path / name, LABELS, "new") for name in ("b.laz", "b.ply")]
    for source in (path, *copies):
        heights = read_points(source, features="height").features[:, 0]
        assert_array_equal(heights, [expected, np.nan, *[expected] * 3])
    assert bytes(descriptors(copies[0])["Height"]) == bytes(descriptors(path)["Height"])


def test_each_element_of_an_array_has_its_own_no_data_value(file):
    content = las(extra=[laspy.ExtraBytesParams("a", "2u1")], a=[[1, 2]] * 5)
    start = 375 + 54
    content[start + 3] = 1
    struct.pack_into("<2Q", content, start + 40, 2, 2)
    found = read_fields(file("a.las", content))
    assert (found["a_0"] == 1).all() and np.isnan(found["a_1"]).all()


def test_labels_keep_their_no_data_value_and_new_ones_are_never_hidden_by_it(file, tmp_path):
    extra = laspy.ExtraBytesParams("tree", "u1", no_data=[1])
    path = file("a.las", las(extra=[extra], tree=[0, 1, 2, 3, 4]))
    assert read_points(path, labels="tree").labels[:, 0].tolist() == [0, 1, 2, 3, 4]
    copy = write_labels(path, tmp_path / "b.las", LABELS, "tree")
    assert read_fields(copy)["tree"].tolist() == LABELS
    copy = write_labels(path, tmp_path / "b.las", [7] * 5, "tree")
    assert descriptors(copy)["tree"].no_data == 1 and descriptors(copy)["tree"].max is None


def test_nan_for_no_data_does_not_round_long_integers(file, tmp_path):
    extra, ids = laspy.ExtraBytesParams("pulse", "u8", no_data=[0]), [2**60 + 1] * 4
    whole = file("a.las", las(extra=[extra], pulse=[*ids, 1]))
    assert read_fields(whole)["pulse"].tolist() == [*ids, 1]
    path = file("b.las", las(extra=[extra], pulse=[*ids, 0]))
    assert read_points(path, labels="pulse").labels[:, 0].tolist() == [*ids, 0]
    with pytest.raises(ValueError, match=r"'pulse'.*floats would round"):
        write_labels(path, tmp_path / "b.csv", LABELS)


def test_labels_must_fit_a_scaled_field(file, tmp_path):
    extra = laspy.ExtraBytesParams("a", "u1", scales=[0.1], offsets=[0])
    path = file("a.las", las(extra=[extra]))
    assert_allclose(read_fields(write_labels(path, tmp_path / "b.las", LABELS, "a"))["a"], LABELS)
    with pytest.raises(ValueError, match="name of its own"):
        write_labels(path, tmp_path / "b.las", [26] * 5, "a")


@suffixes
@fields
@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "h_he"), ("utf-8", "höhe")])
def test_names_that_are_not_ascii_are_read_and_copied(
    file, tmp_path, suffix, field, encoding, name
):
    content = las(
        extra=[laspy.ExtraBytesParams("name____", "u1", "about_____")],
        vlrs=[laspy.VLR("user______", 7, "about_____", b"abc")],
        evlrs=[laspy.VLR("user______", 8, "about_____", b"def")],
        name____=LABELS,
    )
    texts = {b"name____": "Höhe", b"user______": "Géomètre", b"about_____": "relevé"}
    texts = {old: text.encode(encoding).ljust(len(old), b"\0") for old, text in texts.items()}
    for old, new in texts.items():
        content = content.replace(old, new)
    copy = write_labels(file("a.las", content), tmp_path / f"b{suffix}", LABELS, field)
    assert [copy.read_bytes().count(text) for text in texts.values()] == [1, 2, 3]
    for source in (tmp_path / "a.las", copy):
        cloud = read_points(source, labels=name)
        assert cloud.labels[:, 0].tolist() == LABELS
        assert_array_equal(cloud.points, XYZ)


def test_extra_bytes_may_have_the_name_of_a_standard_field(file):
    content = las(extra=[laspy.ExtraBytesParams("intensitz", "u1")], intensitz=LABELS)
    found = read_fields(file("a.las", content.replace(b"intensitz", b"intensity")))
    assert not found["intensity"].any() and list(found.values())[-1].tolist() == LABELS


@pytest.mark.parametrize("size", [1, 2, 5])
def test_undeclared_extra_bytes_do_not_shift_a_new_field(file, tmp_path, size):
    extra = [laspy.ExtraBytesParams(f"a{i}", "u1") for i in range(size)]
    content = las(extra=extra, a0=[9] * 5).replace(b"LASF_Spec", b"some_firm")
    copy = laspy.read(write_labels(file("a.las", content), tmp_path / "b.las", LABELS, "new"))
    assert copy["new"].tolist() == LABELS
    assert np.reshape(copy["ExtraBytes"], (5, -1))[:, 0].tolist() == [9] * 5


@suffixes
@fields
@pytest.mark.parametrize(("version", "point_format"), [("1.3", 4), ("1.3", 5), ("1.4", 9)])
@pytest.mark.filterwarnings("error")
def test_waveforms_are_no_points_and_are_copied(
    file, tmp_path, suffix, field, version, point_format
):
    content = las(point_format, version, wavepacket_offset=[60, 61, 62, 63, 64])
    # The record is exactly as large as three more points.
    packets = bytes(range(3 * laspy.PointFormat(point_format).size - 60))
    record = struct.pack("<2x16sHQ32x", b"LASF_Spec", 65535, len(packets)) + packets
    content[6] |= 2
    struct.pack_into("<Q", content, 227, len(content))
    if version == "1.4":
        struct.pack_into("<QI", content, 235, len(content), 1)
    path = file("a.las", content + record)
    copy = write_labels(path, tmp_path / f"b{suffix}", LABELS, field)
    for source in (path, copy):
        assert_array_equal(read_points(source).points, XYZ)
    data = copy.read_bytes()
    assert data[6] & 2 and data[struct.unpack_from("<Q", data, 227)[0] :] == record
    assert laspy.read(copy).wavepacket_offset.tolist() == [60, 61, 62, 63, 64]


def test_a_copy_does_not_promise_waveforms_that_the_source_has_lost(file, tmp_path):
    content = las(4, "1.3")
    content[6] |= 2
    struct.pack_into("<Q", content, 227, 300)
    data = write_labels(file("a.las", content), tmp_path / "b.las", LABELS).read_bytes()
    assert not data[6] & 2 and struct.unpack_from("<Q", data, 227) == (0,)


@suffixes
@pytest.mark.parametrize(
    ("point_format", "before", "after"), [(1, 5, 5), (1, 0, 5), (6, 5, 0), (6, 0, 0)]
)
def test_a_copy_has_the_count_that_older_programs_read(
    file, tmp_path, suffix, point_format, before, after
):
    content = las(point_format, bit_fields=[1, 1, 1, 2, 2])
    struct.pack_into("<I", content, 107, before)
    data = write_labels(file("a.las", content), tmp_path / f"b{suffix}", LABELS).read_bytes()
    assert struct.unpack_from("<3I", data, 107) == ((5, 3, 2) if after else (0, 0, 0))


def test_a_header_of_version_1_4_may_have_only_the_older_count(file):
    content = las(1)
    struct.pack_into("<I", content, 107, 5)
    struct.pack_into("<Q", content, 247, 0)
    assert_array_equal(read_points(file("a.las", content)).points, XYZ)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tail", [bytes(60), b"\1" * 29], ids=["zeros", "short"])
def test_bytes_after_the_points_that_can_hide_none_are_padding(file, tail):
    assert_array_equal(read_points(file("a.las", las() + tail)).points, XYZ)


@pytest.mark.parametrize(("zeros", "others"), [(0, 31), (0, 61), (1 << 21, 30)])
def test_bytes_after_the_points_that_may_be_points_are_refused(file, zeros, others):
    with pytest.raises(ValueError, match=f"{zeros + others:,} bytes after its 5 points"):
        read_points(file("a.las", las() + bytes(zeros) + b"\1" * others))


@suffixes
@pytest.mark.parametrize("date", [(0, 0), (0, 2020), (0, 1), (400, 9999)])
def test_a_copy_keeps_the_origin_of_its_source(file, tmp_path, suffix, date):
    content = las()
    content[26:94] = b"s" * 32 + b"tool\0v2".ljust(32, b"\0") + struct.pack("<2H", *date)
    copy = write_labels(file("a.las", content), tmp_path / f"b{suffix}", LABELS)
    assert copy.read_bytes()[:94] == content[:94]


def test_a_point_format_that_las_1_5_has_dropped_is_not_copied(file, tmp_path):
    content = las(1)
    content[25], content[375:375] = 5, bytes(18)
    struct.pack_into("<HI", content, 94, 393, 393)
    with pytest.raises(ValueError, match=r"LAS 1\.5 has no point format 1"):
        write_labels(file("a.las", content), tmp_path / "b.las", LABELS)


def test_a_conversion_keeps_a_field_that_laspy_knows_by_another_name(file, tmp_path):
    source = file("a.csv", "x,y,z,pt_src_id\n1,2,3,70000\n")
    stored = laspy.read(write_labels(source, tmp_path / "a.las", [6])).points.array
    assert (stored["pt_src_id"][0], stored["point_source_id"][0]) == (70000, 0)


def test_a_conversion_renames_the_fields_that_las_cannot_hold(file, tmp_path):
    long_name = "distance_to_the_nearest_power_line"
    source = file("a.csv", f"x,y,z,intensity,{long_name}\n1,2,3,0.25,8\n")
    with pytest.warns(UserWarning, match="so it is stored as") as caught:
        copy = laspy.read(write_labels(source, tmp_path / "a.laz", [6]))
    assert (len(caught), copy.intensity[0]) == (1, 16384)
    assert (copy["source_intensity"][0], copy[long_name[:32]][0]) == (0.25, 8)
    with pytest.raises(ValueError, match="from 0 to 255"):
        write_labels(source, tmp_path / "a.laz", [300])


def test_a_copy_is_not_named_copc(file, tmp_path):
    source = file("tile.copc.laz", FILES["new.laz"])
    copy = write_labels(source, tmp_path / "out" / "tile.COPC.laz", LABELS)
    assert list(copy.parent.iterdir()) == [copy] and copy.name == "tile.laz"
    with pytest.raises(ValueError, match=r"COPC is only read\. Write b\.laz"):
        write_points(tmp_path / "b.copc.laz", read_points(source))
