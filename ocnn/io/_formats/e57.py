"""E57 (ASTM E2807): the scans of a file, joined in the file's coordinate system."""

import contextlib
import dataclasses
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ocnn._conventions import (
    NORMALS,
    RGB,
    XYZ,
    Extent,
    Limits,
    are_one_scale,
    canonical,
    is_on_a_map,
)
from ocnn._support import require
from ocnn.io._errors import check_rows, check_size, damaged, warn
from ocnn.io._fields import Fields, row_count
from ocnn.io._metadata import Metadata, of_system
from ocnn.io._tables import BATCH_POINTS, Request, Selection, Stream

_SIGNATURE = b"ASTM-E57"
_INTEGERS = tuple(map(np.dtype, ("u1", "i1", "u2", "i2", "u4", "i4", "i8")))

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_STATES = {_CARTESIAN: "cartesianInvalidState", _SPHERICAL: "sphericalInvalidState"}
_NAMES = {
    "intensity": "intensity",
    "colorRed": "red",
    "colorGreen": "green",
    "colorBlue": "blue",
    "rowIndex": "row",
    "columnIndex": "column",
    "returnIndex": "return_number",
    "returnCount": "number_of_returns",
    "timeStamp": "time_stamp",
}
_FLAGS = {
    "intensity": "isIntensityInvalid",
    "timeStamp": "isTimeStampInvalid",
    **dict.fromkeys(("colorRed", "colorGreen", "colorBlue"), "isColorInvalid"),
}
_NOT_FIELDS = {*_CARTESIAN, *_SPHERICAL, *_STATES.values(), *_FLAGS.values()}
_RELATIVE = "relative_intensity"
# Programs also write remarks such as "unknown" where the coordinate system belongs.
_SYSTEM = re.compile(r"(?i)\w+\s*\[|epsg:|urn:|\+proj=")


class Scan:
    """One entry of `data3D` in an open file. Fields have the standard's names."""

    def __init__(self, file: Any, index: int) -> None:
        self._library = require("pye57", "e57").libe57
        self._file, self._node = file, file.root()[f"data3D/{index}"]
        self.index = index
        self._points = self._library.CompressedVectorNode(self._node.get("points"))
        self.count: int = self._points.childCount()
        prototype = self._library.StructureNode(self._points.prototype())
        nodes = (prototype[i] for i in range(prototype.childCount()))
        self._declared = {node.elementName(): node for node in nodes if self._is_number(node)}
        self.types = {name: self._type(node) for name, node in self._declared.items()}

    def numbers(self, *paths: str) -> np.ndarray | None:
        """The values at these paths of the scan's header, or None if none is there."""
        if not any(map(self._node.isDefined, paths)):
            return None
        values = []
        for path in paths:
            if not self._node.isDefined(path):
                raise damaged(f"scan {self.index} lacks {path}")
            node = self._node[path]
            is_scaled = isinstance(node, self._library.ScaledIntegerNode)
            if not self._is_number(node):
                raise damaged(f"{path} of scan {self.index} is not a number")
            values.append(node.scaledValue() if is_scaled else node.value())
        return np.array(values, np.float64)

    @property
    def system(self) -> str:
        """The text with which the file names its coordinate system, if it does."""
        root, name = self._file.root(), "coordinateMetadata"
        is_text = root.isDefined(name) and isinstance(root[name], self._library.StringNode)
        return root[name].value().strip() if is_text else ""

    def limits(self, field: str) -> tuple[float, float] | None:
        """What the sensor can give for a colour or the intensity, or else what the field holds."""
        group = "intensityLimits" if field == "intensity" else "colorLimits"
        node = self._declared[field]
        is_scaled = isinstance(node, self._library.ScaledIntegerNode)
        stated = self.numbers(f"{group}/{field}Minimum", f"{group}/{field}Maximum")
        held = (
            (node.scaledMinimum(), node.scaledMaximum())
            if is_scaled
            else (node.minimum(), node.maximum())
        )
        for low, high in [held] if stated is None else [stated.tolist(), held]:
            # A field without bounds has those of its type.
            if 0 < high - low <= 2**32:
                return float(low), float(high)
        return None

    def batches(self, names: Collection[str], size: int) -> Iterator[Fields]:
        """These fields of all records. A scan without records gives one empty batch."""
        if not self.count:
            yield {name: np.empty(0, self.types[name]) for name in names}
            return
        size = min(self.count, size)
        # The bindings know int64 only as "q", and NumPy's own int64 is "l" on Linux.
        arrays = {n: np.empty(size, "d" if self.types[n].kind == "f" else "q") for n in names}
        buffers = self._library.VectorSourceDestBuffer()
        for name, array in arrays.items():
            buffers.append(
                self._library.SourceDestBuffer(self._file, name, array, size, True, True)
            )
        found = 0
        try:
            with contextlib.closing(self._points.reader(buffers)) as reader:
                while count := reader.read():
                    found += count
                    yield {name: arrays[name][:count].astype(self.types[name]) for name in names}
        except self._library.E57Exception as error:
            place = (
                f"points {found + 1:,} to {min(found + size, self.count):,} of scan {self.index}"
            )
            raise damaged(f"in {place}, {_report(error)}") from error
        check_rows(self.count, f"points in scan {self.index}", found)

    def _is_number(self, node: Any) -> bool:
        library = self._library
        return isinstance(node, library.FloatNode | library.IntegerNode | library.ScaledIntegerNode)

    def _type(self, node: Any) -> np.dtype:
        library = self._library
        if isinstance(node, library.IntegerNode):
            low, high = node.minimum(), node.maximum()
            return next(t for t in _INTEGERS if np.iinfo(t).min <= low and high <= np.iinfo(t).max)
        is_single = isinstance(node, library.FloatNode) and node.precision() == library.E57_SINGLE
        return np.dtype(np.float32 if is_single else np.float64)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[list[Scan]]:
    """The file's scans. Within the block, the library's errors become ValueErrors."""
    library = require("pye57", "e57").libe57
    with path.open("rb") as stream:
        if stream.read(len(_SIGNATURE)) != _SIGNATURE:
            raise ValueError("this is not an E57 file. Give it the suffix of its format.")
    try:
        with contextlib.closing(library.ImageFile(os.fsencode(path), "r")) as file:
            root = file.root()
            count = library.VectorNode(root.get("data3D")).childCount()
            scans = [Scan(file, index) for index in range(count)]
            # Constant fields take no room, but a point that differs from others takes a bit.
            points = sum(scan.count for scan in scans)
            check_size(points, "points", points // 8, path.stat().st_size)
            yield scans
    except library.E57Exception as error:
        raise damaged(_report(error)) from error


def _report(error: Exception) -> str:
    # The lines after the first are about the library's source code.
    return "libE57Format reports: " + str(error).strip().partition("\n")[0]


def open_stream(path: Path, request: Request) -> Stream:
    with _opened(path) as scans:
        if not scans:
            raise ValueError("it holds no scans. Export it again with its points.")
        scans = _filled(scans)
        _check_rotations(scans)
        found = (name for scan in scans for name in _sources(scan) if name != _RELATIVE)
        names = list(dict.fromkeys([*XYZ, *found, "scan"]))
        rows = sum(scan.count for scan in scans)
    batches = partial(_batches, path, cache(partial(_empty_places, path)))
    on_request = [_RELATIVE] * ("intensity" in names)
    return Stream(names, rows, batches, drops_rows=True, on_request=on_request)


def read_metadata(path: Path, request: Request) -> Metadata:
    with _opened(path) as scans:
        text = scans[0].system if scans else ""
        limits = tuple(_intensity_limits([scan for scan in scans if scan.count]))
    # The standard asks for metres, but programs that name a system write in its unit.
    found = of_system(text) if _SYSTEM.match(text) else Metadata()
    return dataclasses.replace(
        found, unit=found.unit or (None if found.fault else 1.0), intensity_limits=limits
    )


def _filled(scans: list[Scan]) -> list[Scan]:
    """A scan without points would decide the types, or add fields without values."""
    return [scan for scan in scans if scan.count] or scans[:1]


def _batches(
    path: Path, empty_places: Callable[[], dict[int, list[np.ndarray]]], selection: Selection
) -> Iterator[Fields]:
    with _opened(path) as scans:
        scans = _filled(scans)
        if "intensity" in selection.names:
            _check_intensities(path, scans)
        needed = set(selection.names)
        if needed & set(NORMALS):
            # Turning one component of a normal takes all three.
            needed |= set(NORMALS)
        for scan in scans:
            sources = {name: stored for name, stored in _sources(scan).items() if name in needed}
            scanner = _pose(scan)[1]
            suspects = [np.zeros(3), *[scanner] * is_on_a_map(scanner[None, :2])]
            for batch in _points(scan, sources, selection.size):
                if any(_is_at(batch, place).any() for place in suspects):
                    for place in empty_places()[scan.index]:
                        is_point = ~_is_at(batch, place)
                        batch = {name: values[is_point] for name, values in batch.items()}
                yield {n: batch[n] if n in batch else _absent(n, batch) for n in selection.names}


def _empty_places(path: Path) -> dict[int, list[np.ndarray]]:
    """For each scan, where it has put records of 0, 0, 0 for shots without an echo, unflagged.

    A pose on a map has moved them with the rest. A single one there may be the point that a program
    chose for the origin.
    """
    at_scanner = Counter[int]()

    def counted(scans: list[Scan]) -> Iterator[Fields]:
        for scan in scans:
            for batch in _points(scan, {}, BATCH_POINTS):
                at_scanner[scan.index] += int(_is_at(batch, _pose(scan)[1]).sum())
                yield batch

    with _opened(path) as scans:
        zeros = [np.zeros(3)] * Extent.of(counted(_filled(scans))).is_on_a_map
        scanners = {scan.index: _pose(scan)[1] for scan in _filled(scans)}
    return {
        index: zeros + [place] * (at_scanner[index] > 1 and is_on_a_map(place[None, :2]))
        for index, place in scanners.items()
    }


def _is_at(batch: Fields, place: np.ndarray) -> np.ndarray:
    return np.logical_and.reduce([batch[axis] == at for axis, at in zip(XYZ, place, strict=True)])


def _sources(scan: Scan) -> dict[str, str]:
    """The scan's fields apart from its coordinates: our name for each, and the file's."""
    sources = {name: stored for stored, name in _NAMES.items() if stored in scan.types}
    for stored in scan.types:
        if stored not in _NAMES and stored not in _NOT_FIELDS:
            # The field of an extension has a prefix, as in "nor:normalX".
            name = canonical(stored.rpartition(":")[2])
            is_taken = name in (*XYZ, "scan", *sources)
            sources[canonical(stored) if is_taken else name] = stored
    if "intensity" in scan.types:
        sources[_RELATIVE] = "intensity"
    return sources


def _points(scan: Scan, sources: dict[str, str], size: int) -> Iterator[Fields]:
    """Batches of the scan's valid points, with its pose applied."""
    axes = next((names for names in _STATES if scan.types.keys() >= set(names)), None)
    if axes is None:
        raise damaged(f"scan {scan.index} has neither Cartesian nor spherical coordinates")
    rotation, translation = _pose(scan)
    flags = {_STATES[axes], *(_FLAGS[name] for name in _FLAGS.keys() & sources.values())}
    flags &= scan.types.keys()
    for records in scan.batches({*axes, *sources.values(), *flags}, size):
        if _STATES[axes] in records:
            # Such a record has no return, or a direction without a range.
            is_valid = records[_STATES[axes]] == 0
            records = {name: values[is_valid] for name, values in records.items()}
        with np.errstate(invalid="ignore", over="ignore"):
            local = np.array([records[name] for name in axes], np.float64)
            xyz = rotation @ (local if axes is _CARTESIAN else _cartesian(*local))
            fields = dict(zip(XYZ, xyz + translation[:, None], strict=True))
            fields |= {name: _values(scan, name, sources[name], records) for name in sources}
            if fields.keys() >= set(NORMALS):
                normals = rotation @ np.array([fields[name] for name in NORMALS])
                fields |= zip(NORMALS, normals.astype(np.float32), strict=True)
        yield fields | {"scan": np.full(xyz.shape[1], scan.index, np.int32)}


def _cartesian(distance: np.ndarray, azimuth: np.ndarray, elevation: np.ndarray) -> np.ndarray:
    level = distance * np.cos(elevation)
    return np.array(
        [level * np.cos(azimuth), level * np.sin(azimuth), distance * np.sin(elevation)]
    )


def _pose(scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """The rotation matrix and the translation from the scan's coordinates to the file's."""
    translation = scan.numbers(*(f"pose/translation/{axis}" for axis in XYZ))
    quaternion = _quaternion(scan)
    translation = np.zeros(3) if translation is None else translation
    if not np.isfinite([*quaternion, *translation]).all():
        raise damaged(f"the pose of scan {scan.index} is not finite")
    if not quaternion.any():
        return np.eye(3), translation
    w, x, y, z = quaternion / np.linalg.norm(quaternion)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross, translation


def _quaternion(scan: Scan) -> np.ndarray:
    stated = scan.numbers(*(f"pose/rotation/{part}" for part in "wxyz"))
    return np.array([1.0, 0, 0, 0]) if stated is None else stated


def _check_rotations(scans: list[Scan]) -> None:
    """Some programs write zeros for no rotation. Beside scans that have one, it may be lost."""
    unset = [scan.index for scan in scans if not _quaternion(scan).any()]
    if unset and any(_quaternion(scan)[1:].any() for scan in scans):
        raise ValueError(
            f"the rotation of scan {unset[0]} is all zeros, while other scans are turned, so its "
            "place is not known. Register the scans, and export the file again."
        )


def _values(scan: Scan, name: str, stored: str, records: Fields) -> np.ndarray:
    values = records[stored]
    if stored == "returnIndex":
        values = values.astype(np.promote_types(values.dtype, np.int16)) + 1
    elif name == _RELATIVE:
        if (limits := scan.limits(stored)) is None:
            raise ValueError(
                f"scan {scan.index} states no limits of its intensity. Use that field."
            )
        values = _share(values, limits)
    elif name in RGB and (limits := scan.limits(stored)) not in (None, (0, 255)):
        values = 255 * _share(values, limits)
    if (is_invalid := records.get(_FLAGS.get(stored, ""))) is not None and is_invalid.any():
        values = np.where(is_invalid, _absent(name, records), values)
    return values


def _share(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    low, high = limits
    return ((values.astype(np.float64) - low) / (high - low)).clip(0, 1).astype(np.float32)


def _absent(name: str, batch: Fields) -> np.ndarray:
    """A column without values. Colours are black, since LAS, PLY and PCD have no NaN for them."""
    count = row_count(batch)
    return np.zeros(count, np.uint8) if name in RGB else np.full(count, np.nan, np.float32)


def _intensity_limits(scans: list[Scan]) -> list[Limits]:
    stated = (scan.limits("intensity") for scan in scans if "intensity" in scan.types)
    return list(filter(None, stated))


def _check_intensities(path: Path, scans: list[Scan]) -> None:
    ranges = sorted(_intensity_limits(scans), key=lambda limits: limits[1] - limits[0])
    if not are_one_scale(ranges):
        (low, high), (lowest, highest) = ranges[0], ranges[-1]
        warn(
            path,
            f"the intensity runs from {low:g} to {high:g} in one scan, and from {lowest:g} to "
            f"{highest:g} in another. The field {_RELATIVE!r} runs from 0 to 1 in all.",
        )
