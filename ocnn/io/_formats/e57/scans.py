"""The scans of an E57 file as libE57Format stores them: records, a pose and limits."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ocnn._support import require
from ocnn.io._core import Fields, check_rows, check_size, damaged

_SIGNATURE = b"ASTM-E57"
_INTEGERS = tuple(map(np.dtype, ("u1", "i1", "u2", "i2", "u4", "i4", "i8")))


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
def opened(path: Path) -> Iterator[list[Scan]]:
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
