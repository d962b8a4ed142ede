"""What a file declares of its coordinates, and how that is read from a coordinate system."""

import dataclasses
import functools
import re
from typing import Any

from ocnn._conventions import Limits, named_length
from ocnn._support import require

IN_DEGREES = "x and y are a longitude and a latitude in degrees"
GEOCENTRIC = "its coordinates are geocentric, so z is not up"
_VERTICAL_PART = re.compile(r"(?i)\bVERT_?CS\s*\[")


@dataclasses.dataclass(frozen=True)
class Metadata:
    """What a point file declares. Nothing here is judged from its points.

    Attributes:
        wkt: The coordinate system as well-known text, if the file gives one that can be put so.
        unit: The metres in a unit of x and y, or None if the file declares no such length.
        vertical_unit: The same for z, and negative for a depth. Where only `unit` is declared,
            z is usually in that too.
        fault: Why the coordinates cannot be taken for lengths with z up, such as degrees.
        is_web_mercator: Whether x and y are in that projection, which stretches them by
            1 / cos(latitude).
        intensity_limits: In E57, the least and the greatest intensity that each scan states.
        geotiff_keys: In LAS, the keys of GeoTIFF that hold numbers, which may describe a system
            that has no `wkt`.
    """

    wkt: str | None = None
    unit: float | None = None
    vertical_unit: float | None = None
    fault: str | None = None
    is_web_mercator: bool = False
    intensity_limits: tuple[Limits, ...] = ()
    geotiff_keys: tuple[tuple[int, float], ...] = dataclasses.field(default=(), compare=False)

    def has_system_of(self, other: "Metadata") -> bool:
        """Whether two files declare the same coordinate system and units, or both declare none.

        Args:
            other: What the other file declares.
        """
        if (self.unit, self.vertical_unit) != (other.unit, other.vertical_unit):
            return False
        if self.wkt and other.wkt:
            return self.wkt == other.wkt or _are_equivalent(self.wkt, other.wkt)
        return (self.wkt, self.geotiff_keys) == (other.wkt, other.geotiff_keys)


@functools.lru_cache(maxsize=64)
def _are_equivalent(first: str, second: str) -> bool:
    pyproj = require("pyproj", "io")
    try:
        return pyproj.CRS(first).equals(second, ignore_axis_order=True)
    except pyproj.exceptions.CRSError:
        return False


@functools.lru_cache(maxsize=64)
def of_system(text: str) -> Metadata:
    """What a coordinate system says, given as WKT or by a code such as "EPSG:2154"."""
    pyproj = require("pyproj", "io")
    is_wkt = pyproj.crs.is_wkt(text)
    try:
        system = pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError:
        return Metadata(text if is_wkt else None, fault="its coordinate system is not understood")
    # LAS asks for the first version of WKT, which cannot express every system.
    wkt = text if is_wkt else _first_wkt(system)
    lengths = {axis.direction: _metres(axis) for axis in system.axis_info}
    up, down = lengths.pop("up", None), lengths.pop("down", None)
    vertical = -down if down else up
    if system.is_geographic or system.is_geocentric:
        return Metadata(wkt, None, vertical, IN_DEGREES if system.is_geographic else GEOCENTRIC)
    # PROJ gives metres to a local system that names no unit.
    if "UNIT" not in wkt.upper():
        return Metadata(wkt)
    # Some programs put the heights' system inside or after the map's, where PROJ passes over it.
    if vertical is None and (part := _VERTICAL_PART.search(text, 1)):
        vertical = of_system(text[part.start() :]).vertical_unit
    is_web_mercator = bool(re.search(r"Pseudo Mercator|Mercator_Auxiliary", system.to_wkt()))
    return Metadata(wkt, next(iter(lengths.values()), None), vertical, None, is_web_mercator)


def _first_wkt(system: Any) -> str:
    try:
        return system.to_wkt("WKT1_GDAL")
    except require("pyproj", "io").exceptions.CRSError:
        return system.to_wkt()


def _metres(axis: Any) -> float | None:
    """The name counts first, since some programs write `UNIT["US survey foot",1.0]`."""
    if axis.unit_name.lower() == "unknown" and axis.unit_conversion_factor == 1:
        return None
    named, factor = named_length(axis.unit_name), axis.unit_conversion_factor
    return named if named and factor == 1 else factor
