"""Reads the points of a PLY file, and its faces if they are needed."""

from pathlib import Path

from ocnn.io._core import Metadata, Request, Table, named_fields, of_system, triangulate, warn
from ocnn.io._formats.ply.ascii import AsciiRows, split_ascii
from ocnn.io._formats.ply.binary import BinaryRows, split_binary
from ocnn.io._formats.ply.header import Header, load, stated_system


def read(path: Path, request: Request) -> Table:
    data, header = load(path)
    vertices = header.vertices()
    parts = split_body(data, header, only_points=not request.triangles)
    rows = next(part for part in parts if part.element is vertices)
    scalars = [(i, item.name) for i, item in enumerate(vertices.properties) if not item.is_list]
    table = Table(named_fields((name, rows.scalars(i)) for i, name in scalars))
    if request.fields is None and vertices.has_lists:
        names = ", ".join(item.name for item in vertices.properties if item.is_list)
        warn(path, f"the lists of its points ({names}) are left out. A copy as PLY keeps them.")
    for part in parts:
        if request.triangles and part.element.corners is not None:
            table.triangles = triangulate(*part.lists(part.element.corners), vertices.count)
    return table


def metadata(path: Path, request: Request) -> Metadata:
    return of_system(wkt) if (wkt := stated_system(path)) else Metadata()


def split_body(
    data: bytes, header: Header, *, only_points: bool = False
) -> list[AsciiRows] | list[BinaryRows]:
    """The rows of each element, whose values are decoded only on demand."""
    return split_ascii(data, header) if header.is_ascii else split_binary(data, header, only_points)
