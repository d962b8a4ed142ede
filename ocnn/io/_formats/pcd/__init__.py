"""PCD, the format of the Point Cloud Library: ascii, binary and binary_compressed."""

from ocnn.io._formats.pcd.points import read, relabel, write

__all__ = ["read", "relabel", "write"]
