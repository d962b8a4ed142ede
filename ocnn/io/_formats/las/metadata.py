"""The coordinate system of a LAS file, which it declares as WKT or with the keys of GeoTIFF."""

import dataclasses
from pathlib import Path

import numpy as np

from ocnn._support import require
from ocnn.io._formats.las.structure import GLOBAL_ENCODING, check_header, find_records
from ocnn.io._metadata import GEOCENTRIC, IN_DEGREES, Metadata, of_system
from ocnn.io._tables import Request

_PROJECTION = b"LASF_Projection"
_WKT, _KEYS, _DOUBLES = 2112, 34735, 34736
_PREFERS_WKT = 0b10000

# The keys of GeoTIFF, and the values of the first.
_MODEL, _GEOGRAPHIC_SYSTEM = 1024, 2048
_MAP_SYSTEM, _MAP_UNIT, _MAP_UNIT_SIZE = 3072, 3076, 3077
_VERTICAL_SYSTEM, _VERTICAL_UNIT = 4096, 4099
_PROJECTED_MODEL, _MODEL_FAULTS = 1, {2: IN_DEGREES, 3: GEOCENTRIC}


def read_metadata(path: Path, request: Request) -> Metadata:
    found: dict[int, bytes] = {}
    with path.open("rb") as stream:
        check_header(stream)
        records = find_records(stream)
        for record in (*records.vlrs, *records.evlrs):
            if record.user == _PROJECTION or record.kind == (b"liblas", _WKT):
                found.setdefault(record.record_id, record.read(stream))
    text = found.get(_WKT, b"").partition(b"\0")[0].decode(errors="replace").strip(" \r\n'\"")
    by_text = of_system(text) if text else Metadata()
    keys = _keys(found.get(_KEYS, b""), found.get(_DOUBLES, b""))
    first, second = _of_keys(keys), by_text
    if records.head[GLOBAL_ENCODING] & _PREFERS_WKT:
        first, second = second, first
    # A file may have both, and the header says which counts. The other fills in what that lacks.
    is_silent = first.unit is None and first.fault not in _MODEL_FAULTS.values()
    chosen = second if is_silent and (second.unit or second.fault) else first
    vertical = first.vertical_unit or second.vertical_unit
    return dataclasses.replace(
        chosen, vertical_unit=vertical, geotiff_keys=(*sorted(keys.items()),)
    )


def _keys(directory: bytes, doubles: bytes) -> dict[int, float]:
    """The keys whose value is a number. Each row is a key, a place, a count and a value."""
    rows = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:].tolist()
    numbers = np.frombuffer(doubles, "<f8", len(doubles) // 8).tolist()
    return {
        key: numbers[value] if place else value
        for key, place, _, value in rows
        if not place or (place == _DOUBLES and value < len(numbers))
    }


def _of_keys(keys: dict[int, float]) -> Metadata:
    if not keys:
        return Metadata()
    is_map = keys.get(_MODEL) == _PROJECTED_MODEL or _MAP_SYSTEM in keys
    codes = [keys.get(_MAP_SYSTEM if is_map else _GEOGRAPHIC_SYSTEM), keys.get(_VERTICAL_SYSTEM)]
    # A code that is not EPSG's stands for a system of the file's own, which other keys describe.
    plan, heights = (of_system(f"EPSG:{code}") if code else Metadata() for code in codes)
    units = require("pyproj", "io").database.get_units_map("EPSG", "linear", True).values()
    metres = {float(unit.code): unit.conv_factor for unit in units}
    # A key for a unit overrules the system's own: "NAVD88 height" in feet is common.
    size = keys.get(_MAP_UNIT_SIZE, 0)
    unit = metres.get(keys.get(_MAP_UNIT, 0)) or (size if 0 < size < np.inf else plan.unit)
    vertical = metres.get(keys.get(_VERTICAL_UNIT, 0)) or heights.vertical_unit
    if plan.unit is None:
        fault = plan.fault if plan.fault in _MODEL_FAULTS.values() else None
        if fault := fault or _MODEL_FAULTS.get(int(keys.get(_MODEL, 0))):
            return Metadata(plan.wkt, None, vertical, fault)
    wkt = None
    if plan.wkt and (unit, vertical) == (plan.unit, heights.vertical_unit):
        wkt = of_system(f"EPSG:{codes[0]}+{codes[1]}").wkt if vertical else plan.wkt
    return Metadata(wkt, unit, vertical, None, plan.is_web_mercator)
