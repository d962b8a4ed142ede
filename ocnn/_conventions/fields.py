"""The usual name of each field of a point file."""

import re
import unicodedata

XYZ = ("x", "y", "z")
NORMALS = ("nx", "ny", "nz")
RGB = ("red", "green", "blue")

_ALIASES = {
    "x": "easting east x_coord x_coordinate pos_x position_x point_x points_0",
    "y": "northing north y_coord y_coordinate pos_y position_y point_y points_1",
    "z": "elevation elev altitude z_coord z_coordinate pos_z position_z point_z points_2",
    "nx": "normal_x normalx",
    "ny": "normal_y normaly",
    "nz": "normal_z normalz",
    "red": "r diffuse_red",
    "green": "g diffuse_green",
    "blue": "b diffuse_blue",
    "label": "labels",
    "return_number": "returnnumber",
    "number_of_returns": "numberofreturns",
    "gps_time": "gpstime",
}
_CANONICAL = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}


def snake_case(name: str) -> str:
    """`name` in lower case, with underscores between its words."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFC", name).lower()).strip("_")


def canonical(name: str) -> str:
    """The usual name of a field: "X [m]" is "x", and CloudCompare's "scalar_Label" is "label"."""
    plain = snake_case(re.sub(r"[(\[][^(\[]*[)\]]\s*$", "", name)).removeprefix("scalar_")
    plain = re.sub(r"^([xyz])_(m|cm|mm|ft)$", r"\1", plain)
    return _CANONICAL.get(plain, plain)
