"""Wavefront OBJ meshes. The points are the vertices, in the order of the file."""

import re
from pathlib import Path

import numpy as np

from ocnn.io._core import (
    NORMALS,
    RGB,
    XYZ,
    Lines,
    Request,
    Table,
    ascii_compatible,
    flatten,
    triangulate,
)


def read(path: Path, request: Request) -> Table:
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
        polygons = [_polygon(faces, row, count) for row, count in enumerate(defined)]
        table.triangles = triangulate(*flatten(polygons), len(vertices))
    return table


def _polygon(faces: Lines, row: int, defined: int) -> list[float]:
    """Corners count from 1, or back from the last of the vertices `defined` so far."""
    try:
        corners = [float(word.partition(b"/")[0]) for word in faces.texts[row].split()]
    except ValueError:
        raise faces.error(row, "the numbers of vertices") from None
    return [corner + defined if corner < 0 else corner - 1 for corner in corners]
