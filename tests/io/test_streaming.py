"""A file in batches is the file read whole, and so is its labelled copy."""

import os
import tracemalloc

import laspy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ocnn.io import open_points, read_fields, read_header, write_label_batches, write_labels
from ocnn.io._formats.las import parallel
from tests.io.samples import FILES, MAP_ORIGIN, use_batches_of, vertices
from tests.test_atomic import full_disk

CHUNK = 50_000


def flight(path, count, point_format=6):
    random = np.random.default_rng(0)
    las = laspy.LasData(laspy.LasHeader(version="1.4", point_format=point_format))
    las.header.offsets = MAP_ORIGIN.round()
    las.x, las.y, las.z = (MAP_ORIGIN + random.normal(0, 0.1, (count, 3)).cumsum(0)).T
    las.intensity = random.integers(0, 4000, count)
    las.write(path)
    return path


def ply(path, **fields):
    types = {"f8": "double", "f4": "float", "u1": "uchar", "i4": "int"}
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(fields['x'])}"]
    lines += [f"property {types[v.dtype.str[1:]]} {name}" for name, v in fields.items()]
    rows = np.rec.fromarrays(list(fields.values()))
    path.write_bytes("\n".join([*lines, "end_header", ""]).encode() + rows.tobytes())
    return path


@pytest.mark.parametrize("name", FILES)
def test_batches_are_the_rows_in_their_order(file, name):
    expected = vertices(name)
    with open_points(file(name)) as opened:
        batches = list(opened.batches(size=2))
        assert all(tuple(batch) == opened.fields and len(batch["x"]) <= 2 for batch in batches)
        assert opened.count == len(expected)
        np.testing.assert_allclose(opened.bounds, [expected.min(0), expected.max(0)])
    found = [np.concatenate([batch[axis] for batch in batches]) for axis in "xyz"]
    np.testing.assert_allclose(np.transpose(found), expected)


def test_a_table_is_parsed_once_and_its_header_needs_no_parsing(file, monkeypatch):
    path = file("a.csv", "X,Y,Z,Note\n1,2,3,a\n4,5,6,b\n")
    opened = open_points(path)
    monkeypatch.setattr("ocnn.io._formats.text.reading.read_body", None)
    assert read_header(path) == (4, ["x", "y", "z", "note"])
    assert ("Easting" in opened, "label" in opened) == (True, False)
    assert [batch["z"].tolist() for batch in opened.batches("Elevation")] == [[3, 6]]


def test_bounds_leave_out_what_is_no_point(tmp_path):
    x, y, z = np.r_[[MAP_ORIGIN, MAP_ORIGIN + 5], [[0, 0, 0], [np.nan, 1, 1], [3.4e38] * 3]].T
    opened = open_points(ply(tmp_path / "a.ply", x=x, y=y, z=z))
    np.testing.assert_array_equal(opened.bounds, [MAP_ORIGIN, MAP_ORIGIN + 5])
    # A batch of nothing but zeros cannot tell by itself that the file lies on a map.
    assert [bool(opened.no_returns(batch)[0]) for batch in opened.batches(size=1)][1:4] == [0, 1, 0]


COLUMNS = {
    "red": [np.float32(v) for v in (0, 0.5, 1, 200, 300)],
    "intensity": [np.float32(v) for v in (0, 0.25, 1, 900, -3, 70_000, np.nan)],
    "user_data": [np.int32(v) for v in (0, 7, 300)],
    "x": [770_500.0, 770_510.25, 770_500.125, 770_500.0001, 0.0, np.nan],
}


@settings(max_examples=40)
@given(st.data(), st.sampled_from([".laz", ".ply"]))
@pytest.mark.filterwarnings("ignore:.*(LAS cannot hold|without coordinates)")
def test_a_copy_in_batches_has_the_bytes_of_a_whole_one(tmp_path_factory, data, suffix):
    folder = tmp_path_factory.mktemp("copies")
    fields = {
        name: np.array(data.draw(st.lists(st.sampled_from(values), min_size=7, max_size=7)))
        for name, values in COLUMNS.items()
    }
    fields["x"][3] = 770_501
    fields |= {"y": 8 * fields["x"], "z": fields["x"] * 0, "green": fields["red"]}
    source = ply(folder / "a.ply", blue=fields["red"], **fields)
    labels, confidence = np.arange(7) * 3, np.linspace(0, 1, 7)
    options = {"confidence": confidence, "drop_nonfinite": True}
    whole = write_labels(source, folder / f"whole{suffix}", labels, **options)
    with pytest.MonkeyPatch.context() as patch:
        use_batches_of(patch, 2)
        pieces = zip(np.split(labels, [3, 3]), np.split(confidence, [3, 3]), strict=True)
        options["confidence"] = True
        parts = write_label_batches(source, folder / f"parts{suffix}", pieces, **options)
    assert parts.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("name", ["a.las", "a.laz", "b.ply", "c.csv"])
@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([[2] * 5], "9 points, but 5 labels"),
        ([[2] * 5] * 3, "9 points, but 15 labels"),
        ([[2] * 5, [7] * 4], "from 7 to 7, beyond 2 to 6"),
    ],
)
def test_wrong_labels_in_a_late_batch_leave_no_copy(tmp_path, monkeypatch, name, batches, message):
    use_batches_of(monkeypatch, 2)
    source = flight(tmp_path / "a.las", 9)
    with pytest.raises(ValueError, match=message):
        write_label_batches(source, tmp_path / "out" / name, batches, possible=[2, 6])
    assert not list(tmp_path.glob("out/*"))


def test_a_file_that_is_replaced_meanwhile_gets_no_labels(tmp_path):
    opened = open_points(flight(tmp_path / "a.las", 9))
    os.utime(opened.path, (0, 0))
    with pytest.raises(ValueError, match="changed while it was being read"):
        write_label_batches(opened, tmp_path / "b.las", [[2] * 9])
    assert not (tmp_path / "b.las").exists()


@pytest.mark.parametrize(("suffix", "copy"), [(".las", ".las"), (".las", ".ply"), (".ply", ".ply")])
def test_the_memory_of_a_copy_follows_the_batch(tmp_path, monkeypatch, suffix, copy):
    count = 100_000
    source = write_labels(flight(tmp_path / "a.las", count), tmp_path / f"b{suffix}", [1] * count)
    use_batches_of(monkeypatch, 2000)
    tracemalloc.start()
    write_label_batches(source, tmp_path / f"c{copy}", (np.full(1000, 2) for _ in range(100)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.stat().st_size / 2


@pytest.fixture(params=["in this process", "in another"])
def codec(request, monkeypatch):
    monkeypatch.setattr(parallel, "FEWEST_POINTS", 1 if request.param == "in another" else 10**9)


@pytest.mark.parametrize("point_format", [1, 7])
def test_either_codec_copies_a_laz_file(tmp_path, codec, point_format):
    source = flight(tmp_path / "a.laz", 2 * CHUNK + 7, point_format)
    labels = np.arange(2 * CHUNK + 7) % 9
    expected = laspy.read(source)
    expected.classification = labels
    copy = laspy.read(write_labels(source, tmp_path / "b.laz", labels))
    assert copy.points.array.tobytes() == expected.points.array.tobytes()


def test_a_full_disk_stops_either_codec(tmp_path, codec):
    source = flight(tmp_path / "a.laz", 2 * CHUNK)
    with (
        full_disk(9000),
        pytest.raises(OSError, match=r"b\.laz cannot be written.*Free some space"),
    ):
        write_labels(source, tmp_path / "b.laz", np.ones(2 * CHUNK))
    assert os.listdir(tmp_path) == ["a.laz"]  # noqa: PTH208


def test_damaged_coordinates_are_refused_and_their_place_is_named(tmp_path, codec):
    las, source = laspy.read(flight(tmp_path / "a.laz", 3 * CHUNK)), tmp_path / "a.laz"
    las.z = np.random.default_rng(0).uniform(0, 50, 3 * CHUNK)
    las.write(source)
    content, truth, causes = source.read_bytes(), read_fields(source), []
    # The coordinates are the first two thirds of the second chunk.
    for share in np.linspace(0.34, 0.48, 7):
        at = int(share * len(content))
        source.write_bytes(content[:at] + bytes(64) + content[at + 64 :])
        with pytest.raises(ValueError, match=r"points [\d,]+ to [\d,]+ cannot be decoded") as error:
            list(open_points(source).batches(size=CHUNK))
        causes.append(str(error.value))
    assert any("50,001 to 100,000" in cause and "leave the bounds" in cause for cause in causes)
    # Stale bounds are no damage.
    source.write_bytes(content[:179] + np.arange(6.0)[::-1].tobytes() + content[227:])
    np.testing.assert_array_equal(read_fields(source)["x"], truth["x"])


@pytest.mark.parametrize(("point_format", "count"), [(6, 1), (7, CHUNK), (8, 2 * CHUNK + 7)])
def test_a_file_that_was_read_gets_only_its_classes_compressed_again(
    tmp_path, monkeypatch, point_format, count
):
    las, random = (
        laspy.read(flight(tmp_path / "a.laz", count, point_format)),
        np.random.default_rng(1),
    )
    las.add_extra_dim(laspy.ExtraBytesParams("height", "f4"))
    for name, most in {"return_number": 4, "number_of_returns": 4, "scanner_channel": 4}.items():
        las[name] = random.integers(0, most, count)
    las.gps_time, las.height, las.classification = (
        random.random(count),
        las.z,
        random.integers(0, 9, count),
    )
    las.write(tmp_path / "a.laz")
    # The second chunk has only one class, and so no layer for them.
    labels = np.where(np.arange(count) // CHUNK == 1, 200, random.integers(0, 256, count))
    expected = write_labels(tmp_path / "a.laz", tmp_path / "whole.laz", labels)
    monkeypatch.setattr(parallel, "FEWEST_POINTS", 1)
    monkeypatch.setattr("ocnn.io._formats.las.copying._write_points", None)
    opened = open_points(tmp_path / "a.laz")
    list(opened.batches(["x", "y", "z"]))
    copy = write_label_batches(opened, tmp_path / "b.laz", [labels])
    assert copy.read_bytes() == expected.read_bytes()
    np.testing.assert_array_equal(laspy.read(copy).classification, labels)


def test_such_a_copy_does_not_pass_on_damage_in_another_layer(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "FEWEST_POINTS", 1)
    content = bytearray(flight(tmp_path / "a.laz", CHUNK).read_bytes())
    # The layer of the intensities loses its last bytes to the next.
    sizes = np.frombuffer(
        content, "<i4", 9, laspy.read(tmp_path / "a.laz").header.offset_to_point_data + 42
    )
    sizes[4:6] += [-999, 999]
    (tmp_path / "a.laz").write_bytes(content)
    opened = open_points(tmp_path / "a.laz")
    list(opened.batches(["x", "y", "z"]))
    with pytest.raises(ValueError, match="points 1 to 50,000 cannot be decoded"):
        write_label_batches(opened, tmp_path / "b.laz", [np.ones(CHUNK)])
    assert not (tmp_path / "b.laz").exists()
