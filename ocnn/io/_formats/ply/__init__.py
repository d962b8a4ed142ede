"""PLY: ASCII, and binary in either byte order."""

from ocnn.io._formats.ply.points import open_stream, read_metadata, relabel, write
