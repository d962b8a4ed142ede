"""A copy of a large LAZ file in which only the layer of the classes is compressed again."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ocnn.io._core import BATCH_POINTS, XYZ, LabelStream
from ocnn.io._formats.las import parallel
from ocnn.io._formats.las.chunks import layer_count
from ocnn.io._formats.las.codec import has_own_layer, layers_of
from ocnn.io._formats.las.laz_filter import CHUNK_POINTS
from ocnn.io._formats.las.reading import Source
from ocnn.io._formats.las.writing import check_fit, open_writer

_LAYERED_FORMATS = (6, 7, 8)
_STATISTICS = ("point_count", "mins", "maxs", "number_of_points_by_return")
_SINCE_LAS_1_5 = ("min_gps_time", "max_gps_time")


def can_reclassify(
    source: Source, destination: Path, dimensions: list[str], labels: LabelStream
) -> bool:
    """The coordinates must have been read before, since damage to them would not show here."""
    header, chunks = source.header, source.chunks
    follows = header.offset_to_point_data + 8 + np.cumsum([0, *(c.size or 0 for c in chunks)])
    return (
        dimensions == ["classification"]
        and destination.suffix.lower() == ".laz"
        and header.point_format.id in _LAYERED_FORMATS
        and parallel.pays_for(header.point_count)
        and source.bounds is not None
        and labels.sound_fields >= {*XYZ}
        and bool(chunks)
        and [chunk.offset for chunk in chunks] == follows[:-1].tolist()
        and all(chunk.points == CHUNK_POINTS for chunk in chunks[:-1])
        and chunks[-1].points <= CHUNK_POINTS
    )


def reclassify(
    stream: BinaryIO, header: Any, destination: Path, source: Source, labels: LabelStream
) -> Any:
    """Writes the header and the points, and returns laspy's writer, which is closed."""
    count, start = source.header.point_count, source.header.offset_to_point_data
    sound = (source.fields[name].dimension for name in labels.sound_fields)
    # Layers that nobody has read yet are decoded all the same, so that damage is not passed on.
    layers = layers_of(None) & ~layers_of(filter(has_own_layer, sound))
    points = {"path": str(source.path), "start": start, "count": count, "layers": layers}
    points |= {
        "layer_count": layer_count(source.description),
        "old_record": source.description.hex(),
    }
    with open_writer(stream, header, destination, count, "reclassify", **points) as writer:
        for first in range(0, count, BATCH_POINTS):
            new = labels.take(min(BATCH_POINTS, count - first), count)
            check_fit(header.point_format, "classification", new.labels, new.field)
            writer.point_writer.compressor.compress_many(new.labels.astype(np.uint8))
        labels.finish()
        for name in (*_STATISTICS, *_SINCE_LAS_1_5 * (header.version.minor >= 5)):
            setattr(writer.header, name, getattr(source.header, name))
    return writer
