"""Reads, writes and relabels a PCD file."""

from pathlib import Path

import numpy as np

from ocnn._support import replacing
from ocnn.io._core import (
    NORMALS,
    RGB,
    XYZ,
    LabelStream,
    Lines,
    Request,
    Table,
    fits,
    label_column,
    named_fields,
    storable,
    to_records,
    warn,
)
from ocnn.io._formats.pcd.body import COLOUR_SHIFTS, body_lines, compress, decode, unpack_colours
from ocnn.io._formats.pcd.header import PADDING, Column, declarations, load

_PCL_NAMES = {name: f"normal_{name[1]}" for name in NORMALS}
_PCL_TYPES = dict.fromkeys((*NORMALS, "intensity", "curvature"), np.dtype("<f4")) | {
    "label": np.dtype("<u4")
}


def read(path: Path, request: Request) -> Table:
    data, header = load(path)
    found: list[tuple[str, np.ndarray]] = []
    for column, values in zip(header.columns, decode(data, header), strict=True):
        name = column.name.lower()
        if column.is_colour:
            found += unpack_colours(values[:, 0], len(name), header.encoding == b"ascii")
        elif name != PADDING and column.width:
            found.append((name, values))
    return Table(named_fields(found))


def write(path: Path, table: Table) -> None:
    """Gives the fields the names and types of PCL's points, and packs colours as it does."""
    fields = {_PCL_NAMES.get(name, name): _as_in_pcl(name, v) for name, v in table.fields.items()}
    channels = [name for name in COLOUR_SHIFTS if name in fields and fields[name].dtype == "u1"]
    if tuple(channels[:3]) == RGB:
        shifted = [fields.pop(name).astype("<u4") << COLOUR_SHIFTS[name] for name in channels]
        packed = np.bitwise_or.reduce(shifted)
        # PCL declares the bytes of "rgb" as a float, and those of "rgba" as an integer.
        fields |= {"rgba": packed} if "alpha" in channels else {"rgb": packed.view("<f4")}
    is_narrow = all(fits(np.dtype("<f4"), fields[axis]) for axis in XYZ)
    fields |= {axis: fields[axis].astype("<f4" if is_narrow else "<f8") for axis in XYZ}
    count = len(fields["x"])
    columns = [Column(name, values.dtype) for name, values in fields.items()]
    shape = b"WIDTH %d\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS %d\n" % (count, count)
    with replacing(path) as stream:
        stream.write(b"VERSION 0.7\n" + declarations(columns) + shape + b"DATA binary\n")
        stream.write(to_records(fields).tobytes())
    if not is_narrow:
        warn(
            path,
            "its coordinates take 8 bytes, since float32 would round them, but PCL and Open3D "
            "expect 4. For those programs, write PLY, or float32 points near the origin.",
        )


def _as_in_pcl(name: str, values: np.ndarray) -> np.ndarray:
    """`values` in the one type in which PCL finds the field, unless that would change them."""
    values = storable(name, values)
    if (dtype := _PCL_TYPES.get(name)) is None:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = values.astype(dtype)
        # Fractions that were read from text are float64 without having its precision.
        is_fraction = dtype.kind == "f" and not (abs(narrow - values) > 1e-6).any()
    return narrow if is_fraction or fits(dtype, values) else values


def relabel(source: Path, destination: Path, given: LabelStream) -> None:
    data, header = load(source)
    new = given.whole(header.count)
    columns, arrays = list(header.columns), decode(data, header)
    words = []
    for one in new.each():
        position = one.position([column.name for column in columns])
        old = columns[position] if position < len(columns) else Column(one.field, np.dtype("<u4"))
        if old.width != 1:
            raise ValueError(f"{old.name!r} has {old.width} values a point. Name another field.")
        labels = label_column(one.labels, old.dtype)
        columns[position : position + 1] = [Column(old.name, labels.dtype)]
        arrays[position : position + 1] = [labels]
        words.append(sum(column.width for column in columns[:position]))

    if header.encoding == b"ascii":
        body = body_lines(data, header).with_column(words[0], new.labels, b"\n")
        for word, values in zip(words[1:], new.floats.values(), strict=True):
            body = Lines.split(body).with_column(word, values, b"\n")
    elif header.encoding == b"binary":
        body = to_records({str(i): array for i, array in enumerate(arrays)}).tobytes()
    else:
        body = compress(b"".join(array.tobytes() for array in arrays))
    with replacing(destination) as stream:
        for line in header.lines:
            keyword = b"".join(line.upper().split()[:1])
            if keyword in (b"FIELDS", b"COLUMNS"):
                stream.write(declarations(columns))
            elif keyword not in (b"SIZE", b"TYPE", b"COUNT"):
                stream.write(line + b"\n")
        stream.write(body)
