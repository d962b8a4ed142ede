"""The fields of a point file: the usual name of each, and the scales of intensities."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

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

Limits = tuple[float, float]

LAS_INTENSITY: Limits = (0.0, 65535.0)
# Many programs state each scan's own extremes as its limits, which differ by less than this.
_OTHER_SCALE = 8


def snake_case(name: str) -> str:
    """`name` in lower case, with underscores between its words."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFC", name).lower()).strip("_")


def canonical(name: str) -> str:
    """The usual name of a field: "X [m]" is "x", and CloudCompare's "scalar_Label" is "label"."""
    plain = snake_case(re.sub(r"[(\[][^(\[]*[)\]]\s*$", "", name)).removeprefix("scalar_")
    plain = re.sub(r"^([xyz])_(m|cm|mm|ft)$", r"\1", plain)
    return _CANONICAL.get(plain, plain)


def are_one_scale(stated: Sequence[Limits]) -> bool:
    """Whether the scans of a file, which state these limits, can be of the same sensor."""
    widths = [high - low for low, high in stated]
    return not widths or max(widths) <= _OTHER_SCALE * min(widths)


def intensity_scale(values: np.ndarray, stated: Sequence[Limits]) -> Limits:
    """The values that mean what 0 and 65535 mean in LAS.

    Whole numbers that LAS could hold are a sensor's counts, which programs pass on unchanged.
    """
    values = values[np.isfinite(values)]
    ends = np.ravel(stated) if stated else values
    low, high = (float(ends.min()), float(ends.max())) if len(ends) else LAS_INTENSITY
    is_whole = bool((values == values.round()).all())
    if low >= 0 and high <= 1 and (stated or not is_whole):
        return 0.0, 1.0
    if low == high or (is_whole and low >= 0 and high <= LAS_INTENSITY[1]):
        return LAS_INTENSITY
    return low, high
