"""E57 (ASTM E2807): the scans of a file, joined in the file's coordinate system."""

from ocnn.io._formats.e57.points import metadata, stream

__all__ = ["metadata", "stream"]
