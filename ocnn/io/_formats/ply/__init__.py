"""PLY: ASCII, and binary in either byte order."""

from ocnn.io._formats.ply.reading import metadata, stream
from ocnn.io._formats.ply.writing import relabel, write

__all__ = ["metadata", "relabel", "stream", "write"]
