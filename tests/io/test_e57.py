"""E57 files, which are written here node by node, with what scanners' programs put into them."""

import contextlib
import os
import random
import struct
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ocnn.io import open_points, read_fields, read_points, write_labels
from tests.io.samples import INTENSITY, MAP_ORIGIN, XYZ, use_batches_of

pye57 = pytest.importorskip("pye57", reason="needs the e57 extra")
e57 = pye57.libe57
pytestmark = pytest.mark.filterwarnings("error")

# A quarter turn about z takes (x, y, z) to (-y, x, z).
QUARTER_TURN = dict(zip("wxyz", [0.5**0.5, 0.0, 0.0, 0.5**0.5], strict=True))
TURNED = XYZ[:, [1, 0, 2]] * [-1, 1, 1]
ON_THE_MAP = dict(zip("xyz", MAP_ORIGIN, strict=True))
PAGE = 1024


def cartesian(xyz=XYZ):
    return dict(zip(["cartesianX", "cartesianY", "cartesianZ"], xyz.T, strict=True))


def colours(values):
    return dict.fromkeys(["colorRed", "colorGreen", "colorBlue"], values)


def limits(names, low, high):
    ends = {"Minimum": low, "Maximum": high}
    return {name + end: value for name in names for end, value in ends.items()}


def node(file, value):
    if not isinstance(value, dict):
        kinds = {int: e57.IntegerNode, str: e57.StringNode}
        return kinds.get(type(value), e57.FloatNode)(file, value)
    structure = e57.StructureNode(file)
    for name, item in value.items():
        structure.set(name, node(file, item))
    return structure


def declaration(file, values, step):
    if values.dtype.kind != "f":
        info = np.iinfo(values.dtype)
        return e57.IntegerNode(file, 0, info.min, info.max)
    if step:
        return e57.ScaledIntegerNode(file, 0, -(10**6), 10**6, step, 1.0)
    return e57.FloatNode(file, 0.0, e57.E57_SINGLE if values.itemsize == 4 else e57.E57_DOUBLE)


def write_e57(path, *scans, step=None):
    """Each scan has its `points` and the rest of its header. With `step`, floats are scaled."""
    with pye57.E57(str(path), "w") as whole:
        file = whole.image_file
        for prefix in ("nor", "las"):
            file.extensionsAdd(prefix, f"urn:{prefix}")
        for scan in scans:
            fields = {name: np.asarray(values) for name, values in scan["points"].items()}
            header = node(file, {key: value for key, value in scan.items() if key != "points"})
            prototype, buffers = e57.StructureNode(file), e57.VectorSourceDestBuffer()
            arrays = [v.astype("d" if v.dtype.kind == "f" else "q") for v in fields.values()]
            count = len(arrays[0])
            for (name, values), array in zip(fields.items(), arrays, strict=True):
                prototype.set(name, declaration(file, values, step))
                buffers.append(e57.SourceDestBuffer(file, name, array, count, True, True))
            points = e57.CompressedVectorNode(file, prototype, e57.VectorNode(file, True))
            header.set("points", points)
            whole.data3d.append(header)
            with contextlib.closing(points.writer(buffers)) as writer:
                writer.write(count)
    return path


def with_checksums(data):
    """The file with the CRC-32C at the end of each page made right again."""
    pages = []
    for start in range(0, len(data), PAGE):
        page, crc = data[start : start + PAGE - 4], 0xFFFFFFFF
        for byte in page:
            crc ^= byte
            for _ in range(8):
                crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
        pages.append(page + struct.pack(">I", crc ^ 0xFFFFFFFF))
    return b"".join(pages)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "site.e57"


@pytest.mark.parametrize("step", [None, 0.001])
def test_scans_are_joined_with_their_poses(path, monkeypatch, step):
    monkeypatch.setattr("ocnn.io._file.BATCH_POINTS", 2)
    poses = [
        {"pose": {"rotation": QUARTER_TURN, "translation": ON_THE_MAP}},
        {"pose": {"translation": ON_THE_MAP}},
        {"pose": {"rotation": QUARTER_TURN}},
        {},
    ]
    write_e57(path, *({"points": cartesian(XYZ.astype("f4")), **p} for p in poses), step=step)
    cloud = read_points(path, labels="scan")
    expected = np.concatenate([TURNED + MAP_ORIGIN, XYZ + MAP_ORIGIN, TURNED, XYZ])
    np.testing.assert_allclose(cloud.points, expected, rtol=0, atol=1e-8)
    assert cloud.labels.ravel().tolist() == np.repeat(range(4), 5).tolist()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.floats(-6, 6), st.floats(0.5, 2))
def test_points_and_normals_turn_about_any_axis(tmp_path_factory, seed, angle, norm):
    axis = np.random.default_rng(seed).normal(size=3)
    axis /= np.linalg.norm(axis)
    parts = norm * np.array([np.cos(angle / 2), *(np.sin(angle / 2) * axis)])
    normals = dict(zip(["nor:normalX", "nor:normalY", "nor:normalZ"], XYZ.T, strict=True))
    pose = {"rotation": dict(zip("wxyz", parts, strict=True)), "translation": ON_THE_MAP}
    path = tmp_path_factory.mktemp("e57") / "a.e57"
    cloud = read_points(write_e57(path, {"points": cartesian() | normals, "pose": pose}))
    along = np.outer(XYZ @ axis, axis)
    expected = along + np.cos(angle) * (XYZ - along) + np.sin(angle) * np.cross(axis, XYZ)
    np.testing.assert_allclose(cloud.points.numpy() - MAP_ORIGIN, expected, atol=1e-8)
    np.testing.assert_allclose(cloud.normals, expected, atol=1e-6)


@pytest.mark.parametrize("names", [["nx"], ["ny"], ["nz", "nx"]])
def test_a_part_of_the_normals_is_turned_too(path, names):
    normals = dict(zip(["nor:normalX", "nor:normalY", "nor:normalZ"], XYZ.T, strict=True))
    write_e57(path, {"points": cartesian() | normals, "pose": {"rotation": QUARTER_TURN}})
    expected = TURNED[:, ["xyz".index(name[1]) for name in names]]
    (batch,) = open_points(path).batches(names)
    np.testing.assert_allclose(np.stack([batch[name] for name in names], 1), expected, atol=1e-6)
    cloud = read_points(path, features=names, normals=False)
    np.testing.assert_allclose(cloud.features, expected, atol=1e-6)


def test_spherical_coordinates_and_records_without_a_position(path):
    x, y, z = XYZ.T
    spherical = {
        "sphericalRange": np.linalg.norm(XYZ, axis=1),
        "sphericalAzimuth": np.arctan2(y, x),
        "sphericalElevation": np.arctan2(z, np.hypot(x, y)),
        "sphericalInvalidState": [2, 0, 1, 0, 0],
    }
    flagged = cartesian() | {"cartesianInvalidState": [0, 0, 0, 1, 2]}
    grid = {"rowIndex": range(5)}
    write_e57(
        path,
        {"points": spherical | grid, "pose": {"rotation": QUARTER_TURN}},
        {"points": flagged | grid},
    )
    cloud = read_points(path, labels="row")
    np.testing.assert_allclose(cloud.points, [*TURNED[[1, 3, 4]], *XYZ[:3]], atol=1e-12)
    assert cloud.labels.ravel().tolist() == [1, 3, 4, 0, 1, 2]


def test_colours_of_all_scans_run_to_255(path):
    shares = np.array([0, 0.2, 0.4, 0.8, 1])
    stated = {"colorLimits": limits(colours(0), 0, 1000)}
    write_e57(
        path,
        {"points": cartesian() | colours((255 * shares).astype("u1"))},
        {"points": cartesian() | colours((65535 * shares).astype("u2"))},
        {"points": cartesian() | colours((1000 * shares).astype("u2")), **stated},
        {"points": cartesian() | colours(shares), "colorLimits": limits(colours(0), 0.0, 1.0)},
        {"points": cartesian() | colours(np.full(5, 9, "u1")) | {"isColorInvalid": [1] * 4 + [0]}},
        {"points": cartesian()},
    )
    expected = [*np.tile(255 * shares, 4), 0, 0, 0, 0, 9, *[0] * 5]
    np.testing.assert_allclose(read_fields(path)["green"], expected, rtol=1e-6)


def test_intensities_are_as_stored_or_relative_to_their_limits(path):
    write_e57(
        path,
        {
            "points": cartesian() | {"intensity": INTENSITY - 2048},
            "intensityLimits": limits(["intensity"], -2048, 2048),
        },
        {
            "points": cartesian()
            | {"intensity": INTENSITY / 250, "isIntensityInvalid": [0, 1, 0, 0, 0]},
            "intensityLimits": limits(["intensity"], 0.0, 1.0),
        },
        {"points": cartesian()},
    )
    second = np.where(INTENSITY < 1, np.nan, INTENSITY / 250)
    with pytest.warns(UserWarning, match="0 to 1 in one scan, and from -2048 to 2048"):
        stored = read_fields(path)["intensity"]
    np.testing.assert_array_equal(stored, [*(INTENSITY - 2048), *second, *[np.nan] * 5])
    relative = read_points(path, features=["relative_intensity"]).features[:, 0]
    np.testing.assert_allclose(relative, [*(INTENSITY / 4096), *second, *[np.nan] * 5], rtol=1e-6)


def test_other_fields_keep_their_values_under_the_usual_names(path):
    others = {
        "returnIndex": np.array([0, 1, 2, 0, 255], "u1"),
        "timeStamp": 3e8 + np.arange(5) / 8,
        "intensity": INTENSITY.astype("f4"),
        "las:classification": np.array([2, 2, 6, 6, 64], "u1"),
        "las:intensity": INTENSITY + 2**60,
    }
    fields = read_fields(write_e57(path, {"points": cartesian() | others}))
    assert {name: values.tolist() for name, values in list(fields.items())[3:]} == {
        "intensity": INTENSITY.tolist(),
        "return_number": [1, 2, 3, 1, 256],
        "time_stamp": others["timeStamp"].tolist(),
        "classification": [2, 2, 6, 6, 64],
        "las_intensity": (INTENSITY + 2**60).tolist(),
        "scan": [0] * 5,
    }
    with pytest.raises(ValueError, match=r"no field 'red'\. Its fields are: x, y, z, intensity"):
        read_points(path, features=["red"])
    with pytest.raises(ValueError, match="scan 0 states no limits"):
        read_points(path, features=["relative_intensity"])


@pytest.mark.parametrize(
    ("name", "copy", "white"), [("a.e57", "a.e57.ply", 255), ("a.laz",) * 2 + (65535,)]
)
def test_a_labelled_copy_is_in_another_format(tmp_path, name, copy, white):
    points = (
        cartesian() | colours(np.full(5, 65535, "u2")) | {"cartesianInvalidState": [2] + [0] * 4}
    )
    source = write_e57(tmp_path / "a.e57", {"points": points, "pose": {"translation": ON_THE_MAP}})
    source = source.rename(tmp_path / os.fsdecode(b"Z\xc3\xbcrich \xff.E57"))
    written = write_labels(source, tmp_path / "out" / name, [2, 2, 6, 6], "classification")
    assert written.name == copy
    cloud = read_points(written, features=["red"], labels="classification")
    np.testing.assert_allclose(cloud.points, XYZ[1:] + MAP_ORIGIN, rtol=0, atol=1e-8)
    assert cloud.labels.ravel().tolist() == [2, 2, 6, 6]
    assert (cloud.features == white).all()


def test_scans_without_points_add_nothing(path):
    empty = {"points": cartesian(XYZ[:0]) | {"intensity": INTENSITY[:0]}}
    assert read_points(write_e57(path, empty)).npt == 0
    fields = read_fields(write_e57(path, empty, {"points": cartesian()}))
    assert list(fields) == ["x", "y", "z", "scan"]
    assert fields["scan"].tolist() == [1] * 5


def test_a_rotation_of_zeros_is_none_unless_other_scans_are_turned(path):
    unset = {"points": cartesian(), "pose": {"rotation": dict.fromkeys("wxyz", 0.0)}}
    np.testing.assert_array_equal(read_points(write_e57(path, unset)).points, XYZ)
    write_e57(path, {"points": cartesian(), "pose": {"rotation": QUARTER_TURN}}, unset)
    with pytest.raises(ValueError, match="rotation of scan 1 is all zeros"):
        read_points(path)


@pytest.mark.parametrize(
    ("scans", "cause"),
    [
        ([], "holds no scans"),
        ([{"points": {"intensity": INTENSITY}}], "neither Cartesian nor spherical"),
        ([{"points": cartesian(), "pose": {"translation": ON_THE_MAP | {"z": "up"}}}], "a number"),
        (
            [{"points": cartesian(), "pose": {"translation": {"x": 1.0}}}],
            "lacks pose/translation/y",
        ),
    ],
)
def test_a_scan_that_makes_no_sense_is_refused(path, scans, cause):
    with pytest.raises(ValueError, match=rf"site\.e57: .*{cause}"):
        read_points(write_e57(path, *scans))


@pytest.mark.parametrize("count", [b"9", b"4000000000"])
def test_a_count_of_records_is_not_trusted(path, count):
    data = write_e57(path, {"points": cartesian()}).read_bytes()
    old = b'recordCount="5">\n' + b" " * 8
    new = b'recordCount="%s"' % count
    path.write_bytes(with_checksums(data.replace(old, (new + b">").ljust(len(old)))))
    with pytest.raises(ValueError, match=rf"promises {int(count):,} points.*truncated or damaged"):
        read_points(path)


def test_a_cut_or_changed_file_is_refused(path):
    data, rng = write_e57(path, {"points": cartesian()}).read_bytes(), random.Random(0)
    for _ in range(40):
        at = rng.randrange(1, len(data))
        for content in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(content)
            with pytest.raises(ValueError, match=r"site\.e57: .*(damaged|not an E57 file)"):
                read_points(path)


@pytest.mark.parametrize("suffix", [".laz", ".ply"])
def test_scans_that_are_converted_in_batches_give_the_same_bytes(tmp_path, monkeypatch, suffix):
    at_scanner = np.r_[XYZ, [[0, 0, 0]]]
    source = tmp_path / "a.e57"
    write_e57(
        source,
        {
            "points": cartesian(at_scanner) | {"intensity": np.linspace(0, 1, 6)},
            "pose": {"translation": ON_THE_MAP},
            "intensityLimits": limits(["intensity"], 0.0, 1.0),
        },
        {
            "points": cartesian(XYZ + MAP_ORIGIN) | {"intensity": INTENSITY} | colours(INTENSITY),
            "intensityLimits": limits(["intensity"], -2048, 2047),
        },
    )
    warnings.filterwarnings("ignore", ".*the intensity runs from")
    whole = write_labels(source, tmp_path / f"whole{suffix}", range(9))
    use_batches_of(monkeypatch, 2)
    assert (open_points(source).stated_count, open_points(source).count) == (11, 9)
    parts = write_labels(source, tmp_path / f"parts{suffix}", range(9))
    assert parts.read_bytes() == whole.read_bytes()
