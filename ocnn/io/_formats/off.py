"""OFF meshes. The points are the vertices, in the order of the file."""

import re
from pathlib import Path

from ocnn.io._core import (
    NORMALS,
    RGB,
    XYZ,
    Lines,
    Request,
    Table,
    ascii_compatible,
    check_rows,
    flatten,
    parse_count,
    triangulate,
)


def read(path: Path, request: Request) -> Table:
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
        polygons = [_polygon(faces, row) for row in range(len(faces))]
        table.triangles = triangulate(*flatten(polygons), vertex_count)
    return table


def _polygon(faces: Lines, row: int) -> list[float]:
    corners, *rest = faces.row(row)
    if not (corners.is_integer() and 0 <= corners <= len(rest)):
        raise faces.error(row, "a count of corners and then the corners")
    return rest[: int(corners)]
