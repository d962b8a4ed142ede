"""What `ocnn.io` and its callers within ocnn must agree on: suffixes, fields and coordinates."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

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

# The first name of each is the one that is shown. The others are in lower case, without gaps.
_UNITS = {
    1.0: ("metre", "m", "meter"),
    0.3048: ("foot", "ft", "feet", "intlft", "ift", "internationalfoot", "internationalfeet"),
    1200 / 3937: (
        *("US survey foot", "ussurveyfeet", "surveyfoot", "surveyfeet", "sft"),
        *("usft", "ftus", "usfoot", "usfeet", "footus", "feetus"),
    ),
    0.001: ("millimetre", "mm", "millimeter"),
    0.01: ("centimetre", "cm", "centimeter"),
    1000.0: ("kilometre", "km", "kilometer"),
    0.0254: ("inch", "in", "inches"),
}
# The two feet differ by two parts in a million, which no network notices.
_SAME_LENGTH = 1e-5

# Programs that cannot write NaN mark a missing value with the largest float32, 3.4e38.
HUGE = 1e30
# A site's own grid may start at one of its corners, but not this far from all of its points.
_MAP_DISTANCE, _MAP_EXTENTS = 500, 2


class FileType(NamedTuple):
    """What a suffix stands for."""

    format: str
    """The name under which `ocnn.io` has the functions that read and write it."""
    is_writable: bool = True
    takes_columns: bool = False
    may_have_faces: bool = False
    colour_range: int | None = None
    """The value that other programs take for full brightness, if the format has one."""


_TEXT = FileType("text", takes_columns=True)
FILE_TYPES = {
    **dict.fromkeys((".las", ".laz"), FileType("las", colour_range=65535)),
    ".ply": FileType("ply", may_have_faces=True, colour_range=255),
    ".pcd": FileType("pcd", colour_range=255),
    ".npy": FileType("npy", takes_columns=True),
    ".npz": FileType("npz", takes_columns=True),
    ".bin": FileType("kitti", takes_columns=True),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".asc", ".xyz", ".xyzn"), _TEXT),
    ".xyzrgb": _TEXT._replace(colour_range=1),
    ".e57": FileType("e57", is_writable=False),
    ".pts": _TEXT._replace(is_writable=False),
    ".off": FileType("off", is_writable=False, may_have_faces=True),
    ".obj": FileType("obj", is_writable=False, may_have_faces=True),
    ".stl": FileType("stl", is_writable=False, may_have_faces=True),
}
_NO_POINT_FILE = FileType("", is_writable=False)

WRITABLE_SUFFIXES = tuple(suffix for suffix in FILE_TYPES if FILE_TYPES[suffix].is_writable)
USUAL_LABEL_FIELDS = ("classification", "label")


def file_type(path: Path) -> FileType:
    return FILE_TYPES.get(path.suffix.lower(), _NO_POINT_FILE)


def is_point_suffix(path: Path) -> bool:
    return path.suffix.lower() in FILE_TYPES


def is_las(path: Path) -> bool:
    return file_type(path).format == "las" and not path.is_dir()


def is_mesh_format(path: Path) -> bool:
    return file_type(path).may_have_faces


def takes_columns(path: Path) -> bool:
    """Whether the caller may name the columns of this file."""
    return file_type(path).takes_columns and not path.is_dir()


def usual_label_field(path: Path) -> str:
    """The field of `path` that holds labels unless another is named."""
    return "classification" if is_las(path) else "label"


def label_places(path: Path) -> list[Path]:
    """Where the labels of a `.bin` scan or of a table may lie, in a file of their own."""
    if path.suffix.lower() != ".bin":
        places = [path.with_suffix(".labels")] if takes_columns(path) else []
    else:
        places, folder = [path.with_suffix(".label")], path.absolute().parent
        if folder.name == "velodyne":
            places.append(folder.with_name("labels") / places[0].name)
    return [cased for place in places for cased in (place, place.with_suffix(place.suffix.upper()))]


def without_copc(path: Path) -> Path:
    """The path with ".laz" for ".copc.laz", a name that promises an index we do not write."""
    name = re.sub(r"(?i)(?<=.)\.copc(?=\.la[sz]$)", "", path.name)
    return path if name == path.name else path.with_name(name)


def labelled_path(path: Path) -> Path:
    """Where a labelled copy that was asked for at `path` goes, so that its suffix is true."""
    if is_point_suffix(path) and not file_type(path).is_writable:
        return path.with_name(f"{path.name}.ply")
    return without_copc(path)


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


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


_METRES = {_plain(name): metres for metres, names in _UNITS.items() for name in names}


def named_length(name: str) -> float | None:
    """The metres in the unit of that name, in any usual spelling."""
    return _METRES.get(_plain(name)) or _METRES.get(_plain(name).removesuffix("s"))


def parse_unit(text: str, key: str) -> float:
    """The metres in a unit that the user gave for `key`, by its name or as that number."""
    try:
        metres = named_length(text) or float(text)
    except ValueError:
        metres = math.nan
    if not 0 < metres < math.inf:
        names = ", ".join(repr(names[0]) for names in _UNITS.values())
        raise ValueError(f"{key} cannot be {text!r}. Give one of {names}, or a number of metres.")
    return metres


def parse_units(text: str, key: str) -> tuple[float, float]:
    """The metres in a unit of x and y, and in one of z, from "foot" or "metre,foot"."""
    across, _, up = text.partition(",")
    return parse_unit(across, key), parse_unit(up or across, key)


def unit_name(metres: float) -> str:
    """What `parse_unit` takes for that length."""
    known = (length for length in _UNITS if math.isclose(length, metres, rel_tol=2e-7))
    return next((_UNITS[length][0] for length in known), f"{metres:.12g}")


def is_same_length(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_SAME_LENGTH)


class Extent(NamedTuple):
    """Where the points of a file lie."""

    rows: int
    bounds: np.ndarray
    """The (2, 3) least and greatest coordinates, which are NaN without a point."""
    is_on_a_map: bool
    """If so, its records of 0, 0, 0 are shots without an echo, and are not within `bounds`."""

    @classmethod
    def of(cls, batches: Iterable[Mapping[str, np.ndarray]]) -> "Extent":
        rows, has_zeros, ends = 0, False, []
        for batch in batches:
            with np.errstate(over="ignore", invalid="ignore"):
                xyz = np.stack([batch[axis] for axis in "xyz"], dtype=np.float64)
            is_zero = ~xyz.any(0)
            rows, has_zeros = rows + xyz.shape[1], has_zeros or bool(is_zero.any())
            is_point = (abs(xyz) < HUGE).all(0) & ~is_zero
            if is_point.any():
                xyz = xyz if is_point.all() else xyz[:, is_point]
                ends += [xyz.min(1), xyz.max(1)]
        is_mapped = is_on_a_map(np.reshape(ends, (-1, 3))[:, :2])
        ends = ends + [np.zeros(3)] * (has_zeros and not is_mapped) or [np.full(3, np.nan)]
        return cls(rows, np.array([np.min(ends, 0), np.max(ends, 0)]), is_mapped)


def is_on_a_map(plan: np.ndarray) -> bool:
    """Whether these (N, 2) places lie far from the origin, for their extent."""
    if not len(plan):
        return False
    low, high = plan.min(0), plan.max(0)
    distance = np.maximum(low, -high).max()
    return bool(distance > max(_MAP_DISTANCE, _MAP_EXTENTS * (high - low).max()))
