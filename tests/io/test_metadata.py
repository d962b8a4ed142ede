"""Units and coordinate systems as files declare them, and what a conversion keeps of them."""

import laspy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ocnn.io import Metadata, read_fields, read_metadata, read_points, write_labels
from tests.io.samples import MAP_ORIGIN, XYZ
from tests.io.test_e57 import ON_THE_MAP, cartesian, e57, limits, write_e57

pyproj = pytest.importorskip("pyproj", reason="needs the io extra")
FOOT, US_FOOT = 0.3048, 1200 / 3937
LABELS = [2] * len(XYZ)


def wkt(code, version="WKT1_GDAL"):
    return pyproj.CRS(code).to_wkt(version)


def heights(unit):
    return f'VERT_CS["NAVD88",VERT_DATUM["NAVD88",2005],UNIT[{unit}],AXIS["Up",UP]]'


def write_las(path, text=None, keys=None, doubles=(), in_evlr=False, prefers_text=True):
    las = laspy.LasData(laspy.LasHeader(version="1.4", point_format=1))
    las.header.global_encoding.wkt = prefers_text and text is not None
    las.x, las.y, las.z = XYZ.T
    records = {}
    if text is not None:
        records[2112] = text.encode() + b"\0"
    if keys:
        rows = [(key, 34736 * (key == 3077), 1, value) for key, value in keys.items()]
        records[34735] = np.array([(1, 1, 0, len(rows)), *rows], "<u2").tobytes()
        records[34736] = np.array(doubles, "<f8").tobytes()
    vlrs = [laspy.VLR("LASF_Projection", number, "", data) for number, data in records.items()]
    setattr(las, "evlrs" if in_evlr else "vlrs", laspy.vlrs.vlrlist.VLRList(vlrs))
    las.write(path)
    return path


def units_of(path):
    metadata = read_metadata(path)
    assert metadata.fault is None
    return pytest.approx((metadata.unit, metadata.vertical_unit), abs=1e-9)


@pytest.mark.parametrize(
    ("declaration", "units"),
    [
        ({}, (None, None)),
        ({"text": "''"}, (None, None)),
        ({"text": 'LOCAL_CS["site"]'}, (None, None)),
        ({"text": 'LOCAL_CS["site",UNIT["foot",0.3048]]'}, (FOOT, None)),
        ({"text": wkt(2263)}, (US_FOOT, None)),
        ({"text": wkt("EPSG:26915+6360"), "in_evlr": True}, (1, US_FOOT)),
        ({"text": wkt("EPSG:26915+6360", "WKT2_2019")}, (1, US_FOOT)),
        ({"text": wkt("EPSG:26915+6360", "WKT1_ESRI")}, (1, US_FOOT)),
        ({"text": wkt("EPSG:26915+5715")}, (1, -1)),
        ({"text": wkt(2263)[:-1] + "," + heights('"metre",1') + "]"}, (US_FOOT, 1)),
        ({"text": wkt(26915) + "," + heights('"US survey foot",1.0')}, (1, US_FOOT)),
        ({"keys": {1024: 1, 3072: 2263}}, (US_FOOT, None)),
        ({"keys": {1024: 1, 3072: 26915, 4096: 6360}}, (1, US_FOOT)),
        ({"keys": {1024: 1, 3072: 26915, 3076: 9002, 4096: 5703, 4099: 9003}}, (FOOT, US_FOOT)),
        ({"keys": {1024: 1, 2048: 4269, 3072: 32767, 3076: 9002}}, (FOOT, None)),
        ({"keys": {3072: 32767, 3076: 32767, 3077: 0}, "doubles": [0.9144]}, (0.9144, None)),
        ({"text": wkt(2263), "keys": {3072: 26915}}, (US_FOOT, None)),
        ({"text": wkt(2263), "keys": {3072: 26915}, "prefers_text": False}, (1, None)),
        ({"text": wkt(26915), "keys": {4099: 9002}}, (1, FOOT)),
        ({"text": "PROJCS[", "keys": {3076: 9002}}, (FOOT, None)),
    ],
)
def test_the_units_of_a_las_file_are_those_that_it_declares(tmp_path, declaration, units):
    assert units == units_of(write_las(tmp_path / "a.las", **declaration))


@pytest.mark.parametrize(
    ("declaration", "fault"),
    [
        ({"text": wkt(4326)}, "degrees"),
        ({"text": wkt("EPSG:4269+5703")}, "degrees"),
        ({"keys": {1024: 2}}, "degrees"),
        ({"keys": {2048: 4326, 4099: 9001}}, "degrees"),
        ({"text": wkt(4978)}, "geocentric"),
        ({"keys": {1024: 3}}, "geocentric"),
        ({"text": 'PROJCS["cut short"'}, "not understood"),
    ],
)
def test_coordinates_that_are_no_lengths_with_z_up_are_named(tmp_path, declaration, fault):
    metadata = read_metadata(write_las(tmp_path / "a.las", **declaration))
    assert fault in metadata.fault and metadata.unit is None


def test_a_table_declares_its_units_in_its_header(file):
    assert units_of(file("a.csv", "X (m),Y (m),Z (US ft)\n1.5,2,3\n")) == (1, US_FOOT)
    assert read_metadata(file("b.csv", "x,y,z\n1.5,2,3\n")) == Metadata()
    table = file("c.csv", "lon (deg),lat (deg),h (m)\n1.5,2,3\n")
    assert "degrees" in read_metadata(table, columns=["x", "y", "z"]).fault


def scan_in(path, system, **fields):
    original = e57.StringNode

    def string_node(file, text):
        # The library writes this node itself, and is the only one that it leaves empty.
        return original(file, text or system)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(e57, "StringNode", string_node)
        return write_e57(path, {"points": cartesian(XYZ + MAP_ORIGIN) | fields})


@pytest.mark.parametrize("system", [wkt("EPSG:2263+6360"), "EPSG:2263+6360"])
@pytest.mark.parametrize("name", ["a.laz", "a.e57"])
def test_a_copy_of_an_e57_scan_has_its_coordinate_system(tmp_path, system, name):
    copy = write_labels(scan_in(tmp_path / "a.e57", system), tmp_path / "out" / name, LABELS)
    assert units_of(copy) == (US_FOOT, US_FOOT)
    if copy.suffix == ".ply":
        assert max(map(len, copy.read_bytes().partition(b"end_header")[0].splitlines())) < 1024
        copy = write_labels(copy, tmp_path / "again.las", LABELS)
    assert [part.to_epsg() for part in laspy.read(copy).header.parse_crs().sub_crs_list] == [
        2263,
        6360,
    ]


@pytest.mark.parametrize("remark", ["", "unknown", "WGS 84"])
def test_an_e57_scan_without_a_system_is_in_metres(tmp_path, remark):
    assert read_metadata(scan_in(tmp_path / "a.e57", remark)) == Metadata(unit=1)


@pytest.mark.parametrize(
    ("stated", "values", "expected"),
    [
        ((0.0, 1.0), [0, 0.2, 0.4, 0.6, 1], [0, 13107, 26214, 39321, 65535]),
        ((0.2, 0.6), [0.2, 0.2, 0.4, 0.6, 0.6], [13107, 13107, 26214, 39321, 39321]),
        ((-20.0, 5.0), [-20, -15, -10, -5, 5.0], [0, 13107, 26214, 39321, 65535]),
        ((0, 2047), [0, 1, 2, 900, 2047], [0, 1, 2, 900, 2047]),
    ],
)
def test_an_intensity_reaches_the_field_of_las_and_keeps_its_values(
    tmp_path, stated, values, expected
):
    scan = {"points": cartesian() | {"intensity": values}}
    source = write_e57(
        tmp_path / "a.e57", scan | {"intensityLimits": limits(["intensity"], *stated)}
    )
    copy = read_fields(write_labels(source, tmp_path / "a.laz", LABELS))
    assert copy["intensity"].tolist() == expected
    assert copy.get("source_intensity", copy["intensity"]).tolist() == values


@pytest.mark.filterwarnings("ignore:.*the intensity runs from")
def test_scans_on_different_scales_are_each_scaled_by_their_own_limits(tmp_path):
    shares = np.array([0, 0.2, 0.4, 0.6, 1])
    scans = (
        {
            "points": cartesian() | {"intensity": low + shares * (high - low)},
            "intensityLimits": limits(["intensity"], low, high),
        }
        for low, high in ((0.0, 1.0), (-20.0, 5.0))
    )
    copy = write_labels(write_e57(tmp_path / "a.e57", *scans), tmp_path / "a.las", LABELS * 2)
    assert laspy.read(copy).intensity.tolist() == [0, 13107, 26214, 39321, 65535] * 2


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(2, 40), st.booleans())
def test_records_of_zeros_in_a_scan_on_a_map_are_no_points(tmp_path_factory, seed, zeros, is_posed):
    random, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("zeros")
    local = random.uniform(1, 30, (10, 3))
    records = np.insert(local + (not is_posed) * MAP_ORIGIN, random.integers(0, 11, zeros), 0, 0)
    pose = {"pose": {"translation": ON_THE_MAP}} if is_posed else {}
    scan = write_e57(folder / "a.e57", {"points": cartesian(records), **pose})
    np.testing.assert_allclose(read_points(scan).points, local + MAP_ORIGIN, rtol=0, atol=1e-8)

    np.save(folder / "a.npy", records)
    # Around the origin, a point may well lie on it.
    assert read_points(folder / "a.npy", drop_nonfinite=True).npt == 10 + is_posed * zeros
