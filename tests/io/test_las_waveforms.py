"""A copy has the waveforms of its source, wherever they lie. The oracles are laspy and `struct`."""

import struct

import laspy
import pytest

from ocnn.io import write_labels
from tests.io.test_las import LABELS, las, suffixes

EXTERNAL = 0b100


def with_external_waveforms(file, suffix=".wdp"):
    content = las(4, "1.3")
    content[6] |= EXTERNAL
    if suffix:
        file(f"a{suffix}", b"echoes")
    return file("a.las", content)


@suffixes
@pytest.mark.parametrize("side", [".wdp", ".WDP", ".wdz"])
def test_external_waveforms_get_the_name_of_the_copy(file, tmp_path, suffix, side):
    source = with_external_waveforms(file, side)
    copy = write_labels(source, tmp_path / "out" / f"b.v2{suffix}", LABELS)
    assert {path.name for path in copy.parent.iterdir()} == {copy.name, f"b.v2{side}"}
    assert copy.with_suffix(side).read_bytes() == b"echoes" and copy.read_bytes()[6] == EXTERNAL


def test_a_copy_beside_its_source_shares_the_waveforms(file, tmp_path):
    source = with_external_waveforms(file)
    before = (tmp_path / "a.wdp").stat().st_ino
    assert write_labels(source, tmp_path / "a.laz", LABELS).read_bytes()[6] == EXTERNAL
    assert (tmp_path / "a.wdp").stat().st_ino == before


def test_a_replaced_copy_takes_its_waveforms_with_it(file):
    old, waveforms = file("b.las", b"old copy"), file("b.wdp", b"older echoes")
    write_labels(with_external_waveforms(file), old, LABELS)
    assert waveforms.read_bytes() == b"echoes"


@pytest.mark.parametrize("others", [[], ["b.laz"], ["b.las", "b.laz"]])
def test_the_waveforms_of_another_file_are_not_replaced(file, tmp_path, others):
    source = with_external_waveforms(file)
    for name in ("b.wdp", *others):
        file(name, b"another flight")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"would replace .*b\.wdp.*another name"):
        write_labels(source, tmp_path / "b.las", LABELS)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_copy_does_not_point_to_a_file_that_its_source_lacks(file, tmp_path):
    copy = write_labels(with_external_waveforms(file, None), tmp_path / "b.las", LABELS)
    assert copy.read_bytes()[6] == 0


@suffixes
@pytest.mark.parametrize("come_first", [True, False])
def test_waveforms_that_are_not_counted_among_the_evlrs_are_kept(
    file, tmp_path, suffix, come_first
):
    content = las(9)
    packets = struct.pack("<2x16sHQ32x", b"LASF_Spec", 65535, 0) + b"echoes"
    notes = struct.pack("<2x16sHQ32x", b"crew", 1, 4) + b"calm"
    tail = packets + notes if come_first else notes + packets
    starts = [len(content) + tail.index(record) for record in (packets, notes)]
    struct.pack_into("<QQI", content, 227, *starts, 1)
    copy = write_labels(file("a.las", content + tail), tmp_path / f"b{suffix}", LABELS, "new")
    other = laspy.read(copy)
    assert sorted(record.record_data for record in other.evlrs) == [b"calm", b"echoes"]
    start = other.header.start_of_waveform_data_packet_record
    assert copy.read_bytes()[start + 60 :].startswith(b"echoes")
