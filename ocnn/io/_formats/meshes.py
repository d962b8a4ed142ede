"""OBJ, OFF and STL meshes, which are only read.

The points are the vertices, in the order of the file. STL has three for each triangle.
"""

import re
from pathlib import Path

import numpy as np

from ocnn._conventions import NORMALS, RGB, XYZ
from ocnn.io._errors import check_rows, check_size, damaged
from ocnn.io._fields import Fields
from ocnn.io._formats.lines import Lines, ascii_compatible, parse_count
from ocnn.io._surface import flatten, triangulate
from ocnn.io._tables import Request, Table

_STL_HEADER_BYTES = 84
_STL_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def read_obj(path: Path, request: Request) -> Table:
    lines = Lines.split(re.sub(rb"\\\r?\n", b" ", ascii_compatible(path.read_bytes())))
    vertices, normals, faces = lines.after(b"v"), lines.after(b"vn"), lines.after(b"f")
    if not vertices:
        raise ValueError(
            "not an OBJ file with vertices: no line starts with 'v'. Check its suffix."
        )
    coloured = np.array([len(text.split()) >= 6 for text in vertices.texts])
    names = (*XYZ, *RGB) if coloured.any() else XYZ
    matrix = np.full((len(vertices), len(names)), np.nan)
    matrix[coloured] = vertices.where(coloured).matrix(len(names), exact=False)
    matrix[~coloured, :3] = vertices.where(~coloured).matrix(3, exact=False)
    table = Table(dict(zip(names, matrix.T, strict=True)))
    # OBJ gives normals to the corners of faces; only in this case do they belong to the vertices.
    corners = re.finditer(rb"(?<!\S)([^\s/]+)/[^\s/]*/(\S+)", b" ".join(faces.texts))
    if len(normals) == len(vertices) and all(corner[1] == corner[2] for corner in corners):
        table.fields.update(zip(NORMALS, normals.matrix(3).T, strict=True))
    if request.triangles:
        defined = np.searchsorted(vertices.numbers, faces.numbers).tolist()
        polygons = [_obj_polygon(faces, row, count) for row, count in enumerate(defined)]
        table.triangles = triangulate(*flatten(polygons), len(vertices))
    return table


def _obj_polygon(faces: Lines, row: int, defined: int) -> list[float]:
    """Corners count from 1, or back from the last of the vertices `defined` so far."""
    try:
        corners = [float(word.partition(b"/")[0]) for word in faces.texts[row].split()]
    except ValueError:
        raise faces.error(row, "the numbers of vertices") from None
    return [corner + defined if corner < 0 else corner - 1 for corner in corners]


def read_off(path: Path, request: Request) -> Table:
    data = ascii_compatible(path.read_bytes())
    # The keyword is optional, and ModelNet40 runs it into the counts: "OFF352 322 0".
    keyword = re.search(rb"(?i)(?<![^\r\n])[ \t]*(?:ST)?(C?N?|NC)OFF", data)
    flags = keyword[1].upper() if keyword else b""
    lines = Lines.split(data[: keyword.start()] + data[keyword.end() :] if keyword else data)
    counts = lines.texts[0].split() if lines else []
    if len(counts) not in (2, 3) or not counts[0].isdigit():
        raise ValueError(
            "not an ASCII OFF file: it does not start with its numbers of vertices and faces. "
            "Check its suffix, or export it again."
        )
    vertex_count, face_count = (parse_count(word, "a count") for word in counts[:2])
    check_rows(vertex_count + face_count, "lines of vertices and faces", len(lines) - 1)
    vertices, faces = lines[1 : 1 + vertex_count], lines[1 + vertex_count :]

    names = [*XYZ, *(NORMALS if b"N" in flags else ())]
    width = len(vertices.row(0)) if vertices else len(names)
    if b"C" in flags and width >= len(names) + 3:
        names += [*RGB, "alpha"] if width - len(names) in (4, 6) else RGB
    matrix = vertices.matrix(max(width, len(names)))
    table = Table(dict(zip(names, matrix.T, strict=False)))
    if request.triangles:
        polygons = [_off_polygon(faces, row) for row in range(len(faces))]
        table.triangles = triangulate(*flatten(polygons), vertex_count)
    return table


def _off_polygon(faces: Lines, row: int) -> list[float]:
    corners, *rest = faces.row(row)
    if not (corners.is_integer() and 0 <= corners <= len(rest)):
        raise faces.error(row, "a count of corners and then the corners")
    return rest[: int(corners)]


def read_stl(path: Path, request: Request) -> Table:
    data = path.read_bytes()
    count = int.from_bytes(data[80:_STL_HEADER_BYTES], "little")
    # Binary files may start with "solid" too, so their exact size is the better sign.
    if len(data) != _STL_HEADER_BYTES + count * _STL_FACET.itemsize:
        text = ascii_compatible(data)
        if text.lstrip()[:5].lower() == b"solid" and b"\0" not in text[:1024]:
            return _stl_table(*_parse_ascii_stl(Lines.split(text)))
    needed = count * _STL_FACET.itemsize
    check_size(count, "triangles", needed, len(data) - _STL_HEADER_BYTES)
    surplus = data[_STL_HEADER_BYTES + needed :]
    if len(surplus) >= _STL_FACET.itemsize and any(surplus):
        raise damaged(f"{len(surplus):,} bytes follow the {count:,} triangles of its header")
    facets = np.frombuffer(data, _STL_FACET, count, _STL_HEADER_BYTES)
    return _stl_table(facets["corners"].reshape(-1, 3), facets["normal"])


def _parse_ascii_stl(lines: Lines) -> tuple[np.ndarray, np.ndarray]:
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


def _stl_table(corners: np.ndarray, normals: np.ndarray) -> Table:
    fields: Fields = dict(zip(XYZ, corners.T, strict=True))
    # Many exporters leave every normal at zero.
    if 3 * len(normals) == len(corners) and (normals != 0).any():
        fields.update(zip(NORMALS, normals.repeat(3, axis=0).T, strict=True))
    return Table(fields, np.arange(len(corners)).reshape(-1, 3))
