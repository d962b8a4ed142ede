"""STL meshes, binary and ASCII. The points are the three corners of each triangle."""

import re
from pathlib import Path

import numpy as np

from ocnn.io._core import (
    NORMALS,
    XYZ,
    Fields,
    Lines,
    Request,
    Table,
    ascii_compatible,
    check_size,
    damaged,
)

_HEADER_BYTES = 84
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def read(path: Path, request: Request) -> Table:
    data = path.read_bytes()
    count = int.from_bytes(data[80:_HEADER_BYTES], "little")
    # Binary files may start with "solid" too, so their exact size is the better sign.
    if len(data) != _HEADER_BYTES + count * _FACET.itemsize:
        text = ascii_compatible(data)
        if text.lstrip()[:5].lower() == b"solid" and b"\0" not in text[:1024]:
            return _to_table(*_parse_ascii(Lines.split(text)))
    needed = count * _FACET.itemsize
    check_size(count, "triangles", needed, len(data) - _HEADER_BYTES)
    surplus = data[_HEADER_BYTES + needed :]
    if len(surplus) >= _FACET.itemsize and any(surplus):
        raise damaged(f"{len(surplus):,} bytes follow the {count:,} triangles of its header")
    facets = np.frombuffer(data, _FACET, count, _HEADER_BYTES)
    return _to_table(facets["corners"].reshape(-1, 3), facets["normal"])


def _parse_ascii(lines: Lines) -> tuple[np.ndarray, np.ndarray]:
    if not re.match(rb"(?i)\s*end\s*solid", lines.texts[-1]):
        raise damaged("it does not end with 'endsolid'")
    corners, facets = lines.after(b"vertex"), lines.after(b"facet")
    if len(corners) != 3 * len(facets):
        raise damaged(f"it has {len(corners):,} corners for {len(facets):,} triangles")
    try:
        normals = facets.after(b"normal").matrix(3)
    except ValueError:  # Exporters print "-1.#IND" for the normal of a triangle without area.
        normals = np.empty((0, 3))
    return corners.matrix(3), normals


def _to_table(corners: np.ndarray, normals: np.ndarray) -> Table:
    fields: Fields = dict(zip(XYZ, corners.T, strict=True))
    # Many exporters leave every normal at zero.
    if 3 * len(normals) == len(corners) and (normals != 0).any():
        fields.update(zip(NORMALS, normals.repeat(3, axis=0).T, strict=True))
    return Table(fields, np.arange(len(corners)).reshape(-1, 3))
