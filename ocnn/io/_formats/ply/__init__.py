"""PLY: ASCII, and binary in either byte order."""

from ocnn.io._formats.ply.reading import metadata, read
from ocnn.io._formats.ply.writing import relabel, write

__all__ = ["metadata", "read", "relabel", "write"]
