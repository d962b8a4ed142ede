"""Writes a new PLY file, or a copy of one with labels."""

from pathlib import Path

import numpy as np

from ocnn._support import replacing
from ocnn.io._core import NewLabels, Table, label_column, storable, to_records
from ocnn.io._formats.ply.header import Header, declaration, load, parse_header, system_comments
from ocnn.io._formats.ply.reading import split_body


def write(path: Path, table: Table) -> None:
    fields = {name: storable(name, values) for name, values in table.fields.items()}
    header = [b"ply", b"format binary_little_endian 1.0", *system_comments(table.wkt or "")]
    header.append(b"element vertex %d" % len(fields["x"]))
    header += [declaration(name, values.dtype) for name, values in fields.items()]
    bodies = [to_records(fields)]
    if table.triangles is not None:
        count = len(table.triangles)
        header += [b"element face %d" % count, b"property list uchar int vertex_indices"]
        corners = table.triangles.astype("<i4")
        bodies.append(to_records({"length": np.full(count, 3, "u1"), "corners": corners}))
    with replacing(path) as stream:
        stream.write(b"\n".join([*header, b"end_header", b""]))
        stream.writelines(body.tobytes() for body in bodies)


def relabel(source: Path, destination: Path, new: NewLabels) -> None:
    """Keeps the encoding, the comments, and the bytes of every other property and element."""
    labels, *others = new.each()
    pieces = _with_property(*load(source), labels)
    for other in others:
        data = b"".join(pieces)
        pieces = _with_property(data, parse_header(data), other)
    with replacing(destination) as stream:
        stream.writelines(pieces)


def _with_property(data: bytes, header: Header, new: NewLabels) -> list[bytes]:
    """The pieces of the file with one property of its points set."""
    vertices = header.vertices()
    parts = split_body(data, header)
    new.check_count(vertices.count)
    scalars = [item for item in vertices.properties if not item.is_list]
    index = new.position([item.name for item in scalars])
    old = scalars[index] if index < len(scalars) else None
    name = old.name if old else new.field
    if any(item.is_list and item.name == name for item in vertices.properties):
        raise ValueError(f"{name!r} is a list for each point. Name another field.")
    labels = storable(name, label_column(new.labels, old.dtype if old else None))

    head = list(header.lines)
    if old:
        position = vertices.properties.index(old)
        head[old.header_line] = declaration(name, labels.dtype)
    else:
        position = len(vertices.properties)
        head.insert(vertices.properties[-1].header_line + 1, declaration(name, labels.dtype))
    labels = labels.astype(header.byte_order + labels.dtype.str[1:])
    return [line + header.newline for line in head] + [
        part.with_scalars(position, labels) if part.element is vertices else part.content()
        for part in parts
    ]
