"""Reads the points of a PLY file, and its faces if they are needed."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ocnn.io._core import (
    Fields,
    Metadata,
    Request,
    Selection,
    Stream,
    Table,
    canonical_names,
    joined,
    of_system,
    stream_of,
    triangulate,
    warn,
)
from ocnn.io._formats.ply.ascii import AsciiRows, split_ascii
from ocnn.io._formats.ply.binary import BinaryRows, split_binary
from ocnn.io._formats.ply.header import Header, load, stated_system


def stream(path: Path, request: Request) -> Stream:
    data, header = load(path)
    vertices = header.vertices()
    parts = split_body(data, header, only_points=not request.triangles)
    rows = next(part for part in parts if part.element is vertices)
    scalars = {i: item.name for i, item in enumerate(vertices.properties) if not item.is_list}
    positions = dict(zip(canonical_names(list(scalars.values())), scalars, strict=True))

    def batches(selection: Selection) -> Iterator[Fields]:
        for block in rows.blocks(path, selection.size):
            yield {name: np.array(block.scalars(positions[name])) for name in selection.names}

    meshes = [part for part in parts if request.triangles and part.element.corners is not None]
    if not (header.is_ascii or vertices.has_lists or meshes):
        return Stream(list(positions), vertices.count, batches)
    table = Table(joined(batches(Selection(list(positions), max(vertices.count, 1)))))
    if lists := ", ".join(item.name for item in vertices.properties if item.is_list):
        message = f"the lists of its points ({lists}) are left out. A copy as PLY keeps them."
        table.left_out = functools.partial(warn, path, message)
    for part in meshes:
        assert part.element.corners is not None
        table.triangles = triangulate(*part.lists(part.element.corners), vertices.count)
    return stream_of(table)


def metadata(path: Path, request: Request) -> Metadata:
    return of_system(wkt) if (wkt := stated_system(path)) else Metadata()


def split_body(
    data: bytes, header: Header, *, only_points: bool = False
) -> list[AsciiRows] | list[BinaryRows]:
    """The rows of each element, whose values are decoded only on demand."""
    return split_ascii(data, header) if header.is_ascii else split_binary(data, header, only_points)
