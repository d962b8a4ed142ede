"""The `.bin` scans of KITTI and nuScenes: rows of float32, with labels in a file of their own."""

from ocnn.io._formats.kitti.scans import read, relabel, write

__all__ = ["read", "relabel", "write"]
