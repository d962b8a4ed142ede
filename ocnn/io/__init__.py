"""Point files: read them, write them, and copy them with new labels.

LAS, LAZ and compressed PCD need the `io` extra, and E57 the `e57` extra. See `docs/files.md` for
the formats.
"""

from ocnn.io._file import PointFile, open_points, read_header
from ocnn.io._formats import SUFFIXES, is_point_source
from ocnn.io._metadata import Metadata
from ocnn.io._read import read_fields, read_metadata, read_points
from ocnn.io._tables import Header
from ocnn.io._write import write_label_batches, write_labels, write_points

__all__ = [
    "SUFFIXES",
    "Header",
    "Metadata",
    "PointFile",
    "is_point_source",
    "open_points",
    "read_fields",
    "read_header",
    "read_metadata",
    "read_points",
    "write_label_batches",
    "write_labels",
    "write_points",
]
