"""Extra bytes with, without and with several descriptions. The oracles are `struct` and laspy."""

import struct

import laspy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ocnn.io import read_fields, write_labels
from tests.io.test_las import LABELS, las, suffixes

KIND = b"LASF_Spec".ljust(16, b"\0") + b"\4\0"


def descriptor(name, kind, options=0, scale=0.0, offset=0.0):
    return struct.pack("<2xBB32s76xd16xd48x", kind, options, name.encode(), scale, offset)


def with_extra_bytes(size, vlrs=(), evlrs=(), point_format=6):
    """A LAS 1.4 file with `size` random extra bytes and these descriptions, and the bytes."""
    plain = las(point_format)
    extra = np.random.default_rng(size).integers(0, 256, (5, size), np.uint8)
    rows = np.hstack([np.frombuffer(plain[375:], np.uint8).reshape(5, -1), extra])
    head = plain[:375] + b"".join(struct.pack("<2x18sH32x", KIND, len(d)) + d for d in vlrs)
    struct.pack_into("<IIBH", head, 96, len(head), len(vlrs), point_format, rows.shape[1])
    struct.pack_into("<QI", head, 235, len(head) + rows.size, len(evlrs))
    tail = b"".join(struct.pack("<2x18sQ32x", KIND, len(d)) + d for d in evlrs)
    return head + rows.tobytes() + tail, extra


def assert_has_fields_of(copy, source):
    found = read_fields(copy)
    for name, values in read_fields(source).items():
        assert_array_equal(found[name], values, name)


@given(
    size=st.integers(1, 40) | st.sampled_from([232, 255, 256, 400]),
    point_format=st.sampled_from([0, 3, 6, 8]),
    suffix=st.sampled_from([".las", ".laz"]),
)
def test_new_fields_follow_any_number_of_undescribed_bytes(
    tmp_path_factory, size, point_format, suffix
):
    content, extra = with_extra_bytes(2 + size, [descriptor("echo", 3)], [], point_format)
    source = tmp_path_factory.mktemp("undescribed") / "a.las"
    source.write_bytes(content)
    scores = np.float32(LABELS) / 8
    copy = write_labels(source, source.with_name(f"b{suffix}"), LABELS, "new", confidence=scores)
    assert_has_fields_of(copy, source)
    other = laspy.read(copy)
    assert_array_equal([other["new"], other["confidence"]], [LABELS, scores])
    assert_array_equal(other.points.array.view("u1").reshape(5, -1)[:, -10 - size : -8], extra)


@suffixes
@pytest.mark.parametrize("size", [0, 1, 3, 8, 16, 31, 255])
def test_bytes_without_a_type_are_read_and_keep_their_description(file, tmp_path, size, suffix):
    described = descriptor("block", 0, size) + descriptor("last", 1)
    content, extra = with_extra_bytes(size + 1, [described])
    copy = write_labels(file("a.las", content), tmp_path / f"b{suffix}", LABELS, "new")
    assert described in copy.read_bytes()
    found = read_fields(copy)
    assert found.pop("new").tolist() == LABELS
    assert_array_equal(np.transpose(list(found.values())[-1 - size :]), extra)


@pytest.mark.parametrize("suffix", [".ply", ".csv", ".pcd", ".npz"])
def test_a_conversion_keeps_every_extra_byte(file, tmp_path, suffix):
    content, extra = with_extra_bytes(22, evlrs=[descriptor("a", 1) + descriptor("k", 0, 8)])
    found = read_fields(write_labels(file("a.las", content), tmp_path / f"b{suffix}", LABELS))
    names = ["a", *(f"k_{i}" for i in range(8)), *(f"extrabytes_{i}" for i in range(13))]
    assert_array_equal(np.transpose([found[name] for name in names]), extra)


A, K = descriptor("a", 1, 0b01000, scale=0.5), descriptor("k", 2, 0b10000, offset=100)


@suffixes
@pytest.mark.parametrize(
    ("vlrs", "evlrs"), [([], [A + K]), ([A + K], [A + K]), ([A], [A + K]), ([A, K], [])]
)
def test_descriptions_are_found_in_any_record_and_become_one(file, tmp_path, vlrs, evlrs, suffix):
    content, extra = with_extra_bytes(2, vlrs, evlrs)
    source = file("a.las", content)
    kept = write_labels(source, tmp_path / f"kept{suffix}", LABELS)
    wider = write_labels(source, tmp_path / f"wider{suffix}", LABELS, "new")
    for found in (read_fields(source), read_fields(kept), read_fields(wider), laspy.read(wider)):
        assert_array_equal(found["a"], extra[:, 0] / 2)
        assert_array_equal(found["k"], extra[:, 1].view("i1") + 100.0)
    assert wider.read_bytes().count(KIND) == 1 and laspy.read(wider)["new"].tolist() == LABELS


@pytest.mark.parametrize(
    ("size", "vlrs", "evlrs", "field", "message"),
    [
        (1, [A], [K], None, "1 extra bytes, but 2 are described, in 2 record"),
        (1, [descriptor("a", 31)], [], None, "unknown data type 31"),
        (2, [descriptor("pair", 11)], [], "pair", "Name another field"),
        (0, [], [], "bit_fields", "Name another field"),
        (600, [], [], "new", "too many extra bytes.*'classification'"),
    ],
)
def test_what_cannot_be_described_is_refused(file, tmp_path, size, vlrs, evlrs, field, message):
    source = file("a.las", with_extra_bytes(size, vlrs, evlrs)[0])
    with pytest.raises(ValueError, match=message):
        write_labels(source, tmp_path / "b.las", LABELS, field)
    assert list(tmp_path.iterdir()) == [source]


def test_a_new_field_may_have_a_name_that_laspy_uses_for_another(file, tmp_path):
    source = file("a.las", las())
    copy = write_labels(source, tmp_path / "b.las", LABELS, "pt_src_id")
    assert_has_fields_of(copy, source)
    assert laspy.read(copy).points.array["pt_src_id"].tolist() == LABELS


@pytest.mark.parametrize(("stored", "read"), [("µs", "µs"), ("Höhe", "höhe"), ("高さ", "高さ")])
def test_names_are_utf_8(file, stored, read):
    content, extra = with_extra_bytes(1, [descriptor(stored, 1)])
    assert_array_equal(read_fields(file("a.las", content))[read], extra[:, 0])
