"""Reads the points and faces of a PLY file, and writes a new file or a copy with labels."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ocnn._support import replacing
from ocnn.io._errors import warn
from ocnn.io._fields import Fields, canonical_names, label_column, storable, to_records
from ocnn.io._formats.ply.body import AsciiRows, BinaryRows, split_body
from ocnn.io._formats.ply.header import (
    Header,
    declaration,
    load,
    parse_header,
    stated_system,
    system_comments,
)
from ocnn.io._metadata import Metadata, of_system
from ocnn.io._surface import triangulate
from ocnn.io._tables import (
    BATCH_POINTS,
    LabelStream,
    NewLabels,
    Request,
    Selection,
    Stream,
    Table,
    joined,
    stream_of,
)


def open_stream(path: Path, request: Request) -> Stream:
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


def read_metadata(path: Path, request: Request) -> Metadata:
    return of_system(wkt) if (wkt := stated_system(path)) else Metadata()


def write(path: Path, table: Table) -> None:
    types = {name: storable(name, values).dtype for name, values in table.fields.items()}
    count, batches = table.rows()
    header = [b"ply", b"format binary_little_endian 1.0", *system_comments(table.wkt or "")]
    header += [b"element vertex %d" % count, *(declaration(*pair) for pair in types.items())]
    if table.triangles is not None:
        header += [b"element face %d" % len(table.triangles)]
        header += [b"property list uchar int vertex_indices"]
    with replacing(path) as stream:
        stream.write(b"\n".join([*header, b"end_header", b""]))
        for batch in batches:
            stream.write(to_records({n: v.astype(types[n]) for n, v in batch.items()}).tobytes())
        if table.triangles is not None:
            lengths, corners = np.full(len(table.triangles), 3, "u1"), table.triangles.astype("<i4")
            stream.write(to_records({"length": lengths, "corners": corners}).tobytes())


def relabel(source: Path, destination: Path, labels: LabelStream) -> None:
    """Keeps the encoding, the comments, and the bytes of every other property and element."""
    data, header = load(source)
    vertices, parts = header.vertices(), split_body(data, header)
    steps = []
    for new in labels.sample.each():
        header, position = _with_property(header, new)
        steps.append((header, position))
    with replacing(destination) as stream:
        stream.writelines(line + header.newline for line in header.lines)
        for part in parts:
            for block in part.blocks(source, BATCH_POINTS):
                if part.element is vertices:
                    taken = labels.take(block.element.count, vertices.count)
                    for step, new in zip(steps, taken.each(), strict=True):
                        block = _with_values(block, *step, new.labels)
                stream.write(block.content())
        labels.finish()


def _with_property(header: Header, new: NewLabels) -> tuple[Header, int]:
    """The header with a property of its points that holds these labels, and its position."""
    properties = header.vertices().properties
    scalars = [item for item in properties if not item.is_list]
    index = new.position([item.name for item in scalars])
    old = scalars[index] if index < len(scalars) else None
    name = old.name if old else new.field
    if any(item.is_list and item.name == name for item in properties):
        raise ValueError(f"{name!r} is a list for each point. Name another field.")
    labels = storable(name, label_column(new.labels, old.dtype if old else None))
    lines = list(header.lines)
    if old:
        lines[old.header_line] = declaration(name, labels.dtype)
    else:
        lines.insert(properties[-1].header_line + 1, declaration(name, labels.dtype))
    changed = parse_header(b"".join(line + header.newline for line in lines))
    return changed, properties.index(old) if old else len(properties)


def _with_values(
    block: AsciiRows | BinaryRows, header: Header, position: int, values: np.ndarray
) -> AsciiRows | BinaryRows:
    """The rows with the property at `position` of the points of `header` set."""
    element = dataclasses.replace(header.vertices(), count=block.element.count)
    data = block.with_scalars(position, values.astype(element.properties[position].dtype))
    if isinstance(block, AsciiRows):
        lines = dataclasses.replace(block.lines, texts=data.splitlines())
        return dataclasses.replace(block, element=element, lines=lines)
    lengths = [*block.lengths, set[int]()][: len(element.properties)]
    return BinaryRows(element, data, 0, len(data), lengths)
