"""LAZ where lazrs and LASzip differ, or the header miscounts. The oracle is the data written."""

import io
import struct

import laspy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ocnn.io import read_fields, write_labels

CHUNK = 50_000


def noise(point_format, count, channels=0, seed=0):
    """Points with random bytes in every field but the scanner channel."""
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(count, header=header))
    raw = data.points.array.view(np.uint8)
    raw[:] = np.random.default_rng(seed).integers(0, 127, len(raw))
    if point_format >= 6:
        data.scanner_channel = np.broadcast_to(channels, count)
    return data


def content_of(data, compress):
    stream = io.BytesIO()
    data.write(stream, do_compress=compress, laz_backend=laspy.LazBackend.Lazrs)
    return bytearray(stream.getvalue())


def items(content):
    """The type, size and version of each LASzip item, as a view of `content`."""
    start = content.index(b"laszip encoded") + 86
    return np.frombuffer(content, "<u2", 3 * content[start - 2], start).reshape(-1, 3)


def assert_copies(source, name, data):
    copy = write_labels(source, source.with_name(name), np.array(data.classification))
    assert laspy.read(copy).points.array.tobytes() == data.points.array.tobytes()
    return copy


@pytest.mark.parametrize("point_format", [4, 5])
def test_old_wave_packets_have_the_version_that_laszip_knows(file, point_format):
    data = noise(point_format, 30)
    copy = assert_copies(file("a.las", content_of(data, False)), "b.laz", data)
    assert items(copy.read_bytes())[-1].tolist() == [9, 29, 1]
    assert_copies(copy, "c.laz", data)


@pytest.mark.parametrize("point_format", [9, 10])
def test_waveforms_of_several_channels_need_las(file, tmp_path, point_format):
    data = noise(point_format, 90, np.arange(90) % 3)
    source = file("a.las", content_of(data, False))
    waveforms = file("a.wdp", b"echoes")
    with pytest.raises(ValueError, match=r"several scanner channels\. Write the copy as \.las"):
        write_labels(source, tmp_path / "b.laz", [2] * 90)
    assert set(tmp_path.iterdir()) == {source, waveforms}
    assert_copies(source, "b.las", data)


@pytest.mark.parametrize(
    ("point_format", "channels", "has_packets"),
    [(9, 2, True), (10, 0, True), (9, np.arange(90) % 4, False), (8, np.arange(90) % 4, True)],
)
def test_what_lazrs_compresses_right_is_not_refused(file, point_format, channels, has_packets):
    data = noise(point_format, 90, channels)
    if not has_packets:
        data.points.array.view(np.uint8).reshape(90, -1)[:, -29:] = 0
    assert_copies(file("a.las", content_of(data, False)), "b.laz", data)


@pytest.mark.parametrize(
    ("point_format", "count", "channels"),
    [
        (6, 90, np.arange(90) % 4),
        (8, 90, 3),
        (10, 90, 0),
        (7, CHUNK + 9, np.arange(CHUNK + 9) // CHUNK),
    ],
)
def test_version_4_is_read_where_it_equals_version_3(file, point_format, count, channels):
    data = noise(point_format, count, channels)
    content = content_of(data, True)
    items(content)[:, 2] = 4
    assert_copies(file("a.laz", content), "b.las", data)


@pytest.mark.parametrize(("version", "channels"), [(4, np.arange(90) // 89), (5, 0)])
def test_other_versions_are_refused_by_name(file, version, channels):
    content = content_of(noise(7, 90, channels), True)
    items(content)[:, 2] = version
    with pytest.raises(ValueError, match=rf"version {version}.*Convert it to \.las"):
        read_fields(file("a.laz", content))


@given(st.sampled_from([0, 3, 5, 6, 10]), st.integers(0, 40), st.integers(0, 40), st.booleans())
def test_only_the_true_count_is_read(tmp_path_factory, point_format, count, promised, is_true):
    data = noise(point_format, count, seed=count)
    content = content_of(data, True)
    promised = count if is_true else promised
    struct.pack_into("<Q", content, 247, promised)
    path = tmp_path_factory.mktemp("count") / "a.laz"
    path.write_bytes(content)
    if promised == count:
        assert_array_equal(read_fields(path)["intensity"], data.intensity)
        assert_copies(path, "b.laz", data)
    else:
        with pytest.raises(ValueError, match=f"promises {promised} points"):
            read_fields(path)


@pytest.mark.parametrize("promised", [0, 40_000, CHUNK, CHUNK + 9, CHUNK + 11])
def test_points_in_a_further_chunk_are_counted(file, promised):
    content = content_of(noise(0, CHUNK + 10), True)
    struct.pack_into("<Q", content, 247, promised)
    with pytest.raises(ValueError, match=f"promises {promised:,} points"):
        read_fields(file("a.laz", content))
