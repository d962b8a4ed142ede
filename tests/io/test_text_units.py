import tracemalloc

import pytest

from ocnn.io._formats.text.reading import stated_units

NONE = [None, None, None]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("table", "units"),
    [
        ("X (ft),Y (ft),Z [m]\n1,2,3", ["ft", "ft", "m"]),
        ("z_m,id,x_ft,Y_MM\n1,2,3,4", ["ft", "mm", "m"]),
        ("Easting (US ft) Northing (US ft) Elevation(ftUS)\n1 2 3", ["us ft", "us ft", "ftus"]),
        ("# N [ft] E [m] H [cm]\n1 2 3", ["m", "ft", "cm"]),
        ("X (°);Y (deg);Z\n1;2;3", ["°", "deg", None]),
        ("id,x,y,z\n,Feet,[ft],(m)\n1,2,3,4", ["feet", "ft", "m"]),
        ("id x y z\n-- - - -\nUS ft US ft m\n1 2 3 4", ["us ft", "us ft", "m"]),
        ("x y z\n[m] [m] [ft]\n1 2 3", ["m", "m", "ft"]),
        ("X (UTM),Y (UTM),Z\n# ft,ft,-\n1,2,3", ["ft", "ft", None]),
        ("X (UTM),Y,Z\n1,2,3", ["utm", None, None]),
        ("x_coord,y_coord,z_coord,range (ft)\n1,2,3,4", NONE),
        ("x,y,z\nfloat,float,float\n1,2,3", NONE),
        ("m,m,m\nx,y,z\n1,2,3", NONE),
        ("1 2 3", NONE),
        ("X (ft),Y (ft),Z (ft)\n1,2,3,4", NONE),
        ("", NONE),
    ],
)
def test_the_units_that_a_table_states(file, table, units, encoding):
    assert stated_units(file("a.txt", table.encode(encoding))) == units


def test_units_follow_the_names_that_the_caller_gives(file):
    path = file("a.csv", "lat (deg),lon (°),h (ft)\n1,2,3\n")
    assert stated_units(path) == NONE
    assert stated_units(path, ["y", "x", "z"]) == ["°", "deg", "ft"]


@pytest.mark.parametrize("shift", range(3))
def test_only_the_start_is_read_wherever_that_cuts_a_character(file, shift):
    path = file("a.csv", " " * shift + "x (°),y (°),z (m),name\n" + f"1,2,3,{'点' * 99}\n" * 30_000)
    tracemalloc.start()
    try:
        assert stated_units(path) == ["°", "°", "m"]
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
